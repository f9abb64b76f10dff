"""The far end of ESP tunnels, by Scapy.

Each line of input has: seal or open, the cipher, its key, the MAC's key or -, the SPI, the sequence number, whether
that is extended, and a packet. Each gets a line with the result. Keys and packets are in hex, without an outer header.
"""
import sys

from scapy.compat import raw
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.ipsec import ESP, SecurityAssociation

for line in sys.stdin:
    step, cipher, key, mac_key, spi, sequence, has_esn, packet = line.split()
    high, low = divmod(int(sequence), 1 << 32)
    outer = IP(src="192.0.2.1", dst="192.0.2.2")
    mac = {} if mac_key == "-" else {"auth_algo": "SHA2-256-128", "auth_key": bytes.fromhex(mac_key)}
    sa = SecurityAssociation(ESP, spi=int(spi), seq_num=low, crypt_algo=cipher, crypt_key=bytes.fromhex(key),
                             tunnel_header=outer, esn_en=has_esn == "true", esn=high, **mac)
    packet = bytes.fromhex(packet)
    if step == "seal":
        print(raw(sa.encrypt((IP if packet[0] >> 4 == 4 else IPv6)(packet))[ESP]).hex())
    else:
        print(raw(sa.decrypt(IP(raw(outer / ESP(packet))))).hex())
