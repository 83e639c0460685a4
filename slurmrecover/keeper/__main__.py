"""Standard input is a socket: a listening one from the daemon, or one rank's own connection."""

import os
import signal
import socket

from slurmrecover.keeper.server import Keeper

os.umask(0)  # files get the mode of the attempt's folder, which the job made under its own umask
channel = socket.socket(fileno=0)
if channel.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
    Keeper().listen(channel)
else:
    # Inside the job, it gets the signals meant for the ranks, and has to outlive them.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    Keeper().serve(channel)
