"""A loader in a script's own loop gives the same batches after a restore."""

import random

import numpy as np
import pytest
import torch
from restarts import Noisy, Stream, rows
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from slurmrecover import Checkpointer, CheckpointError, ResumableLoader

pytestmark = pytest.mark.filterwarnings("ignore")


class Counted(Noisy):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


def prepared(loader, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=2, process_index=1, **options)


LOADERS = {
    "augmented": lambda: DataLoader(Noisy(16), 2, shuffle=True),
    "distributed": lambda: DataLoader(rows(16), 2, sampler=DistributedSampler(rows(16), 2, 1)),
    "unbatched": lambda: DataLoader(Noisy(7), None, shuffle=True),
    "stream": lambda: DataLoader(Stream(10), 2),
    "stateful": lambda: StatefulDataLoader(rows(16), 2, shuffle=True),
    "list of texts": lambda: ["a", "b", "c"],
    "accelerate": lambda: prepared(DataLoader(Noisy(32), 2, shuffle=True)),
    "accelerate, stateful": lambda: prepared(DataLoader(rows(32), 2, shuffle=True), use_stateful_dataloader=True),
}


def run(folder, make, total):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    state = {"data": ResumableLoader(make()), "seen": []}
    with Checkpointer(folder, state, on_hang="ignore") as ckpt:
        for _ in ckpt.steps(total):
            state["seen"].append(repr((next(state["data"]), torch.rand(()), state["data"].epoch)))
    return state["seen"]


@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_after_a_restore_are_those_of_an_undisturbed_run(tmp_path, capfd, name):
    expected = run(tmp_path / "calm", LOADERS[name], 20)

    for total in (1, 7, 8, 9, 15):
        run(tmp_path / "hit", LOADERS[name], total)

    assert run(tmp_path / "hit", LOADERS[name], 20) == expected
    assert "differs" not in capfd.readouterr().err


def test_the_batches_that_are_done_are_not_loaded_again(tmp_path):
    run(tmp_path, lambda: DataLoader(Counted(500), shuffle=True), 400)

    data = Counted(500)
    run(tmp_path, lambda: DataLoader(data, shuffle=True), 401)

    assert data.loads == 5


def test_what_has_no_batches_or_cannot_begin_again_is_refused():
    with pytest.raises(CheckpointError, match="has no batches"):
        next(ResumableLoader([]))
    with pytest.raises(CheckpointError, match="can be iterated more than once"):
        ResumableLoader(iter([1]))


@pytest.mark.parametrize("is_in_state", [True, False])
def test_a_loader_that_is_left_out_of_the_state_is_pointed_out(tmp_path, capfd, is_in_state):
    batches = ResumableLoader([1, 2, 3])
    with Checkpointer(tmp_path, {"data": batches} if is_in_state else {}, snapshot_every=1) as ckpt:
        assert [next(batches) for _ in ckpt.steps(4)] == [1, 2, 3, 1]

    assert ("ResumableLoader is missing from the state" in capfd.readouterr().err) != is_in_state
