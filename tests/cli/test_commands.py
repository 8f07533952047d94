"""ls, prune, inspect, diff, and what all commands share."""

import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import anyshard
from anyshard.cli.convert import OutputFormat
from anyshard.engine.commit.folder import marker
from anyshard.engine.read import scan
from anyshard.tools.convert import TARGETS
from support import ranks
from support.shell import cli, error, files, flip, grouped, own_state, report

COMMANDS = ("ls", "inspect", "verify", "diff", "convert", "prune")


def litter(root):
    (root / "checkpoint-7" / "state").mkdir(parents=True)
    (root / "checkpoint-7" / marker("0123456789ab")).write_text("[]")
    (root / "checkpoint-7" / "state" / "rank-00000-0123456789ab.safetensors").write_text("x")
    (root / "checkpoint-8").mkdir()
    (root / "checkpoint-8" / "optimizer.pt").write_text("a stranger's")
    (root / "notes.txt").write_text("mine")


def test_ls_says_what_each_folder_is(root):
    litter(root)
    flip(root / "checkpoint-1" / "anyshard.json", 30)
    next((root / "checkpoint-3").glob("model-*")).unlink()
    found = report("ls", root)
    statuses = {row["step"]: row["status"] for row in found["checkpoints"]}
    assert statuses == {
        1: "damaged",
        2: "committed",
        3: "incomplete",
        7: "unfinished",
        8: "foreign",
    }
    assert found["newest"] == "checkpoint-2"
    (row,) = report("ls", root / "checkpoint-2")["checkpoints"]
    assert (row["metrics"], row["world_size"]) == ({"loss": 0.1}, 2)
    assert row["path"] == str(root / "checkpoint-2")
    assert "loss=0.1" in cli("ls", root).stdout
    assert "does not exist" in error("ls", root / "nothing")


def test_the_newest_is_the_last_saved_and_not_the_highest_step(root):
    anyshard.save(root / "checkpoint-2", {"x": 1})
    assert [row["step"] for row in report("ls", root)["checkpoints"]] == [1, 3, 2]
    assert report("inspect", root)["step"] == 2


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ((), [1, 2, 3]),
        (("--keep", 1), [3]),
        (("--keep", 1, "--every", 2), [2, 3]),
        (("--keep", 1, "--best", "loss"), [2, 3]),
        (("--keep", 1, "--best", "loss", "--mode", "max"), [1, 3]),
    ],
)
def test_prune_does_what_its_dry_run_said(root, options, left):
    litter(root)
    before = files(root)
    promised = report("prune", root, *options, "--dry-run")
    assert files(root) == before
    assert report("prune", root, *options) == promised | {"dry_run": False}
    gone = {f"checkpoint-{step}" for step in {1, 2, 3, 7} - set(left)}
    assert set(promised["removed"]) == gone
    assert files(root) == {k: v for k, v in before.items() if k.partition("/")[0] not in gone}


def test_prune_refuses_what_would_lose_checkpoints_by_mistake(root):
    before = files(root)
    assert "they have: loss" in error("prune", root, "--keep", 1, "--best", "los")
    assert "--keep" in error("prune", root, "--every", 2)
    assert "one checkpoint" in error("prune", root / "checkpoint-1", "--keep", 1)
    cli("prune", root, "--keep", 0, status=2)
    assert files(root) == before


def test_prune_does_not_count_an_incomplete_checkpoint(root):
    next((root / "checkpoint-3").glob("model-*")).unlink()
    assert report("prune", root, "--keep", 1)["removed"] == ["checkpoint-1"]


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


def test_odd_paths(trained, tmp_path, monkeypatch):
    shutil.copytree(trained[0], tmp_path / "été [bold] run")
    monkeypatch.setenv("HOME", str(tmp_path))
    for command in ("ls", "inspect", "verify", "prune"):
        cli(command, "~/été [bold] run/")
    cli("convert", "~/été [bold] run/", "~/ça va/là/")
    monkeypatch.chdir(tmp_path / "ça va" / "là")
    assert "été [bold] run" in cli("diff", "~/été [bold] run", ".").stdout
    cli("verify", "anyshard.json")


def test_names_from_files_stay_plain_text(tmp_path):
    name = "[red]x[/red]\x1b]0;title\x07\n:smile:"
    with anyshard.Checkpointer(tmp_path / "a") as checkpoints:
        checkpoints.save(1, {name: np.ones(2), "note": name}, metrics={name: 1.0})
    other = anyshard.save(tmp_path / "b", {"note": 1})
    for args, status in ((["ls"], 0), (["inspect", "--stats"], 0), (["diff", other], 1)):
        for env in ({}, {"FORCE_COLOR": "1", "TERM": "xterm"}):
            text = cli(*args, tmp_path / "a", status=status, env=env).stdout
            assert "[red]x[" in text and r"\x1b]0;title\x07\n:smile:" in text
            assert "\x1b]" not in text and "\x07" not in text
        assert "\x1b" not in cli(*args, tmp_path / "a", "--json", status=status).stdout


def test_progress_goes_to_a_terminals_stderr_only(trained):
    assert cli("verify", trained[0]).stderr == ""
    result = cli("verify", trained[0], "--json", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "verifying" in result.stderr and json.loads(result.stdout)["ok"]


def test_every_example_in_the_help_parses():
    import typer.main

    from anyshard.cli.commands import app

    group = typer.main.get_command(app)
    for command in ((), *zip(COMMANDS)):
        examples = cli(*command, "--help").stdout.partition("Examples:")[2].strip().splitlines()
        assert examples
        for _, name, *args in map(str.split, examples):
            group.commands[name].make_context(name, args)
    assert sorted(OutputFormat) == sorted(TARGETS)


def test_no_framework_is_imported_and_help_needs_no_engine(trained, tmp_path):
    script = """if True:
        import runpy, sys
        def call(*args):
            sys.argv = ["anyshard", *args]
            try:
                runpy.run_module("anyshard", run_name="__main__")
            except SystemExit as end:
                assert not end.code, args
        run, out = sys.argv[1:]
        call("--help")
        assert not {"numpy", "rich", "anyshard.engine"} & sys.modules.keys()
        for command in ("ls", "inspect", "verify", "prune"):
            call(command, run)
        call("convert", run, out + "/a")
        call("convert", run, out + "/b", "--to", "hf")
        call("diff", run, out + "/a")
        assert not {"torch", "transformers", "paddle"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script, trained[0], tmp_path], check=True, timeout=120)
