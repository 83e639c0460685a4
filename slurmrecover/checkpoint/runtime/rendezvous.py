"""Finds an interface over which the ranks reach each other, and makes their gloo group on it.

Gloo would publish the host name's address, which is often loopback, and then wait for connections that never come.
So the ranks first try plain connections, and agree on the outcome through the job's store, which all can reach.
"""

import contextlib
import datetime
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slurmrecover.checkpoint.runtime import interfaces
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol.ranks import RankId

NEVER = datetime.timedelta(days=7)  # a rank may load or evaluate for hours
FIRST_CONTACT = datetime.timedelta(minutes=5)  # once all ranks have come; PyTorch before 2.8 connects every pair
_SECONDS_TO_CONNECT = 16.0  # TCP's fifth try is at 15 s
_INTERFACE = "GLOO_SOCKET_IFNAME"
FIX = f"set {_INTERFACE} on every rank to an interface that can reach the other nodes"


class Rendezvous:
    """One meeting of all ranks. Making it waits until all have come. `under` gives the store's keys with a prefix."""

    def __init__(self, identity: RankId, neighbours: Sequence[int], master: str, under: Callable[[str], Any]) -> None:
        (self._rank, self._size), self._neighbours, self._master = identity, neighbours, master
        self._unreachable: dict[str, str] = {}  # addresses, and why
        self.store = under(prefix := f"slurmrecover/{self._size}")
        self.store = under(f"{prefix}/meeting-{self._await_all()}")

    @classmethod
    def of_torch(cls, identity: RankId, neighbours: Sequence[int]) -> "Rendezvous":
        store = (dist := sys.modules["torch"].distributed).distributed_c10d._get_default_store()
        master = _host_of(store) or os.environ.get("MASTER_ADDR") or socket.gethostname()
        return cls(identity, neighbours, master, lambda prefix: dist.PrefixStore(prefix, store))

    def _await_all(self) -> int:
        """Returns the meeting's number. Under torchrun, the store may still hold those of ranks that have died."""
        store = self.store
        if self._rank == 0:
            number = int(store.add("latest", 1))
            store.compare_set(f"held-{number - 1}", "", "no")
            store.set(f"open-{number}", "")
            if self._size > 1:
                store.wait([f"full-{number}"], NEVER)
            store.set(f"held-{number}", "yes")
            return number
        number = max(1, int(store.add("latest", 0)))
        while True:
            store.wait([f"open-{number}"], NEVER)
            if (place := store.add(f"count-{number}", 1)) < self._size:
                if place == self._size - 1:
                    store.set(f"full-{number}", "")
                store.wait([f"held-{number}"], NEVER)
                if store.get(f"held-{number}") == b"yes":
                    return number
            number += 1

    def interface(self) -> str:
        """Raises the same error on every rank if they cannot connect."""
        for turn, interface in enumerate(self._candidates()):
            if not (problem := self._try(turn, interface)):
                return interface
        raise CheckpointError(f"{problem}; {FIX}.")

    def new_group(self) -> Any:
        # PyTorch takes these only from the environment, where they must not reach the job's own groups.
        with _environment_defaults({_INTERFACE: self.interface(), "TORCH_GLOO_LAZY_INIT": "1"}):
            group = sys.modules["torch"].distributed.new_group(backend="gloo", timeout=FIRST_CONTACT)
        self._barrier("published")  # or gloo could read the address of a rank from before a restart
        return group

    def _candidates(self) -> Iterator[str]:
        """As many on every rank."""
        given = os.environ.get(_INTERFACE)
        yield (interface := given or interfaces.towards(self._master) or "lo")
        # On the master's own node its name may mean loopback, but the other nodes have by now shown their network.
        if self.store.check(["network"]):
            interface = given or interfaces.towards(self.store.get("network").decode()) or interface
        yield interface
        yield given or interfaces.towards(socket.gethostname()) or interface
        yield given or interfaces.chosen_by_nccl() or interface

    def _try(self, turn: int, interface: str) -> str:
        """What went wrong on any rank, if anything. Either side of a pair may be the one that connects in gloo."""
        store, where = self.store, f"{interface} on {socket.gethostname()}"
        with contextlib.ExitStack() as stack:
            try:
                address, port = stack.enter_context(listen(interface)).getsockname()[:2]
            except OSError as error:
                store.set(f"address-{turn}-{self._rank}", "null")
                problem = f"Rank {self._rank} cannot listen on {where} ({error.strerror or error})"
            else:
                if not ipaddress.ip_address(address).is_loopback:
                    store.compare_set("network", "", address)
                store.set(f"address-{turn}-{self._rank}", json.dumps([address, port, where]))
                problem = next(filter(None, (self._connect(turn, rank) for rank in self._neighbours)), "")
            if problem:
                store.compare_set(f"problem-{turn}", "", problem)
            self._barrier(f"tried-{turn}")
        return str(store.get(f"problem-{turn}").decode()) if store.check([f"problem-{turn}"]) else ""

    def _connect(self, turn: int, rank: int) -> str:
        self.store.wait([key := f"address-{turn}-{rank}"], FIRST_CONTACT)
        if not (published := json.loads(self.store.get(key))):
            return ""  # that rank says why
        address, port, where = published
        if address not in self._unreachable:
            try:
                socket.create_connection((address, port), _SECONDS_TO_CONNECT).close()
                return ""
            except OSError as error:
                self._unreachable[address] = error.strerror or str(error)
        return f"Rank {self._rank} cannot connect to rank {rank} at {address}, {where} ({self._unreachable[address]})"

    def _barrier(self, name: str) -> None:
        if self.store.add(f"{name}-count", 1) == self._size:
            self.store.set(name, "")
        self.store.wait([name], FIRST_CONTACT)


def _host_of(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def listen(interface: str) -> socket.socket:
    """Of a list of interfaces, gloo needs all, and our messages take the first."""
    names, known = interface.split(","), interfaces.addresses()
    if not set(names) <= known.keys():
        raise OSError(f"it has only {', '.join(known)}")
    address = known[names[0]][0]
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


@contextlib.contextmanager
def _environment_defaults(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: before[name] or value for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
