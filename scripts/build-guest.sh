#!/usr/bin/env bash
# Makes FOLDER/kernel and FOLDER/initramfs: a QEMU guest with the kernel of Debian's meta-package PACKAGE, its
# WireGuard and IPsec, and drivers for NICs.
# The packages are only unpacked, so this machine keeps its own kernel and busybox.
set -euo pipefail
scripts=$(realpath "$(dirname "$0")")
folder=$(realpath -m "${1:?Usage: build-guest.sh FOLDER PACKAGE}")
package=${2:?Usage: build-guest.sh FOLDER PACKAGE}
PATH=$PATH:/usr/sbin:/sbin

image=$(apt-cache depends "$package" 2>/dev/null | awk '/Depends: linux-image/ && !seen++ { print $2 }') || true
if [[ -z $image || $(uname -m) != x86_64 ]]; then
  echo "$0: the guest needs Debian's package $package, on x86-64" >&2
  exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# apt downloads as its own user, which must be able to reach the folder.
chmod 755 .
mkdir -m 777 packages
(cd packages && apt-get download -qq "$image" busybox-static)
for file in packages/*.deb; do dpkg-deb --extract "$file" unpacked; done
# Newer Debian releases keep bin and lib under /usr.
for name in bin lib; do [[ -e unpacked/$name ]] || ln -s "usr/$name" "unpacked/$name"; done

umask 022
mkdir -p root/{bin,dev,proc,sys,tmp,var/run}
cp unpacked/bin/busybox root/bin
install "$scripts/guest-init.sh" root/init
# Busybox's modprobe ignores VFIO's soft dependencies, and its shell prefers its own applets. So we replace both,
# and its ip, which knows no bond.
for name in bash ethtool ip modprobe wg; do
  program=$(command -v "$name")
  "$scripts/copy-programs.sh" root "$program"
  [[ $program == /bin/* ]] || ln -s "$program" root/bin
done

release=$(ls unpacked/lib/modules)
depmod --basedir unpacked "$release"
modprobe --dirname unpacked --set-version "$release" --config /dev/null --show-depends --all \
  virtio_pci virtio_net e1000 e1000e vmxnet3 tun wireguard vfio-pci vfio_iommu_type1 uio_pci_generic \
  bonding 8021q bridge veth \
  xfrm_user xfrm_interface esp4 esp6 authenc authencesn cbc ctr gcm ghash-generic chacha20poly1305 chacha_generic \
  poly1305_generic seqiv echainiv drbg sha512_generic |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
  while read -r module; do install -D -m 644 "$module" "root/${module#*unpacked/}"; done
cp "unpacked/lib/modules/$release"/modules.{builtin*,order} "root/lib/modules/$release"
depmod --basedir root "$release"

(cd root && find . | cpio --quiet --create --format newc --owner 0:0) >initramfs
mkdir -p "$folder"
cp "unpacked/boot/vmlinuz-$release" "$folder/kernel"
mv initramfs "$folder/initramfs"
