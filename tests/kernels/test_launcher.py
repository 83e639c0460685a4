"""Under Numba's simulator, Triton's interpreter, and a CuPy that compiles for the host."""

import random
import signal
import threading

import cupy
import manual
import numpy as np
import pytest
import triton
import triton.language as tl
from counting_kernels import (
    BLOCK,
    LANGUAGES,
    SOURCE,
    amount,
    build,
    count_in_numba,
    count_in_triton,
    on_host,
    run_with_random_stops,
)
from numba import cuda
from saving import on_ranks, steps_on_disk

from slurmrecover import (
    Checkpointer,
    CheckpointError,
    InterruptibleKernel,
    KernelError,
    cuda_include_dir,
    make_interruptible,
)
from slurmrecover.kernels import triton as for_triton
from slurmrecover.kernels.numba import skip_block

each_language = pytest.mark.parametrize("language", LANGUAGES)
ONE = np.int32(1)


def half_done(language="cupy", grid=(200,)):
    for _ in range(20):  # on a busy machine, all blocks can be done before the stop
        kernel, cells = build(language, grid)
        while not (kernel.blocks_done or kernel.runs):
            kernel.launch(cells, amount(language, 1), seconds=0.002)
        if not kernel.runs:
            return kernel, cells
    raise AssertionError("the kernel never stopped half way")


@each_language
@pytest.mark.extended
@pytest.mark.parametrize("grid", [(37,), (7, 5), (3, 3, 4)], ids=str)
def test_every_block_runs_exactly_once(language, grid):
    chance, stops = random.Random(str(grid)), 0
    for _ in range(20):
        if (stops := stops + run_with_random_stops(language, grid, chance, 0.3 if language == "numba" else 0.01)) >= 4:
            break
    assert stops >= 4


@each_language
@pytest.mark.extended
def test_a_run_goes_on_from_a_checkpoint_in_new_objects(tmp_path, language):
    kernel, cells = half_done(language, (60,))
    with Checkpointer(tmp_path, {"cells": cells, "kernel": kernel}) as ckpt:
        ckpt.save()

    again, cells = build(language, (60,))
    with Checkpointer(
        tmp_path, {"cells": cells, "kernel": again}, snapshot_every="0.5s" if language == "numba" else "0.01s"
    ) as ckpt:
        assert ckpt.restore() == 0
        assert 0 < again.blocks_done == kernel.blocks_done < 60
        while again.runs < 2:
            again.run(ckpt, cells, amount(language, 1 + again.runs))

    assert (on_host(cells) == 3).all()
    assert max(steps_on_disk(tmp_path)) > 0


def work_on_a_rank(folder):
    import torch.distributed as dist

    kernel, cells = build("cupy", (40 + 600 * dist.get_rank(),))
    with Checkpointer(folder, {"cells": cells, "kernel": kernel}, persist_every="0.05s") as ckpt:
        step = ckpt.restore()
        found = kernel.blocks_done, kernel.runs
        while kernel.runs < 1:
            kernel.run(ckpt, cells, ONE)
    return step, found, set(on_host(cells).tolist())


@pytest.mark.extended
def test_ranks_with_unequal_work_pause_together(tmp_path):
    assert on_ranks(2, work_on_a_rank, tmp_path) == [(None, (0, 0), {1})] * 2

    (step, quick, result), (same_step, slow, same_result) = on_ranks(2, work_on_a_rank, tmp_path)

    assert step == same_step > 0 and result == same_result == {1}
    assert quick == (40, 0) and slow[0] > 40 and slow[1] == 0


def test_stop_makes_run_save_and_go_on(tmp_path):
    kernel, cells = build("cupy", (100,))
    with Checkpointer(tmp_path, {"cells": cells, "kernel": kernel}, snapshot_every="1h", persist_every="1h") as ckpt:
        ckpt.restore()
        kernel.stop()
        kernel.run(ckpt, cells, ONE)
        ckpt.save()
        ckpt.wait()
    assert (on_host(cells) == 1).all() and steps_on_disk(tmp_path) == [0, 1]


def test_ctrl_c_leaves_a_true_mask():
    kernel, cells = half_done(grid=(20_000,))
    threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel.launch(cells, ONE)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert kernel.state_dict() and on_host(cells).sum() == 4 * kernel.blocks_done < 80_000


def test_a_timer_too_short_for_any_block_still_ends():
    kernel, cells = build("triton", (40,))
    assert any(kernel.launch(cells, 1, seconds=0) for _ in range(1000))


def test_the_header_alone_guards_a_kernel():
    source = "#include <slurmrecover.cuh>\n" + SOURCE.replace(
        "amount) {", "amount, unsigned *g) { SLURMRECOVER_INTERRUPTIBLE(g);"
    )
    kernel = InterruptibleKernel(cupy.RawKernel(source, "count", (f"-I{cuda_include_dir()}",)), 70, BLOCK)
    cells = cupy.zeros(280, np.int32)
    while not kernel.launch(cells, ONE, seconds=0.005):
        assert on_host(cells).sum() == 4 * kernel.blocks_done
    assert (on_host(cells) == 1).all()


@cuda.jit
def fails(cells, guard):
    if skip_block(guard):
        return
    cells[len(cells) * cuda.blockIdx.x] = 1


def test_a_failed_launch_is_never_saved(tmp_path):
    kernel, cells = InterruptibleKernel(fails, 3, 1), cuda.to_device(np.zeros(2))
    with pytest.raises(IndexError):
        kernel.launch(cells)
    with pytest.raises(KernelError, match="may be half done"):
        kernel.launch(cells)
    with pytest.raises(CheckpointError, match="may be half done"), Checkpointer(tmp_path, {"kernel": kernel}) as ckpt:
        ckpt.save()


@pytest.mark.parametrize("grid", [(201,), (100, 2), (1, 200)], ids=str)
def test_a_mask_from_another_grid_is_refused(tmp_path, grid):
    with Checkpointer(tmp_path, {"kernel": half_done()[0]}) as ckpt:
        ckpt.save()
    other, _ = build("cupy", grid)
    with Checkpointer(tmp_path, {"kernel": other}) as ckpt, pytest.raises(CheckpointError) as refusal:
        ckpt.restore()
    assert f"is for the grid [200, 1, 1], not {[*grid, 1, 1][:3]}" in str(refusal.value)
    assert other.blocks_done == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"block": [4, 1, 1]}, "for the block"),
        ({"kernel": "other"}, "for the kernel other"),
        ({"code": "other"}, "has changed since this half-finished run"),
        ({"options": {"WIDTH": "8"}}, "for the options"),
        ({"done": np.zeros(6, np.int32)}, "does not fit 200 blocks"),
        ({"done": np.full(7, -1)}, "does not fit 200 blocks"),
        ({"format": 2}, "later release"),
    ],
)
def test_any_other_foreign_mask_is_refused(change, words):
    kernel, _ = half_done()
    with pytest.raises(KernelError, match=words):
        kernel.load_state_dict(kernel.state_dict() | change)


def test_between_runs_the_grid_may_change():
    kernel, cells = build("cupy", (3,))
    assert kernel.launch(cells, ONE)
    (other := build("cupy", (99,))[0]).load_state_dict(kernel.state_dict())
    assert (other.runs, other.blocks_done) == (1, 0)


def test_a_run_that_would_go_wrong_is_refused(tmp_path):
    (kernel, cells), (other, spare) = half_done(), build("cupy", (2,))
    state = {"cells": cells, "kernels": [kernel, other]}
    with Checkpointer(tmp_path, state) as ckpt:
        with pytest.raises(CheckpointError, match=r"call restore\(\)"):
            kernel.run(ckpt, cells, ONE)
        ckpt.restore()
        for call, words in (
            (lambda: kernel.run(ckpt, cells, np.int32(2)), r"arguments \(int32\[800\], 1\), not \(int32\[800\], 2\)"),
            (lambda: kernel.run(ckpt, cells), "takes 2 arguments beside the guard, not 1"),
            (lambda: kernel.run(ckpt, spare, ONE), r"Argument 1 of count, int32\[8\], is not in"),
            (lambda: kernel.run(cells, ONE), "takes a Checkpointer"),
            (lambda: other.run(ckpt, cells, ONE), "half done, so count cannot run"),
            (lambda: build("cupy", (2,))[0].run(ckpt, cells, ONE), "is not in the Checkpointer's state"),
        ):
            with pytest.raises(KernelError, match=words):
                call()
        kernel.run(ckpt, cells, ONE)
        other.run(ckpt, cells[8:16], ONE)
        other.run(ckpt, spare, ONE, unsaved=[spare])
        assert (on_host(cells).sum(), on_host(spare).sum()) == (808, 8)
        with pytest.raises(CheckpointError, match="inside a step"):
            for _ in ckpt.steps(1000):
                kernel.run(ckpt, cells, ONE)


def test_a_device_array_of_another_shape_is_refused(tmp_path):
    with Checkpointer(tmp_path, {"cells": cupy.zeros(3, np.int32)}) as ckpt:
        ckpt.save()
    with Checkpointer(tmp_path, {"cells": cupy.zeros(4, np.int32)}) as ckpt, pytest.raises(CheckpointError) as refusal:
        ckpt.restore()
    assert "int32[4], but int32[3] was saved" in str(refusal.value)


@cuda.jit
def guarded_late(cells, guard):
    cells[0] += 1
    if skip_block(guard):
        return


@cuda.jit(device=True)
def meet():
    cuda.cg.this_grid().sync()


@cuda.jit
def meets(guard):
    if skip_block(guard):
        return
    meet()


@cuda.jit
def guard_first(guard, cells):
    if skip_block(guard):
        return


@triton.jit
def waits(turn, guard):
    if for_triton.skip_block(guard):
        return
    seen = 0
    while seen != tl.program_id(0):
        seen = tl.atomic_add(turn, 0)


@triton.jit
def with_numbas_guard(guard):
    if skip_block(guard):
        return


GUARDED = make_interruptible(SOURCE, "count")
TUNED = triton.heuristics({"WIDTH": lambda _: 4})(count_in_triton)


@pytest.mark.parametrize(
    ("kernel", "how", "words"),
    [
        (guarded_late, {"block": 1}, "does not begin with the guard"),
        (with_numbas_guard, {}, "import skip_block from slurmrecover.kernels.triton"),
        (cupy.RawKernel(SOURCE, "count"), {"block": 1}, "through make_interruptible"),
        (cupy.RawKernel(None, "count"), {"block": 1}, "from a binary"),
        (cupy.RawKernel(GUARDED, "count", enable_cooperative_groups=True), {"block": 1}, "cooperative launch"),
        (meets, {"block": 1}, r"this_grid in meet\(\)"),
        (guard_first, {"block": 1}, "not the last parameter"),
        (waits, {}, "may wait for a block"),
        (TUNED, {}, "wrapped in Heuristics"),
        (count_in_triton, {"options": {"num_ctas": 2}}, "cluster"),
        (count_in_triton, {"block": 128}, "takes no block"),
        (count_in_numba, {}, "needs its block's size"),
        (count_in_numba, {"block": 0}, "block=0 is not"),
        (count_in_numba, {"block": 1, "grid": 2.5}, "grid=2.5 is not"),
        (count_in_numba, {"block": 1, "grid": (2**31 - 1, 9)}, "over the limit"),
        (print, {"block": 1}, "pass a cupy.RawKernel"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_kernel_that_cannot_be_handled_is_refused(kernel, how, words):
    with pytest.raises(KernelError, match=words):
        InterruptibleKernel(kernel, **{"grid": 4} | how)


def test_what_the_refusals_advise_is_accepted():
    assert InterruptibleKernel(waits, 4, allow_locks=True).blocks == 4
    assert InterruptibleKernel(cupy.RawKernel(GUARDED, "_Z5countPiiPj"), 4, 1).blocks == 4
    with pytest.raises(KernelError, match=r"pass cuda.to_device\(cells\)"):
        InterruptibleKernel(count_in_numba, 1, 1).launch(np.zeros(4), 1)


def test_the_manuals_example_runs_each_block_ten_times_however_often_it_is_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        exec(manual.block("python", "docs/kernels.md", "import cupy"), names := {})
        assert set(on_host(names["field"]).tolist()) == {10}


def test_an_edit_of_the_code_is_told_from_one_of_a_comment():
    def code(source):
        raw = cupy.RawKernel(make_interruptible(f'extern "C" __global__ void k(int *p) {{ {source} }}', "k"), "k")
        return InterruptibleKernel(raw, 1, 1).state_dict()["code"]

    assert code("*p += 1;") == code("*p  +=  1; /* once */") != code("*p += 2;")
