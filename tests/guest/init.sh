#!/busybox sh
# Builds the guest's root from the shared folders, and starts systemd in it.
set -e
/busybox mkdir -p /bin /proc /new
/busybox --install -s /bin
mount -t proc proc /proc
for module in /*.ko; do insmod "$module"; done
mount -t tmpfs -o mode=755 root /new
cd /new
share() {
    mkdir -p "$2"
    if grep -q hostfs /proc/filesystems; then  # User-Mode Linux
        mount -t hostfs -o "ro,/$1" "$1" "$2"
    else
        mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 "$1" "$2"
    fi
}
share host layers/host
share packages layers/packages
share root layers/root
# The kernel's command line sets opt.
for name in $(echo "$opt" | tr , ' '); do share "$name" "opt/$name"; done
mkdir -p layers/upper layers/work layers/unmerged usr etc dev proc sys run root home var/log var/lib var/spool
mkdir -m 1777 tmp var/tmp
# Debian 12's packages still have files in /bin, /sbin and /lib.
lower=layers/packages/usr:layers/host
[ -d layers/packages/sbin ] && lower=layers/packages/usr:layers/unmerged:layers/host
for name in bin sbin lib; do
    if [ -d layers/packages/$name ]; then mkdir layers/unmerged/$name; fi
done
mount -t overlay -o "lowerdir=$lower,upperdir=layers/upper,workdir=layers/work" usr usr
for name in bin sbin lib; do
    if [ -d layers/packages/$name ]; then
        mkdir -p layers/upper-$name layers/work-$name
        mount -t overlay -o "lowerdir=layers/packages/$name:usr/$name,upperdir=layers/upper-$name,workdir=layers/work-$name" $name usr/$name
    fi
done
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
ln -s /run var/run
cp -r layers/root/etc layers/root/usr .
cp usr/lib/os-release etc/
exec switch_root /new /bin/sh -c '. /usr/local/lib/first-boot.sh'
