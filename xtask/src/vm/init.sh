#!/bin/busybox sh
# The guest's first process. It makes the host's files its root, under an overlay that takes the writes.
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done
nine=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $nine,ro,cache=loose host /host
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/spare
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/spare root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mkdir -p /root/dev/shm /root/job
mount -t tmpfs shm /root/dev/shm
ln -s /proc/self/fd /root/dev/fd
mount -t 9p -o $nine job /root/job
if [ -s /root/job/rw ]; then mount -t 9p -o $nine rw "/root$(cat /root/job/rw)"; fi
exec switch_root /root /bin/bash /job/boot
