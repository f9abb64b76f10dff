#!/usr/bin/env bash
# Records what a release's programs print and store, for the tests that hold every later version against it.
#
#   scripts/as-root.sh scripts/record-release.sh COMMIT FOLDER
#
# FOLDER has lanegate and lanegate-bench as `make build` makes them at COMMIT. They run in network namespaces on the
# files in crates/lanegate/tests/releases/VERSION/input, and the results replace VERSION/output. A new release starts
# with a copy of the previous one's input: add its new keys and features there, and record again.
set -euo pipefail

if (($# != 2)); then
  echo "usage: $0 COMMIT FOLDER" >&2
  exit 2
fi
# Private mounts let the recording use the usual names, such as /etc/wireguard/wg0.conf, and leave the machine's alone.
[[ -n ${HAS_PRIVATE_MOUNTS:-} ]] || HAS_PRIVATE_MOUNTS=1 exec unshare --mount "$0" "$@"
programs=$(realpath "$2")
cd "$(dirname "$0")/.."
commit=$(git rev-parse --verify "$1^{commit}")
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /etc/wireguard
source scripts/namespaces.sh
PATH=$WORK/bin:$programs:$PATH

releases=$PWD/crates/lanegate/tests/releases
release=$releases/$(lanegate --version | cut -d' ' -f2)
if [[ ! -d $release ]]; then
  previous=$(printf '%s\n' "$releases"/*/ | sort -V | tail -1)
  mkdir "$release"
  cp -r "$previous/input" "$release"
fi
input=$release/input
output=$WORK/output
mkdir -p "$output"/{running,crashes,files} "$WORK/bin"
cd /etc/wireguard

# Stands in for resolvconf, and notes how to give it the same record again.
cat >"$WORK/bin/resolvconf" <<END
#!/bin/sh
if [ "\$1" = -a ]; then echo "resolvconf \$* <<'RECORD'"; cat; echo RECORD; fi >"$WORK/dns"
END
chmod +x "$WORK/bin/resolvconf"

new_network() {
  remove_hosts
  rm -rf /etc/wireguard/* /run/wireguard "$LANEGATE_STATE_DIRECTORY"
  : >"$WORK/dns"
  new_host gateway
  new_host remote
  # shellcheck source=/dev/null
  source "$input/network.sh"
}

# print_help PROGRAM [COMMAND...]: its help, and that of each command below it.
print_help() {
  local command
  echo "\$ $* --help"
  "$@" --help
  for command in $("$@" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z][a-z-]*\).*/\1/p' | grep -vx help); do
    print_help "$@" "$command"
  done
}

record_command_line() {
  local program command code
  for program in lanegate lanegate-bench; do print_help $program >"$output/$program.help"; done
  new_network
  install -m 600 "$input"/running/wg0.conf .
  while read -ra command; do
    code=0
    on gateway "${command[@]}" </dev/null >/dev/null 2>&1 || code=$?
    echo "$code ${command[*]}"
  done <"$input/commands.txt" >"$output/exit-codes.txt"
}

record_files() {
  local file
  new_network
  install -m 600 "$input"/files/*.conf .
  on gateway lanegate init ./written.conf --address 192.0.2.1/24,2001:db8:9::1/64 --endpoint vpn.example
  on gateway lanegate peer add written.conf berlin --network 203.0.113.0/24 --dns 192.0.2.53 --no-qr >client.conf
  chmod 600 client.conf
  cp written.conf client.conf "$output/files"
  for file in *.conf; do
    lanegate check "$file" >"$output/files/${file%.conf}.check"
    lanegate strip "$file" >"$output/files/${file%.conf}.strip"
  done
}

# ask REQUEST: the control socket's whole reply.
ask() {
  perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new(Peer => "/run/wireguard/wg0.sock") or die "$!\n";
    print $s "$ARGV[0]\n\n"; $s->shutdown(1); print while <$s>' "$1"
}

record_running_gateway() {
  local out=$output/running capture request
  new_network
  install -m 600 "$input"/running/*.conf .
  on gateway lanegate up wg0.conf
  ip netns exec "${PREFIX}gateway" lanegate capture wg0 --write "$out/capture.pcapng" 2>"$WORK/capture.log" &
  capture=$!
  await grep "capturing on" "$WORK/capture.log"
  # shellcheck source=/dev/null
  source "$input/running/traffic.sh"
  kill $capture
  wait $capture

  on gateway lanegate status wg0 --json >"$out/status.json"
  on gateway bash -c 'exec 3<>/dev/tcp/127.0.0.1/9586; printf "GET /metrics HTTP/1.1\r\n\r\n" >&3; cat <&3' |
    sed '1,/^\r$/d' >"$out/metrics.txt"
  sed -n 's/^lanegate_dropped_packets_total{reason="\(.*\)"}.*/\1/p' "$out/metrics.txt" >"$out/drop-reasons.txt"
  for request in get status reload down; do ask $request=1 >"$out/$request.reply"; done
  cp "$LANEGATE_STATE_DIRECTORY/wg0.json" "$out/saved-state.json"
}

# The gateway's addresses, unreachable routes, rules and settings, as commands that would make them.
describe_host() {
  local version
  on gateway ip -oneline address show scope global | awk '{ print "ip address add", $4, "dev", $2 }'
  for version in -4 -6; do
    on gateway ip $version route show table all type unreachable | sed "s/^/ip $version route add /; s/ *$//"
    on gateway ip $version rule | sed -E "s/^([0-9]+):\s*/ip $version rule add priority \1 /"
  done
  on gateway sysctl net.ipv4.{ip_forward,ip_local_reserved_ports,conf.all.src_valid_mark} \
    net.ipv6.conf.{all.forwarding,eth0.accept_ra} | sed 's/^/sysctl -qw /; s/ = /=/'
}

# record_crash FILE: the journal of a gateway that is killed, and a script that puts back what it left on the host.
record_crash() {
  local out
  out=$output/crashes/$(basename "$1" .conf)
  mkdir "$out"
  new_network
  describe_host >"$WORK/before"
  install -m 600 "$1" wg0.conf
  on gateway lanegate up wg0.conf
  if [[ $1 == */in-restart.conf ]]; then
    touch wg0.conf.kill
    on gateway lanegate restart wg0 || true
  else
    ip netns pids "${PREFIX}gateway" | xargs kill -KILL
  fi
  await is_empty "${PREFIX}gateway"
  cp /run/wireguard/wg0.journal "$out/journal.json"
  {
    describe_host | grep -vxFf "$WORK/before"
    printf "nft -f - <<'RULESET'\n%s\nRULESET\n" "$(on gateway nft list ruleset)"
    cat "$WORK/dns"
  } >"$out/leftovers.sh"
}

# The shortest run of each kind. Only the format matters, not the figures.
record_benchmarks() {
  local command number=0
  new_network
  while read -ra command; do
    on gateway lanegate-bench "${command[@]}" --json $((++number)).json </dev/null >/dev/null
  done <"$input/benchmarks.txt"
  lanegate-bench report ./*.json --json "$output/benchmarks.json" >/dev/null
}

record_command_line
record_files
record_running_gateway
for file in "$input"/crashes/*.conf; do record_crash "$file"; done
record_benchmarks

rm -rf "$release/output"
cp -r "$output" "$release"
echo "$commit" >"$release/commit"
chmod -R a+rX "$release"
chown -R --reference="$releases" "$release"
echo "Recorded in $release"
