#!/bin/busybox sh
# The guest's first process: lays a writable layer over the shared root, and hands over to the probe.
/bin/busybox --install -s /bin
mkdir /lower /layer /new
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose root /lower
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mkdir /extra
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose extra /extra 2>/dev/null
mount -t overlay -o lowerdir=/extra:/lower,upperdir=/layer/upper,workdir=/layer/work root /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/usr/lib/modules
mount -t tmpfs shm /new/dev/shm
mount -t tmpfs run /new/run
mkdir /new/run/netns
mount --bind "/lower$KERNEL/root/lib/modules" /new/usr/lib/modules
until [ -e /new/dev/vport*p1 ]; do sleep 0.05; done
exec 0<>"$(echo /new/dev/vport*p1)" 1>&0
export PATH="$SEARCH" PYTHONDONTWRITEBYTECODE=1
exec /bin/busybox switch_root /new /usr/bin/python3 "$PROBE"
