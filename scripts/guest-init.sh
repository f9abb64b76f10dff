#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process. It runs the scripts that come over the second serial port, each ended by a zero byte.
/bin/busybox --install -s /bin 2>/dev/null
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
# The modules that udev would load. Tests load the others themselves.
/bin/modprobe --all virtio_pci virtio_net e1000 e1000e vmxnet3 tun
# WireGuard ignores handshakes until the random generator is ready, and this read blocks until it is.
head -c 1 /dev/random >/dev/null
exec <>/dev/ttyS1 >&0
stty raw -echo
echo ready
# shellcheck disable=SC3045 # Busybox has -d.
while read -r -d '' script; do
  # The output goes through a file, so that a background process cannot write into a later script's output.
  output=$(mktemp)
  bash -e -o pipefail -c "$script" </dev/null >"$output" 2>&1
  status=$?
  printf '%s\nThe script ended with %s\n' "$(cat "$output")" "$status"
done
poweroff -f
