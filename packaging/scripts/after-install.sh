/usr/lib/slurmrecover/bin/slurmrecover install

# Only what runs is restarted, and nothing while an image is built. Keepers have scopes of their own, and go on.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    if /usr/lib/slurmrecover/bin/slurmrecover config check >/dev/null; then
        systemctl try-restart slurmrecover.service || true
    else
        echo "The daemon was not restarted. Fix the config, and run: systemctl restart slurmrecover" >&2
    fi
    systemctl try-restart slurmrecover-fleet.service 2>/dev/null || true
fi
