"""Polls the stop notice, reports it, and exits with 0."""

import os
import time

import slurmrecover

if "SLURM_RESTART_COUNT" in os.environ:
    hit = slurmrecover.last_interruption()
    print(f"restarted; suspect from {hit.suspect_since} until {hit.stopped_at}")
else:
    assert slurmrecover.stop_notice() is None
    print("polling")
    while not (notice := slurmrecover.stop_notice()):
        time.sleep(0.01)
    print(f"notice: {notice.reason}; suspect since {notice.suspect_since}; deadline {notice.deadline}")
