# The guest's process 1. The guest itself is the head node, and holds the others.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t devtmpfs dev /dev
mkdir /out && busybox mount -t hostfs -o /out out /out
ln -s /proc/self/fd /dev/fd
. /etc/soak.env
mkdir -p "$SLURM_ROOT" /run/munge /var/lib/munge /var/lib/slurmctld
mount --bind /opt/slurm "$SLURM_ROOT"
printf '%s\n' root:x:0:0::/root:/bin/sh messagebus:x:100:100::/:/bin/false ada:x:1000:1000::/home/ada:/bin/sh >/etc/passwd
printf '%s\n' root:x:0: messagebus:x:100: ada:x:1000: >/etc/group
hostname head
install -d -o ada -g ada /home/ada
install -m 600 /usr/bin/true /etc/munge.key
ln -s /usr/local/lib/libnvidia-ml.so.1 /usr/lib/
for card in 2 3; do ln -s /dev/null /etc/nvidia$card; done
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
rm -rf /lib/systemd/system/sysinit.target.wants /lib/systemd/system/local-fs.target.wants
/opt/slurmrecover/bin/python -u /opt/soak/run.py $ARGUMENTS >/out/report 2>&1
echo $? >/out/status
exec busybox poweroff -f
