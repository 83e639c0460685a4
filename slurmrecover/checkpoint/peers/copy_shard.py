"""Reads a shard from its copy, on this node or on another. It needs no memory of the shard's size."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from slurmrecover.checkpoint.peers.network import Link
from slurmrecover.checkpoint.peers.transfer import HEAD_SIZE, shard_in, table_in
from slurmrecover.checkpoint.state.arrays import Bytes
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.checksums import Checksums, table_size
from slurmrecover.storage.parallel import in_parallel
from slurmrecover.storage.reader import ReadRequest, Shard
from slurmrecover.storage.slot import VERDICT_OFFSET, Stamp, Verdict, stamp_in
from slurmrecover.storage.writer import CHUNK_SIZE

LANES = 3  # so that one chunk is on the wire while others are verified
_WORTH_A_MESSAGE = 1 << 19
_Fetch = Callable[[int, Bytes], object]  # fills that memory from an offset in the shard
_NoteBytes = Callable[[int], None]


class CopyShard(Shard):
    """Large arrays on the host are received in place, so a read that raises may have put wrong values there."""

    def __init__(self, rank: int, head: Bytes, table: Bytes, lanes: Sequence[_Fetch], note_bytes: _NoteBytes) -> None:
        super().__init__("the peer's copy", _stamp_of(head).length, CHUNK_SIZE, note_bytes)
        self.verdict = Verdict(head[VERDICT_OFFSET]).word
        self._checksums = Checksums(table.tobytes(), rank)
        self._lanes = deque((fetch, np.empty(CHUNK_SIZE, np.uint8)) for fetch in lanes)
        self._in_place: dict[int, list[ReadRequest]] = {}  # by chunk, during a read

    @classmethod
    def local(cls, rank: int, copy: Bytes, note_bytes: _NoteBytes) -> "CopyShard":
        shard = shard_in(copy, stamp := _stamp_of(copy))
        lanes = [lambda offset, memory: np.copyto(memory, shard[offset : offset + len(memory)])] * LANES
        return cls(rank, copy, table_in(copy, stamp), lanes, note_bytes)

    @classmethod
    def remote(cls, rank: int, links: Sequence[Link], note_bytes: _NoteBytes) -> "CopyShard":
        """The other end of each link runs `serve`, until `end_serving`."""
        head = links[0].receive(HEAD_SIZE)
        table = links[0].receive(table_size(_stamp_of(head).length))
        return cls(rank, head, table, [partial(_fetch, link) for link in links], note_bytes)

    def read(self, requests: Sequence[ReadRequest], write: Callable[[Any, int, memoryview], None]) -> None:
        ordered = sorted(requests, key=lambda request: request[0])
        large = [each for each in ordered if isinstance(each[1], np.ndarray) and len(each[1]) >= _WORTH_A_MESSAGE]
        if any(offset + len(flat) > after for (offset, flat), (after, _) in itertools.pairwise(ordered)):
            large = []  # some bytes go to two arrays
        self._in_place, placed = self._by_chunk(large), {id(flat) for _, flat in large}
        try:
            super().read(requests, lambda flat, start, data: None if id(flat) in placed else write(flat, start, data))
        finally:
            self._in_place = {}

    def _each_chunk(self, indexes: Sequence[int], use: Callable[[int, memoryview], object]) -> None:
        def use_chunk(index: int) -> None:
            fetch, buffer = lane = self._lanes.pop()
            try:
                chunk = buffer[: self._size - (offset := index * CHUNK_SIZE)]
                for part in (parts := self._parts_of(index, chunk)):
                    fetch(offset, part)
                    offset += len(part)
                self._checksums.verify(index, *(part.data for part in parts))
                use(index, chunk.data)
            finally:
                self._lanes.append(lane)

        in_parallel(use_chunk, indexes, LANES)

    def _parts_of(self, index: int, chunk: Bytes) -> list[Bytes]:
        """Where its bytes go, in order: into arrays, and between those into `chunk`."""
        parts, end = [], 0
        for offset, flat in self._in_place.get(index, ()):
            parts += [chunk[end : max(0, offset)], flat[max(0, -offset) : len(chunk) - offset]]
            end = offset + len(flat)
        return [part for part in (*parts, chunk[end:]) if len(part)]


def serve(link: Link, copy: Bytes, is_first_lane: bool) -> None:
    shard = shard_in(copy, stamp := _stamp_of(copy))
    if is_first_lane:
        link.send(copy[:HEAD_SIZE])
        link.send(table_in(copy, stamp))
    while len(part := shard[slice(*link.receive_numbers(2))]):
        link.send(part)


def end_serving(link: Link) -> None:
    link.send_numbers(0, 0)


def _fetch(link: Link, offset: int, memory: Bytes) -> None:
    link.send_numbers(offset, offset + len(memory))
    link.receive_into(memory)


def _stamp_of(slot: Bytes) -> Stamp:
    if stamp := stamp_in(slot.data):
        return stamp
    raise CheckpointError("A rank of the previous run is still running; kill it, and run the job again.")
