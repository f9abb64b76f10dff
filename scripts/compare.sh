#!/usr/bin/env bash
# The kernel path beside other WireGuard programs, with the same program at both ends of a veth pair.
# Usage: compare.sh [ROUNDS [PROGRAM...]]. Programs take turns in each round, and medians are printed.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/namespaces.sh

rounds=${1:-5}
programs=("${@:2}")
((${#programs[@]} > 0)) || programs=(lanegate wireguard-go boringtun-cli gotatun)
readonly SECONDS_EACH=4

median() {
  sort -g | awk '{ all[NR] = $1 } END { print (all[int((NR + 1) / 2)] + all[int(NR / 2) + 1]) / 2 }'
}

# Not by trying `wg`, which removes a socket that is bound but does not listen yet.
has_socket() {
  [[ $(on "$1" ss -Hlx) == *"/$2.sock"* ]]
}

# start PROGRAM HOST OWN_NUMBER OTHER_NUMBER
start() {
  local link=$PREFIX$2 options=()
  [[ $1 == lanegate || $1 == wireguard-go ]] || options=(--disable-drop-privileges)
  on "$2" ip address add "198.51.100.$3/24" dev eth0
  on "$2" "$1" "${options[@]}" --foreground "$link" >/dev/null 2>&1 &
  await has_socket "$2" "$link"
  on "$2" wg set "$link" listen-port 51820 private-key "$WORK/key$3" \
    peer "$(wg pubkey <"$WORK/key$4")" allowed-ips "10.9.0.$4/32" endpoint "198.51.100.$4:51820"
  on "$2" ip address add "10.9.0.$3/24" dev "$link"
  on "$2" ip link set "$link" mtu 1420 up
}

# Of the end that needed more, with all its processes together.
peak_megabytes() {
  local host
  for host in a b; do
    ip netns pids "$PREFIX$host" | sed 's|.*|/proc/&/status|' | xargs cat |
      awk '/^VmHWM/ { sum += $2 } END { print sum * 1024 / 1e6 }'
  done | sort -g | tail -1
}

# start_pair PROGRAM HOST OTHER_HOST
start_pair() {
  new_host "$2"
  new_host "$3"
  cable "$2" eth0 "$3" eth0
  start "$1" "$2" 1 2
  start "$1" "$3" 2 1
  on "$2" ping -q -c 1 -w 20 10.9.0.2 >/dev/null
}

# The time that a CPU needs to wake drifts within seconds, so all programs are up and take short turns.
measure_pings() {
  local at turn
  for at in "${!programs[@]}"; do start_pair "${programs[at]}" "a$at" "b$at"; done
  for ((turn = 0; turn < 6 * rounds; turn++)); do
    for at in "${!programs[@]}"; do
      on "a$at" ping -c 50 -i 0.005 10.9.0.2 | sed -n 's/.*time=\([0-9.]*\).*/\1e3/p' >>"$WORK/${programs[at]}.ping"
    done
  done
  remove_hosts
}

measure_rates() {
  start_pair "$1" a b
  iperf a b --client 10.9.0.2 --time $SECONDS_EACH --json | jq '.end.sum_received.bits_per_second / 1e9' >>"$WORK/$1.tcp"
  iperf a b --client 10.9.0.2 --time $SECONDS_EACH --json --udp --length 64 --bitrate 0 |
    jq '.end.sum_received | .bytes / 64 / .seconds / 1e3' >>"$WORK/$1.udp"
  peak_megabytes >>"$WORK/$1.memory"
  remove_hosts
}

umask 077
for number in 1 2; do wg genkey >"$WORK/key$number"; done
measure_pings
for ((round = 1; round <= rounds; round++)); do
  echo "Round $round of $rounds" >&2
  for program in "${programs[@]}"; do measure_rates "$program"; done
done

printf '%-14s %11s %17s %8s %15s\n' '' 'TCP Gbit/s' '64-byte UDP kpps' 'ping us' 'peak memory MB'
for program in "${programs[@]}"; do
  figures=()
  for figure in tcp udp ping memory; do figures+=("$(median <"$WORK/$program.$figure")"); done
  printf '%-14s %11.2f %17.0f %8.0f %15.1f\n' "$program" "${figures[@]}"
done
