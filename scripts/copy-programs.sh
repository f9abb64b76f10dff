#!/usr/bin/env bash
# Copies programs and shared libraries under ROOT, at the paths that they have here, with all that they link to.
set -euo pipefail
root=${1:?Usage: copy-programs.sh ROOT FILE...}
shift

{
  printf '%s\n' "$@"
  ldd "$@" | grep -oP '^\s.*?\K/\S+(?= \(0x)'
} | sort -u | while read -r file; do
  # Symbolic links stay symbolic, because a library that is loaded from two copies runs its constructors twice.
  real=$(realpath "$file")
  install -D "$real" "$root$real"
  [[ $root$file -ef $root$real ]] || { mkdir -p "$root$(dirname "$file")" && ln -sf "$real" "$root$file"; }
done
