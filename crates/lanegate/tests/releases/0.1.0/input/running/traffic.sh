# Gives the running gateway wg0 something of each kind to report and to save.
# The caller defines `on HOST COMMAND...`, and `await COMMAND...`, which repeats a command until it succeeds.
send() { on "$1" bash -c "cat >/dev/udp/$2/$3"; }
has_dropped() { on gateway lanegate status wg0 --json | grep "\"$1\":[1-9]"; }
has_endpoint() { on gateway wg show wg0 endpoints | grep -F "$1"; }

for peer in wg1 wg2 wg3; do on remote lanegate up $peer.conf; done
on remote ping -n -c 1 -w 30 192.0.2.1
echo "to paris" | send gateway 192.0.2.3 9
echo "to rome" | send gateway 192.0.2.4 9
for peer in berlin paris rome; do await on gateway lanegate status wg0 --peer $peer; done

on remote wg set wg2 listen-port 51999 peer vLC6OSMaXpa0NIRce6qZzcSo9QR+ih7zF8Fq2EPbxC0= persistent-keepalive 600
await has_endpoint '[2001:db8::2]:51999'

echo "to oslo" | send gateway 192.0.2.5 9
echo "against the policy" | send remote 192.0.2.1 7
# As long as an initiation, and of its type.
printf '\1\0\0\0%0144d' 0 | send remote 198.51.100.1 51820
for reason in no_endpoint denied bad_mac1; do await has_dropped $reason; done
