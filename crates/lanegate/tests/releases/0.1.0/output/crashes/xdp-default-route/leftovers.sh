ip -4 route add unreachable default table 51820 metric 4000000002
ip -4 route add unreachable 192.0.2.0/24 metric 4000000002
ip -4 rule add priority 32763 from 198.51.100.1 lookup main
ip -4 rule add priority 32764 from all lookup main suppress_prefixlength 0
ip -4 rule add priority 32765 not from all fwmark 0xca6c lookup 51820
ip -6 route add unreachable default dev lo table 51820 metric 4000000002 pref medium
ip -6 route add unreachable 2001:db8:9::/64 dev lo metric 4000000002 pref medium
ip -6 rule add priority 32763 from 2001:db8::1 lookup main
ip -6 rule add priority 32764 from all lookup main suppress_prefixlength 0
ip -6 rule add priority 32765 not from all fwmark 0xca6c lookup 51820
sysctl -qw net.ipv4.conf.all.src_valid_mark=1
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
RULESET
