"""Runs that move between the real PaddleNLP and PyTorch."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import anyshard
from anyshard.tools.convert import convert
from support import paddle_ranks
from support.paddle_ranks import SAMPLES
from support.ranks import run

pytestmark = pytest.mark.paddlenlp

in_paddlenlp = partial(paddle_ranks.run, environment="paddlenlp", deadline=280)
# The vocabulary equals the width, so that nothing but the table tells the head's orientation.
CONFIG = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
BATCHES = np.random.default_rng(0).integers(3, 32, (9, 4, 9))


def train_in_torch(family, config, load=None, save=None, **options):
    """Steps as PaddleNLP's Trainer does, under FSDP2. Saves after step 4."""
    import transformers
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(7)
    settings = getattr(transformers, f"{family}Config")(**config)
    model = getattr(transformers, f"{family}ForCausalLM")(settings)
    for module in (*model.model.layers, model):
        fully_shard(module)
    exempt = {p for name, p in model.named_parameters() if "norm" in name or "bias" in name}
    groups = [
        {"params": [p for p in model.parameters() if p not in exempt], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p in exempt], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, len(BATCHES))
    state, losses = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, []
    for step in range(anyshard.load(load, state, **options).step if load else 0, len(BATCHES)):
        words = torch.tensor(BATCHES[step])
        logits = model(input_ids=words[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), words[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
        if save and step == 3:
            anyshard.save(save, state)
    return losses


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("Llama", {}),
        ("Llama", FUSED),
        ("Qwen2", FUSED | {"tie_word_embeddings": True}),
        ("Mistral", {}),
    ],
    ids=["llama", "fused", "qwen2-fused-tied", "mistral"],
)
def test_a_paddlenlp_run_continues_under_fsdp2(family, extra, tmp_path):
    from transformers import AutoModelForCausalLM

    config, path = CONFIG | extra, tmp_path / "checkpoint-4"
    ((losses, tensors, _),) = in_paddlenlp(
        1, "paddlenlp_jobs.train", family, config, BATCHES, str(tmp_path), 4
    )
    assert any("qkv_proj" in name for name in tensors) == bool(extra)
    plain = {key: value for key, value in config.items() if key not in FUSED}
    for continued in run(2, train_in_torch, family, plain, load=path):
        np.testing.assert_allclose(continued, losses[4:], atol=1e-3, rtol=0)

    # The same through our own format, by way of a PaddleNLP model that is fused the other way.
    other, native = (plain if extra or family == "Mistral" else plain | FUSED), tmp_path / "native"
    (logits,) = in_paddlenlp(
        1, "paddlenlp_jobs.load_and_save", family, other, str(path), BATCHES[0], str(native)
    )
    for source in (path, native):
        convert(str(source), str(tmp_path / "hf"), "hf", overwrite=True)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
        ours = model(torch.tensor(BATCHES[0])).logits.detach()
        np.testing.assert_allclose(ours, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "tied"), [("Llama", False), ("Qwen2", True)])
def test_an_fsdp2_run_continues_in_paddlenlp(family, tied, tmp_path):
    config = CONFIG | {"tie_word_embeddings": tied}
    saved, converted = tmp_path / "torch/checkpoint-4", tmp_path / "converted"
    losses, _ = run(2, train_in_torch, family, config, save=saved)
    convert(str(saved), str(converted), "paddlenlp")
    ((continued, _, _),) = in_paddlenlp(
        1, "paddlenlp_jobs.train", family, config, BATCHES, str(tmp_path), resume=str(converted)
    )
    np.testing.assert_allclose(continued, losses[4:], atol=1e-3, rtol=0)

    # Straight into a fused Paddle model, whose own checkpoint PaddleNLP and PyTorch both take.
    native = tmp_path / "paddle/checkpoint-4"
    job = family, config | FUSED, str(saved), BATCHES[0], str(native)
    (logits,) = in_paddlenlp(1, "paddlenlp_jobs.load_and_save", *job)
    (theirs,) = in_paddlenlp(1, "paddlenlp_jobs.pretrained_logits", family, str(converted), job[3])
    np.testing.assert_allclose(logits, theirs, atol=1e-5, rtol=0)
    convert(str(native), str(tmp_path / "back"), "torch")
    before, after = anyshard.open(saved), anyshard.open(native)
    assert any("qkv_proj" in name for name in after)
    back = anyshard.open(tmp_path / "back")
    moments = [name for name in before if name.endswith("exp_avg_sq") and "proj" in name]
    assert moments and all(np.array_equal(before[name], back[name]) for name in moments)


def test_fused_gates_under_tensor_parallelism(tmp_path):
    whole, name = np.arange(48, dtype=np.float32).reshape(4, 12), "gate_up_fused_proj.weight"
    native = str(tmp_path / "native")
    slices = in_paddlenlp(2, "paddlenlp_jobs.fused_under_tensor_parallelism", whole, native)
    assert np.array_equal(anyshard.open(native)[f"model/{name}"], whole)

    (folder := tmp_path / "unified").mkdir()
    save_file({name: whole}, folder / "model.safetensors", {"format": "np"})
    for rank, mine in enumerate(slices):
        moments = {f"{name}/moment1_0": np.ascontiguousarray(mine)}
        save_file(moments, folder / f"optimizer.tp{rank:02d}.safetensors", {"format": "np"})
    assert np.array_equal(anyshard.open(folder)[f"optimizer/model/{name}/exp_avg"], whole)


def test_lora(tmp_path):
    job = "Llama", CONFIG, BATCHES[:4], str(tmp_path), 4
    ((_, tensors, logits),) = in_paddlenlp(1, "paddlenlp_jobs.train", *job, lora=True)
    path = tmp_path / "checkpoint-4"
    arrays, adapters = anyshard.open(path), [name for name in tensors if "lora_" in name]
    assert {name for name in arrays if name.startswith("model/")} == {
        f"model/{n}" for n in adapters
    }
    assert all(np.array_equal(arrays[f"model/{name}"], tensors[name]) for name in adapters)
    job = "Llama", CONFIG, str(path), BATCHES[0], str(tmp_path / "native")
    (loaded,) = in_paddlenlp(1, "paddlenlp_jobs.load_and_save", *job, lora=True)
    np.testing.assert_allclose(loaded, logits, atol=1e-6)
    with pytest.raises(anyshard.CheckpointError, match="LoRA adapter"):
        convert(str(path), str(tmp_path / "hf"), "hf")


def test_paddlenlp_reads_the_bf16_that_we_write(tmp_path):
    sample = SAMPLES / "bf16"
    convert(str(sample / "checkpoint"), str(tmp_path / "native"), "anyshard")
    with pytest.raises(anyshard.CheckpointError, match="no learning rate"):
        convert(str(tmp_path / "native"), str(tmp_path / "out"), "paddlenlp")
    sample = SAMPLES / "fp32"
    convert(str(sample / "checkpoint"), str(tmp_path / "out"), "paddlenlp", dtype="bfloat16")
    config = json.loads((sample / "checkpoint/config.json").read_text())
    (loaded,) = in_paddlenlp(1, "paddlenlp_jobs.resume_bf16", config, str(tmp_path / "out"))
    wanted = load_file(sample / "expected.safetensors")
    for name, (weight, master) in loaded.items():
        assert np.array_equal(master, wanted[f"model/{name}"])
        assert np.array_equal(weight, torch.tensor(master).bfloat16().float())
