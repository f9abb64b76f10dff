# Joins the empty hosts `gateway` and `remote`. The caller defines `on HOST COMMAND...`.
# A journal names links by their index, so that of eth0 is fixed.
on gateway ip link add eth0 index 20 up type veth peer name eth1 index 21
on gateway ip link set eth1 netns "$(on remote ip netns identify)"
on remote ip link set eth1 up
on gateway ip address add 198.51.100.1/24 dev eth0
on gateway ip address add 2001:db8::1/64 dev eth0 nodad
on remote ip address add 198.51.100.2/24 dev eth1
on remote ip address add 2001:db8::2/64 dev eth1 nodad
on gateway ip route add default via 198.51.100.2
on gateway ip route add default via 2001:db8::2
# A new namespace may inherit the machine's values.
on gateway sysctl -qw net.ipv4.ip_forward=0 net.ipv4.conf.all.src_valid_mark=0
