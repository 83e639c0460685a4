"""Standard input is a socket: a listening one from the daemon, or one rank's own connection."""

import signal
import socket

from slurmrecover.keeper.server import Keeper

channel = socket.socket(fileno=0)
if channel.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
    Keeper().listen(channel)
else:
    # Inside the job, it gets the signals meant for the ranks, and has to outlive them.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    Keeper().serve(channel)
