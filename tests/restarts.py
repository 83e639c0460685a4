"""Runs a job undisturbed without slurmrecover, and then with it and with crashes, and compares the two."""

import json
import logging
import os
import pickle
import random
import signal
import traceback
import types

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

EVERY_STEP = {"snapshot_every": 1, "on_hang": "ignore"}


class Run:
    """One start of a job. `folder` is None for a job without slurmrecover. The job calls `tick` in each batch."""

    def __init__(self, folder, scratch, crash_at=None):
        self.folder, self.scratch, self.steps, self._crash_at = folder, scratch, [], crash_at
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    def tick(self, step):
        if step == self._crash_at:
            (self.scratch / "steps").write_text(json.dumps(self.steps))
            os.killpg(0, signal.SIGKILL)
        self.steps.append(step)


def _in_a_new_process(job, run):
    """Returns its wait status."""
    run.scratch.mkdir(exist_ok=True)
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            random.seed(0)  # a fork seeds it anew
            (run.scratch / "outcome").write_bytes(pickle.dumps((job(run), run.steps)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def crash(job, folder, scratch, step):
    """Runs the job in a process of its own, which is killed in that step, with its loader's workers."""
    assert _in_a_new_process(job, Run(folder, scratch, step)) == signal.SIGKILL
    return types.SimpleNamespace(steps=json.loads((scratch / "steps").read_text()))


def finish(job, folder, scratch):
    """Runs the job to its end in a process of its own. In this one, a later job on that folder would be a new run."""
    assert _in_a_new_process(job, Run(folder, scratch)) == 0
    result, steps = pickle.loads((scratch / "outcome").read_bytes())
    return types.SimpleNamespace(result=result, steps=steps)


def assert_resumes_exactly(job, tmp_path, seed):
    """After a crash at every step, after one at a seeded step, and after one that follows the end."""
    expected = job(calm := Run(None, tmp_path / "calm"))
    steps = sorted(set(calm.steps))
    for name, crashes in {"every": steps[1:], "one": [random.Random(seed).choice(steps[len(steps) // 2 :])]}.items():
        folder, scratch = tmp_path / name / "ckpt", tmp_path / name
        runs = [crash(job, folder, scratch, step) for step in crashes]
        last = finish(job, folder, scratch)
        assert last.result == expected
        assert [run.steps[0] for run in (*runs, last)] == [steps[0], *crashes]
    assert job(again := Run(folder, scratch)) == expected and not again.steps


def values(module):
    return {name: each.tolist() for name, each in module.state_dict().items()}


def rows(count, seed=1):
    return list(torch.randn(count, 3, generator=torch.Generator().manual_seed(seed)))


class Noisy(Dataset):
    """Draws from every global generator, as augmentations do."""

    def __init__(self, count):
        self.rows = rows(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.rand(()) + random.random() + np.random.rand()


class Stream(IterableDataset):
    """Has no length, and counts its own passes."""

    def __init__(self, count, shape=lambda row: row):
        self.rows, self.shape, self.epoch = rows(count), shape, 0

    def __iter__(self):
        self.epoch += 1
        order = random.Random(self.epoch).sample(self.rows, len(self.rows))
        return (self.shape(row + torch.rand(())) for row in order)
