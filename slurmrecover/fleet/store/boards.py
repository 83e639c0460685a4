"""Remembers each GPU that a node has had, since one that has failed no longer gives its serial."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from slurmrecover.core.facts import Board, FaultFacts
from slurmrecover.protocol.fleet import MAX_GPUS, Card
from slurmrecover.system.text import printable

_KEPT = 4 * MAX_GPUS
_MAX_FIELD = 120


class _Seen(Struct, array_like=True):
    since: float
    board: Board


_decode_seen = msgspec.json.Decoder(list[_Seen]).decode
decode = msgspec.json.Decoder(Board).decode


def filled(board: Board, other: Board) -> Board:
    """With what only the other knows."""
    return Board(
        *(printable(own or more, _MAX_FIELD) for own, more in zip(astuple(board), astuple(other), strict=True))
    )


def with_cards(seen: str, cards: Sequence[Card], now: float) -> str:
    known = {each.board.uuid: each for each in _decode_seen(seen)}
    for card in cards:
        board = Board(card.pci, card.uuid, card.slot or "", card.serial or "", card.part_number or "")
        before = known.get(card.uuid, _Seen(now, Board()))
        if board != before.board:
            board = filled(board, before.board)
            known[board.uuid] = _Seen(before.since, board)
    return msgspec.json.encode(list(known.values())[-_KEPT:]).decode()


def by_uuid(seen: str) -> dict[str, Board]:
    return {each.board.uuid: each.board for each in _decode_seen(seen)}


def of_fault(seen: str, fault: FaultFacts) -> Board:
    """A GPU that is missing at boot has only an address. It is the last one that was seen there before the fault."""
    board = fault.board
    if board.uuid:
        return filled(board, by_uuid(seen).get(board.uuid, Board()))
    earlier = [each.board for each in _decode_seen(seen) if each.board.pci == board.pci and each.since <= fault.at]
    return filled(board, earlier[-1] if earlier else Board())
