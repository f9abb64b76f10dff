#!/usr/bin/env bash
# Runs each fuzz target, or those named, for some seconds: fuzz.sh [SECONDS] [TARGET...]
# Corpora carry over from run to run. They and the inputs that fail are kept under target/fuzz.
# SANITIZER=address also checks the unsafe code, at a fraction of the speed.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly WORK=$PWD/target/fuzz
readonly SANITIZER=${SANITIZER:-none}
PATH=$PWD/target/tools/bin:$PATH:$HOME/.cargo/bin

seconds=60
if [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  seconds=$1
  shift
fi

scripts/install.sh fuzz
mapfile -t known < <(cargo +nightly fuzz list)
(($# > 0)) || set -- "${known[@]}"
for target in "$@"; do
  if [[ " ${known[*]} " != *" $target "* ]]; then
    echo "$0: there is no target called $target; there are: ${known[*]}" >&2
    exit 2
  fi
done

# The fuzz targets must use the same versions of the dependencies as the program.
[[ fuzz/Cargo.lock -nt Cargo.lock ]] || cp Cargo.lock fuzz/Cargo.lock

failed=()
for target in "$@"; do
  mkdir -p "$WORK/corpus/$target" "$WORK/failures"
  cargo +nightly fuzz build --release --debug-assertions --sanitizer "$SANITIZER" --codegen-units 16 \
    --target-dir "$WORK/$SANITIZER" "$target"
  program=$WORK/$SANITIZER/$(rustc +nightly --print host-tuple)/release/$target
  log=$WORK/$target.log
  if "$program" -max_total_time="$seconds" -max_len=2048 -len_control=0 -timeout=30 \
    -artifact_prefix="$WORK/failures/$target-" "$WORK/corpus/$target" 2>"$log"; then
    echo "$target: $(grep DONE "$log")"
  else
    grep -v '^#[0-9]' "$log" | tail -40
    echo "$target failed. To repeat it, give that file to $program"
    failed+=("$target")
  fi
done
((${#failed[@]} == 0))
