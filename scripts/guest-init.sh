#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process. It runs /job, which a test appends to the initramfs, and powers off when that ends.
/bin/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
# A module for instructions that the CPU lacks may refuse to load.
for module in /modules/*; do insmod "$module"; done
# WireGuard ignores handshakes until the random generator is ready, and this waits for that.
head -c 1 /dev/random >/dev/null
sh -e /job
poweroff -f
