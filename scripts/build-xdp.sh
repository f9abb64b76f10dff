#!/usr/bin/env bash
# Compiles the XDP program steer.c to steer.o, which is checked in so that building Lanegate needs no clang.
# With --check, changes nothing, and fails unless steer.o is byte for byte what steer.c compiles to.
set -euo pipefail
cd "$(dirname "$0")/../crates/ports/src/xdp"

# Each version of clang emits different code, so only this one may write or judge steer.o. install.sh installs it.
readonly CLANG=clang-14

# compile COMPILER OBJECT
compile() {
  "$1" -target bpfel -mcpu=v2 -O2 -Wall -Wextra -Wconversion -Wshadow -Werror -ffreestanding -fno-ident \
    -isystem "/usr/include/$(uname -m)-linux-gnu" -c steer.c -o "$2"
}

fail() {
  echo "$*" >&2
  exit 1
}

case ${1:-} in
  '')
    command -v $CLANG >/dev/null || fail "steer.o must be compiled by $CLANG, which is not installed. Debian 12 has it."
    compile $CLANG steer.o
    ;;
  --check)
    if ! command -v $CLANG >/dev/null; then
      [[ -z ${CI:-} ]] || fail "CANNOT RUN: $CLANG is not installed, and CI must compare steer.o with steer.c."
      echo "NOT RUN: $CLANG is not installed, so steer.o was NOT compared with steer.c. Debian 12 has it." >&2
      # Any version can still give its warnings.
      compile clang /dev/null
      exit
    fi
    fresh=$(mktemp)
    trap 'rm -f "$fresh"' EXIT
    compile $CLANG "$fresh"
    cmp --quiet "$fresh" steer.o || fail "steer.o is not what steer.c compiles to; run scripts/build-xdp.sh"
    ;;
  *) fail "usage: scripts/build-xdp.sh [--check]" ;;
esac
