"""Quantized Hugging Face folders: FP8 as transformers dequantizes it, and the refusals."""

import json
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard.tools.convert import convert
from support.architectures import build
from support.oracle import assert_same, gathered
from support.pretrained_loads import assert_like_from_pretrained
from support.ranks import run

FP8 = torch.float8_e4m3fn
WEIGHT = "model.layers.0.mlp.up_proj.weight"


def codes_and_scales(shape, block):
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    return (torch.randn(shape) * 50).to(FP8), torch.rand(grid) / 100


def write(folder, tensors, block, config=None, method="fp8"):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method, "weight_block_size": list(block)}
    (folder / "config.json").write_text(
        json.dumps({**(config or {}), "quantization_config": settings})
    )


def quantize(model, folder, block=(8, 16), edit=dict, method="fp8"):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = codes_and_scales(tensors[name].shape, block)
    write(folder, edit(tensors), block, json.loads((folder / "config.json").read_text()), method)


def exponents(tensors):
    return {k: (t * 500 + 118).byte() if k.endswith("_inv") else t for k, t in tensors.items()}


@pytest.mark.parametrize(
    ("name", "dtype", "block", "edit"),
    [
        ("qwen3", torch.float32, (128, 128), dict),
        ("qwen3", torch.float16, (1, 16), exponents),
        ("qwen3_moe", torch.bfloat16, (8, 16), dict),
    ],
)
def test_fp8_equals_from_pretrained(name, dtype, block, edit, tmp_path):
    quantize(build(name).to(dtype), tmp_path, block, edit)
    report = assert_like_from_pretrained(tmp_path, build(name, seed=1).to(dtype))
    assert not report.unexpected


def test_open_and_convert_say_that_they_give_codes_and_the_copy_loads(tmp_path, caplog):
    quantize(model := build("qwen3_moe"), folder := tmp_path / "fp8")
    for call in (
        lambda: anyshard.open(folder),
        lambda: convert(str(folder), str(tmp_path / "fp8.pt"), "torch"),
        lambda: convert(str(folder), str(tmp_path / "ours")),
        lambda: anyshard.open(tmp_path / "ours"),
    ):
        caplog.clear()
        call()
        assert caplog.text.count("mean nothing without their scales") == 1
    caplog.clear()
    anyshard.load(tmp_path / "ours", {"model": model})
    assert_same(gathered(model), gathered(type(model).from_pretrained(folder)))
    assert "scales" not in caplog.text


def test_a_load_that_is_not_strict_never_takes_codes_without_their_scales(tmp_path):
    quantize(model := build("qwen3"), folder := tmp_path / "fp8")
    convert(str(folder), str(tmp_path / "fp8.pt"), "torch")
    for path, target in ((tmp_path / "fp8.pt", model), (folder, model.state_dict())):
        with pytest.raises(anyshard.StateMismatchError, match="no place for the scales"):
            anyshard.load(path, {"model": target}, strict=False, cast=True)
    assert_same(gathered(model), gathered(build("qwen3")))


def test_a_dequantized_model_is_not_saved_as_quantized(tmp_path):
    quantize(model := build("qwen3"), tmp_path / "fp8")
    model = type(model)(type(model.config).from_pretrained(tmp_path / "fp8"))
    anyshard.load(tmp_path / "fp8", {"model": model})
    anyshard.save(tmp_path / "ours", {"model": model})
    assert "quantization_config" not in (tmp_path / "ours/config.json").read_text()
    assert_like_from_pretrained(tmp_path / "ours", build("qwen3", seed=1))


def _sharded(folder):
    model = fully_shard(build("qwen3_moe", seed=1))
    anyshard.load(folder, {"model": model})
    return gathered(model)


@pytest.mark.slow
def test_fp8_into_shards_that_cut_its_blocks(tmp_path):
    quantize(model := build("qwen3_moe"), tmp_path)
    assert_same(run(3, _sharded, tmp_path)[0], gathered(type(model).from_pretrained(tmp_path)))


def holding(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, torch.zeros_like(tensor))
    return module


@pytest.mark.parametrize(("shape", "block"), [((3, 577, 1000), (128, 128)), ((600, 1024), (1, 2))])
def test_stacked_matrices_ragged_edges_and_many_scales(shape, block, tmp_path):
    torch.manual_seed(0)
    codes, scales = codes_and_scales(shape, block)
    write(tmp_path, {"weight": codes, "weight_scale_inv": scales}, block, {"model_type": "mine"})
    factors = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    expected = codes.float() * factors[..., : shape[-2], : shape[-1]]
    anyshard.load(tmp_path, {"model": (model := holding(weight=expected))})
    assert_same(model.weight, expected)

    convert(str(tmp_path), str(ours := tmp_path.with_name(f"{tmp_path.name}-ours")))
    anyshard.load(ours, {"model": (model := holding(weight=expected))})
    assert_same(model.weight, expected)
    (file,) = ours.glob("model-*")
    file.write_bytes(file.read_bytes().replace(scales.numpy().tobytes()[-8:], bytes(8)))
    with pytest.raises(anyshard.CorruptCheckpointError, match="scales fail their checksum"):
        anyshard.load(ours, {"model": model})


@pytest.mark.slow
def test_memory_does_not_grow_with_the_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr("anyshard.storage.local.store.LocalStore.readers", 1)
    codes = torch.ones(8192, 8192, dtype=FP8)
    write(tmp_path, {"weight": codes, "weight_scale_inv": torch.full((64, 64), 3.0)}, (128, 128))
    model = holding(weight=codes.bfloat16())
    tracemalloc.start()
    anyshard.load(tmp_path, {"model": model})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (model.weight == 3).all() and peak < codes.nbytes * 3 // 4


def test_a_model_that_is_quantized_alike_takes_the_codes(tmp_path):
    codes, scales = codes_and_scales((8, 8), (4, 4))
    write(tmp_path, tensors := {"weight": codes, "weight_scale_inv": scales}, (4, 4))
    anyshard.load(tmp_path, {"model": (model := holding(**tensors))})
    assert_same(dict(model.state_dict()), tensors)
    with pytest.raises(anyshard.CheckpointError, match="quantized otherwise"):
        anyshard.load(tmp_path, {"model": holding(weight=codes)}, strict=False)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("gptq", {}, "quantized with gptq"),
        ("compressed-tensors", {}, "quantized with compressed-tensors"),
        (None, {}, r"no config\.json"),
        ("fp8", {f"{WEIGHT}_scale_inv": None}, "up_proj.*has no scales"),
        ("fp8", {f"{WEIGHT}_scale_inv": torch.ones(5, 2)}, "up_proj.*do not fit"),
        ("fp8", {WEIGHT: torch.ones(48, 16, dtype=torch.int8)}, "up_proj.*is int8"),
        ("fp8", {WEIGHT: torch.ones(42, 32, dtype=FP8)}, "up_proj.*blocks may be"),
    ],
)
def test_refusals_whatever_strict_says(method, changes, message, tmp_path):
    def edit(tensors):
        return {name: t for name, t in (tensors | changes).items() if t is not None}

    quantize(build("qwen3"), tmp_path, edit=edit, method=method)
    if method is None:
        (tmp_path / "config.json").unlink()
    model = build("qwen3", seed=1)
    for strict in (True, False):
        with pytest.raises(anyshard.CheckpointError, match=message) as refusal:
            anyshard.load(tmp_path, {"model": model}, strict=strict, cast=True)
        assert not isinstance(refusal.value, anyshard.CorruptCheckpointError)
    assert_same(gathered(model), gathered(build("qwen3", seed=1)))
    assert f"model/{WEIGHT}" in anyshard.open(tmp_path)
