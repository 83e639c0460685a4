"""The sandbox's ssh, for its owner alone: as a script it is the client, and `Server` starts the command on its node."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

_MAX_COMMAND = 1 << 17
_FAILED = 255
_WITH_A_VALUE = ("-o", "-l", "-i", "-p", "-F")
Start = Callable[[str, list[int], Callable[[int], None]], object]


class Server:
    def __init__(self, path: Path, is_up: Callable[[], bool], start: Start) -> None:
        self._listener, self._is_up, self._start = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), is_up, start
        self._listener.bind(str(path))
        path.chmod(0o600)
        self._listener.listen(256)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        client = self._listener.accept()[0]
        asyncio.get_running_loop().add_reader(client, self._log_in, client)

    def _log_in(self, client: socket.socket) -> None:
        def on_end(status: int) -> None:
            with client, contextlib.suppress(OSError):
                client.send(bytes([os.WEXITSTATUS(status)]) if os.WIFEXITED(status) else b"")

        asyncio.get_running_loop().remove_reader(client)
        command, streams, _, _ = socket.recv_fds(client, _MAX_COMMAND, 3)
        self._start(os.fsdecode(command), streams, on_end) if streams and self._is_up() else client.close()
        for each in streams:
            os.close(each)


def _main(folder: str, *words: str) -> int:
    while words and words[0].startswith("-"):
        words = words[1 + (words[0] in _WITH_A_VALUE) :]
    if len(words) < 2:
        print("usage: ssh NODE COMMAND", file=sys.stderr)
        return _FAILED
    node = words[0].rpartition("@")[2]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.connect(f"{folder}/{node.replace('/', '')}/ssh.sock")
            socket.send_fds(server, [os.fsencode(" ".join(words[1:]))], [0, 1, 2])
            if status := server.recv(1):
                return status[0]
            problem = f"ssh: connect to host {node} port 22: No route to host"
        except PermissionError:
            problem = f"{node}: Permission denied (publickey)."
        except OSError:
            problem = f"ssh: Could not resolve hostname {node}: Name or service not known"
    print(problem, file=sys.stderr)
    return _FAILED


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
