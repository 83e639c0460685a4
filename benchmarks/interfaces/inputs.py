"""States of many shapes, each in a small and a large size."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch


class State(NamedTuple):
    make: Callable[[int], object]
    small: int
    large: int
    unit: str


def _tensor(*shape: int) -> torch.Tensor:
    return torch.arange(shape[-1], dtype=torch.float32).expand(shape).clone()


STATES = {
    "array": State(lambda size: _tensor(1, size * 250_000), 300, 3000, "MB in one row"),
    "tensors": State(lambda size: {f"t{at}": _tensor(256) for at in range(size)}, 100, 50_000, "tensors of 1 KiB"),
    "transposed": State(lambda size: _tensor(size * 50, 5000).T, 10, 500, "MB, transposed"),
    "floats": State(lambda size: [at / 7 for at in range(size)], 1000, 10**6, "floats in a list"),
    "pairs": State(lambda size: [(at, at / 7) for at in range(size)], 1000, 10**6, "pairs in a list"),
    "dict": State(lambda size: {f"key{at}": at for at in range(size)}, 1000, 10**6, "keys in a dict"),
    "bytes": State(lambda size: random.Random(0).randbytes(size * 10**6), 1, 100, "MB of bytes"),
    "text": State(lambda size: "some text\n" * size * 10**5, 1, 100, "MB of text"),
}
