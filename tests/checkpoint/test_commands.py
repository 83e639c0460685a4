"""slurmrecover checkpoint list, verify and export."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from saving import flip_a_bit, save


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "ckpt", {"step": 0, "weights": {"a": np.arange(3e6), "b": [np.ones(3, "i1")]}}, 1, 2)
    return tmp_path / "ckpt"


def conditions(result):
    return {each["step"]: each["condition"] for each in json.loads(result.stdout)["checkpoints"]}


def test_list_and_verify(folder, run_cli):
    assert "complete, newest" in run_cli("checkpoint", "list", folder).stdout.splitlines()[1]
    assert run_cli("checkpoint", "verify", folder).returncode == 0

    flip_a_bit(shard := max(folder.rglob("*.safetensors")), 20_000_000)
    assert conditions(run_cli("checkpoint", "list", folder, "--json")) == {2: "complete", 1: "complete"}
    verified = run_cli("checkpoint", "verify", folder, "--json")
    assert (verified.returncode, conditions(verified)) == (1, {2: "damaged", 1: "complete"})
    assert str(shard) in verified.stdout
    assert run_cli("checkpoint", "verify", folder, "--step=1").returncode == 0

    shard.unlink()
    assert conditions(run_cli("checkpoint", "list", folder, "--json"))[2] == "damaged"


def test_a_terminal_gets_a_progress_bar(folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "slurmrecover", "checkpoint", "verify", folder]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)

    assert b"Verifying" in os.read(ours, 1 << 16)


def test_export_needs_no_pytorch_and_overwrites_nothing_unasked(folder, tmp_path, run_cli):
    (tmp_path / "torch.py").write_text("raise ImportError")
    save(tmp_path / "other", {"model": {"w": torch.ones(2, dtype=torch.float16)}}, 0, compression="zstd")
    without_torch = os.environ | {"PYTHONPATH": str(tmp_path)}
    out = tmp_path / "new/out.safetensors"

    assert run_cli("checkpoint", "export", tmp_path / "other", out, env=without_torch).returncode == 0
    assert "add --force" in run_cli("checkpoint", "export", folder, out, "--key=weights").stderr
    assert safetensors.numpy.load_file(out)["w"].tolist() == [1, 1]
    assert run_cli("checkpoint", "export", folder, out, "--key=weights", "--force").returncode == 0
    assert {name: array.sum() for name, array in safetensors.numpy.load_file(out).items()} == {
        "a": np.arange(3e6).sum(),
        "b.0": 3,
    }


def test_export_of_a_damaged_step_leaves_no_file(folder, tmp_path, run_cli):
    flip_a_bit(max(folder.rglob("*.safetensors")), 10_000_000)
    (out := tmp_path / "out").mkdir()

    assert "choose an earlier step with --step" in run_cli("checkpoint", "export", folder, out, "--key=weights").stderr
    assert list(out.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["list", "nowhere"], "nowhere is not a folder"),
        (["verify", "."], "holds no usable checkpoint"),
        (["verify", "ckpt/attempt-0001"], "inside a checkpoint folder"),
        (["export", "ckpt", "out"], "holds ['step', 'weights']; choose one with --key"),
        (["export", "ckpt", "out", "--key=step"], "holds no arrays"),
        (["export", "ckpt", "out", "--key=weights", "--step=7"], "no usable step 7"),
        (["export", "ckpt", "out", "--key=weights", "--rank=1"], "no rank 1"),
        (["export", "ckpt", "ckpt/.lock/out", "--key=weights"], "Cannot write"),
    ],
)
def test_mistakes(folder, run_cli, arguments, words):
    result = run_cli("checkpoint", *arguments, cwd=folder.parent)

    assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.extended
def test_transformers_loads_an_export(tmp_path, run_cli):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=99, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(9)[None]
    config.save_pretrained(tmp_path / "out")
    expected = model(tokens).logits
    model.transformer.h[0] = torch.compile(model.transformer.h[0])
    save(tmp_path / "ckpt", {"net": model, "optim": torch.optim.AdamW(model.parameters())}, 0)

    assert run_cli("checkpoint", "export", tmp_path / "ckpt", tmp_path / "out").returncode == 0
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and torch.equal(loaded(tokens).logits, expected)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
