ip address add 198.51.100.8/32 dev eth0
ip -4 route add unreachable 192.0.2.2 table 1234 metric 4000000002
ip -4 route add unreachable 203.0.113.0/24 table 1234 metric 4000000002
ip -6 route add unreachable 2001:db8:7::/48 dev lo table 1234 metric 4000000002 pref medium
sysctl -qw net.ipv4.ip_local_reserved_ports=61000-65535
nft -f - <<'RULESET'

RULESET
