"""`anyshard diff`."""

import numpy as np
import torch

import anyshard
from anyshard.engine.read import scan
from support import ranks
from support.shell import cli, error, flip, grouped, own_state, report


def resave(source, destination):
    state = grouped("tp", seed=5) | {"tokens": None, "loader": own_state(ranks.dist.get_rank())}
    anyshard.load(source, state)
    anyshard.save(destination, state)


def test_diff_sees_through_layouts(trained, tmp_path):
    ranks.run(2, resave, trained[0], tmp_path)
    assert report("diff", trained[0], tmp_path)["equal"]
    older = report("diff", trained[0] / "checkpoint-2", tmp_path, status=1)["differences"]
    assert {"model/head.weight", "scheduler/last_epoch"} <= {d["name"] for d in older}


def test_diff_compares_settings_by_parameter_and_resolves_ties(tmp_path):
    def save(name, groups, tied):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(4)))
        model[3].weight = model[0].weight if tied else torch.nn.Parameter(model[0].weight.clone())
        groups = [{"params": [model[i].weight for i in some], "lr": lr} for some, lr in groups]
        optimizer = torch.optim.SGD(groups)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        return anyshard.save(tmp_path / name, {"model": model, "o": optimizer, "s": scheduler})

    a = save("a", [([0, 1], 0.1), ([2], 0.2)], tied=False)
    assert report("diff", a, save("b", [([2], 0.2), ([1], 0.1), ([0], 0.1)], tied=False))["equal"]
    found = report("diff", a, save("c", [([0], 0.1), ([1, 2], 0.2)], tied=True), status=1)
    changed = [d for d in found["differences"] if d["name"].startswith(("o/", "model/"))]
    assert [(d["name"], d["a"], d["b"]) for d in changed] == [
        (f"o/model/1.weight/@group/{key}", "0.1", "0.2") for key in ("initial_lr", "lr")
    ]


def test_diff_reports_each_kind_of_difference(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "WINDOW", 7)
    x = np.arange(30, dtype=np.float32).reshape(3, 10)
    y = x.copy()
    y[0, 1], y[2, 9] = 1.5, 27
    both = {"same": x, "nan": np.array([np.nan])}
    a = {"x": x, "shape": x, "dtype": x, "v": 1, "zero": np.zeros(1), "gone": 1, "lost": x}
    b = {"x": y, "shape": x.T, "dtype": x.astype(np.float16), "v": 1.0, "zero": -np.zeros(1)}
    a |= {"big": np.array([2**62]), "kind": x}
    b |= {"big": np.array([2**62 + 1]), "kind": "x", "new": 1, "lost": x * np.nan}
    paths = [anyshard.save(tmp_path / n, both | s) for n, s in (("a", a), ("b", b))]
    found = report("diff", *paths, status=1)["differences"]
    assert {d["name"]: (d["kind"], d["count"], d["largest"]) for d in found} == {
        "x": ("elements", 2, 2.0),
        "zero": ("elements", 1, 0.0),
        "big": ("elements", 1, 1.0),
        "lost": ("elements", 30, "inf"),
        "dtype": ("dtype", 0, 0.0),
        "shape": ("shape", None, None),
        "kind": ("dtype", None, None),
        "v": ("value", None, None),
        "gone": ("only in A", None, None),
        "new": ("only in B", None, None),
    }
    assert "2 of 30 differ" in cli("diff", *paths, status=1).stdout


def test_diff_looks_at_every_ranks_copy(trained, tmp_path):
    anyshard.save(tmp_path, {"loader": own_state(0)})
    found = report("diff", trained[0], tmp_path, status=1)["differences"]
    assert {(d["name"], d["rank"]) for d in found if d["rank"] is not None} == {
        (f"loader/{key}", 1) for key in ("seen", "queue", "extra")
    }


def test_diff_of_a_damaged_checkpoint_is_an_error(root):
    flip(next((root / "checkpoint-3").glob("model-*")))
    assert "is damaged" in error("diff", root / "checkpoint-2", root)


def test_diff_notices_schedulers_that_swapped_places(tmp_path):
    def save(name, sizes):
        optimizer = torch.optim.SGD(model.parameters())
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, size) for size in sizes]
        return anyshard.save(tmp_path / name, {"model": model, "o": optimizer, "s": schedulers})

    model = torch.nn.Linear(2, 2)
    found = report("diff", save("a", [2, 3]), save("b", [3, 2]), status=1)["differences"]
    assert {d["name"] for d in found} == {"s/step_size", "s/@1/step_size"}
