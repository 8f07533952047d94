"""`anyshard inspect`."""

import ml_dtypes
import numpy as np

import anyshard
from anyshard.engine.read import scan
from support.shell import cli, grouped, report


def test_inspect_gives_sizes_by_role_and_the_layout(trained):
    root, tensors = trained
    found = report("inspect", root)
    size = {name: tensor.nbytes for name, tensor in tensors.items()}
    weights = sum(n for name, n in size.items() if name.startswith("model/"))
    assert found["roles"]["buffers"] == size["model/scale"]
    assert found["roles"]["parameters"] == weights - size["model/scale"] - size["model/head.weight"]
    assert found["roles"]["optimizer"] == sum(size.values()) - weights
    assert all(found["entries"][name]["shape"] == list(t.shape) for name, t in tensors.items())
    assert found["entries"]["loader/seen"]["copies"] == 2
    text = cli("inspect", root).stdout
    for part in ("FSDP2", "2 ranks", "blocks.*.up.weight", "tied to model/embed.weight", "(3, {"):
        assert part in text
    assert "model/blocks.1.up.weight/exp_avg_sq" in cli("inspect", root, "--all").stdout


def test_inspect_shows_lossy_choices(tmp_path):
    state = grouped("single")
    sum(p.sum() for p in state["model"].parameters()).backward()
    state["optimizer"].step()
    anyshard.save(tmp_path, state, compress="int8")
    (choice,) = report("inspect", tmp_path)["lossy"]
    assert "int8" in choice and choice in cli("inspect", tmp_path).stdout


def test_stats_find_every_nan_and_inf(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "WINDOW", 7)
    bad = np.arange(-3.0, 37.0).reshape(4, 10)
    bad[0, 4], bad[3, 8], bad[3, 9] = np.nan, np.inf, -np.inf
    state = {"a": bad, "b": bad.astype(ml_dtypes.bfloat16), "c": bad.astype(np.complex64)}
    fine = {"ints": np.arange(3), "fp8": np.ones(3, ml_dtypes.float8_e4m3fn), "none": np.ones(0)}
    anyshard.save(tmp_path, state | fine | {"loss": float("nan")})
    found = report("inspect", tmp_path, "--stats")
    assert found["not_finite"] == ["a", "b", "c", "loss"]
    for name in state:
        assert found["entries"][name]["stats"] == {"nan": 1, "inf": 2, "min": -3.0, "max": 34.0}
    assert "a: 1 NaN, 2 inf" in cli("inspect", tmp_path, "--stats").stdout
