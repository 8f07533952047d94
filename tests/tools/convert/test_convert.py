import codecs
import collections
import errno
import fractions
import itertools
import json
import os
import pathlib
import re
import signal
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import anyshard
from anyshard.cli.convert import parse_size
from anyshard.engine.read import scan
from anyshard.interop.writing import job
from anyshard.storage.local.files import FileWriter
from anyshard.tools.convert import native
from support import models, oracle, ranks
from support.shell import cli, error, files, flip, grouped, llama, own_state, report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]
EVERY = ("anyshard", "hf", "dcp", "torch")


@pytest.fixture
def small_windows(monkeypatch):
    for module in (scan, job, native):
        monkeypatch.setattr(module, "WINDOW", 50)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def resume(path):
    state = grouped("tp", seed=5) | {"loader": own_state(dist.get_rank()), "tokens": None}
    state["loader"]["queue"].zero_()
    state["loader"]["seen"] = 0
    step = anyshard.load(path, state).step
    oracle.assert_same(state["loader"], own_state(dist.get_rank()))
    return step, state["tokens"], oracle.gathered(state["model"], state["optimizer"])


def test_to_anyshard_keeps_everything(trained, tmp_path, small_windows):
    root, expected = trained
    cli("convert", root, tmp_path / "out", "--max-shard-size", "700B")
    for step, tokens, tensors in ranks.run(2, resume, tmp_path / "out"):
        assert (step, tokens) == (3, (3, {"a": None}))
        oracle.assert_same(tensors, expected)
    before, after = report("inspect", root), report("inspect", tmp_path / "out")
    for key in ("entries", "assets", "metrics", "layout", "world_size", "weights"):
        assert after[key] == before[key]
    shards = list((tmp_path / "out").glob("model-*"))
    assert all(sum(t.nbytes for t in load_file(file).values()) <= 700 for file in shards)
    cli("verify", tmp_path / "out")
    cli("diff", root, tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def save_batch_norm(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    model(torch.arange(12.0).reshape(4, 3) + dist.get_rank())
    mixed = torch.ones(2) if dist.get_rank() else "a value here, a tensor there"
    anyshard.save(path, {"model": model, "mixed": mixed, "rng": anyshard.RNG()})
    return model[0].running_mean


def test_buffers_that_differ_between_ranks(tmp_path):
    means = ranks.run(2, save_batch_norm, tmp_path / "src")
    cli("convert", tmp_path / "src", tmp_path / "a")
    cli("diff", tmp_path / "src", tmp_path / "a")
    cli("verify", tmp_path / "a")
    assert "lowest rank" in cli("convert", tmp_path / "src", tmp_path / "b", "--to", "hf").stderr
    for folder in "ab":
        oracle.assert_same(tensors_in(tmp_path / folder)["0.running_mean"], means[0])
    cli("convert", tmp_path / "src", tmp_path / "c.pt", "--to", "torch")
    state = torch.load(tmp_path / "c.pt", weights_only=True)
    oracle.assert_same(state["model"]["0.running_mean"], means[0])
    oracle.assert_same(state["mixed"]["rank_1"], torch.ones(2))


def test_a_converted_checkpoint_joins_a_run_as_its_newest(root):
    result = cli("convert", root / "checkpoint-1", root / "checkpoint-2", "--overwrite")
    assert "step 1 becomes step 2" in result.stderr
    assert report("ls", root)["newest"] == "checkpoint-2"
    cli("diff", root, root / "checkpoint-1")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Mixtral", {"num_local_experts": 3}),
        ("Qwen3Moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
    ],
)
def test_to_hf_is_what_save_pretrained_writes(tmp_path, small_windows, kind, settings):
    model = llama(kind=kind, **settings)
    model.save_pretrained(tmp_path / "theirs")
    optimizer = torch.optim.Adam(model.parameters())
    sum(p.sum() for p in model.parameters()).mul(0).backward()
    optimizer.step()
    assets = {"tokenizer.json": b"{}", "trainer_state.json": b"{}"}
    anyshard.save(tmp_path / "src", {"model": model, "optimizer": optimizer}, assets=assets)
    for file in (tmp_path / "src" / "state").glob("rank-*"):
        file.unlink()  # the optimizer is not read
    cli("convert", tmp_path / "src", tmp_path / "ours", "--to", "hf")
    assert set(os.listdir(tmp_path / "ours")) == {
        *os.listdir(tmp_path / "theirs"),
        "tokenizer.json",
    }
    oracle.assert_same(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))

    cli("convert", tmp_path / "theirs", tmp_path / "back")
    loaded = type(model).from_pretrained(tmp_path / "back")
    oracle.assert_same(dict(loaded.state_dict()), dict(model.state_dict()))
    other = llama(seed=1, kind=kind, **settings)
    anyshard.load(tmp_path / "back", {"model": other})
    oracle.assert_same(dict(other.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("to", ["hf", "anyshard"])
def test_dtype_shards_and_another_key(tmp_path, to):
    model, average = llama(), llama(seed=1)
    ema = torch.optim.swa_utils.AveragedModel(average)
    anyshard.save(tmp_path / "src", {"model": model, "ema": ema})
    options = ("--dtype", "bf16", "--max-shard-size", "4kB", "--weights", "ema")
    cli("convert", tmp_path / "src", tmp_path / "out", "--to", to, *options)
    loaded = type(model).from_pretrained(tmp_path / "out")
    oracle.assert_same(dict(loaded.state_dict()), dict(average.bfloat16().state_dict()))
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    shards = sorted(set(index["weight_map"].values()))
    assert index["metadata"]["total_size"] == sum(p.nbytes for p in average.parameters())
    if to == "hf":
        n = len(shards)
        assert n > 2 and shards == [f"model-{i + 1:05d}-of-{n:05d}.safetensors" for i in range(n)]
    else:
        assert report("inspect", tmp_path / "out")["lossy"] == ["weights cast to bfloat16"]
        assert anyshard.open(tmp_path / "out")["model/lm_head.weight"].dtype == np.float32


def test_a_config_is_not_given_to_weights_that_it_does_not_describe(tmp_path):
    anyshard.save(tmp_path / "src", {"model": llama(), "critic": torch.nn.Linear(2, 2)})
    result = cli("convert", tmp_path / "src", tmp_path / "out", "--to", "hf", "--weights", "critic")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"] and "config.json" in result.stderr
    assert "critic, model" in error("convert", tmp_path / "src", tmp_path / "x", "--weights", "no")


def test_ties_are_spelled_out_where_no_config_tells_of_them(trained, tmp_path):
    cli("convert", trained[0], tmp_path, "--to", "hf")  # an empty folder that exists
    net = models.Net()
    net.load_state_dict(load_file(tmp_path / "model.safetensors"))
    oracle.assert_same(oracle.gathered(net), {k: trained[1][k] for k in oracle.gathered(net)})
    assert sorted(os.listdir(tmp_path)) == ["docs", "model.safetensors", "tokenizer.json"]


def test_an_adapter_stays_an_adapter(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(tie_word_embeddings=True), config)
    model.save_pretrained(tmp_path / "theirs")
    anyshard.save(tmp_path / "src", {"model": model})
    cli("convert", tmp_path / "src", tmp_path / "again")
    cli("diff", tmp_path / "src", tmp_path / "again")
    cli("convert", tmp_path / "again", tmp_path / "hf", "--to", "hf", "--max-shard-size", "1B")
    assert sorted(os.listdir(tmp_path / "hf")) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    for to in ("hf", "anyshard"):
        cli("convert", tmp_path / "theirs", tmp_path / f"theirs-{to}", "--to", to)
    for folder in ("again", "hf", "theirs-hf", "theirs-anyshard"):
        found = load_file(tmp_path / folder / "adapter_model.safetensors")
        oracle.assert_same(found, tensors_in(tmp_path / "theirs"))


def test_casts_take_the_masters_digits_and_never_overflow(tmp_path):
    exact = torch.tensor([1.001, 70000.0, float("inf")])
    model = torch.nn.ParameterDict({"w": torch.zeros(3).bfloat16()})
    model.register_buffer("n", torch.arange(2))
    optimizer = anyshard.offload(torch.optim.AdamW(model.parameters()), master_weights=True)
    anyshard.save(tmp_path / "src", {"model": {"w": exact, "n": model.n}})
    anyshard.load(tmp_path / "src", {"model": model}, strict=False)
    anyshard.save(tmp_path / "src", {"model": model, "optimizer": optimizer})
    cli("convert", tmp_path / "src", tmp_path / "wide", "--to", "hf", "--dtype", "float32")
    oracle.assert_same(tensors_in(tmp_path / "wide"), {"w": exact, "n": torch.arange(2)})
    for to in EVERY:
        line = error("convert", tmp_path / "src", tmp_path / "out", "--to", to, "--dtype", "fp16")
        assert line.startswith("error: master/model/w has values too large for float16")
    assert sorted(os.listdir(tmp_path)) == ["src", "wide"]


def test_json_that_an_editor_saved(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "src", max_shard_size="8kB")
    for file in (tmp_path / "src").glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    cli("convert", tmp_path / "src", tmp_path / "out", "--to", "hf")
    cli("diff", tmp_path / "src", tmp_path / "out")
    loaded = type(model).from_pretrained(tmp_path / "out")
    oracle.assert_same(dict(loaded.state_dict()), dict(model.state_dict()))


def assert_resumes(state, trained):
    """It has the run's state, and trains on as a load by anyshard does."""
    root, expected = trained
    oracle.assert_same(oracle.gathered(state["model"], state["optimizer"]), expected)
    twin = grouped("single", seed=9)
    anyshard.load(root, twin)
    assert models.train(state, 3) == models.train(twin, 3)


@pytest.mark.parametrize("by_name", [False, True])
def test_to_torch_loads_with_load_state_dict(trained, tmp_path, small_windows, by_name):
    assert "rank_0" in cli("convert", trained[0], tmp_path / "s.pt", "--to", "torch").stderr
    saved, state = torch.load(tmp_path / "s.pt", weights_only=True), grouped("single", seed=5)
    for key, target in state.items():
        if key == "optimizer" and by_name:
            set_optimizer_state_dict(state["model"], target, saved[key])
        else:
            target.load_state_dict(saved[key])
    assert saved["model"]["head.weight"] is saved["model"]["embed.weight"]
    oracle.assert_same(saved["loader"], {f"rank_{r}": own_state(r) for r in range(2)})
    assert saved["tokens"] == (3, {"a": None})
    assert_resumes(state, trained)


def load_dcp(path, layout):
    state = grouped(layout, seed=5)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    loaded = {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"]}
    dcp.load(loaded, checkpoint_id=path)
    set_state_dict(
        state["model"],
        state["optimizer"],
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
    )
    return state if layout == "single" else oracle.gathered(state["model"], state["optimizer"])


def test_to_dcp_loads_with_dcp(trained, tmp_path):
    cli("convert", trained[0], tmp_path / "out", "--to", "dcp")
    assert_resumes(load_dcp(tmp_path / "out", "single"), trained)
    oracle.assert_same(ranks.run(3, load_dcp, tmp_path / "out", "fsdp2")[0], trained[1])


def test_pipeline_stages_are_never_matched_by_a_guessed_position(tmp_path):
    def build():
        torch.manual_seed(0)
        return torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("z", "a")})

    stages = [torch.nn.ModuleDict({name: layer}) for name, layer in build().items()]
    optimizers = [torch.optim.Adam(stage.parameters(), lr=0.5) for stage in stages]
    for scale, (stage, optimizer) in enumerate(zip(stages, optimizers, strict=True), 1):
        sum(p.sum() * scale for p in stage.parameters()).backward()
        optimizer.step()
    anyshard.save(tmp_path / "src", {"model": stages, "optimizer": optimizers})
    result = cli("convert", tmp_path / "src", tmp_path / "s.pt", "--to", "torch")
    assert "set_optimizer_state_dict" in result.stderr
    saved, model = torch.load(tmp_path / "s.pt", weights_only=True), build()
    whole = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="parameter groups"):
        whole.load_state_dict(saved["optimizer"])
    set_optimizer_state_dict(model, whole, saved["optimizer"])
    for stage, optimizer in zip(stages, optimizers, strict=True):
        for name, p in stage.named_parameters():
            oracle.assert_same(whole.state[model.get_parameter(name)], optimizer.state[p])
    cli("convert", tmp_path / "src", tmp_path / "dcp", "--to", "dcp")
    loaded = {"optimizer": get_state_dict(model, torch.optim.Adam(model.named_parameters()))[1]}
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    (group,) = loaded["optimizer"]["param_groups"]
    assert group["lr"] == 0.5 and set(group["params"]) == model.state_dict().keys()


def test_odd_values_and_dtypes_load_with_weights_only(tmp_path):
    same = {
        "tensors": [torch.zeros(0, 3), torch.tensor(True), torch.ones(2).to(torch.float8_e4m3fn)],
        "plain": {1: {2, 3}, "b": b"x", "c": collections.Counter("aab"), "d": torch.bfloat16},
        "sparse": torch.eye(2).to_sparse(),
    }
    other = {
        "path": pathlib.Path("a"),
        "queue": collections.deque([np.float32(2)]),
        "n": np.ones(2),
    }
    anyshard.save(tmp_path / "src", same | other | {"rng": anyshard.RNG()})
    cli("convert", tmp_path / "src", tmp_path / "again")
    cli("diff", tmp_path / "src", tmp_path / "again")
    cli("convert", tmp_path / "again", tmp_path / "s.pt", "--to", "torch")
    saved = torch.load(tmp_path / "s.pt", weights_only=True)
    oracle.assert_same(saved.pop("rng")["torch"], torch.get_rng_state())
    oracle.assert_same(saved, same | {"path": "a", "queue": [2.0], "n": np.ones(2)})


@pytest.mark.parametrize("to", EVERY)
def test_nothing_is_overwritten_unasked(root, tmp_path, to):
    out = tmp_path / "out"
    cli("convert", root / "checkpoint-1", out, "--to", to)
    before = files(tmp_path)
    assert "--overwrite" in error("convert", root, out, "--to", to)
    for place in (root, root / "checkpoint-3", tmp_path):
        error("convert", root, place, "--to", to, "--overwrite")
    assert files(tmp_path) == before
    cli("convert", root, out, "--to", to, "--overwrite")
    assert files(tmp_path) != before and sorted(os.listdir(tmp_path)) == ["out", "run"]
    found = anyshard.open(out)["model/gate.bias"]
    oracle.assert_same(found, anyshard.open(root)["model/gate.bias"])


def test_overwrite_replaces_the_checkpoint_and_spares_all_else(trained, tmp_path):
    mine = {"train.py": b"x", "other.safetensors": b"y", ".git": None, ".git/HEAD": b"z"}
    (tmp_path / "out" / ".git").mkdir(parents=True)
    for path in ("train.py", "other.safetensors", ".git/HEAD"):
        (tmp_path / "out" / path).write_bytes(mine[path])
    (tmp_path / "out" / "config.json").write_text("of the weights that were here")
    shards = ("--max-shard-size", "1kB")
    for i, options in enumerate((["hf"], ["hf", *shards], ["anyshard"], ["hf"])):
        cli("convert", trained[0], tmp_path / "out", "--overwrite", "--to", *options)
        cli("convert", trained[0], tmp_path / str(i), "--to", *options)
        found, fresh = files(tmp_path / "out"), files(tmp_path / str(i))
        assert mine.items() <= found.items() and len(found) == len(mine) + len(fresh)
        cli("diff", tmp_path / "out", tmp_path / str(i))


def replace_until_killed(source, destination, renames):
    rename, count = pathlib.Path.rename, itertools.count()

    def rename_or_die(self, target):
        if next(count) == renames:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(self, target)

    pathlib.Path.rename = rename_or_die
    cli("convert", source, destination, "--to", "hf", "--overwrite")


@pytest.mark.parametrize("renames", [1, 5])
def test_a_kill_amid_a_replacement_loses_and_mixes_nothing(root, tmp_path, renames):
    out = tmp_path / "out"
    versions = []
    for step in (3, 1):
        cli("convert", root / f"checkpoint-{step}", out, "--to", "hf", "--overwrite")
        versions.append(files(out))
    ranks.run(1, replace_until_killed, root, out, renames, backend=None, may_die=True)
    assert not (out / "model.safetensors").exists()
    flip(sorted((root / "checkpoint-3").glob("model-*"))[-1])
    error("convert", root, out, "--to", "hf", "--overwrite")  # which settles it, and then fails
    assert files(out) == versions[renames == 1]


@pytest.mark.parametrize("to", EVERY)
def test_a_damaged_source_leaves_nothing_and_spares_the_old_result(root, tmp_path, to):
    cli("convert", root / "checkpoint-1", tmp_path / "old", "--to", to)
    file = sorted((root / "checkpoint-3").glob("model-*"))[-1]
    flip(file)
    before = files(tmp_path)
    for place in (tmp_path / "new", tmp_path / "old", root / "checkpoint-9"):
        line = error("convert", root, place, "--to", to, "--overwrite")
        assert line.startswith(f"error: {file} is damaged")
        assert files(tmp_path) == before


@pytest.mark.parametrize("to", ["anyshard", "hf"])
def test_a_full_disk_leaves_nothing(trained, tmp_path, monkeypatch, to):
    def full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(FileWriter, "finish", full)
    assert "No space left" in error("convert", trained[0], tmp_path / "out", "--to", to)
    assert os.listdir(tmp_path) == []


def convert_until_signalled(source, destination, to, number):
    finish = FileWriter.finish

    def finish_and_signal(self):
        finish(self)
        os.kill(os.getpid(), number)

    FileWriter.finish = finish_and_signal
    cli("convert", source, destination, "--to", to, status=128 + number)


@pytest.mark.parametrize(("to", "number"), [("hf", signal.SIGTERM), ("anyshard", signal.SIGKILL)])
def test_a_signal_leaves_no_result_and_the_next_attempt_tidies(trained, tmp_path, to, number):
    call = (trained[0], tmp_path / "out", to, number)
    ranks.run(1, convert_until_signalled, *call, backend=None, may_die=True)
    assert not (tmp_path / "out").exists()
    assert len(os.listdir(tmp_path)) == (number == signal.SIGKILL)
    cli("convert", trained[0], tmp_path / "out", "--to", to)
    assert os.listdir(tmp_path) == ["out"]


def test_no_command_holds_a_whole_tensor(tmp_path, monkeypatch):
    for module in (scan, job, native):
        monkeypatch.setattr(module, "WINDOW", 1 << 19)
    size = 96 << 20
    save_file({"one.row": torch.zeros(1, size // 4)}, tmp_path / "src.safetensors")
    for args in (
        ("convert", tmp_path / "src.safetensors", tmp_path / "a"),
        ("convert", tmp_path / "a", tmp_path / "b", "--to", "hf", "--dtype", "bf16"),
        ("diff", tmp_path / "a", tmp_path / "src.safetensors"),
        ("inspect", tmp_path / "b", "--stats"),
    ):
        tracemalloc.start()
        try:
            cli(*args)
            assert tracemalloc.get_traced_memory()[1] < size / 2
        finally:
            tracemalloc.stop()


def resident_growth(*args):
    """By how many bytes a command raises the peak. `tracemalloc` does not see PyTorch's memory."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    job.WINDOW = 1 << 19
    cli(*args, "--help")
    before = peak()
    cli(*args)
    return (peak() - before) << 10


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_torchs_formats_hold_no_whole_tensor(tmp_path, to):
    size = 256 << 20
    model = {"a": np.broadcast_to(np.float32(1), (1, size // 4))}
    source = anyshard.save(tmp_path / "src", {"model": model})
    args = ("convert", source, tmp_path / "out", "--to", to)
    assert ranks.run(1, resident_growth, *args, backend=None)[0] < size / 2
    assert anyshard.open(tmp_path / "out")["model/a"].all()


def test_bad_options(trained, tmp_path):
    sizes = {"5GB": 5 * 10**9, "1.5 mb": 1_500_000, "2GiB": 2 << 30, "123": 123, "7k": 7000}
    assert {text: parse_size(text) for text in sizes} == sizes
    for options in (
        ("--dtype", "int8"),
        ("--max-shard-size", "big"),
        ("--max-shard-size", "0"),
        ("--max-shard-size", "1GB", "--to", "torch"),
    ):
        assert options[0] in error("convert", trained[0], tmp_path / "out", *options)
    assert os.listdir(tmp_path) == []


def test_from_dcp_with_an_object_that_is_not_read(tmp_path):
    state = grouped("single")
    models.train(state, 2)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    saved = {"model": model, "optimizer": optimizer, "args": fractions.Fraction(1, 3)}
    dcp.save(saved, checkpoint_id=tmp_path / "src")
    cli("verify", tmp_path / "src")
    cli("inspect", tmp_path / "src", "--stats")
    for to in ("anyshard", "torch"):
        assert "args" in cli("convert", tmp_path / "src", tmp_path / to, "--to", to).stderr
        found = report("diff", tmp_path / "src", tmp_path / to, status=1)["differences"]
        assert [(d["name"], d["kind"]) for d in found] == [("args", "only in A")]
        other = grouped("single", seed=5)
        del other["scheduler"]
        anyshard.load(tmp_path / to, other)
        expected = oracle.gathered(state["model"], state["optimizer"])
        oracle.assert_same(oracle.gathered(other["model"], other["optimizer"]), expected)
    (same,) = report("diff", tmp_path / "src", tmp_path / "src", status=1)["differences"]
    assert same["kind"] == "unreadable"


def test_state_that_was_kept_for_each_shard_is_never_dropped(tmp_path):
    ranks.run(2, save_factored, tmp_path / "src")
    cli("convert", tmp_path / "src", tmp_path / "again")
    cli("diff", tmp_path / "src", tmp_path / "again")
    assert "its own optimizer/" in error("convert", tmp_path / "src", tmp_path / "x", "--to", "dcp")


def save_factored(path):
    state = models.build("fsdp2")
    state["optimizer"].state[state["model"].embed.weight] = {"scales": torch.ones(3)}
    anyshard.save(path, state)
