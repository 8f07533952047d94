"""`anyshard average`: its arithmetic, its choice of checkpoints, and what it refuses."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import anyshard
from anyshard.tools import average
from anyshard.tools.average import summing
from support import models as nets
from support import oracle
from support.shell import cli, error, files, flip, report


def saved(folder, *models):
    paths = [folder / f"in{number}" for number in range(len(models))]
    for path, model in zip(paths, models, strict=True):
        anyshard.save(path, {"model": model})
    return paths


def averaged(folder, *args):
    """The result's tensors, and the report."""
    done = report("average", *args, folder / "out", "--overwrite")
    return load_file(folder / "out" / "model.safetensors"), done


def warnings_of(done):
    return " ".join(text for text in done["warnings"] if "no config.json" not in text)


def save_steps(root, steps, restore=None):
    with anyshard.Checkpointer(root) as checkpoints:
        if restore is not None:
            checkpoints.restore({"model": {"w": torch.zeros(3)}}, step=restore)
        for step in steps:
            checkpoints.save(step, {"model": {"w": torch.full((3,), float(step))}})


def steps_taken(folder, count):
    tensors, done = averaged(folder, folder / "run", "--last", count)
    steps = [int(source["path"].rpartition("-")[2]) for source in done["sources"]]
    oracle.assert_same(tensors, {"w": torch.full((3,), sum(steps) / count)})
    return steps


@pytest.mark.parametrize("factors", [None, (0.2, 0.3, 0.5), (1, 2, 4), (-1, 0, 2)])
def test_every_float_is_averaged_as_torch_would(tmp_path, monkeypatch, factors):
    monkeypatch.setattr(summing, "WINDOW_BYTES", 200)
    torch.manual_seed(0)
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    shapes = ((), (0, 3), (2, 61))
    models = [
        {f"{d} {len(s)} {0 in s}": torch.randn(s).to(d) for d in dtypes for s in shapes}
        for _ in range(3)
    ]
    options = ["--coefficients", ",".join(map(str, factors))] if factors else []
    tensors, done = averaged(tmp_path, *options, *saved(tmp_path, *models))
    oracle.assert_same(tensors, oracle.mean(models, factors))
    shares = np.array(factors or (1, 1, 1)) / sum(factors or (1, 1, 1))
    assert [source["coefficient"] for source in done["sources"]] == pytest.approx(shares)
    assert ("sum to 7, so each is divided" in warnings_of(done)) == (factors == (1, 2, 4))


def test_small_terms_are_not_lost_and_frozen_weights_stay(tmp_path):
    frozen = {"frozen": torch.randn(500), "phase": torch.randn(5, dtype=torch.complex64)}
    models = [{"w": torch.tensor([x], dtype=torch.bfloat16), **frozen} for x in (512, 3, -512)]
    tensors, _ = averaged(tmp_path, *saved(tmp_path, *models))
    oracle.assert_same(tensors, {**frozen, "w": torch.ones(1, dtype=torch.bfloat16)})


def test_other_dtypes_take_the_last_or_the_chosen(tmp_path):
    models = [{"w": torch.randn(40).to(dtype)} for dtype in (torch.float32, torch.bfloat16)]
    paths, exact = saved(tmp_path, *models), (models[0]["w"].double() + models[1]["w"]) / 2
    tensors, done = averaged(tmp_path, *paths)
    oracle.assert_same(tensors, {"w": exact.bfloat16()})
    assert "the dtypes differ" in warnings_of(done)
    tensors, done = averaged(tmp_path, "--dtype", "fp64", *paths)
    oracle.assert_same(tensors, {"w": exact})
    assert not warnings_of(done)


def test_counters_come_from_the_last_and_equal_codes_stay(tmp_path):
    codes = {
        "codes": torch.arange(6, dtype=torch.uint8),
        "fp8": torch.ones(4).to(torch.float8_e5m2),
    }
    models = [{"count": torch.tensor(n), "w": torch.tensor(n / 1), **codes} for n in (9, 2)]
    tensors, done = averaged(tmp_path, *saved(tmp_path, *models))
    oracle.assert_same(tensors, models[1] | {"w": torch.tensor(5.5)})
    assert warnings_of(done).endswith("in1: model/count")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_masks_keep_their_extremes(tmp_path, dtype):
    lowest, models = torch.finfo(dtype).min, []
    for number in (1.0, 2.0, 6.0):
        models.append(torch.nn.Module())
        mask = torch.tensor([lowest, -torch.inf, torch.nan, number], dtype=dtype)
        models[-1].register_buffer("mask", mask)
    tensors, _ = averaged(tmp_path, *saved(tmp_path, *models))
    expected = torch.tensor([lowest, -torch.inf, torch.nan, 3], dtype=dtype)
    torch.testing.assert_close(tensors["mask"], expected, rtol=0, atol=0, equal_nan=True)


ONE, NAN, BYTES = torch.ones(2, 2), torch.full((2, 2), torch.nan), torch.ones(2, 2).to(torch.int8)
PACKED = {"fc.weight.quant_state.bitsandbytes__nf4": BYTES}


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ({"w": ONE}, {"w": ONE, "v": -ONE}, (), "in1 has model/v"),
        ({"w": ONE, "v": -ONE}, {"w": ONE}, (), "in0 has model/v"),
        ({"w": ONE}, {"w": torch.ones(4)}, (), "float32 of shape (2, 2) in"),
        ({"w": BYTES}, {"w": ONE}, (), "int8 of shape (2, 2) in"),
        ({"w": BYTES}, {"w": -BYTES}, (), "Codes cannot be averaged"),
        (*({"w": x.to(torch.float8_e4m3fn)} for x in (ONE, -ONE)), (), "Codes cannot be averaged"),
        ({"fc.weight": ONE, **PACKED}, {"fc.weight": -ONE, **PACKED}, (), "Codes cannot be"),
        ({"w": NAN}, {"w": ONE}, (), "in0. Leave that checkpoint out"),
        ({"w": ONE}, {"w": ONE / 0}, (), "in1. Leave that checkpoint out"),
        ({"w": NAN}, {"w": NAN}, (), "has NaN or infinity"),
        ({"w": ONE}, {"w": ONE * 1e6}, ("--dtype", "fp16"), "too large for float16"),
        ({"w": ONE}, {"w": ONE}, ("--weights", "ema"), "Choose a key with --weights: model"),
        ({"w": ONE}, {"w": ONE}, ("--coefficients", "1"), "each of the 2 checkpoints"),
        ({"w": ONE}, {"w": ONE}, ("--coefficients", "1,-1"), "sum must be above 0"),
        ({"w": ONE}, {"w": ONE}, ("--coefficients", "1,nan"), "must be finite"),
        ({"w": ONE}, {"w": ONE}, ("--coefficients", "1;2"), "with commas between"),
        ({"w": ONE}, {"w": ONE}, ("--last", "2"), "--last takes one run's root"),
    ],
)
def test_a_refusal_leaves_nothing(tmp_path, first, second, options, message):
    paths = saved(tmp_path, first, second)
    before = files(tmp_path)
    assert message in error("average", *paths, tmp_path / "out", *options)
    assert files(tmp_path) == before


def test_a_tie_is_not_imposed_on_tensors_that_differ(tmp_path):
    models = [nets.Net(tied=True), nets.Net(tied=False)]
    tied, untied = saved(tmp_path, *models)
    assert "is tied to model/embed.weight" in error("average", untied, tied, tmp_path / "out")
    tensors, _ = averaged(tmp_path, tied, untied)
    oracle.assert_same(tensors, oracle.mean([model.state_dict() for model in models]))


def test_nothing_is_replaced_unasked_or_by_half(tmp_path):
    paths = saved(tmp_path, {"w": ONE}, {"w": -ONE})
    cli("average", *paths, tmp_path / "out")
    flip(next(paths[1].glob("*.safetensors")))
    before = files(tmp_path)
    assert "exists" in error("average", *paths, tmp_path / "out")
    assert "holds the source" in error("average", *paths, paths[0], "--overwrite")
    assert "fail their checksum" in error("average", *paths, tmp_path / "out", "--overwrite")
    assert "give --last N" in error("average", *paths)
    assert files(tmp_path) == before


def test_last_follows_the_newest_lineage(tmp_path):
    save_steps(tmp_path / "run", [2, 9, 10, 30, 40])
    assert steps_taken(tmp_path, 4) == [9, 10, 30, 40]
    save_steps(tmp_path / "run", [11, 35], restore=10)
    assert steps_taken(tmp_path, 4) == [9, 10, 11, 35]
    assert steps_taken(tmp_path, 1) == [35]
    line = error("average", tmp_path / "run", tmp_path / "new", "--last", 6)
    assert "Give --last 5. The others there were rolled back" in line
    assert "from 1" in error("average", tmp_path / "run", tmp_path / "new", "--last", 0)
    assert "not the root" in error("average", tmp_path / "out", tmp_path / "new", "--last", 1)


def test_last_counts_checkpoints_that_were_shrunk(tmp_path):
    save_steps(tmp_path / "run", [1, 2, 3, 6])
    for step in (2, 6):
        cli("shrink", tmp_path / "run" / f"checkpoint-{step}", "--force")
    assert steps_taken(tmp_path, 3) == [2, 3, 6]


def test_last_counts_lightnings_last_checkpoint_once(tmp_path):
    for name, step in (("epoch=0-step=9", 9), ("epoch=1-step=11", 11), ("last", 11)):
        save_steps(tmp_path / name, [step])
        shutil.copytree(tmp_path / name / f"checkpoint-{step}", tmp_path / "run" / f"{name}.ckpt")
    assert (averaged(tmp_path, tmp_path / "run", "--last", 2)[0]["w"] == 10).all()


@pytest.mark.parametrize("lost", ["anyshard.json", "*.safetensors"])
def test_last_does_not_pass_over_damage(tmp_path, lost):
    save_steps(tmp_path / "run", [1, 2, 3, 4])
    next((tmp_path / "run" / "checkpoint-2").glob(lost)).write_bytes(b"{")
    assert steps_taken(tmp_path, 2) == [3, 4]
    assert "checkpoint-2" in error("average", tmp_path / "run", tmp_path / "new", "--last", 3)


def test_last_takes_the_folders_of_other_tools(tmp_path):
    for step in (8, 9, 10):
        (folder := tmp_path / "run" / f"checkpoint-{step}").mkdir(parents=True)
        save_file({"w": torch.full((3,), float(step))}, folder / "model.safetensors")
    assert steps_taken(tmp_path, 2) == [9, 10]
    save_steps(tmp_path / "run", [11])
    assert steps_taken(tmp_path, 3) == [9, 10, 11]


def test_a_checkpoint_that_is_pruned_meanwhile_is_not_called_damaged(tmp_path, monkeypatch):
    save_steps(tmp_path / "run", [1, 2])
    match = average.match

    def match_and_prune(*args):
        found = match(*args)
        shutil.rmtree(tmp_path / "run" / "checkpoint-1")
        return found

    monkeypatch.setattr(average, "match", match_and_prune)
    line = error("average", tmp_path / "run", tmp_path / "out", "--last", 2)
    assert "checkpoint-1 was removed" in line and not (tmp_path / "out").exists()


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(summing, "WINDOW_BYTES", 1 << 20)
    weights = np.broadcast_to(np.float32(1), (16 << 20,))
    paths = saved(tmp_path, {"w": weights}, {"w": weights})
    tracemalloc.start()
    try:
        cli("average", *paths, tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < weights.nbytes / 3
    finally:
        tracemalloc.stop()
    assert (load_file(tmp_path / "out" / "model.safetensors")["w"] == 1).all()
