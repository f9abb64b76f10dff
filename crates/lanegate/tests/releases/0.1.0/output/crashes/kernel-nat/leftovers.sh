ip address add 198.51.100.8/32 dev eth0
ip address add 198.51.100.9/32 dev eth0
ip address add 2001:db8::8/128 dev eth0
ip -4 route add unreachable default table 51820 metric 4000000002
ip -4 route add unreachable 192.0.2.0/24 metric 4000000002
ip -4 route add unreachable 203.0.113.0/24 metric 4000000002
ip -4 rule add priority 32764 from all lookup main suppress_prefixlength 0
ip -4 rule add priority 32765 not from all fwmark 0xca6c lookup 51820
ip -6 route add unreachable default dev lo table 51820 metric 4000000002 pref medium
ip -6 route add unreachable 2001:db8:9::/64 dev lo metric 4000000002 pref medium
ip -6 rule add priority 32764 from all lookup main suppress_prefixlength 0
ip -6 rule add priority 32765 not from all fwmark 0xca6c lookup 51820
sysctl -qw net.ipv4.ip_forward=1
sysctl -qw net.ipv4.conf.all.src_valid_mark=1
sysctl -qw net.ipv6.conf.all.forwarding=1
sysctl -qw net.ipv6.conf.eth0.accept_ra=2
nft -f - <<'RULESET'
table ip lanegate-wg0 {
	chain shield {
		type filter hook prerouting priority raw; policy accept;
		iifname != "wg0" ip daddr 192.0.2.1 fib saddr type != local drop
	}

	chain restore_mark {
		type filter hook prerouting priority mangle; policy accept;
		meta l4proto udp meta mark set ct mark
	}

	chain save_mark {
		type filter hook postrouting priority mangle; policy accept;
		meta l4proto udp meta mark 0x0000ca6c ct mark set meta mark
	}
}
table ip6 lanegate-wg0 {
	chain shield {
		type filter hook prerouting priority raw; policy accept;
		iifname != "wg0" ip6 daddr 2001:db8:9::1 fib saddr type != local drop
	}

	chain restore_mark {
		type filter hook prerouting priority mangle; policy accept;
		meta l4proto udp meta mark set ct mark
	}

	chain save_mark {
		type filter hook postrouting priority mangle; policy accept;
		meta l4proto udp meta mark 0x0000ca6c ct mark set meta mark
	}
}
table inet lanegate-wg0 {
	chain inbound {
		type nat hook prerouting priority dstnat; policy accept;
		iifname { "wg0", "eth0" } ip daddr 198.51.100.8 tcp dport 8080 dnat ip to 192.0.2.2:80
		iifname { "wg0", "eth0" } ip6 daddr 2001:db8::8 udp dport 5353 dnat ip6 to [2001:db8:9::2]:53
	}

	chain outbound {
		type nat hook postrouting priority srcnat; policy accept;
		iifname "wg0" oifname "eth0" jhash ip saddr mod 2 seed 0x1 0 meta l4proto { tcp, udp } snat ip to 198.51.100.8:61000-65535
		iifname "wg0" oifname "eth0" jhash ip saddr mod 2 seed 0x1 0 snat ip to 198.51.100.8
		iifname "wg0" oifname "eth0" jhash ip saddr mod 2 seed 0x1 1 meta l4proto { tcp, udp } snat ip to 198.51.100.9:61000-65535
		iifname "wg0" oifname "eth0" jhash ip saddr mod 2 seed 0x1 1 snat ip to 198.51.100.9
		iifname "wg0" oifname "eth0" meta nfproto ipv6 meta l4proto { tcp, udp } snat ip6 to [2001:db8::8]:61000-65535
		iifname "wg0" oifname "eth0" meta nfproto ipv6 snat ip6 to 2001:db8::8
		iifname "wg0" oifname "wg0" ct status dnat masquerade
	}

	chain guard {
		type filter hook forward priority filter; policy accept;
		iifname "wg0" oifname "eth0" ct state invalid drop
		iifname "eth0" ct state established,related accept
		iifname "eth0" ct status dnat accept
		iifname "eth0" oifname "wg0" drop
		iifname "eth0" meta nfproto ipv4 drop
		iifname "eth0" meta nfproto ipv6 drop
	}

	chain turned_on_accept_ra_65746830 {
	}

	chain turned_on_ipv6 {
	}

	chain turned_on_ipv4 {
	}
}
RULESET
resolvconf -a wg0 -m 0 -x <<'RECORD'
nameserver 192.0.2.53
nameserver 2001:db8:9::53
search corp.example
RECORD
