"""Folders that transformers, its Trainer and PEFT wrote."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard
from anyshard.interop.translate.experts import ARCHITECTURES, as_saved
from support.oracle import assert_same, gathered
from support.ranks import run

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 11},
    "qwen3_moe": {"num_experts": 3, **EXPERTS},
    "phimoe": {"num_local_experts": 3},
    "gpt_neox": {},
}
NEEDS = {  # what the default configs leave open
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["full_attention"] * 32},
}
INDEX = "model.safetensors.index.json"


def make(kind="llama", seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **KINDS[kind]))


def assert_loads(path, kind="llama"):
    model = make(kind, seed=1)
    anyshard.load(path, {"model": model})
    assert_same(gathered(model), gathered(make(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_names_and_experts_are_as_in_memory(kind, tmp_path):
    make(kind).save_pretrained(tmp_path, max_shard_size="4KB")
    assert_loads(tmp_path, kind)
    assert_same(dict(anyshard.open(tmp_path)), gathered(make(kind)))


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_are_recognised_without_a_config(kind, tmp_path):
    make(kind).save_pretrained(tmp_path, max_shard_size="4KB")
    (tmp_path / "config.json").unlink()
    assert_loads(tmp_path / INDEX, kind)


def test_a_model_with_a_head_and_one_without_load_each_other(tmp_path):
    make().model.save_pretrained(tmp_path / "base")
    assert_loads(tmp_path / "base")
    make().save_pretrained(tmp_path / "whole")
    base = make(seed=1).model
    anyshard.load(tmp_path / "whole", {"model": base})
    assert_same(gathered(base), gathered(make().model))


def test_weights_load_after_deepspeeds_folder_was_deleted(tmp_path):
    make().save_pretrained(tmp_path)
    (tmp_path / "latest").write_text("global_step3")
    assert_loads(tmp_path)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "llama"])
def test_the_inverse_is_what_save_pretrained_writes(kind, tmp_path):
    model = make(kind)
    model.save_pretrained(tmp_path)
    state = model.state_dict()
    saved = as_saved({"model_type": kind}, {name: tuple(t.shape) for name, t in state.items()})
    ours = {
        key: state[name][box.slices()].reshape(shape) for key, (name, box, shape) in saved.items()
    }
    assert_same(ours, load_file(tmp_path / "model.safetensors"))


def _sharded(path):
    model = fully_shard(make("mixtral", seed=1))
    anyshard.load(path, {"model": model})
    return gathered(model)


def test_experts_load_into_a_sharded_model(tmp_path):
    make("mixtral").save_pretrained(tmp_path)
    assert_same(run(3, _sharded, tmp_path)[0], gathered(make("mixtral")))


def test_a_model_with_separate_experts_keeps_them(tmp_path):
    make("qwen3_moe").save_pretrained(tmp_path)
    tensors, model = load_file(tmp_path / "model.safetensors"), torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(last, torch.zeros_like(tensor))
    anyshard.load(tmp_path, {"model": model})
    assert_same(dict(model.state_dict()), tensors)


@pytest.mark.parametrize("shards", [1, 3])
def test_bin_files(shards, tmp_path):
    state = make().state_dict()
    names = [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)]
    names = names if shards > 1 else ["pytorch_model.bin"]
    places = {key: names[i % shards] for i, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_loads(tmp_path)


def test_links_may_lead_to_the_hub_cache_and_nowhere_else(tmp_path):
    repo = tmp_path / "models--a--b"
    make().save_pretrained(repo / "blobs", max_shard_size="4KB")
    for folder in (repo / "snapshots" / "0123", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
        for blob in (repo / "blobs").iterdir():
            (folder / blob.name).symlink_to(blob)
    assert_loads(repo / "snapshots" / "0123")
    with pytest.raises(anyshard.CorruptCheckpointError, match="leads out"):
        anyshard.open(tmp_path / "elsewhere")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved(encoding, tmp_path):
    make("mixtral").save_pretrained(tmp_path, max_shard_size="4KB")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same(dict(anyshard.open(tmp_path)), gathered(make("mixtral")))


def _edit_index(folder, key, name):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][key] = name
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda _, shard: shard.unlink(), "config.json.*but lacks model-00001"),
        (lambda folder, _: (folder / INDEX).unlink(), f"but lacks {INDEX}"),
        (lambda folder, _: [p.unlink() for p in folder.glob("model*")], "but lacks the weights"),
        (lambda _, shard: shard.write_bytes(shard.read_bytes()[:-1]), "model-00001.* is damaged"),
        (lambda _, shard: shard.write_text("version https://git-lfs.github.com/spec"), "lfs pull"),
        (lambda folder, _: (folder / INDEX).write_text("{"), "not the JSON expected"),
        (lambda folder, shard: _edit_index(folder, "x", shard.name), "lacks x, which the index"),
        (lambda folder, shard: _edit_index(folder, "x", str(shard)), "outside its folder"),
    ],
)
def test_incomplete_folders(harm, message, tmp_path):
    make().save_pretrained(tmp_path, max_shard_size="4KB")
    harm(tmp_path, next(tmp_path.glob("model-00001-*")))
    with pytest.raises(anyshard.CorruptCheckpointError, match=message):
        anyshard.open(tmp_path)


def trainer(root, kind, seed):
    arguments = transformers.TrainingArguments(
        root,
        max_steps=5,
        save_steps=3,
        per_device_train_batch_size=2,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": torch.arange(i, i + 6), "labels": torch.arange(6)} for i in range(12)]
    return transformers.Trainer(make(kind, seed), arguments, train_dataset=rows)


class Witness(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, optimizer, lr_scheduler, **_):
        if state.global_step == 3:
            self.seen = gathered(model, optimizer.optimizer), lr_scheduler.state_dict(), draws()


def draws():
    return random.random(), np.random.rand(), torch.rand(1)


def test_a_stock_trainer_checkpoint(tmp_path):
    first, witness = trainer(tmp_path, "mixtral", 0), Witness()
    first.add_callback(witness)
    first.train()
    second = trainer(tmp_path, "mixtral", 1)
    second.create_optimizer_and_scheduler(5)
    model, optimizer, scheduler = second.model, second.optimizer, second.lr_scheduler
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": anyshard.RNG()}
    assert anyshard.load(tmp_path / "checkpoint-3", state).step == 3
    assert_same((gathered(model, optimizer), scheduler.state_dict(), draws()), witness.seen)

    (tmp_path / "checkpoint-3" / "trainer_state.json").unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"lacks trainer_state\.json"):
        anyshard.open(tmp_path / "checkpoint-3")


def _save_with_accelerate(path, kind):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    model = fully_shard(make())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(6)[None]).logits.sum().backward()
    optimizer.step()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    accelerator = Accelerator(cpu=True)
    save_fsdp_model(plugin, accelerator, model, str(path))
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, str(path))
    return gathered(model, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_what_the_trainer_writes_under_fsdp(kind, tmp_path):
    tensors = run(2, _save_with_accelerate, tmp_path, kind)[0]
    model = make(seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    anyshard.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert_same(gathered(model, optimizer), tensors)


@pytest.mark.parametrize("name", ["default", "task"])
def test_a_peft_adapter(name, tmp_path):
    import peft

    def adapted(seed, name):
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj"], modules_to_save=["model.norm"], use_dora=True
        )
        model = peft.get_peft_model(make(), config, adapter_name=name)
        torch.manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_()
        return model

    adapted(0, "default").save_pretrained(tmp_path)
    model = adapted(1, name)
    report = anyshard.load(tmp_path, {"model": model}, strict=False)
    assert not report.unexpected
    assert_same(gathered(model), gathered(adapted(0, name)))
    assert sum(".default." in key for key in anyshard.open(tmp_path)) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES))
def test_every_family_agrees_with_transformers(kind):
    """Default sizes on the meta device, through the step that `save_pretrained` converts with."""
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(kind, **NEEDS.get(kind, {}))
    loader = AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        loader = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = loader.from_config(config)
    state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if "layers." not in name or any(f"layers.{i}." in name for i in (0, 1, 3))
    }
    ours = as_saved({"model_type": kind}, {name: tuple(t.shape) for name, t in state.items()})
    theirs = revert_weight_conversion(model, state)
    assert {k: shape for k, (_, _, shape) in ours.items()} == {
        k: t.shape for k, t in theirs.items()
    }
