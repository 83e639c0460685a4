"""Arrays that are declared as parts of larger ones: on the layout that saved them, on others, and in an export."""

import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from saving import frozen, on_ranks, restore, save

from slurmrecover import Checkpointer, CheckpointError, Sharded
from slurmrecover.checkpoint.sharding.region import Region, fill_exactly
from slurmrecover.checkpoint.sharding.spec import Mesh

WHOLE = {
    "wide": torch.arange(120 * 202.0).reshape(120, 202),
    "twin": -torch.arange(120 * 202.0).reshape(120, 202),
    "layers": torch.arange(84.0).reshape(4, 3, 7).bfloat16(),
    "few": torch.arange(2),
}


def stretch(count, index, total):
    step = -(-total // count)
    return min(total, index * step), min(total, (index + 1) * step)


def cut(whole, layout):
    """Copies of this rank's parts."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    first, end = stretch(2, rank % 2, whole.shape[-1])
    columns, offset = whole[..., first:end].clone(), [0] * (whole.ndim - 1) + [first]
    if layout == "columns":
        return Sharded(columns, whole.shape, offset, replicas=range(rank % 2, size, 2))
    if layout == "boxed":
        start, stop = stretch(size // 2, rank // 2, columns.numel())
        return Sharded(columns.flatten()[start:stop], whole.shape, offset, start=start, extent=columns.shape)
    if layout == "flat":
        start, stop = stretch(size, rank, whole.numel())
        return Sharded(whole.flatten()[start:stop].clone(), whole.shape, start=start)
    declared = Sharded(whole.new_empty(0), whole.shape)
    for row in range(rank, len(whole), size):
        declared.add(whole[row].clone(), [row] + [0] * (whole.ndim - 1))
    return declared


class Engine:
    def __init__(self, layout, scale):
        wholes = {name: whole * scale for name, whole in WHOLE.items()}
        if layout == "stages":
            own = list(wholes)[dist.get_rank() :: dist.get_world_size()]
            self.arrays = {name: Sharded(wholes[name], wholes[name].shape) for name in own}
        else:
            self.arrays = {name: cut(whole, layout) for name, whole in wholes.items()}

    def state_dict(self):
        return dict(self.arrays)

    def load_state_dict(self, state):
        assert all(state[name] is each for name, each in self.arrays.items())

    def values(self):
        return {name: [frozen(part.local) for part in each.parts] for name, each in self.arrays.items()}


def save_as(folder, layout):
    save(folder, {"model": Engine(layout, 1)}, 5)


def restores_as(folder, *layouts):
    engines = {layout: Engine(layout, 0) for layout in layouts}
    steps = {restore(folder, {"model": engine}) for engine in engines.values()}
    return steps, [layout for layout, engine in engines.items() if engine.values() != Engine(layout, 1).values()]


def save_each_and_restore_as_each(folder, layouts):
    for layout in layouts:
        save_as(folder / layout, layout)
    return [restores_as(folder / layout, *layouts) for layout in layouts]


def export(folder):
    command = [sys.executable, "-m", "slurmrecover", "checkpoint", "export", folder, folder / "out.safetensors"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.extended
def test_parts_are_stored_once_and_restore_on_any_layout(tmp_path):
    layouts = ["columns", "boxed", "flat", "rows", "stages"]

    outcome = on_ranks(4, save_each_and_restore_as_each, tmp_path, layouts)

    assert outcome == [[({5}, [])] * 5] * 4 and "WARNING" not in outcome.said
    sizes = [path.stat().st_size for path in tmp_path.glob("columns/*/step-*/*.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 0.8 * WHOLE["wide"].nbytes
    for layout in ("columns", "boxed", "stages"):
        assert on_ranks(3, restores_as, tmp_path / layout, "flat", "stages") == [({5}, [])] * 3
        assert export(tmp_path / layout).returncode == 0
        assert frozen(safetensors.torch.load_file(tmp_path / layout / "out.safetensors")) == frozen(WHOLE)


def restore_with_own_shard_only(folder):
    save_as(folder, "columns")
    opened = set()
    sys.addaudithook(lambda event, arguments: opened.add(str(arguments[0])) if event == "open" else None)
    outcome = restores_as(folder, "columns")
    return outcome, {os.path.basename(path) for path in opened if path.endswith(".safetensors")}


def test_on_an_unchanged_layout_a_rank_reads_only_its_own_shard(tmp_path):
    outcome = on_ranks(4, restore_with_own_shard_only, tmp_path)

    assert outcome == [(({5}, []), {f"rank-0000{rank}.safetensors"}) for rank in range(4)]


def save_replicas_that_differ(folder):
    save(folder, {"w": Sharded(np.full(4, dist.get_rank() + 1), [4], replicas=[0, 1])}, 0)
    restore(folder, state := {"w": Sharded(np.zeros(4, int), [4], replicas=[0, 1])})
    return state["w"].local.tolist()


def test_replicas_that_differ_each_get_their_own_back_and_another_layout_gets_the_first(tmp_path):
    outcome = on_ranks(2, save_replicas_that_differ, tmp_path)

    assert outcome == [[1] * 4, [2] * 4] and "replicated state differs" in outcome.said
    restore(tmp_path, state := {"w": np.zeros(4, int)})
    assert state["w"].tolist() == [1] * 4


def test_a_whole_array_restores_into_parts_and_a_part_without_an_example_as_it_was(tmp_path):
    late = Sharded(np.arange(2), [5], start=3).add(np.arange(3), start=0)
    save(tmp_path, {"whole": np.arange(12).reshape(3, 4), "late": late}, 0)

    restore(tmp_path, state := {"whole": Sharded(np.zeros(6, int), (3, 4), start=3), "late": None})

    assert state["whole"].local.tolist() == [3, 4, 5, 6, 7, 8]
    assert [(part.local.tolist(), part.region.span) for part in state["late"].parts] == [
        ([0, 1], (3, 5)),
        ([0, 1, 2], (0, 3)),
    ]


@pytest.mark.parametrize(
    ("offsets", "problem"), [((0,), "leave a gap"), ((0, 1, 2), "overlap"), ((0, 1), "gap"), ((2,), "gap")]
)
def test_parts_that_do_not_make_up_the_whole_are_not_joined(tmp_path, offsets, problem):
    declared = Sharded(np.ones(0), [4])
    for offset in offsets:
        declared.add(np.ones(2), [offset])
    with pytest.raises(CheckpointError, match="parts of w overlap or leave a gap"):
        save(tmp_path, {"w": declared}, 0)
    declared.must_be_covered = False  # as Megatron's are
    save(tmp_path, {"w": declared}, 0)

    with pytest.raises(CheckpointError, match=f"The saved parts of w .*{problem}"):
        restore(tmp_path, {"w": np.zeros(4)})
    assert restore(tmp_path, {"w": declared}) == 0


def save_without_naming_the_replicas(folder):
    save(folder, {"fits": cut(WHOLE["layers"], "flat"), "w": Sharded(np.ones(4), [4])}, 0)


def test_all_ranks_refuse_to_save_parts_that_overlap(tmp_path):
    outcome = on_ranks(2, save_without_naming_the_replicas, tmp_path)

    assert all("parts of w overlap" in str(each) for each in outcome)


def save_replicas_that_come_to_differ_in_one_value(folder):
    with Checkpointer(folder, state := {"w": np.zeros(1 << 16)}, replicated=["w"]) as ckpt:
        ckpt.snapshot(0)
        state["w"][5] = dist.get_rank()
        ckpt.save(1)
    restore(folder, state := {"w": np.zeros(1 << 16)}, replicated=["w"])
    return state["w"][5]


def test_replicas_are_compared_whole_for_each_file(tmp_path):
    assert on_ranks(2, save_replicas_that_come_to_differ_in_one_value, tmp_path) == [0, 1]


def test_another_shape_is_refused_unless_it_is_padding(tmp_path):
    save(tmp_path, {"w": Sharded(np.ones((3, 2)), (3, 2))}, 0)
    longer = Sharded(np.full((2, 2), 7.0), (4, 2), (2, 0))

    with pytest.raises(CheckpointError, match=r"w is the array float64\[4, 2\] in the job, but"):
        restore(tmp_path, {"w": longer})
    longer.is_padded = True
    restore(tmp_path, {"w": longer})
    assert longer.local.tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    ("local", "options", "message"),
    [
        (np.ones((2, 4)), {"offset": (2, 0)}, "does not fit"),
        (np.ones((2, 4)), {"offset": (0,)}, "does not fit"),
        (np.ones(4), {"start": 9}, "without padding"),
        (np.ones((2, 2)), {"start": 0}, "pass it flat"),
        (np.ones(4), {"offset": (-1, 0)}, "not negative"),
        ([1.0], {}, "got a list"),
    ],
)
def test_a_wrong_declaration_is_refused(local, options, message):
    with pytest.raises(CheckpointError, match=message):
        Sharded(local, (3, 4), **options)


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_stretch_is_made_of_boxes_in_row_order(shape, data):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    start, end = sorted(data.draw(st.integers(0, numbers.size)) for _ in range(2))
    box = tuple((0, size) for size in shape)

    found = [np.ravel(numbers[tuple(slice(*side) for side in each)]) for each, _ in Region(box, (start, end)).boxes()]

    assert [number for each in found for number in each] == list(range(start, end))
    spans = [(0, start), (start, end), (end, numbers.size)]
    assert fill_exactly([each for span in spans for each, _ in Region(box, span).boxes()], box)


def test_regular_replicas_are_not_listed():
    ranks = np.arange(4096).reshape(8, 4, 16, 8)[:, 1, :, 2:4].ravel().tolist()

    assert not (mesh := Mesh.folded(ranks)).ranks and mesh.grid.ravel().tolist() == ranks
    assert Mesh.folded([0, 1, 5]).grid.tolist() == [0, 1, 5]
