"""PEFT models: the base is stored once, and an export is what PEFT itself would have saved."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from click.testing import CliRunner
from saving import frozen, restore, save

from slurmrecover import Checkpointer, CheckpointError, TransformersCallback
from slurmrecover.cli.checkpoint import checkpoint

pytestmark = pytest.mark.extended
TOKENS = torch.arange(16).view(2, 8)
TASK = {"task_type": "CAUSAL_LM"}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**TASK, lora_dropout=0.1),
    "dora, a head and biases": lambda: peft.LoraConfig(use_dora=True, modules_to_save=["lm_head"], bias="all"),
    "embeddings": lambda: peft.LoraConfig(**TASK, trainable_token_indices=[1, 2]),
    "ia3": lambda: peft.IA3Config(**TASK),
    "prompt": lambda: peft.PromptTuningConfig(**TASK, num_virtual_tokens=3),
}


def base(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, attention_bias=True, **sizes))


def trained(model):
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return model


def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def export(*arguments):
    return CliRunner().invoke(checkpoint, ["export", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_export_is_pefts_own_save_and_a_new_run_starts_from_it(tmp_path, kind):
    save(tmp_path / "ckpt", {"model": (model := trained(peft.get_peft_model(base(), CONFIGS[kind]())))}, 0)
    model.save_pretrained(tmp_path / "theirs")

    assert "the adapter of 'model'" in export(tmp_path / "ckpt", tmp_path / "ours")

    ours, theirs = (
        safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")
    )
    assert frozen(ours) == frozen(theirs)
    ours, theirs = (peft.PeftConfig.from_pretrained(tmp_path / name).to_dict() for name in ("ours", "theirs"))
    assert ours | {"base_model_name_or_path": None} == theirs | {"base_model_name_or_path": None}
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "ours")), logits(model))
    restore(
        tmp_path / "new", {"model": (new := peft.get_peft_model(base(), CONFIGS[kind]()))}, init_from=tmp_path / "ours"
    )
    assert torch.equal(logits(new), logits(model))


def test_several_adapters_inside_another_module_and_a_layer_unfrozen_by_hand(tmp_path):
    model = peft.get_peft_model(base(), CONFIGS["lora"]())
    model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False))
    model.base_model.model.model.norm.requires_grad_(True)
    save(tmp_path / "ckpt", {"model": torch.nn.ModuleDict({"net": trained(model)})}, 0)

    export(tmp_path / "ckpt", tmp_path / "out/adapter_model.safetensors")
    export(tmp_path / "ckpt", tmp_path / "whole.safetensors")

    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "out")), logits(model))
    assert json.loads((tmp_path / "out/other/adapter_config.json").read_text())["r"] == 2
    assert len(safetensors.torch.load_file(tmp_path / "whole.safetensors")) == len(model.state_dict())
    with pytest.raises(CheckpointError, match="add --force"):
        export(tmp_path / "ckpt", tmp_path / "out")


@pytest.mark.slow
def test_resized_embeddings_go_with_the_adapter(tmp_path):
    base().save_pretrained(tmp_path / "base")
    loaded = [transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base") for _ in range(2)]
    for each in loaded:
        each.resize_token_embeddings(120, mean_resizing=False)
    save(tmp_path / "ckpt", {"model": (model := trained(peft.get_peft_model(loaded[0], CONFIGS["lora"]())))}, 0)

    export(tmp_path / "ckpt", tmp_path / "out")

    assert torch.equal(logits(peft.PeftModel.from_pretrained(loaded[1], tmp_path / "out")), logits(model))


def test_an_adapter_that_peft_computes_is_saved_but_not_exported(tmp_path):
    config = peft.PromptEncoderConfig(**TASK, num_virtual_tokens=3, encoder_hidden_size=8)
    save(tmp_path / "ckpt", {"model": (model := trained(peft.get_peft_model(base(), config)))}, 0)

    restore(tmp_path / "ckpt", again := {"model": peft.get_peft_model(base(1), config)})

    assert frozen(again["model"]) == frozen(model)
    with pytest.raises(CheckpointError, match=r"output of an encoder; restore\(\) it"):
        export(tmp_path / "ckpt", tmp_path / "out")


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_base_that_an_adapter_is_merged_into_is_saved_as_it_is_then(tmp_path, merge):
    with Checkpointer(tmp_path / "ckpt", {"model": (model := peft.get_peft_model(base(), CONFIGS["lora"]()))}) as ckpt:
        ckpt.snapshot(0)
        getattr(trained(model), merge)()
        ckpt.save(1)

    export(tmp_path / "ckpt", tmp_path / "out", "--format=safetensors")

    assert frozen(safetensors.torch.load_file(tmp_path / "out")) == frozen(model)


class Fault(Exception):
    pass


def run_trainer(folder, seed, fails_at=None):
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == fails_at:
                raise Fault

    model = peft.get_peft_model(base(seed), CONFIGS["lora"]())
    settings = {"max_steps": 6, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "learning_rate": 0.01}
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(24, 4)]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), train_dataset=rows)
    trainer.add_callback(TransformersCallback(trainer, folder / "ckpt", run=1, snapshot_every=1, persist_every=2))
    trainer.add_callback(Failing())
    trainer.train()
    return model


def run_lightning(folder, seed, fails_at=None):
    import lightning

    from slurmrecover import LightningCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            if self.global_step + 1 == fails_at:
                raise Fault
            return self.net(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    (module := Module()).net = peft.get_peft_model(base(seed), CONFIGS["lora"]())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = LightningCallback(folder / "ckpt", run=1, snapshot_every=1, persist_every=2)
    trainer = lightning.Trainer(max_steps=6, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.arange(96).view(24, 4), batch_size=8))
    return module.net


@pytest.mark.parametrize("run", [run_trainer, pytest.param(run_lightning, marks=pytest.mark.slow)])
def test_a_trainer_stores_the_base_once_and_never_resumes_on_another(tmp_path, run):
    expected = run(tmp_path / "calm", seed=0)
    with pytest.raises(Fault):
        run(tmp_path / "hit", seed=0, fails_at=5)

    found = run(tmp_path / "hit", seed=1)

    assert frozen(found) == frozen(expected)
    [stored] = (tmp_path / "hit/ckpt/frozen").glob("*/*.safetensors")
    shards = (tmp_path / "hit/ckpt").glob("attempt-*/step-*/*.safetensors")
    assert max(each.stat().st_size for each in shards) < stored.stat().st_size / 2
    export(tmp_path / "hit/ckpt", tmp_path / "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "out")), logits(expected))
