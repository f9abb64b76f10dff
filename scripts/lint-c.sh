#!/usr/bin/env bash
# The compiler's warnings and cppcheck, on the C that we wrote. DPDK's own headers are exempt.
set -euo pipefail
cd "$(dirname "$0")/.."

read -ra flags <<<"$(pkg-config --cflags libdpdk | sed 's/-I/-isystem /g')"
cc -fsyntax-only -Wall -Wextra -Wconversion -Wshadow -Werror "${flags[@]}" crates/ports/src/dpdk/shim.c
scripts/build-xdp.sh --check
cppcheck --quiet --error-exitcode=1 --enable=warning,performance,portability crates/ports/src/{dpdk/shim.c,xdp/steer.c}
