#!/usr/bin/env bash
# Cross-builds the workspace for aarch64, and tests the cipher and the protocol crates under qemu-user.
# The feature `dpdk` is left out, because it needs DPDK's libraries for arm64.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:$HOME/.cargo/bin

scripts/install.sh arm

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# The Neoverse N1 is the core of the oldest common Arm servers, so an instruction that they lack fails here too.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
readonly FLAGS=(--locked --target aarch64-unknown-linux-gnu)

cargo clippy "${FLAGS[@]}" --workspace --all-targets -- -D warnings
# Clippy neither assembles nor links.
cargo build "${FLAGS[@]}" --workspace

# Under emulation each of these tests takes minutes, and so do proptest's usual 256 cases.
readonly SKIPS=(
  --skip=endurance::
  --skip=keeps_the_order_across_a_rekey
  --skip=workers_that_share_a_session_repeat_no_nonce
  --skip=nothing_panics_and_every_frame_comes_back
  --skip=both_paths_agree_on_every_packet
)
export PROPTEST_CASES=${PROPTEST_CASES:-32}

log=$(mktemp)
trap 'rm -f "$log"' EXIT
# The cipher's tests try every kernel. The variable makes the other crates' tests use NEON, which is not the default.
LANEGATE_CIPHER=neon cargo test "${FLAGS[@]}" --no-fail-fast \
  --package=lanegate-{aead,packet,router,wireguard,engine} -- "${SKIPS[@]}" 2>&1 | tee "$log"

if ! grep -q 'kernels tested: .*"neon"' "$log"; then
  echo "$0: the NEON kernel was not tested" >&2
  exit 1
fi
echo "The tests pass on aarch64, with the NEON kernel."
