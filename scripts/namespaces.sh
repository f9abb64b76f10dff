# shellcheck shell=bash
# Functions for scripts that build an isolated network of namespaces. All of it is removed when the script exits.

PATH=$PWD/target/release:$PWD/target/tools/bin:$PATH
# Control sockets are shared by all namespaces, so link names start with this prefix, as namespace names do.
readonly PREFIX=lg$$
WORK=$(mktemp -d)
readonly WORK
export LANEGATE_STATE_DIRECTORY=$WORK/state
namespaces=()

new_host() {
  ip netns add "$PREFIX$1"
  namespaces+=("$PREFIX$1")
  on "$1" ip link set lo up
}

on() {
  ip netns exec "$PREFIX$1" "${@:2}"
}

# connect HOST LINK OTHER_HOST OTHER_LINK: joins two hosts with a veth pair.
connect() {
  on "$1" ip link add "$2" up type veth peer name "$4" netns "$PREFIX$3"
  on "$3" ip link set "$4" up
}

# Tries a command for up to ten seconds.
await() {
  local tries
  for ((tries = 0; tries < 200; tries++)); do
    "$@" >/dev/null 2>&1 && return
    sleep 0.05
  done
  echo "Gave up waiting for: $*" >&2
  return 1
}

is_listening() {
  [[ -n $(on "$1" ss -Hltn "sport = 5201") ]]
}

# iperf HOST SERVER_HOST ARGUMENTS...
iperf() {
  on "$2" timeout 60 iperf3 --server --one-off >/dev/null 2>&1 &
  local server=$!
  await is_listening "$2"
  on "$1" timeout 60 iperf3 "${@:3}"
  wait "$server"
}

is_empty() {
  [[ -z $(ip netns pids "$1") ]]
}

# Ends every process in the namespaces, which is safe because only this script has started any there.
remove_hosts() {
  local namespace
  for namespace in "${namespaces[@]}"; do
    ip netns pids "$namespace" | xargs -r kill 2>/dev/null || true
    await is_empty "$namespace" || ip netns pids "$namespace" | xargs -r kill -KILL
    ip netns delete "$namespace"
  done
  namespaces=()
  rm -f "/var/run/wireguard/$PREFIX"[a-z]*
}

trap 'remove_hosts; rm -rf "$WORK"' EXIT
trap 'exit 1' INT TERM
