"""A Lightning run as a whole: restarts, metrics, options, and the command line on its folder."""

import csv
import inspect
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

import anyshard
from anyshard.engine.commit import folder
from support.oracle import assert_same
from support.ranks import run
from support.shell import cli, report

from .launch import backend_for
from .test_lightning import _fit, alone, build, loaders, module_class, names

pytestmark = pytest.mark.lightning

SHORT = {"max_epochs": 1, "limit_val_batches": 0}  # 12 steps on one rank, and 6 on two


def rows(root):
    return {row["name"]: row for row in report("ls", root)["checkpoints"]}


def _killed_in_save(root, number, **options):
    """Dies with all of that save's files written but its manifest."""
    confirm, calls = folder.confirm, []

    def die(store, sizes):
        if "model.safetensors.index.json" in sizes:
            calls.append(store)
            if len(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
        confirm(store, sizes)

    with mock.patch.object(folder, "confirm", die):
        _fit(root, **options)


@pytest.mark.parametrize(
    ("resume", "save_last", "kills"),
    [("auto", True, (1, 2, 3)), ("auto", "link", (2, 2)), ("last", True, (2,))],
)
def test_one_line_serves_the_first_launch_and_every_restart(resume, save_last, kills, tmp_path):
    options = SHORT | {"saving": {"every_n_train_steps": 3, "save_last": save_last}}
    unbroken = alone(_fit, tmp_path / "unbroken", **options)
    root = tmp_path / "run"
    for number in kills:
        run(1, _killed_in_save, root, number, resume=resume, backend=None, may_die=True, **options)
        assert list(root.glob("*/.anyshard-unfinished-*"))
    resumed = alone(_fit, root, resume, seed=5, **options)
    assert 0 < len(resumed["seen"]) < 48
    assert_same(resumed["state"], unbroken["state"])
    assert {row["status"] for row in rows(root).values()} == {"committed"}
    assert not list(root.glob("*-v*")) and report("verify", root / "last.ckpt")["ok"]
    if save_last == "link":
        assert names(root) == names(tmp_path / "unbroken")


def _auto_on_two_ranks(root):
    options = SHORT | {"layout": "ddp", "saving": {"every_n_train_steps": 2}}
    unbroken = _fit(root / "unbroken", "auto", **options)
    _fit(root / "run", "auto", stop=(0, 6), **options)
    (root / "run" / "epoch=0-step=4.ckpt").mkdir(exist_ok=True)
    resumed = _fit(root / "run", "auto", seed=5, **options)
    assert resumed["seen"] == unbroken["seen"][8:]
    assert_same(resumed["state"], unbroken["state"])


def test_auto_on_two_ranks(tmp_path):
    run(2, _auto_on_two_ranks, tmp_path, backend=backend_for(2))


def _with_slashes(root):
    unbroken = _fit(root / "unbroken", **SHORT)
    for number, name in enumerate(
        ["{step}-{val/loss:.2f}-{val/acc}", "best-{val/loss:.2f}-{step}", "[a]/{epoch}/{step}"]
    ):
        options = SHORT | {"saving": {"filename": name, "every_n_train_steps": 4}}
        stopped = _fit(root / str(number), "auto", stop=(0, 18), **options)
        Path(stopped["best"].replace("step=8", "step=9")).mkdir(parents=True)  # as a kill leaves it
        resumed = _fit(root / str(number), "auto", seed=5, **options)
        assert resumed["seen"] == unbroken["seen"][32:], name
        assert_same(resumed["state"], unbroken["state"])


def test_auto_finds_names_with_slashes(tmp_path):
    alone(_with_slashes, tmp_path)


def _never_fresh(root):
    from lightning.pytorch.callbacks import ModelCheckpoint

    anyshard.save(root / "by-step" / "checkpoint-3", {"x": 1})
    anyshard.save(root / "other-name" / "final", {"x": 1})
    _fit(root / "weights", saving={"save_weights_only": True}, **SHORT)
    best = Path(_fit(root / "damaged", saving={}, **SHORT)["best"])
    shutil.copytree(root / "damaged", root / "incomplete")
    (best / "anyshard.json").write_text("{")
    next((root / "incomplete").glob("*/state/*.safetensors")).unlink()
    for name in names(root):
        with pytest.raises(anyshard.CheckpointError, match="not a fresh run"):
            _fit(root / name, "auto")
    with pytest.raises(ValueError, match="needs checkpoints to resume from"):
        _fit(root / "new", "auto", saving={"save_top_k": 0})
    with pytest.raises(ValueError, match=r"needs ModelCheckpoint\(dirpath"):
        _fit(None, "auto", logger=True, default_root_dir=root)

    weights = ModelCheckpoint(
        root / "both", "w-{step}", every_n_train_steps=5, save_weights_only=True
    )
    saved = anyshard.open(_fit(root / "both", callbacks=[weights], stop=(0, 12), **SHORT)["best"])
    for resume in ("auto", root / "both"):  # from step 4, and not from the weights of step 5
        restored = _fit(root / "both", resume, stop=(0, 8), **SHORT)["restored"]
        assert_same(restored["model/net.1.weight"], saved["model/net.1.weight"])


def test_a_root_that_holds_checkpoints_is_never_a_fresh_run(tmp_path):
    alone(_never_fresh, tmp_path)


def _among_stock_files(root):
    options = {"saving": {"save_top_k": -1}, "limit_val_batches": 0}
    stock = _fit(root, stock=True, max_epochs=2, **options)
    first, second = sorted(root.iterdir())
    os.utime(first, (second.stat().st_mtime + 5,) * 2)  # as after a copy
    with pytest.raises(anyshard.CheckpointError, match="cannot tell whether to resume"):
        _fit(root, "auto", **options)
    first.unlink()
    ours = _fit(root, "auto", seed=5, max_epochs=3, **options)
    assert_same(ours["restored"], stock["state"])
    assert [row["status"] for row in rows(root).values()] == ["foreign", "committed"]
    second.touch()
    assert_same(_fit(root, "auto", max_epochs=4, stop=(3, 0), **options)["restored"], ours["state"])


def test_auto_goes_on_from_the_stock_trainers_files(tmp_path):
    alone(_among_stock_files, tmp_path)


def _metrics(root):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    run, reports = root / "run", []
    periodic = ModelCheckpoint(run, "at-{step}", every_n_train_steps=16, save_top_k=-1)
    saving = {"monitor": "score", "mode": "max", "save_top_k": 3, "save_last": "link"}
    logger, options = CSVLogger(root), {"on_save": reports.append}
    extra = {"callbacks": [periodic], "logger": logger, "checkpoint_options": options}
    best = Path(_fit(run, saving=saving, max_epochs=4, stop=(3, 0), **extra)["best"]).name
    assert {name: row["metrics"] for name, row in rows(run).items()} == {
        "epoch=0-step=12.ckpt": {"score": 3.0},
        "at-step=16.ckpt": {},  # that score was of other weights
        "epoch=1-step=24.ckpt": {"score": 1.0},
        "at-step=32.ckpt": {},
        "epoch=2-step=36.ckpt": {"score": 2.0},
    }
    assert report("ls", run)["best"] == best == "epoch=0-step=12.ckpt"
    with Path(logger.log_dir, "metrics.csv").open() as file:
        logged = [row for row in csv.DictReader(file) if row["checkpoint/bytes"]]
    sizes = [(row["step"], row["bytes"]) for row in rows(run).values()]
    assert [(int(row["step"]), int(row["checkpoint/bytes"])) for row in logged] == sizes
    assert [(one.step, one.bytes) for one in reports] == sizes

    cli("verify", run, "--all")
    cli("prune", run, "--keep", 1)
    assert names(run) == ["at-step=32.ckpt", best, "epoch=2-step=36.ckpt", "last.ckpt"]
    trainer, module = build(run, saving=saving, max_epochs=4), module_class()()
    trainer.fit(module, *loaders(), ckpt_path="auto")
    kept = sorted(Path(path).name for path in trainer.checkpoint_callback.best_k_models)
    assert ["at-step=32.ckpt", *kept, "last.ckpt"] == names(run) and len(kept) == 3
    trainer.validate(module, loaders()[1], ckpt_path="best", verbose=False)


def test_metrics_reach_the_manifests_and_reports_the_loggers_and_prune_breaks_nothing(tmp_path):
    alone(_metrics, tmp_path)


def _options(root):
    from lightning.pytorch.callbacks import WeightAveraging

    from anyshard.integrations.lightning import Trainer

    unbroken = _fit(root / "unbroken", **SHORT)
    options = {"overlap": True, "compress": "lossless", "memory": "1MB", "timeout": 120}
    _fit(root / "run", "auto", stop=(0, 10), checkpoint_options=options, **SHORT)
    resumed = _fit(root / "run", "auto", seed=5, checkpoint_options=options, **SHORT)
    assert_same(resumed["state"], unbroken["state"])

    trainer = build(root / "set-later", **SHORT)
    trainer.checkpoint_options = {"on_save": (reports := []).append}
    trainer.fit(module_class()(), *loaders())
    assert [one.step for one in reports] == [4, 8, 12]
    assert {"checkpoint_options", "max_epochs"} <= set(inspect.signature(Trainer).parameters)

    with pytest.raises(ValueError, match=r"remove `overlap`.*WeightAveraging changes"):
        _fit(root / "refused", callbacks=[WeightAveraging()], checkpoint_options=options)
    assert not (root / "refused").exists()
    for bad, cure in (({"keep": 1}, "no option 'keep'"), ({"root": "x"}, "dirpath")):
        with pytest.raises(ValueError, match=cure):
            build(root, checkpoint_options=bad)


def test_checkpoint_options(tmp_path):
    alone(_options, tmp_path)


def _tiers(root):
    saving = {"every_n_train_steps": 2, "save_last": True}
    tier = anyshard.FastTier(root / "fast", durable_every=5)
    options = SHORT | {"saving": saving, "checkpoint_options": {"fast": tier}}
    unbroken = _fit(root / "unbroken", saving=saving, **SHORT)
    _fit(root / "run", "auto", stop=(0, 13), **options)
    assert {name: row["step"] for name, row in rows(root / "run").items()} == {
        "epoch=0-step=2.ckpt": 2,
        "last.ckpt": 2,
    }
    from_tier = _fit(root / "run", "last", seed=5, stop=(0, 17), **options)
    assert from_tier["seen"] == unbroken["seen"][24:34]
    assert report("inspect", root / "run")["step"] == 6  # Lightning saves it again, a batch later
    shutil.rmtree(root / "fast")
    resumed = _fit(root / "run", "auto", seed=6, **options)
    assert resumed["seen"] == unbroken["seen"][26:]
    assert_same(resumed["state"], unbroken["state"])
    for path in (resumed["best"], root / "run" / "last.ckpt"):  # the last step goes on out of turn
        assert report("inspect", path)["step"] == 12


def test_a_fast_tier(tmp_path):
    alone(_tiers, tmp_path)


def _in_a_bucket(root, url, environment):
    os.environ.update(environment)
    saving = {"monitor": "score", "save_top_k": 2, "filename": "top", "save_last": True}
    unbroken = _fit(root, saving=saving)
    _fit(url, "auto", saving=saving, stop=(1, 3))
    assert len(_fit(url, "last", saving=saving, seed=5, stop=(2, 3))["seen"]) == 48 + 6
    assert_same(_fit(url, "auto", saving=saving, seed=6)["state"], unbroken["state"])
    found = [
        {n: (r["step"], r["metrics"]) for n, r in rows(place).items()} for place in (url, root)
    ]
    assert found[0] == found[1] and len(found[0]) == 3
    with pytest.raises((EOFError, FileNotFoundError), match="--to lightning"):
        module_class().load_from_checkpoint(f"{url}/last.ckpt")


def test_dirpath_may_be_a_url(server, tmp_path):
    url = f"{server.url()}/run"
    alone(_in_a_bucket, tmp_path, url, server.environment())
    assert not [key for key in server.keys(url) if ".anyshard-" in key]


def _stock_readers(root):
    path = _fit(root / "run", **SHORT)["best"]
    cure = "anyshard convert .* --to lightning"
    with pytest.raises(IsADirectoryError, match=cure):
        module_class().load_from_checkpoint(path)
    with pytest.raises(IsADirectoryError, match=cure):
        _fit(root / "run", path, stock=True)
    with pytest.raises(IsADirectoryError, match="Is a directory"):
        module_class().load_from_checkpoint(root)
    assert "--to lightning" in Path(path, "HOW_TO_LOAD.txt").read_text()
    cli("convert", root / "run", root / "model", "--to", "hf")
    assert "HOW_TO_LOAD.txt" not in names(root / "model")
    with pytest.raises(ValueError, match=cure):
        _fit(root / "run", path, "fsdp", stock=True)


def test_the_stock_classes_name_the_cure(tmp_path):
    alone(_stock_readers, tmp_path)


def _daily_work(root):
    run, saving = root / "run", {"every_n_train_steps": 4, "save_top_k": -1, "save_last": True}
    state = _fit(run, saving=saving, **SHORT)["state"]
    paths = [run / f"epoch=0-step={step}.ckpt" for step in (4, 8, 12)]
    assert Path(next(anyshard.follow(run, timeout=0))) in (paths[2], run / "last.ckpt")
    cli("average", run, root / "mean", "--last", 2)  # of two steps, though `last.ckpt` repeats one
    weights = [anyshard.open(path)["model/net.1.weight"] for path in paths[1:]]
    assert_same(anyshard.open(root / "mean")["model/net.1.weight"], (weights[0] + weights[1]) / 2)
    cli("convert", run, root / "out.ckpt", "--to", "lightning")
    stock = module_class().load_from_checkpoint(root / "out.ckpt")
    assert_same(stock.net[1].weight.detach(), state["model/net.1.weight"])

    cli("prune", run, "--keep", 1, "--weights-every", 8)
    assert names(run) == [paths[2].name, paths[1].name, "last.ckpt"]
    cli("verify", run, "--all")
    cli("shrink", run / "last.ckpt", "--force")
    assert_same(_fit(run, "auto", saving=saving, stop=(1, 0), limit_val_batches=0)["state"], state)
    for name in names(run):
        cli("shrink", run / name, "--force")
    with pytest.raises(anyshard.CheckpointError, match="has weights alone"):
        _fit(run, "auto", saving=saving)


def test_the_other_tools_take_the_runs_folder(tmp_path):
    alone(_daily_work, tmp_path)
