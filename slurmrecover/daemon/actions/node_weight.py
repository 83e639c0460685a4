"""Has Slurm use a degraded node last, by its Weight. A site opts in, since weights overrule the network's topology."""

import contextlib

from slurmrecover.config.permission import WithheldError
from slurmrecover.config.schema import Mode
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.events import WeightSet
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.waiting import now
from slurmrecover.slurm.errors import SlurmError

_RAISE = 1_000_000
_HIGHEST = 2**32 - 3
_SECONDS_BETWEEN_LOOKS = 600.0  # a reconfigure puts the weight back


class NodeWeight:
    def __init__(self, executor: Executor) -> None:
        self._settings, self._executor, self._slurm = executor.settings, executor, executor.slurm

    @property
    def _is_wanted(self) -> bool:
        config = self._settings.now
        return self._executor.state.is_degraded and config.actions.steer and config.mode is not Mode.OBSERVE

    async def run(self) -> None:
        executor = self._executor
        while True:
            wanted, mode = self._is_wanted, executor.gate.mode
            if is_due := wanted or executor.state.site_weight is not None:
                with contextlib.suppress(SlurmError, WithheldError):
                    await (self._raise() if wanted else self._restore())
            deadline = now() + _SECONDS_BETWEEN_LOOKS
            while (self._is_wanted, executor.gate.mode) == (wanted, mode) and not (is_due and now() >= deadline):
                await executor.changed.wait(deadline - now() if is_due else None)

    async def _raise(self) -> None:
        executor = self._executor
        await executor.gate.require("steer")
        node = await self._slurm.node(executor.state.node)
        executor.gate.check("steer", node.partitions)
        if not self._is_ours(node.weight):
            executor.dispatch(WeightSet(node.weight))  # first, so that a crash cannot lose the site's own
            await self._slurm.set_weight(executor.state.node, _raised(node.weight))
            text = f"Raised the node's Weight from {node.weight}, so other nodes are used first."
            executor.dispatch(Note("health.weight-raised", text))

    async def _restore(self) -> None:
        executor = self._executor
        node, own = await self._slurm.node(executor.state.node), executor.state.site_weight
        if own is not None and self._is_ours(node.weight):
            await self._slurm.set_weight(executor.state.node, own)
            executor.dispatch(Note("health.weight-restored", f"Restored the node's Weight to {own}."))
        executor.dispatch(WeightSet(None))

    def _is_ours(self, weight: int) -> bool:
        return (own := self._executor.state.site_weight) is not None and weight == _raised(own)


def _raised(weight: int) -> int:
    return min(weight + _RAISE, _HIGHEST)
