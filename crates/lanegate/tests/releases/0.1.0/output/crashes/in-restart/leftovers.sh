ip -4 route add unreachable default table 51820 metric 4000000002
ip -4 route add unreachable 192.0.2.0/24 metric 4000000002
ip -4 rule add priority 32764 from all lookup main suppress_prefixlength 0
ip -4 rule add priority 32765 not from all fwmark 0xca6c lookup 51820
ip -6 route add unreachable default dev lo table 51820 metric 4000000002 pref medium
ip -6 route add unreachable 2001:db8:9::/64 dev lo metric 4000000002 pref medium
ip -6 rule add priority 32764 from all lookup main suppress_prefixlength 0
ip -6 rule add priority 32765 not from all fwmark 0xca6c lookup 51820
sysctl -qw net.ipv4.conf.all.src_valid_mark=1
nft -f - <<'RULESET'

RULESET
