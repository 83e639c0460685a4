# The program is gone by now. Tokens, golden configs and the collector's database are the site's, and stay.
rm -f /etc/slurmrecover/config.yaml /etc/slurmrecover/alerts.yaml /etc/slurmrecover/hook.py
rm -f /var/lib/slurmrecover/journal.sqlite*

if [ -e /etc/slurmrecover/hook ]; then
    echo "Kept /etc/slurmrecover/hook, since a missing hook drains the node. Delete its folder once Slurm no longer runs it."
else
    rm -f /etc/slurmrecover/installed.json
fi
rmdir /etc/slurmrecover /var/lib/slurmrecover 2>/dev/null || true
