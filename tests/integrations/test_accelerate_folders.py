"""The stock contract of `save_state` and `load_state`, and `checkpoint_options`."""

import dataclasses
import os
import threading
from functools import wraps

import pytest
import torch

import anyshard
from anyshard.tools.shrink import shrink_checkpoint
from support.oracle import assert_same
from support.ranks import run

from .accelerate_jobs import make_accelerator, small, state_of, warnings_of_anyshard
from .launch import backend_for

pytestmark = pytest.mark.slow

_BODIES = {}


def on_ranks(world):
    """Runs a test's body on ranks of its own, since Accelerate's state is a process's."""

    def decorate(body):
        _BODIES[body.__name__] = body

        @wraps(body)
        def test(tmp_path):
            run(world, _run_body, body.__name__, tmp_path, backend=backend_for(world))

        return test

    return decorate


def _run_body(name, tmp_path):
    _BODIES[name](tmp_path)


def numbered(root, seed=0, limit=None, **options):
    project = {"project_dir": str(root), "automatic_checkpoint_naming": True, "total_limit": limit}
    return small(seed, project=project, **options)


def loads_as(path, accelerator, **options):
    other = small(9, **options)
    other.load_state(path)
    assert_same(state_of(other), state_of(accelerator))


def is_ours(path):
    return (path / "anyshard.json").exists()


@dataclasses.dataclass
class Score:
    loss: float


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@on_ranks(2)
def test_automatic_names_and_the_limit_go_on_from_a_stock_run(tmp_path):
    root, stock = tmp_path / "checkpoints", numbered(tmp_path, limit=2, stock=True)
    stock.project_configuration.iteration = 9
    stock.save_state()
    stock.wait_for_everyone()
    ours = numbered(tmp_path, 1, limit=2)
    ours.project_configuration.iteration = 9
    with pytest.raises(ValueError, match="already exists"):
        ours.save_state()
    ours.load_state()
    assert_same(state_of(ours), state_of(stock))
    for left in (["checkpoint_10", "checkpoint_9"], ["checkpoint_10", "checkpoint_11"]):
        assert is_ours(ours.save_state())
        assert sorted(os.listdir(root)) == left
        ours.wait_for_everyone()


@on_ranks(1)
def test_unfinished_and_damaged_folders_are_passed_over(tmp_path):
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        numbered(tmp_path).load_state()
    first = numbered(tmp_path)
    first.save_state()
    second = numbered(tmp_path, 1)
    second.project_configuration.iteration = 1
    damaged, unfinished = second.save_state(), second.save_state()
    next(damaged.glob("model-*.safetensors")).write_bytes(b"")
    (unfinished / "anyshard.json").unlink()
    (unfinished / ".anyshard-unfinished-0123456789ab").write_text("[]")
    with pytest.raises(anyshard.CorruptCheckpointError, match="never finished"):
        second.load_state(unfinished)
    with pytest.raises(ValueError, match="does not exist"):
        second.load_state(tmp_path / "nowhere")
    resumed = numbered(tmp_path, 2)
    with warnings_of_anyshard() as warnings:
        resumed.load_state()
    assert_same(state_of(resumed), state_of(first))
    assert ["checkpoint_2" in warnings[0], "checkpoint_1" in warnings[1]] == [True, True]
    assert resumed.save_state() == unfinished
    loads_as(unfinished, first)


@on_ranks(1)
def test_a_shrunk_folder_is_neither_counted_nor_resumed(tmp_path):
    accelerator = numbered(tmp_path, limit=2)
    whole, shrunk = accelerator.save_state(), accelerator.save_state()
    shrink_checkpoint(shrunk, force=True, dry_run=False)
    with pytest.raises(anyshard.CheckpointError, match="weights"):
        accelerator.load_state(shrunk)
    resumed = numbered(tmp_path, 1)
    resumed.load_state()
    assert_same(state_of(resumed), state_of(accelerator))
    accelerator.save_state()
    assert is_ours(whole)
    accelerator.save_state()
    assert not whole.exists() and is_ours(shrunk)
    for path in set(shrunk.parent.iterdir()) - {shrunk}:
        shrink_checkpoint(path, force=True, dry_run=False)
    with pytest.raises(anyshard.CheckpointError, match="not a fresh run"):
        resumed.load_state()


@on_ranks(1)
def test_after_a_roll_back_the_next_save_is_the_newest(tmp_path):
    accelerator = numbered(tmp_path)
    first, _, shrunk = (accelerator.save_state() for _ in range(3))
    shrink_checkpoint(shrunk, force=True, dry_run=False)
    resumed = numbered(tmp_path, 1)
    resumed.load_state(first)
    assert resumed.save_state().name == "checkpoint_3"


@on_ranks(1)
def test_an_export_in_the_folder_stays_whole_and_up_to_date(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    accelerator, stock = make_accelerator(), make_accelerator(stock=True)
    model, other = accelerator.prepare(LlamaForCausalLM(config)), LlamaForCausalLM(config)
    stock.prepare(other)
    accelerator.save_state(tmp_path)
    model.save_pretrained(tmp_path)
    for _ in range(2):
        torch.nn.init.normal_(model.lm_head.weight)
        assert is_ours(accelerator.save_state(tmp_path))
        assert_same(LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
        stock.load_state(tmp_path)
        assert_same(other.state_dict(), model.state_dict())
        stock.save_state(tmp_path)


def _with_a_holder(path, saves):
    accelerator = small()
    holder = Holder(10 + accelerator.process_index if saves else None)
    accelerator.register_for_checkpointing(holder)
    with warnings_of_anyshard() as warnings:
        assert is_ours(accelerator.save_state(path) if saves else path)
        accelerator.load_state(path)
    return holder.value, sum("all get rank 0's" in text for text in warnings)


def test_objects_get_their_own_ranks_state_or_else_rank_0s_with_a_warning(tmp_path):
    assert run(2, _with_a_holder, tmp_path, True) == [(10, 0), (11, 0)]
    assert run(1, _with_a_holder, tmp_path, False, backend=None) == [(10, 1)]


@on_ranks(1)
def test_a_failed_save_deletes_nothing(tmp_path):
    accelerator = numbered(tmp_path, limit=1, checkpoint_options={})
    first = accelerator.save_state()
    accelerator.register_for_checkpointing(Holder(threading.Lock()))
    with pytest.raises(anyshard.CheckpointError, match="custom_checkpoint_0"):
        accelerator.save_state()
    loads_as(first, accelerator)
    with pytest.raises(RuntimeError, match="Number of custom checkpoints"):
        accelerator.load_state(first)


@on_ranks(2)
def test_each_kind_of_save_replaces_the_other_in_one_folder(tmp_path):
    stock, ours, again = small(0, stock=True), small(1), small(2, stock=True)
    (tmp_path / "notes.txt").write_text("mine")
    stock.save_state(tmp_path)
    stock.wait_for_everyone()
    ours.save_state(tmp_path)
    loads_as(tmp_path, ours)
    with pytest.raises(FileNotFoundError):
        again.load_state(tmp_path)
    again.wait_for_everyone()
    os.utime(tmp_path / "anyshard.json", (1, 1))  # the clock may be too coarse to tell
    again.save_state(tmp_path)
    again.wait_for_everyone()
    loads_as(tmp_path, again)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@on_ranks(2)
def test_hooks_get_the_models_the_weights_and_the_folder(tmp_path):
    accelerator, other, calls = small(), small(1), []

    def before_save(models, weights, folder):
        assert models == accelerator._models
        assert_same(weights, [models[0].state_dict()])
        for name in ("config.json", "extra.pt"):
            (tmp_path / folder / name).write_text("hook")

    def before_load(models, folder):
        calls.append((tmp_path / folder / "config.json").read_text())
        if len(calls) > 1:
            torch.nn.init.zeros_(models.pop().weight)

    accelerator.register_save_state_pre_hook(before_save)
    other.register_load_state_pre_hook(before_load)
    assert is_ours(accelerator.save_state(tmp_path / "saved"))
    other.load_state(tmp_path / "saved")
    assert_same(state_of(other), state_of(accelerator))
    other.load_state(tmp_path / "saved")
    assert calls == ["hook"] * 2
    assert not other._models[0].weight.any()


@on_ranks(2)
def test_what_only_a_stock_folder_can_hold_gets_one(tmp_path):
    accelerator, calls = numbered(tmp_path), []
    with (
        accelerator.register_save_state_pre_hook(lambda _, ws, __: calls.append(ws.pop())),
        warnings_of_anyshard() as warnings,
    ):
        popped = accelerator.save_state()
    assert len(calls) == 1
    assert (popped / "optimizer.bin").exists() and not (popped / "model.safetensors").exists()
    assert any("a pre-hook has taken" in text for text in warnings) == accelerator.is_main_process
    assert (accelerator.save_state(safe_serialization=False) / "pytorch_model.bin").exists()
    accelerator.register_for_checkpointing(Holder(Score(0.5)))
    assert accelerator.save_state().name == "checkpoint_2"
    other, holder = numbered(tmp_path, 1), Holder()
    other.register_for_checkpointing(holder)
    other.load_state()
    assert holder.value == Score(0.5)
    assert_same(state_of(other), state_of(accelerator))
    refused = small()
    refused.prepare(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1))  # of no model
    assert (refused.save_state(tmp_path / "refused") / "optimizer_1.bin").exists()
    accelerator.checkpoint_options = {"compress": "lossless"}
    with pytest.raises(anyshard.CheckpointError, match="takes a stock folder"):
        accelerator.save_state(safe_serialization=False)


@on_ranks(1)
def test_a_background_save_returns_early_and_reaches_the_trackers(tmp_path):
    from accelerate.tracking import GeneralTracker

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "rows", False, None

        def log(self, values, step=None):
            rows.append((step, values))

    with pytest.raises(ValueError, match="no option 'keep'"):
        small(checkpoint_options={"keep": 2})
    rows, reports, returned = [], [], threading.Event()

    def on_save(report):
        reports.append((report, returned.wait(60)))

    options = {"overlap": True, "compress": "lossless", "on_save": on_save}
    accelerator = small(checkpoint_options=options, log_with=Tracker())
    accelerator.init_trackers("run")
    accelerator.log({"loss": 1}, step=7)
    path = accelerator.save_state(tmp_path / "step_7")
    returned.set()
    accelerator.wait_for_checkpoint()
    [(report, had_returned)] = reports
    assert had_returned and (report.step, report.path) == (7, str(path))
    assert rows == [(7, {"loss": 1}), (7, report.as_metrics())]
    loads_as(path, accelerator)
    accelerator.save_state(tmp_path / "step_8")
    accelerator.end_training()
    accelerator.save_state(tmp_path / "step_9")  # the trackers have finished
    accelerator.wait_for_checkpoint()
    assert rows[-1][1]["checkpoint/step"] == 8


@on_ranks(2)
def test_a_fast_tier_has_the_newest_and_the_end_of_training_sends_it_on(tmp_path):
    options = {"fast": anyshard.FastTier(tmp_path / "fast", durable_every=10)}
    accelerator = numbered(tmp_path, limit=1, checkpoint_options=options)
    for _ in range(3):
        accelerator._optimizers[0].step()
        newest = accelerator.save_state()
    assert not newest.exists()
    loads_as(newest, accelerator, checkpoint_options=options)
    resumed = numbered(tmp_path, 1, limit=1, checkpoint_options=options)
    accelerator._anyshard.saver.close()  # as the end of its process would
    accelerator.wait_for_everyone()
    resumed.load_state()
    assert_same(state_of(resumed), state_of(accelerator))
    resumed.save_state()
    last = resumed.save_state()
    resumed.wait_for_checkpoint()
    resumed.wait_for_everyone()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_4"]
    loads_as(last, accelerator)


@on_ranks(1)
def test_a_fast_tier_loses_no_named_folder_and_leaves_other_runs_alone(tmp_path):
    options = {"fast": anyshard.FastTier(tmp_path / "fast", durable_every=10, keep=1)}
    start = small(1).save_state(tmp_path / "other" / "step_2")
    accelerator, states = small(checkpoint_options=options), {}
    accelerator.load_state(start)
    for name in ("step_1", "best", "step_2"):
        accelerator._optimizers[0].param_groups[0]["params"][0].data += 1
        accelerator.save_state(tmp_path / "run" / name)
        states[tmp_path / "run" / name] = state_of(accelerator)
    assert sorted(os.listdir(tmp_path / "run")) == ["best", "step_1"]
    for path, state in {**states, start: state_of(small(1))}.items():
        accelerator.load_state(path)
        assert_same(state_of(accelerator), state)


def _in_a_bucket(url, environment):
    os.environ.update(environment)
    accelerator = numbered(url, limit=1)
    paths = [accelerator.save_state() for _ in range(2)]
    assert paths == [f"{url}/checkpoints/checkpoint_{number}" for number in range(2)]
    resumed = numbered(url, 1)
    resumed.load_state()
    assert_same(state_of(resumed), state_of(accelerator))
    resumed.register_save_state_pre_hook(print)
    with pytest.raises(anyshard.CheckpointError, match="pre-hooks need a local folder"):
        resumed.save_state()


def test_the_project_may_be_in_an_object_store(server):
    url = server.url()
    run(2, _in_a_bucket, url, server.environment())
    assert server.keys(f"{url}/checkpoints/checkpoint_1")
    assert not server.keys(f"{url}/checkpoints/checkpoint_0")
