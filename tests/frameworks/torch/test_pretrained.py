"""The folder is a transformers model, and a transformers folder loads into a sharded one."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import anyshard
from anyshard.engine.save import plan
from support.oracle import assert_same
from support.ranks import run

TOKENS = torch.arange(12).reshape(2, 6)


def llama(seed=0, tied=True):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "hidden_size": 24, "intermediate_size": 42, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=6, tie_word_embeddings=tied))


def spread(model, layout):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    for layer in model.model.layers:
        if layout == "tp":
            columns = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            parallelize_module(layer.mlp, mesh, {**columns, "down_proj": RowwiseParallel()})
        else:
            fully_shard(layer, mesh=mesh)
    return model if layout == "tp" else fully_shard(model, mesh=mesh)


def opened(path):
    model, info = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(info.values())
    return model


def _save(layout, tied, path):
    anyshard.save(path, {"model": spread(llama(tied=tied), layout)})


@pytest.mark.parametrize(("layout", "tied"), [("ddp", True), ("fsdp2", True), ("tp", False)])
def test_from_pretrained_opens_a_checkpoint(layout, tied, tmp_path):
    run(3, _save, layout, tied, tmp_path)
    assert_same(dict(opened(tmp_path).state_dict()), dict(llama(tied=tied).state_dict()))
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "LlamaForCausalLM"
    ]
    sizes = [path.stat().st_size for path in tmp_path.glob("model-*")]
    assert len(sizes) == 3
    assert max(sizes) < 1.2 * min(sizes)
    assert not (tmp_path / "model.safetensors").exists()


def test_config_follows_the_dtype_and_a_tie_it_does_not_know(tmp_path):
    model = llama(tied=False).bfloat16()
    model.lm_head.weight = model.model.embed_tokens.weight
    anyshard.save(tmp_path, {"model": model})
    assert_same(dict(opened(tmp_path).state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("change", ["renamed", "truncated"])
def test_no_config_that_would_build_another_model(change, tmp_path):
    model = llama()
    if change == "renamed":
        model.model.layers[0].mlp = torch.nn.Linear(24, 24)
    else:
        del model.model.layers[1]
    anyshard.save(tmp_path, {"model": model})
    assert not (tmp_path / "config.json").exists()


def test_model_files_stay_under_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "MODEL_FILE_BYTES", 10_000)
    anyshard.save(tmp_path, {"model": llama()})
    assert all(path.stat().st_size <= 10_000 + 4096 for path in tmp_path.glob("model-*"))
    assert_same(dict(opened(tmp_path).state_dict()), dict(llama().state_dict()))


def _load_on_meta(path):
    with torch.device("meta"):
        model = llama(seed=1)
    spread(model, "fsdp2").to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(float("nan"))
    anyshard.load(path, {"model": model})
    return model(TOKENS).logits.detach()


@pytest.mark.parametrize("form", ["folder", "shards", "file", "ours"])
def test_loads_into_a_sharded_model_built_on_meta(form, tmp_path):
    model = llama()
    if form == "ours":
        anyshard.save(tmp_path, {"model": model})
    else:
        model.save_pretrained(tmp_path, max_shard_size="10KB" if form == "shards" else "1GB")
    path = tmp_path / "model.safetensors" if form == "file" else tmp_path
    for logits in run(2, _load_on_meta, path):
        torch.testing.assert_close(logits, model(TOKENS).logits, rtol=0, atol=1e-6)


class Tokenizer:
    def save_pretrained(self, folder):
        with open(f"{folder}/tokenizer.json", "w") as file:
            file.write("{}")


def test_assets_are_committed_and_pruned_with_the_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    assets = [Tokenizer(), tmp_path / "notes.txt", {"deep/card.md": b"# card"}]
    with anyshard.Checkpointer(tmp_path / "run", keep=1, assets=assets) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"model": llama()})
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-2"]
    for name, text in {
        "tokenizer.json": "{}",
        "notes.txt": "hello",
        "deep/card.md": "# card",
    }.items():
        assert (tmp_path / "run/checkpoint-2" / name).read_text() == text


@pytest.mark.parametrize(
    "name", ["../out", "/abs", "anyshard.json", "state/x", "model.safetensors"]
)
def test_an_asset_cannot_take_any_name(name, tmp_path):
    with pytest.raises(anyshard.CheckpointError, match="cannot be named"):
        anyshard.Checkpointer(tmp_path, assets={name: b""})


def test_filling_transient_buffers_leaves_the_loaded_weights_alone(tmp_path):
    from transformers import CLIPVisionConfig, CLIPVisionModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 4}
    config = CLIPVisionConfig(**sizes, num_attention_heads=2, patch_size=2)
    saved = CLIPVisionModel(config)
    anyshard.save(tmp_path, {"model": saved})
    with torch.device("meta"):
        loaded = CLIPVisionModel(config)
    for buffer in loaded.to_empty(device="cpu").buffers():
        buffer.fill_(-1)
    anyshard.load(tmp_path, {"model": loaded})
    assert_same(
        [loaded.state_dict(), list(loaded.buffers())], [saved.state_dict(), list(saved.buffers())]
    )
