#!/usr/bin/env bash
# Installs, runs, upgrades and removes the Debian package under a separate systemd. That runs in a container
# without network access, on a temporary overlay of this machine's root file system. Needs root.
set -Eeuo pipefail
cd "$(dirname "$0")/.."

if [[ ${1:-} != --inside ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  mkdir "$work/test" "$work/layer"
  cp "$(scripts/build-deb.sh 0~old)" "$work/test/old.deb"
  rm target/lanegate_0~old_*.deb
  cp "$(scripts/build-deb.sh)" "$work/test/new.deb"
  cp "$0" "$work/test/run"
  cat >"$work/test/test.service" <<-EOF
	[Unit]
	SuccessAction=exit
	FailureAction=exit
	[Service]
	Type=oneshot
	TimeoutStartSec=120
	ExecStart=/mnt/run --inside
	StandardOutput=append:/mnt/log
	EOF
  # The inner shell expands its own arguments.
  # shellcheck disable=SC2016
  unshare --mount bash -ec '
    mount -t tmpfs layer "$1/layer" && cd "$1/layer" && mkdir upper work root
    mount -t overlay layer -o lowerdir=/,upperdir=upper,workdir=work root
    rm -rf root/etc/systemd/system/* root/etc/wireguard/* root/etc/fstab
    cp "$1/test/test.service" root/etc/systemd/system
    systemd-nspawn --quiet --directory root --boot --private-network --register=no --keep-unit --console=passive \
      --link-journal=no --capability=CAP_BPF,CAP_PERFMON,CAP_IPC_LOCK --system-call-filter=bpf \
      --bind "$1/test:/mnt" -- systemd.unit=test.service >/dev/null
  ' - "$work" || true
  cat "$work/test/log"
  grep -qx 'The package works.' "$work/test/log"
  exit
fi

trap 'echo "Line $LINENO fails: $BASH_COMMAND"; journalctl --no-pager -n 20 -u "lanegate@*"' ERR
readonly UNIT=lanegate@wg0

reaches_peer() {
  ping -q -c 1 -i 0.2 -w 10 10.9.0.2 >/dev/null
}

main_pid() {
  systemctl show --value -p MainPID $UNIT
}

dpkg -i /mnt/old.deb
systemd-analyze verify $UNIT.service
systemd-analyze security $UNIT.service | tail -1
# A minimal system may tell dpkg to skip man pages, so look for them in the package.
for page in man8/lanegate{,-status,-peer-add}.8 man5/lanegate.conf.5; do
  dpkg --contents /mnt/new.deb | grep -c "/usr/share/man/$page.gz" >/dev/null
done
bash -c '. /usr/share/bash-completion/completions/lanegate; complete -p lanegate'

# DPDK does not start without this folder, which the container's copy of /sys leaves out.
if [[ $(stat -f -c %T /sys) == tmpfs ]]; then
  mount -o remount,bind,rw /sys && mkdir -p /sys/module
fi

ip netns add far
ip link add wan up type veth peer name eth0 netns far
ip address add 198.51.100.1/24 dev wan
ip -n far address add 198.51.100.2/24 dev eth0
ip -n far link set eth0 up
umask 077
ours=$(wg genkey) theirs=$(wg genkey)
mkdir -p /etc/wireguard
printf '%s\n' '[Interface]' "PrivateKey = $theirs" 'ListenPort = 51820' 'Address = 10.9.0.2/24' '[Peer]' \
  "PublicKey = $(wg pubkey <<<"$ours")" 'AllowedIPs = 10.9.0.1' >/etc/wireguard/far.conf
printf '%s\n' '[Interface]' "PrivateKey = $ours" 'Address = 10.9.0.1/24' 'PostUp = nft create table inet by_hand' \
  'PostDown = nft delete table inet by_hand' 'HostFirewall = bypass' 'AuditLog = /var/log/lanegate/wg0.jsonl' \
  '[Peer]' "PublicKey = $(wg pubkey <<<"$theirs")" 'AllowedIPs = 10.9.0.2' \
  'Endpoint = 198.51.100.2:51820' >/etc/wireguard/wg0.conf
nsenter --net=/run/netns/far lanegate up far

echo 'It starts, gives up root and reloads'
systemctl start $UNIT
lanegate status wg0 >/dev/null
reaches_peer
pid=$(main_pid)
[[ $(ps -o user= --ppid "$pid") == lanegate ]]
[[ $(systemctl show --value -p Conflicts $UNIT) == *wg-quick@wg0.service* ]]
lanegate peer add wg0 phone --endpoint 198.51.100.1:51820 >/dev/null 2>&1
systemctl reload $UNIT

echo 'An upgrade restarts nothing, and the new command controls the old gateway'
packets=$(pgrep -P "$pid")
dpkg -i /mnt/new.deb
[[ $(main_pid) == "$pid" && $(pgrep -P "$pid") == "$packets" && $(readlink "/proc/$pid/exe") == *deleted* ]]
[[ $(lanegate status wg0 --json) == *'"name":"phone"'* ]]

echo 'The command upgrade hands over to the new program, and systemd goes on knowing the gateway'
upgrade() {
  local before
  before=$(wg show wg0 latest-handshakes)
  lanegate upgrade wg0
  reaches_peer
  [[ $(main_pid) == "$pid" && $(wg show wg0 latest-handshakes) == "$before" ]]
  # The shim, the supervisor and the packet process.
  [[ $(ps -C lanegate -o unit=,exe= | sed -n "/^$UNIT/p" | uniq -c | xargs) == "3 $UNIT.service /usr/bin/lanegate" ]]
}
upgrade
systemctl reload $UNIT
for ports in '[Port]\nDriver = xdp\nDevice = wan' \
  '[Port]\nDriver = dpdk\nDevice = net_af_packet0,iface=wan\nAddress = 198.51.100.3/24'; do
  nsenter --net=/run/netns/far ethtool -K eth0 tx off >/dev/null
  sed -i -e '/^\[Port\]/,$d' /etc/wireguard/wg0.conf
  echo -e "$ports" >>/etc/wireguard/wg0.conf
  lanegate restart wg0
  [[ $(main_pid) == "$pid" && $(readlink "/proc/$pid/exe") == /usr/bin/lanegate ]]
  reaches_peer
  upgrade
done

echo 'systemd starts it again after a crash'
kill -KILL "$(pgrep -P "$(pgrep -P "$pid")")"
until [[ $(main_pid) != "$pid" ]] && systemctl -q is-active $UNIT; do sleep 0.1; done
reaches_peer
test -s /var/lib/lanegate/wg0.json

echo 'The unit lets it write the audit log'
for record in '"event":"peer_added","peer":"phone".*"user":"root"' '"event":"upgrade"' '"event":"connect"'; do
  grep -q "$record" /var/log/lanegate/wg0.jsonl
done
test -s /etc/logrotate.d/lanegate -a -s /usr/share/lanegate/alerts.yml -a -s /usr/share/lanegate/dashboard.json

echo 'Removing the package stops it and undoes all'
lanegate down far
lanegate upgrade wg0
dpkg --purge lanegate
[[ -z $(ip route show root 10.9.0.0/24)$(nft list ruleset) && ! -e /var/lib/lanegate && -e /etc/wireguard/wg0.conf ]]
echo 'The package works.'
