"""Copies on peers, with real ranks and keepers. A node is a name in its ranks' environment, and a keeper."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from saving import on_ranks

from slurmrecover import Checkpointer, CheckpointError
from slurmrecover.checkpoint.folder import Snapshot
from slurmrecover.checkpoint.peers import network
from slurmrecover.checkpoint.peers.topology import Place, Topology
from slurmrecover.checkpoint.runtime.collectives import FIRST_FREE_TAG, TorchRanks
from slurmrecover.checkpoint.runtime.keeper_connection import own_address
from slurmrecover.protocol import keeper as protocol
from slurmrecover.storage.slot import SHARD_OFFSET, read_stamp

VALUES = 1_200_000  # a shard of three chunks


class Nodes:
    """Each keeper is started as a daemon would, and listens where its node's ranks look for one."""

    def __init__(self, folder):
        self.folder, self.keepers, self._addresses = folder, {}, {}

    def run(self, names, function, *arguments, **options):
        """One rank for each letter of `names`, on the node of that name. They end as if they were killed."""
        self.start(names)
        pids = {name: keeper.pid for name, keeper in self.keepers.items()}
        return on_ranks(len(names), on_node, names, self.folder, pids, function.__name__, arguments, options)

    def start(self, names):
        for name in set(names) - set(self.keepers):
            with protocol.new_socket() as listener:
                listener.bind(self._addresses.setdefault(name, own_address(self.folder, {"SLURMD_NODENAME": name})))
                listener.listen(16)
                command = [sys.executable, "-m", "slurmrecover.keeper", "8", "64", str(2**40)]
                self.keepers[name] = subprocess.Popen(command, stdin=listener.fileno())

    def ask(self, name, request, *descriptors):
        with protocol.new_socket() as connection:
            connection.connect(self._addresses[name])
            socket.send_fds(connection, [msgspec.json.encode(request)], descriptors)
            return protocol.decode_reply(connection.recv(protocol.PACKET_SIZE))

    def epilog(self, name):
        assert self.ask(name, protocol.Finish()).problem == ""

    def copies_on(self, name):
        """Paths to the slots, by their step."""
        found = {}
        for link in Path(f"/proc/{self.keepers[name].pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "slurmrecover-copy" in os.readlink(link):
                    with link.open("rb") as slot:
                        found |= {stamp.step: link} if (stamp := read_stamp(slot.fileno())) else {}
        return found


@pytest.fixture
def nodes(tmp_path):
    yield (made := Nodes(tmp_path / "ckpt"))
    for keeper in made.keepers.values():
        keeper.kill()
        keeper.wait()


class Rank:
    """What a test's function gets on each rank."""

    def __init__(self, folder, node, keepers, options):
        self.node, self.keepers = node, keepers
        self.state = {"own": np.zeros(VALUES), "small": np.zeros(3)}
        self.ckpt = Checkpointer(folder, self.state, **options)

    def compute(self, step):
        for array in (self.state["own"], self.state["small"]):
            array[:] = values_of(step)[: len(array)]

    def take(self, *steps, saves=()):
        """Returns once the last has its copies, which is what a second call for the same step waits for."""
        for step in steps:
            self.compute(step)
            self.ckpt.save(step) if step in saves else self.ckpt.snapshot(step)
        self.ckpt.snapshot(steps[-1])
        self.ckpt.wait()

    def restore(self):
        step = self.ckpt.restore()
        assert np.array_equal(self.state["own"], np.zeros(VALUES) if step is None else values_of(step))
        assert np.array_equal(self.state["small"], self.state["own"][:3])
        return step

    def lose(self, names, how=signal.SIGKILL):
        """Before the ranks end, so that those keepers write nothing."""
        dist.barrier()
        if self.node in names:
            os.kill(self.keepers[self.node], how)


def values_of(step):
    return np.arange(VALUES) + 1000.0 * step + dist.get_rank()


def on_node(names, folder, keepers, function, arguments, options):
    os.environ["SLURMD_NODENAME"] = node = names[dist.get_rank()]
    on_node.rank = Rank(folder, node, keepers, options)  # so that it is never closed
    return globals()[function](on_node.rank, *arguments)


def train_and_lose(rank, lost, how=signal.SIGKILL, saves=()):
    rank.restore()
    rank.take(0, 1, 2, saves=saves)
    rank.lose(lost, how)


def restore(rank):
    return rank.restore()


def restore_and_lose(rank, lost):
    step = rank.restore()
    rank.ckpt._job.network.renewal.join()
    rank.lose(lost)
    return step


def restore_and_go_on(rank):
    step = rank.restore()
    rank.ckpt._job.folder.mark(Snapshot(1, step), ["pinned"])  # so that the old attempt's folder stays
    rank.take(10, 11, 12, saves=(10, 11, 12))
    rank.ckpt.close()
    return step


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=9), st.integers(0, 3), st.randoms()
)
def test_copies_go_to_as_many_other_nodes_and_leave_the_block_where_all_can(sizes, peers, chance):
    places = [Place(block, node) for node, (block, ranks) in enumerate(sizes) for _ in range(ranks)]
    chance.shuffle(places)
    topology, blocks = Topology(places, peers), [block for block, _ in sizes]

    for rank, place in enumerate(places):
        holders = [places[peer] for peer in topology.peers_of(rank)]
        assert len(set(holders) - {place}) == len(holders) == min(peers, len(sizes) - 1)
        if holders and 2 * max(map(blocks.count, blocks)) <= len(blocks):
            assert holders[0].block != place.block
    for origin, holder in itertools.product(range(len(places)), repeat=2):
        assert (holder in topology.peers_of(origin)) == (origin in topology.origins_of(holder))


def test_the_block_is_what_slurm_names_above_the_node(monkeypatch):
    def place(address):
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
        monkeypatch.setenv("SLURMD_NODENAME", address.rpartition(".")[2])
        return Place.here()

    first, same_rack, other_rack = map(place, ("top.r1.n1", "top.r1.n2", "top.r2.n3"))

    assert first.block == same_rack.block != other_rack.block and first.node != same_rack.node


def test_one_node_after_the_other_dies_and_each_spare_is_filled_from_memory(nodes):
    first = nodes.run("aabb", train_and_lose, "b")
    second = nodes.run("aacc", restore_and_lose, "a")
    third = nodes.run("ddcc", restore)

    assert "Each snapshot gets a copy on another node" in first.said and "WARNING" not in first.said
    assert second == third == [2] * 4
    assert all("from memory (a peer's, for" in each.said and "WARNING" not in each.said for each in (second, third))
    assert not list(nodes.folder.glob("*/*/rank-0000[23].*"))


def go_on_and_name_slots(rank, first):
    """Returns the step that it has restored, and the inodes of its two slots and of the two for its peer's copies."""
    step = rank.restore()
    rank.take(first, first + 1)
    copier = rank.ckpt._session.snapshotter.copier
    return step, {os.fstat(slot.descriptor).st_ino for slot in (*copier.slots.pair, *copier.copies._slots())}


def test_a_restart_fills_the_last_runs_slots_and_they_outlive_it_too(nodes):
    first = nodes.run("ab", go_on_and_name_slots, 0)
    second = nodes.run("ab", go_on_and_name_slots, 2)
    nodes.keepers["b"].kill()
    third = nodes.run("ac", restore)

    assert second == [(1, slots) for _, slots in first]
    assert third == [3, 3] and "from memory (a peer's, for 1" in third.said


def test_a_slot_is_not_filled_again_while_another_process_may_be_restoring_from_it(nodes):
    first = nodes.run("ab", go_on_and_name_slots, 0)
    attempt = os.open(nodes.folder / "attempt-0001", os.O_RDONLY)
    nodes.ask("a", protocol.Recall(0, 2), attempt)
    os.close(attempt)

    second = nodes.run("ab", go_on_and_name_slots, 2)

    assert [len(old & new) for (_, old), (_, new) in zip(first, second, strict=True)] == [2, 4]


def test_at_a_requeue_the_only_survivor_writes_the_dead_nodes_shard_too(nodes):
    nodes.run("ab", train_and_lose, "b", compression="zstd")

    nodes.epilog("a")

    requeued = nodes.run("cd", restore)
    assert requeued == [2, 2] and "from memory" not in requeued.said and "falls back" not in requeued.said
    assert not list(nodes.folder.glob("*/*/.*"))


def freeze_in_mid_transfer(rank):
    rank.restore()
    rank.take(0, 1)
    dist.all_gather_object(pids := [0, 0], os.getpid())
    rank.compute(2)
    rank.ckpt.snapshot(2)
    if rank.node == "b":
        os.kill(os.getpid(), signal.SIGSTOP)
        return []
    while Path(f"/proc/{pids[1]}/stat").read_text().rpartition(") ")[2][0] != "T":
        time.sleep(0.01)
    rank.ckpt.__exit__(KeyError, KeyError(), None)
    network._end_transfers()  # as at exit. A fork server's child runs no inherited handler.
    # Over an open connection the peer could wake a thread while Python shuts down, which aborts the process.
    left = [thread.name for thread, link in list(network._running.items()) if not link.is_disconnected()]
    os.kill(rank.keepers["b"], signal.SIGKILL)
    os.kill(pids[1], signal.SIGCONT)
    return left


def test_a_peer_that_freezes_in_mid_transfer_holds_up_no_exit_and_leaves_a_whole_step(nodes):
    assert nodes.run("ab", freeze_in_mid_transfer) == [[], []]

    assert nodes.run("ac", restore) in ([1, 1], [2, 2])  # the transfer can just have ended


def disconnect_in_mid_message():
    ranks, transfers, memory = TorchRanks(), network.Transfers(), np.full(256 << 20, dist.get_rank(), np.uint8)
    link = network.Link(ranks, 1 - ranks.rank, FIRST_FREE_TAG)
    was_disconnected = link.is_disconnected()
    dist.barrier()
    transfers.start(lambda link: link.send(memory) if ranks.rank else link.receive_into(memory), link)
    if ranks.rank == 0:
        while not memory[0]:
            time.sleep(0.001)
        ranks.interrupt(1)
    transfers.join()
    return was_disconnected, ranks.rank or link.is_disconnected()


def test_nothing_waits_for_a_message_whose_connection_has_closed_halfway():
    assert on_ranks(2, disconnect_in_mid_message) == [(False, True)] * 2


def test_when_a_node_and_its_peer_die_the_job_falls_back_to_the_last_file_and_says_so(nodes):
    nodes.run("abc", train_and_lose, "ab", signal.SIGKILL, [0])

    restarted = nodes.run("dec", restore)

    assert restarted == [0] * 3 and "so the job falls back to its last checkpoint on disk" in restarted.said


@pytest.mark.slow
def test_a_second_copy_outlives_a_node_and_its_first_peer(nodes):
    nodes.run("abc", train_and_lose, "ab", peers=2)

    assert nodes.run("ccd", restore, peers=2) == [2] * 3


def test_a_damaged_copy_is_neither_restored_nor_written(nodes):
    nodes.run("ab", train_and_lose, "b")
    with nodes.copies_on("a")[2].open("r+b") as slot:
        slot.seek(SHARD_OFFSET + (5 << 20))
        slot.write(b"damage")

    restarted = nodes.run("ac", restore)

    assert restarted == [1, 1] and "copy of rank 1's snapshot does not match its checksum" in restarted.said
    assert not list(nodes.folder.glob("*/step-*2/rank-00001.*"))


def test_a_node_that_comes_back_writes_nothing(nodes):
    nodes.run("ab", train_and_lose, "b", signal.SIGSTOP)
    assert nodes.run("ac", restore_and_go_on) == [2, 2]
    assert [path.name for path in nodes.folder.glob("attempt-0001/step-*")] == ["step-000000002"]
    before = files_in(nodes.folder)

    nodes.keepers["b"].send_signal(signal.SIGCONT)
    nodes.epilog("b")

    assert files_in(nodes.folder) == before


def train_in_little_memory(rank):
    rank.state["large"] = np.zeros(50 << 20, np.uint8)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    os.environ["SLURM_MEM_PER_NODE"] = str(int(int(status["RssAnon"].split()[0]) / 1024 * 1.05) + 200)
    rank.restore()
    rank.take(0, 1)


def test_the_first_line_names_the_memory_that_copies_need_and_snapshots_go_on_without(nodes):
    [first_line] = nodes.run("ab", train_in_little_memory).said.splitlines()

    assert (
        "A dead node loses all work since the last checkpoint on disk" in first_line and "ask for --mem=" in first_line
    )
    assert nodes.copies_on("a") == {} and nodes.ask("a", protocol.Finish()).step == 1


def blame_the_last_snapshot(rank):
    rank.restore()
    for step in range(3):
        rank.ckpt.report_loss(1.0)
        rank.take(step)
    if rank.node == "b":
        rank.ckpt.report_loss(float("nan"))
        rank.ckpt.__exit__(KeyError, KeyError(), None)
    rank.lose("b")


@pytest.mark.slow
def test_a_snapshot_that_its_rank_has_dropped_for_a_bad_loss_does_not_come_back_from_its_peer(nodes):
    nodes.run("ab", blame_the_last_snapshot)

    assert nodes.run("ac", restore) == [1, 1]


MPI_JOB = """
import os, sys
import numpy as np
from mpi4py import MPI
from slurmrecover import Checkpointer

folder, names, end = sys.argv[1:]
os.environ["SLURMD_NODENAME"] = names[rank := MPI.COMM_WORLD.Get_rank()]
ckpt = Checkpointer(folder, state := {"own": np.zeros(5_000_000)})
step = ckpt.restore() or 0
assert (state["own"] == step * (rank + 1)).all()
state["own"] += rank + 1
ckpt.snapshot(step + 1)
if end == "after the copies":
    ckpt.snapshot(step + 1)
elif end == "finalize":
    MPI.Finalize()
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["finalize", "exit"])
def test_mpi_ranks_restore_from_a_peer_and_may_end_in_mid_transfer(nodes, end):
    def run(names, how):
        nodes.start(names)
        command = [Path(sys.executable).with_name("mpiexec"), "-n=2", sys.executable, "-c", MPI_JOB]
        return subprocess.run(
            [*command, nodes.folder, names, how], stderr=subprocess.PIPE, text=True, check=True
        ).stderr

    run("ab", "after the copies")

    assert f"after step 1 in {nodes.folder}, from memory (a peer's, for 1 of 2 ranks)" in run("ac", end)


def test_peers_0_makes_no_copies(nodes):
    assert "copy" not in nodes.run("ab", train_and_lose, "", peers=0).said and nodes.copies_on("a") == {}


@pytest.mark.parametrize("peers", [-1, 0.5, "1", None])
def test_a_wrong_number_of_peers_is_refused(tmp_path, peers):
    with pytest.raises(CheckpointError, match="is not a number of nodes; pass 1"):
        Checkpointer(tmp_path, {}, peers=peers)


def test_a_transfer_that_is_still_running_is_interrupted_when_python_exits():
    program = f"""if True:
        from threading import Event, Thread
        from types import SimpleNamespace as Some
        import {network.__name__} as network
        (thread := Thread(target=Event().wait, daemon=True)).start()
        network._running[thread] = Some(peer=7, ranks=Some(interrupt=print), is_disconnected=lambda: True)
    """

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7\n"
