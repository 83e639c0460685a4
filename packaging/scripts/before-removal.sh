# It refuses in the middle of a recovery or a repair, and then the package stays.
/usr/lib/slurmrecover/bin/slurmrecover uninstall

# A collector whose unit names another installation is left alone.
unit=slurmrecover-fleet.service
if [ ! -e /etc/systemd/system/$unit ] || grep -q /usr/lib/slurmrecover/ /etc/systemd/system/$unit; then
    if [ -d /run/systemd/system ]; then
        systemctl stop $unit || true
    fi
    rm -f /etc/systemd/system/multi-user.target.wants/$unit
fi
