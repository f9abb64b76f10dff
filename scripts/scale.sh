#!/usr/bin/env bash
# Measures a gateway on the kernel path: idle, and with many peers. Figures are sums over its two processes.
# Usage: scale.sh [PEERS...]. LANEGATE_PROGRAMS is the folder of the programs, if not target/release.
set -euo pipefail
programs=${LANEGATE_PROGRAMS:+$(realpath -e "$LANEGATE_PROGRAMS")}
cd "$(dirname "$0")/.."
source scripts/namespaces.sh
PATH=${programs:+$programs:}$PATH

counts=("$@")
((${#counts[@]} > 0)) || counts=(10000 100000)
readonly IDLE_SECONDS=10
readonly LINK=${PREFIX}g
readonly CONFIG=$WORK/$LINK.conf

fail() {
  echo "$0: $*" >&2
  exit 1
}

for count in "${counts[@]}"; do
  [[ $count =~ ^[1-9][0-9]*$ && $count != 1 ]] || fail "$count is not a number of peers above 1"
done

new_hosts() {
  new_host gateway
  new_host peers
  connect gateway eth0 peers eth0
  on gateway ip address add 198.51.100.1/24 dev eth0
  on peers ip address add 198.51.100.2/24 dev eth0
}

# Prints how many microseconds a command takes.
timed() {
  local start=${EPOCHREALTIME//[^0-9]/}
  "$@" >"$WORK/log" 2>&1 || fail "$* failed: $(<"$WORK/log")"
  echo $((${EPOCHREALTIME//[^0-9]/} - start))
}

processes() {
  ip netns pids "${PREFIX}gateway" | sed 's|^|/proc/|'
}

cpu_nanoseconds() {
  local process
  for process in $(processes); do cat "$process"/task/*/schedstat; done | awk '{ sum += $1 } END { printf "%.0f\n", sum }'
}

# Prints the gateway's resident memory and its peak, in bytes.
memory() {
  sleep 1
  processes | sed 's|$|/status|' | xargs cat |
    awk '/^VmRSS/ { resident += $2 } /^VmHWM/ { peak += $2 } END { printf "%.0f %.0f\n", resident * 1024, peak * 1024 }'
}

# record CASE PEERS COMMAND...: the command's time and the memory after it.
record() {
  local time
  time=$(timed "${@:3}")
  echo "$time $(memory)" >"$WORK/$1.$2"
}

# expect PEERS WHAT PATTERN: `wg show` has that many lines that match. That costs memory, so measure first.
expect() {
  local found
  found=$(on gateway wg show "$LINK" "$2" | grep -cE "$3") || true
  ((found == $1)) || fail "wg show has $2 for $found of $1 peers"
}

measure_loading() {
  lanegate-bench peers config "$1" --preshared-keys >"$CONFIG"
  new_hosts
  record up "$1" on gateway lanegate up "$CONFIG"
  expect "$1" preshared-keys '=.*=$'
  remove_hosts

  grep -v ^Address "$CONFIG" >"$WORK/bare"
  new_hosts
  timed on gateway lanegate "$LINK" >/dev/null
  record setconf "$1" on gateway wg setconf "$LINK" "$WORK/bare"
  expect "$1" preshared-keys '=.*=$'
  remove_hosts
}

# Leaves the gateway running. These peers have no preshared keys; a gateway reserves the memory for them anyway.
measure_connecting() {
  lanegate-bench peers config "$1" >"$CONFIG"
  new_hosts
  timed on gateway lanegate up "$CONFIG" >/dev/null
  record connected "$1" on peers timeout 170 lanegate-bench peers connect "$1" 198.51.100.1:51820
  cat "$WORK/log" >&2
  expect "$1" latest-handshakes '[[:space:]][1-9][0-9]*$'
}

# row TITLE CASE PEERS
row() {
  cat "$WORK/$2.1" "$WORK/$2.$3" | xargs |
    awk -v title="$1" -v peers="$3" \
      '{ printf "%-12s %8d %8.2f %16.0f %12.0f\n", title, peers, $4 / 1e6, ($5 - $2) / (peers - 1), ($6 - $3) / (peers - 1) }'
}

umask 077
measure_loading 1
measure_connecting 1
before=$(cpu_nanoseconds)
((before > 0)) || fail "this kernel does not count CPU time in schedstat"
sleep $IDLE_SECONDS
idle=$(($(cpu_nanoseconds) - before))
remove_hosts

for count in "${counts[@]}"; do
  echo "Measuring $count peers" >&2
  measure_loading "$count"
  measure_connecting "$count"
  remove_hosts
done

awk -v idle=$idle -v seconds=$IDLE_SECONDS \
  '{ printf "Idle with one peer: %.4f%% of a core over %d s, and %.1f MB resident.\n", idle / seconds / 1e7, seconds, $2 / 1e6 }' "$WORK/connected.1"
echo "Memory is for each peer, above that of a gateway with one."
printf '%-12s %8s %8s %16s %12s\n' '' peers seconds 'resident bytes' 'peak bytes'
for count in "${counts[@]}"; do row 'lanegate up' up "$count"; done
for count in "${counts[@]}"; do row 'wg setconf' setconf "$count"; done
for count in "${counts[@]}"; do row 'connecting' connected "$count"; done
