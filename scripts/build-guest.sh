#!/usr/bin/env bash
# Makes FOLDER/kernel and FOLDER/initramfs: a QEMU guest with the WireGuard of Debian's kernel.
# The packages are only unpacked, so this machine keeps its own kernel and busybox.
set -euo pipefail
init=$(realpath "$(dirname "$0")/guest-init.sh")
folder=$(realpath -m "${1:?Usage: build-guest.sh FOLDER}")
PATH=$PATH:/usr/sbin:/sbin

image=$(apt-cache depends linux-image-cloud-amd64 2>/dev/null | awk '/Depends: linux-image/ && !seen++ { print $2 }') || true
if [[ -z $image || $(uname -m) != x86_64 ]]; then
  echo "$0: the guest needs Debian's packages, on x86-64" >&2
  exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# So that apt can download as its own user.
chmod 755 .
mkdir -m 777 packages
(cd packages && apt-get download -qq "$image" busybox-static)
for package in packages/*.deb; do dpkg-deb --extract "$package" unpacked; done
# Newer releases keep these under /usr.
for name in bin lib; do [[ -e unpacked/$name ]] || ln -s "usr/$name" "unpacked/$name"; done

mkdir -p root/{bin,dev,modules,proc,sys}
cp unpacked/bin/busybox "$(command -v wg)" root/bin
ldd root/bin/wg | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory root
install "$init" root/init

release=$(ls unpacked/lib/modules)
depmod --basedir unpacked "$release"
# Numbered in the order that they must be loaded in.
modprobe --dirname unpacked --set-version "$release" --config /dev/null --show-depends --all virtio_pci virtio_net wireguard |
  awk '$1 == "insmod" && !seen[$2]++ { print 100 + NR, $2 }' |
  while read -r number module; do
    xz --decompress --force --stdout "$module" >"root/modules/$number-$(basename "$module" .xz)"
  done

(cd root && find . | cpio --quiet --create --format newc --owner 0:0) >initramfs
mkdir -p "$folder"
cp "unpacked/boot/vmlinuz-$release" "$folder/kernel"
mv initramfs "$folder/initramfs"
