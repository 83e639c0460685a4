"""The coordination service of `jax.distributed`: its key-value store, and its barrier at exit."""

import atexit
import contextlib
import ctypes
import datetime
import sys
from collections.abc import Iterable
from typing import Any

from slurmrecover.errors import CheckpointError


def jax_coordination() -> Any:
    """What `jax.distributed.initialize()` has set up, if it has. JAX has no public name for it."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if state and state.client else None


def skip_barrier_after_error() -> None:
    """JAX has a process wait at its exit for all others, for minutes if they are dead or inside a collective.

    One that ends by an exception must go at once, or nobody sees that the job has failed.
    """
    atexit.unregister(_abandon_service)
    atexit.register(_abandon_service)  # after JAX's handler, and so to run before it


def _abandon_service() -> None:
    if hasattr(sys, "last_value") and (state := jax_coordination()):
        for name in ("preemption_sync_manager", "client", "service"):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(state, name)))  # its destructor would wait too
            setattr(state, name, None)


class JaxStore:
    """The keys under one prefix, with those calls of PyTorch's store that a rendezvous makes."""

    def __init__(self, client: Any, prefix: str) -> None:
        if not hasattr(client, "key_value_increment"):
            raise CheckpointError(
                "This JAX is too old for Checkpointer to use its coordination service; upgrade it to 0.10."
            )
        self._client, self._prefix = client, f"{prefix}/"

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(self._prefix + key, value, allow_overwrite=True)

    def compare_set(self, key: str, absent: str, value: str) -> None:
        """Sets a key that has no value yet."""
        with contextlib.suppress(RuntimeError):
            self._client.key_value_set(self._prefix + key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(self._prefix + key, amount))

    def get(self, key: str) -> bytes:
        return str(self._client.key_value_try_get(self._prefix + key)).encode()

    def check(self, keys: Iterable[str]) -> bool:
        try:
            for key in keys:
                self.get(key)
        except RuntimeError:
            return False
        return True

    def wait(self, keys: Iterable[str], timeout: datetime.timedelta) -> None:
        for key in keys:
            self._client.blocking_key_value_get(self._prefix + key, int(timeout.total_seconds() * 1000))
