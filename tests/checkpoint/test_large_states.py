"""Large states of odd shapes come back exactly, and in bounded memory."""

import os
import resource
import tracemalloc

import numpy as np
import pytest
import torch
from saving import restore, save

from slurmrecover import Checkpointer
from slurmrecover.checkpoint.folder import Snapshot
from slurmrecover.checkpoint.load.export import SafetensorsExport
from slurmrecover.checkpoint.load.inspect import open_folder
from slurmrecover.checkpoint.load.saved_step import SavedStep
from slurmrecover.checkpoint.save.non_finite import Level, levels_of
from slurmrecover.checkpoint.save.pages import map_populated
from slurmrecover.checkpoint.sharding.spec import runs_of, slices_of, whole
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.storage.slot import new_slot


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [list, dict])
def test_many_plain_values_are_restored_without_a_plan_for_each(tmp_path, kind):
    rows = kind((at, at / 7) for at in range(15_000))
    state = {"rows": kind((at, 0) for at in range(len(rows)))}
    save(tmp_path, {"rows": rows}, 0)

    with Checkpointer(tmp_path, state) as ckpt:
        assert peak_of(ckpt.restore) < 400 * len(rows)  # a plan takes more than that
    assert state["rows"] == rows


def test_a_search_for_arrays_passes_over_the_rows_of_a_table():
    state = {"log": [(1, 0.5), {"loss": 0.5}, [2], 3], "mixed": [(1, np.ones(1))]}

    assert [keys for keys, _ in walk(state)] == [(), ("log",), ("mixed",), ("mixed", 0), ("mixed", 0, 1)]


@pytest.mark.parametrize("text", ["größe", "not UTF-8: \udce9"])
def test_what_json_lacks_comes_back_wherever_it_lies(tmp_path, text):
    odd = [float("nan"), float("inf"), -float("inf"), -0.0, 5e-324, 1e22, 2**70, None]
    saved = [
        text,
        odd,
        tuple(odd),
        dict(zip(odd, odd, strict=True)),
        complex(*odd[:2]),
        b"\xff",
        bytearray(b"\0"),
        *odd,
    ]
    save(tmp_path, {"tuple": saved}, 0)

    restore(tmp_path, state := {"tuple": None})
    assert repr(state["tuple"]) == repr(saved)


def test_a_long_row_is_exported_and_restored_out_of_order_in_bounded_memory(tmp_path):
    row = np.arange(1 << 25, dtype=np.int32)[None]
    save(tmp_path / "ckpt", {"row": row}, 0)
    export = SafetensorsExport(SavedStep(open_folder(tmp_path / "ckpt"), Snapshot(1, 0), 1, None), "row")
    backwards = np.empty_like(row)[:, ::-1]

    assert peak_of(lambda: export.write(tmp_path / "out", int)) < 0.7 * row.nbytes
    assert peak_of(lambda: restore(tmp_path / "ckpt", {"row": backwards})) < 0.7 * row.nbytes
    assert np.array_equal(np.memmap(tmp_path / "out", row.dtype)[-row.size :], row[0])
    assert np.array_equal(backwards, row)


@pytest.mark.parametrize("limit", [1, 4, 5, 12, 30, 200])
@pytest.mark.parametrize("box", [((0, 3), (0, 4), (0, 5)), ((1, 2), (1, 4), (2, 4)), ((0, 2), (3, 4), (4, 5))])
def test_runs_cover_a_box_in_row_order_within_their_limit(box, limit):
    places = np.arange(60).reshape(3, 4, 5)
    runs = [places[slices_of(run, whole(places.shape))].ravel() for run, _ in runs_of(box, places.shape, limit)]

    assert np.array_equal(np.concatenate(runs), places[slices_of(box, whole(places.shape))].ravel())
    assert max(np.ptp(each) for each in runs) < limit


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_transposed_array_is_searched_for_nan_without_a_copy(make):
    array = make((300, 400)).T
    array[7, 9] = float("nan")

    assert arrays.flat_bytes(arrays.backend_of(array).in_memory_order(array)) is not None
    assert levels_of({"array": array}) == {"array": Level.NAN}


def test_a_slot_keeps_its_bytes_and_has_all_its_pages_at_any_size():
    slot = new_slot()
    map_populated(slot, 100)[:] = 7
    for size in (33 << 20, 5_000_001):  # the second as when a restart takes over a larger slot
        memory, before = map_populated(slot, size), resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        memory[100:] = 1

        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 50
        assert (len(memory), memory[99]) == (size, 7)
    os.close(slot)
