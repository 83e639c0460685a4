"""Unpacks the large outside programs before CI's tests start, beside the installs, which leave a core idle.

A test would do that by itself, but would then take the processor from tests that wait with a deadline.
"""

import sys

import tools

from slurmrecover.sandbox.programs import RELEASES, find_database, find_programs


def servers():
    """Needs only the standard library, so pip may be at work."""
    find_programs(max(RELEASES))
    find_database()
    tools.promtool("--version", check=True)
    tools.systemd_analyze("--version").check_returncode()


def collector():
    import browser
    import postgres

    with browser.chromium(), postgres.running() as new_database:
        new_database()


{"servers": servers, "collector": collector}[sys.argv[1]]()
