#!/usr/bin/env bash
# Compiles the XDP program, whose object is checked in. With --check, only tells whether that is up to date.
set -euo pipefail
cd "$(dirname "$0")/../crates/ports/src/xdp"

hash=$(sha256sum <steer.c | cut -d' ' -f1)
object=steer.o
if [[ ${1:-} == --check ]]; then
  if ! grep -q "$hash" steer.o; then
    echo "steer.o is older than steer.c; run scripts/build-xdp.sh" >&2
    exit 1
  fi
  object=/dev/null
fi
clang -target bpfel -mcpu=v2 -O2 -Wall -Wextra -Wconversion -Wshadow -Werror -ffreestanding -fno-ident \
  -isystem "/usr/include/$(uname -m)-linux-gnu" -DSOURCE_HASH="\"$hash\"" -c steer.c -o "$object"
