#!/bin/sh
# Process 1 of a node, in namespaces of its own. It gives the node its own files, and becomes its systemd.
set -e
node=$1 root=/run/root
hostname "$node"
mkdir -p $root
mount -t tmpfs -o mode=755 root $root
cd $root
mkdir -p usr opt home out dev proc sys run var root
mkdir -m 1777 tmp
cp -a /etc /bin /sbin /lib /lib64 .
echo "$node" > etc/hostname
for shared in usr opt home out; do mount --rbind /$shared $shared; done
mount --bind "/disks/$node" var
mkdir -p var/log var/lib var/spool var/tmp ".$SLURM_ROOT"
mount --bind /opt/slurm ".$SLURM_ROOT"
ln -sfn /run var/run
mount -t tmpfs -o mode=755 run run
mount -t tmpfs -o mode=755 dev dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir dev/shm dev/pts
mount -t tmpfs shm dev/shm
mount -t proc proc proc
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
cat /proc/sys/kernel/random/uuid > run/boot_id
mount --bind run/boot_id proc/sys/kernel/random/boot_id
mount --move . /
exec chroot . env -i container=soak /lib/systemd/systemd --unit=node.target
