#!/usr/bin/env bash
# Runs the compiler's warnings and cppcheck on our C code, but not on DPDK's headers. Also checks steer.o.
set -euo pipefail
cd "$(dirname "$0")/.."

read -ra flags <<<"$(pkg-config --cflags libdpdk | sed 's/-I/-isystem /g')"
with_dpdk=(crates/ports/src/dpdk/*.c crates/lanegate/tests/namespaces/support/quirky_nic.c)
cc -fsyntax-only -Wall -Wextra -Wconversion -Wshadow -Werror "${flags[@]}" "${with_dpdk[@]}"
scripts/build-xdp.sh --check
cppcheck --quiet --error-exitcode=1 --enable=warning,performance,portability \
  "${with_dpdk[@]}" crates/ports/src/xdp/steer.c
