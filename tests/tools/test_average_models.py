"""`anyshard average` of real models, from any layout and format, read back by `transformers`."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import anyshard
from anyshard.tools.average import summing
from support import models, oracle, ranks
from support.shell import cli, files, llama, report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def save_under(layouts, folder):
    for layout in layouts:
        with anyshard.Checkpointer(folder / layout, weights=None) as checkpoints:  # as shards
            for seed in range(3):
                checkpoints.save(seed, {"model": models.build(layout, seed)["model"]})
    dcp.save(
        {"model": models.build("fsdp2", 1)["model"].state_dict()}, checkpoint_id=folder / "dcp"
    )


def test_the_same_bits_whatever_the_layouts(tmp_path, monkeypatch):
    ranks.run(2, save_under, ("fsdp2", "tp"), tmp_path)
    states = [models.build("single", seed)["model"].state_dict() for seed in range(3)]
    torch.save({"model": states[2]}, tmp_path / "last.pt")
    cli("average", tmp_path / "fsdp2", tmp_path / "a", "--last", 3)
    oracle.assert_same(load_file(tmp_path / "a" / "model.safetensors"), oracle.mean(states))
    monkeypatch.setattr(summing, "WINDOW_BYTES", 160)
    cli("average", tmp_path / "tp", tmp_path / "b", "--last", 3)
    mixed = [tmp_path / name for name in ("tp/checkpoint-0", "dcp", "last.pt")]
    cli("average", *mixed, tmp_path / "c")
    assert files(tmp_path / "a") == files(tmp_path / "b") == files(tmp_path / "c")


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_the_result_opens_in_transformers(tmp_path, kind):
    import transformers

    inputs = [llama(torch.bfloat16, seed, kind, tie_word_embeddings=True) for seed in range(3)]
    paths = [tmp_path / name for name in ("ours", "hf", "state.pt")]
    assets = {"tokenizer.json": b"{}", "trainer_state.json": b"{}"}
    anyshard.save(paths[0], {"model": inputs[0]}, assets=assets)
    inputs[1].save_pretrained(paths[1], max_shard_size="8kB")
    torch.save({key: value.clone() for key, value in inputs[2].state_dict().items()}, paths[2])
    inputs[0].save_pretrained(tmp_path / "theirs")
    keys = load_file(tmp_path / "theirs" / "model.safetensors").keys()
    for order in ((0, 1, 2), (1, 2, 0)):
        out = tmp_path / f"out{order[0]}"
        assert not report("average", *(paths[i] for i in order), out)["warnings"]
        assert load_file(out / "model.safetensors").keys() == keys
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
        oracle.assert_same(
            dict(model.state_dict()), oracle.mean([inputs[i].state_dict() for i in order])
        )
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert assets.keys() & files(tmp_path / "out1") == {"tokenizer.json"}


@pytest.mark.parametrize("omit", [None, "weights"])
def test_masters_take_the_place_of_weights(tmp_path, omit):
    import transformers

    model = llama(torch.bfloat16, tie_word_embeddings=True)
    twin = llama(torch.bfloat16, tie_word_embeddings=True).float()  # follows the masters
    optimizer = anyshard.offload(torch.optim.SGD(model.parameters(), 1e-4), master_weights=True)
    follower, masters = torch.optim.SGD(twin.parameters(), 1e-4), []
    with anyshard.Checkpointer(tmp_path / "run", omit=omit, assets=model.config) as checkpoints:
        for step in range(3):
            for narrow, wide in zip(model.parameters(), twin.parameters(), strict=True):
                narrow.grad = torch.randn_like(narrow)
                wide.grad = narrow.grad.float()
            optimizer.step()
            follower.step()
            masters.append({key: value.clone() for key, value in twin.state_dict().items()})
            checkpoints.save(step, {"model": model, "optimizer": optimizer})
    for dtype, options in ((torch.bfloat16, ()), (torch.float32, ("--dtype", "fp32"))):
        out = tmp_path / str(dtype)
        done = report("average", tmp_path / "run", out, "--last", 3, *options)
        assert all(source["masters"] for source in done["sources"])
        result = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
        oracle.assert_same(dict(result), oracle.mean(masters, dtype=dtype))


def test_adapters_open_in_peft(tmp_path):
    import peft

    inputs = []
    for seed, alpha in enumerate((4, 8, 8)):
        base = llama()
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, lora_alpha=alpha, init_lora_weights=False)
        inputs.append(peft.get_peft_model(base, config))
    paths = [tmp_path / name for name in ("whole", "peft", "trainable")]
    anyshard.save(paths[0], {"model": inputs[0]})
    inputs[1].save_pretrained(paths[1])
    anyshard.save(paths[2], {"model": inputs[2]}, only="trainable")
    (warning,) = report("average", *paths, tmp_path / "out")["warnings"]
    assert warning.endswith("whole differs in lora_alpha")
    result = peft.PeftModel.from_pretrained(llama(), tmp_path / "out").state_dict()
    oracle.assert_same(dict(result), oracle.mean([model.state_dict() for model in inputs]))


def test_an_ema_is_averaged_with_the_models_config(tmp_path):
    import transformers

    emas = [llama(seed=seed).state_dict() for seed in (1, 2)]
    with anyshard.Checkpointer(tmp_path / "run") as checkpoints:
        for step, ema in enumerate(emas):
            checkpoints.save(step, {"model": llama(), "ema": dict(ema)})
    options = ("--last", 2, "--weights", "ema", "--max-shard-size", "4kB")
    cli("average", tmp_path / "run", tmp_path / "out", *options)
    result = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    oracle.assert_same(dict(result.state_dict()), oracle.mean(emas))


def test_paddles_weights_meet_pytorchs(tmp_path):
    import transformers

    paddle = Path(__file__).parents[1] / "data/paddlenlp/fp32/checkpoint"
    cli("convert", paddle, tmp_path / "hf", "--to", "hf")
    first = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    second = transformers.AutoModelForCausalLM.from_config(first.config)
    anyshard.save(tmp_path / "ours", {"model": second})
    cli("average", tmp_path / "ours", paddle, tmp_path / "out")
    result = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    oracle.assert_same(dict(result), oracle.mean([second.state_dict(), first.state_dict()]))


def test_weights_that_save_pretrained_renames_meet_by_their_keys(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    inputs = [transformers.ViTForImageClassification(config) for _ in range(2)]
    anyshard.save(tmp_path / "ours", {"model": inputs[0]})
    inputs[1].save_pretrained(tmp_path / "hf")
    assert load_file(tmp_path / "hf/model.safetensors").keys() != inputs[1].state_dict().keys()
    for out, paths in (("a", ("ours", "hf")), ("b", ("hf", "ours"))):
        cli("average", *(tmp_path / path for path in paths), tmp_path / out)
        result = transformers.ViTForImageClassification.from_pretrained(tmp_path / out).state_dict()
        oracle.assert_same(dict(result), oracle.mean([model.state_dict() for model in inputs]))
