"""Read-only NVML and ordinary CUDA work on a real card."""

import asyncio
from pathlib import Path

import pytest
import torch

from slurmrecover import Checkpointer
from slurmrecover.node.inventory import list_gpus
from slurmrecover.node.nvml import Nvml

DRIVER = Path("/proc/driver/nvidia")


@pytest.mark.skipif(not list(DRIVER.glob("gpus/*")), reason="needs an NVIDIA driver")
def test_the_probe_reads_a_gpu_that_the_driver_lists():
    async def read():
        nvml = Nvml(lambda event: None, timeout=30)
        running = asyncio.create_task(nvml.run())
        try:
            return await nvml.read(list_gpus(DRIVER)[0].uuid), nvml.watching
        finally:
            running.cancel()
            await asyncio.wait([running])

    reading, watching = asyncio.run(read())
    assert watching
    assert reading.remap_pending is not None or reading.retirement_pending is not None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_state_and_its_generator_come_back(tmp_path):
    state = {"weights": torch.randn(1000, device="cuda", dtype=torch.bfloat16)}
    saved = state["weights"].clone()
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(0)
        drawn = torch.rand(4, device="cuda")
        state["weights"].zero_()

        assert ckpt.restore() == 0
    assert torch.equal(state["weights"], saved) and torch.equal(torch.rand(4, device="cuda"), drawn)
