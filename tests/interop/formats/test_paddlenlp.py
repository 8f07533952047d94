"""Unified checkpoints that PaddleNLP wrote, and damaged or rearranged copies of them."""

import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import anyshard
from anyshard.engine.read.source import ShardQuery
from anyshard.interop.writing.job import Job
from anyshard.ranks.team import Team
from anyshard.run.newest import read_newest
from anyshard.tools.convert import convert
from support.paddle_ranks import SAMPLES, run

NAMES = ["fp32", "grouped", "bf16", "int8", "int4", "unmerged"]
OPTIMIZER, MODEL = (f"{stem}-00001-of-00001.safetensors" for stem in ("optimizer", "model"))


def expected(name):
    return load_file(SAMPLES / name / "expected.safetensors")


def copy(name, tmp_path):
    return shutil.copytree(SAMPLES / name / "checkpoint", tmp_path / "checkpoint")


def write(tensors, path):
    save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, path, {"format": "np"})


def assert_values(path, name):
    arrays, wanted = anyshard.open(path), expected(name)
    for key in wanted.keys() - {"input_ids", "logits"}:
        ours = key if key.startswith("model/") else key.replace("/", "/model/", 1)
        tolerance = 1e-5 if name.startswith("int") else 0
        np.testing.assert_allclose(arrays[ours].astype(np.float32), wanted[key], tolerance, 0, key)


def llama(name):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = json.loads((SAMPLES / name / "checkpoint/config.json").read_text())
    return LlamaForCausalLM(LlamaConfig(**config)).float()


@pytest.mark.parametrize("name", NAMES)
def test_values(name):
    assert_values(SAMPLES / name / "checkpoint", name)


@pytest.mark.parametrize("name", NAMES)
def test_logits_after_conversion_to_hf(name, tmp_path):
    from transformers import AutoModelForCausalLM

    convert(str(SAMPLES / name / "checkpoint"), str(tmp_path / "hf"), "hf")
    model, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    logits = model(torch.tensor(expected(name)["input_ids"])).logits.detach()
    np.testing.assert_allclose(logits, expected(name)["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_loading_into_pytorch(name):
    model, wanted = llama(name), expected(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, weight_decay=0.25)
    anyshard.load(SAMPLES / name / "checkpoint", {"model": model, "optimizer": optimizer})
    for path, parameter in model.named_parameters():
        theirs, state = path.replace("model.", "llama."), optimizer.state[parameter]
        assert state.keys() == {"step", "exp_avg", "exp_avg_sq"} and state["step"] == 4
        for field in ("exp_avg", "exp_avg_sq"):
            values = wanted[f"optimizer/{theirs}/{field}"]
            np.testing.assert_allclose(state[field], values if "embed" in path else values.T, 1e-5)
        if name == "bf16":  # a float32 model takes the masters
            master = wanted[f"master/{theirs}"]
            assert np.array_equal(parameter.detach(), master if "embed" in path else master.T)
    group = optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"]) == (0.5 if name == "bf16" else 0.01, 0.25)


def test_scheduler_and_step():
    model = llama("fp32")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    assert anyshard.load(SAMPLES / "fp32/checkpoint", state).step == scheduler.last_epoch == 4
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 / 6)


def test_masters_stand_in_for_skipped_weights(tmp_path):
    folder = copy("bf16", tmp_path)
    (folder / "master_weights-00001-of-00001.safetensors").replace(folder / MODEL)
    (folder / "master_weights.safetensors.index.json").unlink()
    arrays = anyshard.open(folder)
    assert np.array_equal(arrays["model/lm_head.weight"], expected("bf16")["master/lm_head.weight"])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("fp32", OPTIMIZER),
        ("fp32", "optimizer.safetensors.index.json"),
        ("fp32", "model.safetensors.index.json"),
        ("bf16", "master_weights*"),
        ("int4", "optimizer-00002-of-00002.safetensors"),
        ("unmerged", "optimizer.shard01.safetensors"),
    ],
)
def test_a_missing_file_is_named(name, file, tmp_path):
    folder = copy(name, tmp_path)
    for path in folder.glob(file):
        path.unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=f"lacks {file}"):
        anyshard.open(folder)


def test_an_unfinished_asynchronous_save_is_refused(tmp_path):
    folder = copy("int8", tmp_path)
    signs = [f".{kind}_weight.done.{rank}" for kind in ("model", "optimizer") for rank in (0, 1)]
    for sign in signs[:-1]:
        (folder / sign).write_bytes(pickle.dumps(0))
    with pytest.raises(anyshard.CorruptCheckpointError, match=rf"never finished.*{signs[-1]}"):
        anyshard.open(folder)
    (folder / signs[-1]).write_bytes(pickle.dumps(1))
    assert_values(folder, "int8")
    path = folder / "optimizer-00001-of-00002.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(anyshard.CorruptCheckpointError, match=path.name):
        anyshard.open(folder)


def _cut(tensors, rank):
    def part(key, values):
        if values.ndim < 2:
            return values
        rows = any(word in key for word in ("embed", "o_proj", "down_proj"))
        return np.split(values, 2, axis=0 if rows else 1)[rank]

    return {key: part(key, values) for key, values in tensors.items()}


def _unmerge(folder, stem):
    path = folder / f"{stem}-00001-of-00001.safetensors"
    for rank in range(2):
        write(_cut(load_file(path), rank), folder / f"{stem}.tp{rank:02d}.safetensors")
    path.unlink()
    (folder / f"{stem}.safetensors.index.json").unlink()


def test_tensor_parallel_slices_follow_the_weights(tmp_path):
    folder = copy("fp32", tmp_path)
    _unmerge(folder, "optimizer")
    assert_values(folder, "fp32")


@pytest.mark.paddle
def test_slices_without_weights_need_the_live_model(tmp_path):
    folder = copy("bf16", tmp_path)
    _unmerge(folder, "optimizer")
    _unmerge(folder, "master_weights")
    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(anyshard.StateMismatchError, match="no file records their axis"):
        anyshard.open(folder)["model/lm_head.weight"]
    with pytest.raises(anyshard.StateMismatchError, match=r"weight, .*weight.* only as tensor"):
        source = read_newest(str(folder), lambda source: source)
        source.locate(Team(), [ShardQuery(name) for name in source.entries])
    wanted = {k[7:]: v for k, v in expected("bf16").items() if k.startswith("master/")}
    shapes = {path: values.shape for path, values in wanted.items()}
    (loaded,) = run(1, "paddle_cases.load_by_shapes", str(folder), shapes)
    for path, (weight, moment) in loaded.items():
        assert np.array_equal(weight, wanted[path])
        assert np.array_equal(moment, expected("bf16")[f"optimizer/{path}/exp_avg"])


def test_an_unknown_architecture_asks_for_a_mapping(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    square = np.arange(9, dtype=np.float32).reshape(3, 3)
    write({f"{n}.weight": square for n in ("mixer", "table", "out")}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "mixer", "paddlenlp_version": "3.0"}')
    with pytest.raises(anyshard.StateMismatchError, match=r"model/mixer\.weight.*--transpose"):
        convert(str(folder), str(tmp_path / "hf"), "hf")
    convert(str(folder), str(tmp_path / "hf"), "hf", transpose=["mixer"])
    arrays = anyshard.open(tmp_path / "hf")
    assert np.array_equal(arrays["model/mixer.weight"], square.T)
    assert np.array_equal(arrays["model/table.weight"], square)

    model = torch.nn.ModuleDict({"mixer": torch.nn.Module(), "table": torch.nn.Embedding(3, 3)})
    model.out = torch.nn.Linear(3, 3, bias=False)
    model.mixer.weight = torch.nn.Parameter(torch.zeros(3, 3))
    with pytest.raises(anyshard.StateMismatchError, match=r"model/mixer\.weight.*transpose=\["):
        anyshard.load(folder, {"model": model})
    assert not model.mixer.weight.any()
    anyshard.load(folder, {"model": model}, transpose=["mixer"])
    assert np.array_equal(model.mixer.weight.detach(), square.T)
    assert np.array_equal(model.table.weight.detach(), square)
    assert np.array_equal(model.out.weight.detach(), square.T)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_sliding_windows(family):
    from transformers import AutoConfig

    from anyshard.interop.translate.configs import for_paddlenlp, for_transformers

    config = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}
    config |= {"num_hidden_layers": 2, "max_position_embeddings": 16}
    converted = AutoConfig.for_model(**for_transformers(config, family, False, "float32"))
    assert converted.sliding_window is None
    with pytest.raises(anyshard.CheckpointError, match="sliding_window"):
        for_paddlenlp(AutoConfig.for_model(family, **config).to_dict(), family, False, "float32")
    for idle in (converted, AutoConfig.for_model(family, **config | {"sliding_window": 16})):
        assert for_paddlenlp(idle.to_dict(), family, False, "float32")["model_type"] == family


def test_paddlenlp_gets_one_file_for_each_family(tmp_path, monkeypatch):
    monkeypatch.setattr("anyshard.tools.convert.Job", partial(Job, max_shard_size=1024))
    source, out = str(SAMPLES / "fp32/checkpoint"), tmp_path / "out"
    convert(source, str(tmp_path / "hf"), "hf")
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 1
    convert(source, str(out), "paddlenlp", dtype="bfloat16")
    stems = sorted(path.name.partition("-")[0] for path in out.glob("*.safetensors"))
    assert stems == ["master_weights", "model", "optimizer"]


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.0, 0.99)])
@pytest.mark.parametrize("steps", [0, 1, 827, 1200, 60_000])
def test_steps_from_paddles_running_products(betas, steps):
    from anyshard.interop.translate.adam import steps_taken

    powers = [np.cumprod(np.full(steps + 1, beta, np.float32))[-1] for beta in betas]
    assert steps_taken([float(p) for p in powers], betas, steps * (max(powers) < 1e-30)) == steps
    if steps == 1:
        assert steps_taken([float(p) for p in powers], (0.8, 0.999), 0) is None or not betas[0]
