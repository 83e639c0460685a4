# What the packages' install scripts would have done, and the simulated GPUs' files.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
printf '%s\n' root:x:0:0::/root:/bin/sh messagebus:x:100:100::/:/bin/false ada:x:1000:1000::/home/ada:/bin/sh >/etc/passwd
printf '%s\n' root:x:0: messagebus:x:100: ada:x:1000: >/etc/group
echo n1 >/etc/hostname
printf '127.0.0.1 localhost\n127.0.1.1 n1\n' >/etc/hosts
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
install -d -o ada -g ada -m 700 /home/ada
install -m 600 /usr/bin/true /etc/munge.key
ln -s /usr/local/lib/libnvidia-ml.so.1 /usr/lib/
for server in /usr/sbin/slurm*-wlm; do [ -e "$server" ] && ln -sf "$server" "${server%-wlm}"; done
for card in 2 3; do ln -s /dev/null /etc/nvidia$card; done
cat >/usr/local/bin/nvidia-smi <<'END'
#!/bin/sh
exec python3 -IS /opt/simulator/lib/python3*/site-packages/slurmrecover/sandbox/simulated/ask_driver.py smi "$@"
END
chmod +x /usr/local/bin/nvidia-smi
for idle in udevd udev-trigger modules-load sysusers hwdb-update binfmt journal-catalog-update; do
    ln -s /dev/null /etc/systemd/system/systemd-$idle.service
done
ln -s /dev/null /etc/systemd/system/ldconfig.service
exec /lib/systemd/systemd --unit=guest.target
