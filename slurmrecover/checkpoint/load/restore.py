"""The ranks choose the newest step that all of them can read, and load it."""

import functools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.folder import Condition, Mark, Snapshot
from slurmrecover.checkpoint.frozen.shard import JoinedShard
from slurmrecover.checkpoint.load.sources import FileSource, MemorySource, Source
from slurmrecover.checkpoint.peers.source import PeerSource
from slurmrecover.checkpoint.retention.policy import find_best
from slurmrecover.checkpoint.save import cuda
from slurmrecover.checkpoint.save.nan_guard import Finding, NanGuard, judge_shard
from slurmrecover.checkpoint.sharding.load_plan import LoadTargets
from slurmrecover.checkpoint.sharding.metadata import ShardContents, read_contents
from slurmrecover.checkpoint.sharding.part_index import list_parts
from slurmrecover.checkpoint.sharding.part_targets import PartTargets
from slurmrecover.checkpoint.sharding.placement import Placements
from slurmrecover.checkpoint.sharding.reshard_check import ReshardCheck
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.checkpoint.state.limits import walking_state
from slurmrecover.checkpoint.state.stateful import GlobalGenerators, is_module, is_optimizer, is_optimizer_or_loader
from slurmrecover.checkpoint.state.unflatten import Finish, Unflattener
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.layout import DamagedError
from slurmrecover.storage.reader import Shard
from slurmrecover.storage.shard_format import OWN_PREFIX
from slurmrecover.storage.slot import Verdict
from slurmrecover.system.text import warn

_Value = TypeVar("_Value")


class Restored(NamedTuple):
    """The step that a restore has loaded."""

    snapshot: Snapshot
    saved_by: int  # ranks
    contents: ShardContents
    is_resharded: bool
    from_memory: int = 0  # ranks
    from_peers: int = 0  # of those


class Restore:
    """One restore. It passes over steps that are damaged or have diverged, on all ranks alike."""

    def __init__(self, job: JobContext, guard: NanGuard, only: Collection[object] | None) -> None:
        self.latest_attempt = 0
        self.generators: dict[str, Any] | None = None
        self.verdicts: list[tuple[Snapshot, Mark]] = []
        self.warnings: list[str] = []  # for after the job's first line
        self._job, self._guard, self._only, self._folder, self._ranks = job, guard, only, job.folder, job.ranks
        self._memory = MemorySource(job)
        self._peers = PeerSource(job, self._memory)
        self._sources: list[Source] = [self._memory, self._peers, FileSource(job)]
        self._is_settled = self._skips_verdicts = self._has_met_damage = False
        self._doubted_old: list[tuple[Snapshot, int]] = []
        self._passed_over: dict[Snapshot, Condition] = {}

    def run(self, step: int | str | None) -> Restored | None:
        ranks, folder = self._ranks, self._folder
        self.latest_attempt = self._ask_folder(folder.latest_attempt) or 0
        if step is not None:
            return self._restore_step(step)
        if not self.latest_attempt:
            return None
        ranks.together(self._memory.recall, self.latest_attempt)
        self._peers.survey(self.latest_attempt)
        while at_hand := self._newest_at_hand():
            if restored := self._load_from_memory(at_hand):
                return restored
            if self._passed_over[at_hand] is not Condition.DIVERGED:
                break
            self._memory.shards.pop(at_hand, None)
        self._settle()
        candidates = self._complete_steps()
        while offer := self._ask_folder(lambda: next(candidates, None)):
            if restored := self._load(Snapshot(*offer[0]), offer[1]):
                return restored
        # The first release did not note what a run began with, so its last resort must not be refused on a guess.
        self._skips_verdicts = True
        for snapshot, saved_by in self._doubted_old:
            if restored := self._load(snapshot, saved_by):
                self.verdicts = []
                self.warnings.append(
                    f"no step in {folder.path} is free of inf and NaN, so the job resumes from the newest anyway"
                )
                return restored
        if self._ask_folder(self._has_lost_something):
            raise CheckpointError(
                f"{folder.path} has held checkpoints, but none can be used now; "
                "restore one from a backup, or remove the folder to start from scratch."
            )
        return None

    def _load_from_memory(self, snapshot: Snapshot) -> Restored | None:
        with self._peers.serving(snapshot):
            restored = self._load(snapshot, self._ranks.size)
        if not restored:
            return None
        [own], from_peers = self._ranks.total([snapshot in self._memory.shards]), self._peers.count(snapshot)
        return restored._replace(from_memory=own + from_peers, from_peers=from_peers)

    def renew_copies(self, restored: Restored) -> None:
        """So that a second dead node costs no more than the first. It goes on in the background."""
        if restored.from_memory and self._only is None:
            self._peers.renew(restored.snapshot)

    @property
    def has_passed_over_unfinished(self) -> bool:
        return Condition.INCOMPLETE in self._passed_over.values()

    def _ask_folder(self, question: Callable[[], object]) -> Any:
        """Only rank 0 looks, and all get its answer."""
        return self._ranks.from_rank_0(self._folder.run_io, question)

    def _restore_step(self, step: int | str) -> Restored:
        folder, self._skips_verdicts = self._folder, True

        def find() -> tuple[Snapshot, int]:
            found = folder.find_step(step) if isinstance(step, int) else find_best(folder)
            if found.condition is Condition.DIVERGED:
                self.warnings.append(f"in step {step} {found.problem}")
            return found.snapshot, found.ranks

        self._settle()
        (attempt, number), saved_by = self._ask_folder(find)
        if restored := self._load(Snapshot(attempt, number), saved_by):
            return restored
        raise CheckpointError(
            f"Step {number} in {folder.path} is damaged; choose another, or call restore() without a step."
        )

    def _has_lost_something(self) -> bool:
        """A first checkpoint that was revoked or had diverged is no loss: the job never had a good one."""
        met = set(self._passed_over.values())
        is_explained = bool(met & {Condition.REVOKED, Condition.DIVERGED})
        return self._has_met_damage or self._folder.has_had_checkpoint(counting_own=not is_explained)

    def _is_wanted(self, saved_by: int, key: object) -> bool:
        reset = saved_by != self._ranks.size and key in self._job.settings.reset_on_resize
        return not reset and (self._only is None or key in self._only)

    def _newest_at_hand(self) -> Snapshot | None:
        """The newest that every rank has in its nearest source. It waits for no other rank's write."""
        ranks, folder, attempt = self._ranks, self._folder, self.latest_attempt
        in_memory = self._memory.own_steps(attempt) or self._peers.own_steps(attempt)
        if (step := -ranks.minimum([-max(in_memory, default=-1)])[0]) < 0:
            return None
        if not in_memory:
            self._job.daemon.await_replaced_nodes()
        found = filter(None, (source.own_steps(attempt) for source in self._sources))
        steps = ranks.together(lambda: next(found, set[int]())) - {each.step for each in self._passed_over}
        while not ranks.all(step in steps):
            [step] = ranks.minimum([max((each for each in steps if each < step), default=-1)])
            if step < 0:
                return None
        newest = Snapshot(attempt, step)

        def is_outdated() -> bool:
            """The job may have outgrown its slots and saved directly since, or other ranks may have condemned it."""
            later = (each for each in folder.snapshots() if each > newest and each not in self._passed_over)
            is_behind = any(folder.inspect(each).condition is Condition.COMPLETE for each in later)
            is_revoked = self._peers.count(newest) and folder.inspect(newest).condition is Condition.REVOKED
            return is_behind or is_revoked or folder.has_mark(newest, Mark.DIVERGED)

        return None if self._ask_folder(is_outdated) else newest

    def _settle(self) -> None:
        """Afterwards, every node's keeper has written what dead ranks left."""
        if not self._is_settled:
            self._job.daemon.await_replaced_nodes()
            self._ranks.together(self._job.keeper.settle)
            self._is_settled = True

    def _complete_steps(self) -> Iterator[tuple[Snapshot, int]]:
        """Newest first, each with the number of its ranks."""
        unjudged = (each for each in self._folder.lineage() if self._passed_over.get(each) is not Condition.DIVERGED)
        for found in map(self._folder.inspect, unjudged):
            if found.condition is Condition.COMPLETE:
                yield found.snapshot, found.ranks
            else:
                self._pass_over(found.snapshot, found.problem, found.condition)

    def _pass_over(self, snapshot: Snapshot, problem: str, condition: Condition) -> None:
        self._passed_over[snapshot] = condition
        self._has_met_damage |= condition is Condition.DAMAGED
        if self._ranks.rank == 0:
            warn(f"step {snapshot.step} is {'damaged' if condition is Condition.DAMAGED else 'skipped'}: {problem}")

    def _open(self, snapshot: Snapshot, rank: int) -> Shard:
        nearest = next(filter(None, (source.open(snapshot, rank) for source in self._sources)))
        return JoinedShard(nearest, self._folder, snapshot)

    def _read_together(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        """Damage that one rank meets is raised on all."""
        damage, failure = "", None
        try:
            value = work(*arguments)
        except DamagedError as error:
            damage = str(error)
        except CheckpointError as error:
            failure = error
        if not self._ranks.all(not (failure or damage)):
            self._ranks.raise_together(failure)
            if first := self._ranks.first(damage):
                raise DamagedError(first[1])
        return value

    @walking_state()
    def _load(self, snapshot: Snapshot, saved_by: int) -> Restored | None:
        """None on every rank if the step is of no use to any."""
        ranks, run_io, origin = self._ranks, self._folder.run_io, self._ranks.rank % saved_by
        own_shard = functools.cache(partial(self._open, snapshot, origin))

        def open_shard(rank: int) -> Shard:
            return own_shard() if rank == origin else self._open(snapshot, rank)

        try:  # in several rounds, since a state_dict() may wait for all ranks
            contents = self._read_together(run_io, self._read_contents, open_shard, saved_by)
            if not self._is_good(snapshot, self._read_together(self._judge, snapshot, contents, open_shard, saved_by)):
                self._doubted_old += [(snapshot, saved_by)] if contents.baseline is None else []
                return None
            targets, parts, finish = self._read_together(self._plan, contents, saved_by)
            if is_cut_anew := not parts.keep_layout(ranks):
                self._settle()
                listing = self._read_together(run_io, list_parts, open_shard, range(ranks.rank, saved_by, ranks.size))
                self._read_together(parts.cut_anew, ranks, listing)
            if reads_others := is_cut_anew or not ranks.all(targets.plan.ranks <= {origin}):
                self._settle()
            cuda.synchronize(targets.gpus)
            self._job.owner.origin = None  # from here on the state is no longer what it was
            self._read_together(run_io, targets.plan.run, open_shard)
        except DamagedError as error:
            self._pass_over(snapshot, str(error), Condition.DAMAGED)
            return None
        cuda.synchronize(targets.gpus)
        targets.share()
        ranks.together(finish)
        self._job.notes = own_shard().header.notes
        return Restored(snapshot, saved_by, contents, saved_by != ranks.size or reads_others)

    def _read_contents(self, open_shard: Callable[[int], Shard], saved_by: int) -> ShardContents:
        """For another number of ranks, the old ones must have saved alike. Each old shard is looked at once."""
        ranks, check = self._ranks, None

        def must_be_alike(key: object) -> bool:
            return self._is_wanted(saved_by, key) and key not in self._job.any_ranks_keys

        for rank in filter(None, range(ranks.rank, saved_by, ranks.size) if saved_by != ranks.size else ()):
            check = check or ReshardCheck(open_shard, 0)
            if (key := check.first_different_key(rank, must_be_alike)) is not None:
                is_vital = any(is_optimizer_or_loader(each) for _, each in walk(self._job.state.get(key)))
                other_fix = "" if is_vital else f", or skip it with reset_on_resize=[{key!r}]"
                raise CheckpointError(
                    f"{key!r} differs between the {saved_by} ranks that saved {self._folder.path}, so it cannot be "
                    f"loaded on {ranks.size}; run with {saved_by}{other_fix}."
                )
        return read_contents(open_shard(ranks.rank % saved_by))

    def _judge(
        self, snapshot: Snapshot, contents: ShardContents, open_shard: Callable[[int], Shard], saved_by: int
    ) -> Finding:
        """The worst of this rank's share of the old shards."""
        if is_old := contents.baseline is None:
            self._guard.begin(self._job.state)
        judge = self._guard.judge_old_shard if is_old else partial(judge_shard, self._folder, snapshot)
        shards = map(open_shard, () if self._skips_verdicts else range(self._ranks.rank, saved_by, self._ranks.size))
        return max((self._folder.run_io(judge, shard) for shard in shards), default=Finding(Verdict.UNKNOWN))

    def _is_good(self, snapshot: Snapshot, worst: Finding) -> bool:
        if verdict := Verdict(-self._ranks.minimum([-worst.verdict])[0]):
            self.verdicts.append((snapshot, Mark(verdict.word)))
        if verdict is Verdict.DIVERGED and (problem := self._ranks.first(worst.text)):
            self._pass_over(snapshot, problem[1], Condition.DIVERGED)
        return verdict is not Verdict.DIVERGED

    def _plan(self, contents: ShardContents, saved_by: int) -> tuple[LoadTargets, PartTargets, Finish]:
        job, ranks = self._job, self._ranks
        placements = Placements(ranks, job.settings.replicated)
        if ranks.size > 1:
            found = [value for _, value in walk(job.state)]
            placements.look(filter(is_module, found), filter(is_optimizer, found))
        targets = LoadTargets(contents.metadata, ranks.rank % saved_by, placements)
        # A rank that is new has no generators to go back to, and another's would repeat that one's numbers.
        was_there = ranks.rank < saved_by
        unflattener = Unflattener(contents, targets, job.fingerprint.digest, job.settings.allow_pickle, was_there)
        state = unflattener.plan_state(job.state, partial(self._is_wanted, saved_by))
        random = unflattener.plan(None, contents.random, f"{OWN_PREFIX}random", own=False)

        def finish() -> None:
            state()
            if was_there and self._only is None and not unflattener.keeps_fresh_generators:
                self.generators = random()
                GlobalGenerators().load_state_dict(self.generators)

        return targets, unflattener.parts, finish
