"""JAX, Flax and Optax, in processes that cannot import PyTorch."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors

pytestmark = pytest.mark.extended
JOB = Path(__file__).parent / "jobs/jax_job.py"


def launch(function, folder, processes, devices):
    """Each process's exit status, and all that they printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with open(folder / "said", "w") as said:
        commands = ([JOB, port, rank, processes, devices, function, folder] for rank in range(processes))
        ranks = [subprocess.Popen([sys.executable, *map(str, each)], stdout=said, stderr=said) for each in commands]
    try:
        return [rank.wait(150) for rank in ranks], (folder / "said").read_text()
    finally:
        for rank in ranks:
            rank.kill()


def run(function, folder, processes=1, devices=1):
    statuses, said = launch(function, folder, processes, devices)
    assert statuses == [0] * processes, said
    return [json.loads((folder / f"result-{rank}").read_text()) for rank in range(processes)], said


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    return folder, *run("resumes", folder, processes=2, devices=2)


def test_two_processes_resume_exactly_each_from_its_own_shard_and_store_replicas_once(trained):
    folder, results, said = trained

    assert [each["shards"] for each in results] == [["rank-00000.safetensors"], ["rank-00001.safetensors"]]
    sizes = [path.stat().st_size for path in max(folder.glob("calm/*/step-*")).glob("*.safetensors")]
    assert len(sizes) == 2 and max(sizes) < 0.7 * 128 * 256 * (2 + 4 + 2) and "WARNING" not in said


def test_export_joins_the_shards(trained, run_cli):
    folder, results, _ = trained

    assert run_cli("checkpoint", "export", folder / "calm", folder / "out.safetensors", "--key=train").returncode == 0

    kernel = dict(safetensors.deserialize((folder / "out.safetensors").read_bytes()))["params.kernel"]
    assert (kernel["dtype"], kernel["shape"], kernel["data"].hex()) == ("BF16", [128, 256], results[0]["kernel"])


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "devices"), [(1, 1), (1, 8), (2, 1), (4, 1)])
def test_another_mesh_restores_it_also_into_an_abstract_state(trained, processes, devices):
    folder, results, _ = trained

    assert run("on_another_mesh", folder, processes, devices)[0] == [[results[0]["values"]] * 2] * processes


@pytest.mark.slow
def test_a_process_that_raises_does_not_wait_for_the_others_and_they_notice(tmp_path):
    statuses, said = launch("fails_alone", tmp_path, processes=2, devices=1)

    assert statuses == [1, 1] and "ZeroDivisionError" in said and "Another rank has ended" in said
    assert "Shutdown barrier" not in said


@pytest.mark.slow
def test_nnx_objects_are_restored_in_place(tmp_path):
    [[calm, hit, split]], said = run("with_nnx", tmp_path)

    assert calm == hit == split and "WARNING" not in said


@pytest.mark.slow
def test_mistakes_are_named_and_a_divergence_is_not_resumed_from(tmp_path):
    [found], said = run("mistakes", tmp_path)

    assert "w was donated" in found["donated"] and "has diverged" in found["diverged"]
    assert "train.params.w is the array float32[5] in the job" in found["shape"]
    assert "build it first" in found["unbuilt"] and "has no values yet" in found["abstract"]
    assert (found["last good"], found["first"]) == (2, 0)
    assert "would overwrite the run" in found["own variable"][0] and not found["own variable"][1]
    assert "would lose all training" in found["stale"] and said.count("have not changed") == 1
