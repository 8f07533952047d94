"""What our Trainer records and reports, and its `checkpoint_options`."""

import json
import logging
import os
import signal
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import pytest

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run
from support.shell import cli

from .launch import backend_for
from .test_trainer import _train, alone, build, folders, llama

pytestmark = pytest.mark.slow
EVALUATED = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
EVALUATED |= {"metric_for_best_model": "score", "greater_is_better": True}
SCORES = {2: 3.0, 4: 9.0, 6: 2.0, 7: 0.0, 8: 4.0, 10: 1.0}


def scored(root, **options):
    trainer = build(root, **EVALUATED | options)
    trainer.compute_metrics = lambda _: {"score": SCORES[trainer.state.global_step], "tags": ["a"]}
    return trainer


def _reporting(root):
    from transformers import TrainerCallback

    events, reports = [], []

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            assert state.log_history
            events.append(dict(logs))

        def on_train_end(self, args, state, control, **_):
            events.append({"closed": True})

    trainer = scored(root, max_steps=7, checkpoint_options={"on_save": reports.append})
    trainer.add_callback(Logger())
    result = trainer.train()
    stock = scored(root / "stock", max_steps=7, kind="stock")
    assert result.metrics.keys() == stock.train().metrics.keys()
    history = trainer.state.log_history
    assert [sorted(entry) for entry in history] == [sorted(e) for e in stock.state.log_history]
    assert events[-1] == {"closed": True}
    logged = [event for event in events if "checkpoint/step" in event]
    assert [event["checkpoint/step"] for event in logged] == [2, 4, 6, 7]
    assert [event["checkpoint/bytes"] for event in logged] == [report.bytes for report in reports]
    return {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}


def test_metrics_reach_the_manifest_and_reports_the_loggers(tmp_path):
    losses, _ = run(2, _reporting, tmp_path, backend=backend_for(2))
    for step in (2, 4, 6):
        manifest = json.loads((tmp_path / f"checkpoint-{step}/anyshard.json").read_text())
        assert manifest["metrics"] == {"eval_loss": losses[step], "eval_score": SCORES[step]}
        assert manifest["best"] == {"metric": "eval_score", "mode": "max"}
    assert alone(_best_step, tmp_path) == 4


def _best_step(root):
    with anyshard.Checkpointer(root) as checkpoints:
        return checkpoints.restore({"model": llama(5)}, step="best").step


def _last_and_best(root):
    from transformers import TrainerCallback

    class Preempt(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 6:
                signal.raise_signal(signal.SIGTERM)

    options = {"max_steps": 10, "save_total_limit": 1}
    trainer = scored(root / "run", enable_jit_checkpoint=True, **options)
    trainer.add_callback(Preempt())
    trainer.train("auto")
    assert folders(root / "run") == [4, 7]
    scored(root / "branch", **options).train(root / "run/checkpoint-7")
    assert folders(root / "branch") == [10]  # its best is in the other run
    cli("shrink", root / "run/checkpoint-4")
    scored(root / "run", **options).train("auto")
    assert folders(root / "run") == [4, 10]


def test_a_limit_of_one_keeps_the_last_checkpoint_if_a_restart_needs_it(tmp_path):
    alone(_last_and_best, tmp_path)


def _log_levels(root):
    found = {}
    logging.getLogger().handlers.clear()  # as in a script that has not set up logging
    logging.getLogger("anyshard").setLevel(logging.NOTSET)
    logging.getLogger("transformers").addHandler(handler := BufferingHandler(10_000))
    for level in ("info", "warning"):
        build(root / level, stop=4, log_level=level).train()
        found[level] = [r.getMessage() for r in handler.buffer if r.name == "anyshard"]
        handler.flush()
    return found


def test_log_level_info_shows_saves(tmp_path):
    found = alone(_log_levels, tmp_path)
    assert [text.partition(":")[0] for text in found["info"]] == [
        f"saved {tmp_path}/info/checkpoint-4"
    ]
    assert found["warning"] == []


def _options(root):
    unbroken = _train(root / "unbroken", stop=9, save_strategy="no")
    options = {"overlap": True, "compress": "lossless", "timeout": 90, "root": root / "saves"}
    _train(root / "out", "auto", stop=8, checkpoint_options=options)
    assert (folders(root / "saves"), folders(root / "out")) == ([4, 8], [])
    sidecar = next((root / "saves/checkpoint-8/state").glob("rank-*.sums.json"))
    assert "codec" in sidecar.read_text()
    resumed = _train(root / "out", "auto", seed=5, stop=9, checkpoint_options=options)
    assert resumed["start"] == 8
    assert_same(resumed["state"], unbroken["state"])

    with pytest.raises(ValueError, match=r"no option 'keep'.*root"):
        build(root, checkpoint_options={"keep": 2})
    with pytest.raises(TypeError, match="`root`"):
        build(root, checkpoint_options={"root": 2})
    for optim in ("schedule_free_adamw", "adalomo", "galore_adamw_layerwise"):
        trainer = build(root, optim=optim)
        trainer.checkpoint_options = {"overlap": True}
        with pytest.raises(ValueError, match="remove `overlap`"):
            trainer.train()


def test_options_take_effect_or_are_refused_by_name(tmp_path):
    alone(_options, tmp_path)


def _train_scored(out, options, environ, **settings):
    """The first step of this call, the weights at its end, and the best checkpoint."""
    os.environ.update(environ)
    settings |= {"load_best_model_at_end": True, "max_steps": 10, "checkpoint_options": options}
    trainer = scored(out, **settings)
    with mock.patch.object(logging.getLogger("transformers.trainer"), "warning") as warning:
        trainer.train("auto")
    assert "does not exist anymore" not in str(warning.call_args_list)
    return trainer.seen, gathered(trainer.model), trainer.state.best_model_checkpoint


@pytest.mark.parametrize(("world", "limit", "kept"), [(1, 1, [4]), (2, 2, [4, 10])])
def test_a_run_in_a_bucket_resumes_prunes_and_loads_its_best(world, limit, kept, server, tmp_path):
    url = server.url()

    def train(out, options, **settings):
        arguments = _train_scored, tmp_path / out, options, server.environment()
        return run(world, *arguments, backend=backend_for(world), **settings)[0]

    seen, weights, _ = train("unbroken", {})
    first, _, _ = train("out", {"root": url}, stop=6, save_total_limit=2)
    assert anyshard.Checkpointer(url).steps() == [4, 6]
    (tmp_path / "out/checkpoint-1").mkdir()  # of an earlier run, and not ours to delete
    second, loaded, best = train("out", {"root": url}, seed=5, save_total_limit=limit)
    assert (first + second, best) == (seen, f"{url}/checkpoint-4")
    assert_same(loaded, weights)
    assert anyshard.Checkpointer(url).steps() == kept
    assert folders(tmp_path / "out") == [1]


class CrashError(Exception):
    """Ends a run before the Trainer can send its last save on."""


def _tiered(root):
    from transformers import TrainerCallback

    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                raise CrashError

    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert (Path(args.output_dir) / f"checkpoint-{state.global_step}/config.json").exists()

    unbroken = _train(root / "unbroken", stop=11, save_strategy="no")
    fast = anyshard.FastTier(root / "fast", durable_every=10)
    options = {"save_steps": 2, "checkpoint_options": {"fast": fast}}
    trainer = build(root / "out", **options)
    trainer.add_callback(Crash())
    with pytest.raises(CrashError):
        trainer.train("auto")
    assert (folders(root / "out"), folders(root / "fast")[-1]) == ([2], 6)
    resumed = _train(root / "out", "auto", seed=5, stop=11, save_total_limit=1, **options)
    assert (resumed["start"], folders(root / "out")) == (6, [10])
    assert_same(resumed["state"], unbroken["state"])
    trainer = build(root / "out", stop=15, **options)
    trainer.add_callback(Reader())
    trainer.train("auto")
    assert folders(root / "out") == [10, 12, 14]


def test_a_fast_tier_is_resumed_from_and_its_last_save_reaches_the_root(tmp_path):
    alone(_tiered, tmp_path)
