#!/usr/bin/env bash
# Sends traffic from a host through Lanegate on DPDK ports to wireguard-go, in three network namespaces.
# It needs root, but no NIC and no huge pages.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/namespaces.sh

heading() {
  printf '\n== %s\n' "$*"
}

heading "host 10.1.0.2 -- Lanegate (DPDK) == tunnel == wireguard-go 10.9.0.2"
for host in host gateway remote; do new_host $host; done
connect gateway lan host eth0
connect gateway wan remote eth0
on host ip address add 10.1.0.2/24 dev eth0
on host ip route add default via 10.1.0.1
on remote ip address add 198.51.100.2/24 dev eth0
# With offloads on, a veth delivers oversized packets with unfinished checksums, which a real NIC never receives.
for host in host remote; do on $host ethtool -K eth0 tx off tso off gso off >/dev/null; done

umask 077
gateway_key=$(wg genkey)
remote_key=$(wg genkey)
gateway=${PREFIX}g
remote=${PREFIX}r
cat >"$WORK/$gateway.conf" <<END
[Interface]
PrivateKey = $gateway_key
ListenPort = 51820
Address = 10.9.0.1/24

[Port]
Name = lan
Driver = dpdk
Device = net_af_packet0,iface=lan,framecnt=4096
Address = 10.1.0.1/24

[Port]
Name = wan
Driver = dpdk
Device = net_af_packet1,iface=wan,framecnt=4096
Address = 198.51.100.1/24
Gateway = 198.51.100.2

[Peer]
PublicKey = $(wg pubkey <<<"$remote_key")
AllowedIPs = 10.9.0.2/32
Endpoint = 198.51.100.2:51820
END

on remote wireguard-go "$remote" >/dev/null 2>&1
on remote wg set "$remote" listen-port 51820 private-key <(echo "$remote_key") \
  peer "$(wg pubkey <<<"$gateway_key")" allowed-ips 10.9.0.1/32,10.1.0.0/24
on remote ip address add 10.9.0.2/24 dev "$remote"
on remote ip link set "$remote" up
on remote ip route add 10.1.0.0/24 dev "$remote"
on gateway lanegate up "$WORK/$gateway.conf"

heading "ping"
on host ping -c 4 -i 0.3 -w 20 10.9.0.2

heading "iperf3, there and back"
iperf host remote --client 10.9.0.2 --time 3 | grep -E 'sender|receiver'
iperf host remote --client 10.9.0.2 --time 3 --reverse | grep -E 'sender|receiver'

heading "wg show"
on gateway wg show "$gateway"
on gateway lanegate down "$gateway"

heading "Done. These rates are bound by veth and wireguard-go; lanegate-bench measures the gateway alone."
