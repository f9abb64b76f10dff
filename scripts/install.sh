#!/usr/bin/env bash
# Installs what is missing for the given purposes.
# System packages come from apt; everything else goes to target/tools.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly WIREGUARD_GO=v0.0.0-20261024220952-b3bc704ef0ee
readonly BORINGTUN=0.7.1
readonly GOTATUN=0.10.2
readonly CARGO_FUZZ=0.13.1
readonly RUST=1.95
readonly GO=go1.26.8
readonly TOOLS=$PWD/target/tools
PATH=$PATH:$HOME/.cargo/bin:/usr/local/go/bin:/usr/sbin:/sbin

packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt here. If a later step fails, install the equivalents of: $*" >&2
    return
  fi
  local missing=() package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}"
  scripts/as-root.sh apt-get update -qq
  scripts/as-root.sh env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

rust() {
  local version
  version=$(rustc --version 2>/dev/null | cut -d' ' -f2) || true
  [[ $(printf '%s\n' "$RUST" "$version" | sort -V | head -1) == "$RUST" ]] && return
  if command -v rustup >/dev/null; then
    rustup toolchain install --profile minimal "$RUST"
    rustup override set "$RUST"
  else
    echo "Installing Rust $RUST with rustup"
    packages curl ca-certificates
    curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain "$RUST"
  fi
}

# Go 1.21 and later fetch a newer toolchain by themselves. An older one gets it from the same module proxy.
go_program() {
  command -v go >/dev/null || packages golang-go ca-certificates >&2
  if [[ -n $(go env GOTOOLCHAIN) ]]; then
    command -v go
    return
  fi
  local toolchain
  toolchain=golang.org/toolchain@v0.0.1-$GO.linux-$(go env GOARCH)
  (cd / && GOFLAGS=-modcacherw GOMODCACHE=$TOOLS/go go mod download "$toolchain")
  chmod -R u+x "$TOOLS/go/$toolchain/bin" "$TOOLS/go/$toolchain/pkg/tool"
  echo "$TOOLS/go/$toolchain/bin/go"
}

wireguard_go() {
  [[ -x $TOOLS/wireguard-go-$WIREGUARD_GO/wireguard ]] && return
  echo "Installing wireguard-go $WIREGUARD_GO"
  local go
  go=$(go_program)
  GOTOOLCHAIN=auto GOBIN=$TOOLS/wireguard-go-$WIREGUARD_GO "$go" install "golang.zx2c4.com/wireguard@$WIREGUARD_GO"
  mkdir -p "$TOOLS/bin"
  ln -sf "../wireguard-go-$WIREGUARD_GO/wireguard" "$TOOLS/bin/wireguard-go"
}

# Unpacks a package into TOOLS/PACKAGE, and links its programs into TOOLS/bin: unpack PACKAGE PROGRAM...
# Installing it would start its daemon as a service of this machine.
unpack() {
  local package=$1 program
  shift
  [[ -x $TOOLS/bin/${1##*/} ]] && return
  command -v apt-get >/dev/null || return 0
  echo "Unpacking $package"
  mkdir -p "$TOOLS/$package" "$TOOLS/bin"
  apt-cache show "$package" >/dev/null 2>&1 || scripts/as-root.sh apt-get update -qq
  (cd "$TOOLS/$package" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb . && rm ./*.deb)
  for program in "$@"; do
    ln -sf "../$package/$program" "$TOOLS/bin/${program##*/}"
  done
}

strongswan() {
  packages strongswan-swanctl strongswan-libcharon libcharon-extra-plugins libstrongswan-{standard,extra}-plugins
  [[ -x /usr/lib/ipsec/charon ]] || unpack strongswan-charon usr/lib/ipsec/charon
}

bird() {
  packages libssh-gcrypt-4 libreadline8
  unpack bird2 usr/sbin/bird usr/sbin/birdc
}

frr() {
  packages libc-ares2 libjson-c5 libreadline8 libyang2
  unpack frr usr/lib/frr/zebra usr/lib/frr/bgpd usr/lib/frr/bfdd usr/bin/vtysh
}

rival_ciphers() {
  packages libsodium23
  [[ $(uname -m) != x86_64 ]] || packages libipsec-mb1
}

# Makes a guest in TOOLS/FOLDER with the kernel of a meta-package. Debian's cloud kernels lack Intel's NIC drivers.
guest() {
  packages qemu-system-x86 wireguard-tools ethtool iproute2 cpio kmod xz-utils
  local built=$TOOLS/$1/initramfs
  [[ $built -nt scripts/guest-init.sh && $built -nt scripts/build-guest.sh && $built -nt scripts/copy-programs.sh ]] && return
  echo "Building a guest with $2"
  scripts/as-root.sh apt-get update -qq
  scripts/build-guest.sh "$TOOLS/$1" "$2"
}

# Builds `lanegate` of each recorded release from this repository's history, as bin/lanegate-VERSION.
releases() {
  local folder version commit built
  for folder in crates/lanegate/tests/releases/*/; do
    version=$(basename "$folder")
    commit=$(<"$folder/commit")
    [[ -x $TOOLS/bin/lanegate-$version ]] && continue
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
      echo "$0: release $version is commit $commit, which is not in this copy's git history." >&2
      echo "In a shallow clone, run: git fetch --unshallow" >&2
      exit 1
    fi
    echo "Building release $version"
    built=$TOOLS/lanegate-$version
    mkdir -p "$built" "$TOOLS/bin"
    git archive "$commit" | tar -x -C "$built"
    # The test profile behaves the same, and builds much faster than the optimised one.
    (cd "$built" && cargo build --locked --all-features --package lanegate --target-dir target)
    ln -sf "../lanegate-$version/target/debug/lanegate" "$TOOLS/bin/lanegate-$version"
  done
}

fuzzer() {
  packages build-essential
  rust
  if ! command -v rustup >/dev/null; then
    echo "$0: fuzzing needs a nightly compiler, and so rustup: https://rustup.rs" >&2
    exit 1
  fi
  [[ $(rustup toolchain list) == *nightly-[a-z]* ]] || rustup toolchain install --profile minimal nightly
  [[ -x $TOOLS/bin/cargo-fuzz ]] || cargo install --quiet --locked --root "$TOOLS" "cargo-fuzz@$CARGO_FUZZ"
}

arm() {
  packages build-essential gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
  rust
  cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
  local target=aarch64-unknown-linux-gnu
  [[ -d $(rustc --print target-libdir --target "$target") ]] && return
  if ! command -v rustup >/dev/null; then
    echo "$0: this Rust has no standard library for $target. Install that, or rustup: https://rustup.rs" >&2
    exit 1
  fi
  rustup target add "$target"
}

for purpose in "$@"; do
  case $purpose in
    build)
      packages build-essential pkg-config libdpdk-dev dpdk-dev
      rust
      ;;
    run)
      packages wireguard-tools iproute2 iputils-ping ethtool iperf3
      wireguard_go
      ;;
    test)
      rival_ciphers
      packages traceroute nftables iptables netbase procps util-linux tshark tcpdump keepalived strace
      packages shellcheck cppcheck flake8 jq libpopt0 python3-scapy python3-cryptography
      unpack logrotate usr/sbin/logrotate
      unpack prometheus usr/bin/prometheus usr/bin/promtool
      # build-xdp.sh needs this version. Where the distribution lacks it, that script says what it cannot check.
      command -v clang-14 >/dev/null || packages clang-14 || packages clang
      cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
      cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
      ;;
    routing)
      bird
      frr
      ;;
    ipsec)
      strongswan
      bird
      ;;
    rivals)
      rival_ciphers
      cargo install --quiet --locked --root "$TOOLS" "boringtun-cli@$BORINGTUN" "gotatun-cli@$GOTATUN"
      ;;
    other-tunnels)
      packages nftables util-linux openvpn openssl
      strongswan
      ;;
    releases)
      releases
      ;;
    fuzz)
      fuzzer
      ;;
    arm)
      arm
      ;;
    deb)
      packages dpkg-dev
      ;;
    container)
      packages systemd systemd-container nftables procps dpdk
      ;;
    guest)
      guest guest linux-image-amd64
      ;;
    guest-6.12)
      guest guest-6.12 linux-image-6.12-amd64
      ;;
    *)
      echo "$0: there is no purpose called $purpose" >&2
      exit 2
      ;;
  esac
done
