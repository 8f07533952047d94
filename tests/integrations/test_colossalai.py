"""The Booster's own save and load calls, with our `CheckpointIO`."""

import gc
import inspect
import re
import threading
from contextlib import chdir, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard
from support import colossal
from support.boosted import SETUPS, Job, Net, Setup, differences
from support.boosted_ranks import no_gathering, on_ranks, run  # noqa: F401
from support.needs import REPOSITORY
from support.oracle import codecs_in

pytestmark = pytest.mark.colossalai
ZERO = Setup(2, "zero", "bf16", {"stage": 2})
TWO = {
    **{name: SETUPS[name] for name in ("ddp", "zero1-fp32", "tp", "pp-fp16", "gemini")},
    "fsdp": Setup(2, "fsdp"),
    "zero2-bf16": ZERO,
    "moe": Setup(2, "hybrid", "bf16", {"ep_size": 2, "zero_stage": 1}),
}


def _ours(job, **options):
    from anyshard.integrations.colossalai import CheckpointIO

    job.booster.checkpoint_io = CheckpointIO(checkpoint_options=options)
    return job


def _save(job, folder, **options):
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    job.booster.save_optimizer(job.optimizer, str(folder / "optimizer"), **options)
    job.booster.save_model(job.model, str(folder / "model"), **options)
    job.booster.save_lr_scheduler(job.scheduler, str(folder / "lr_scheduler"))
    dist.barrier()


def _load(job, folder):
    """The optimizer comes first, so its call knows of no model, and the order must not matter."""
    job.booster.load_optimizer(job.optimizer, str(folder / "optimizer"))
    job.booster.load_model(job.model, str(folder / "model"))
    job.booster.load_lr_scheduler(job.scheduler, str(folder / "lr_scheduler"))
    return job


@on_ranks(*TWO)
def test_a_resume_from_a_background_save_is_an_unbroken_run(folder, name):
    first = _ours(Job(TWO[name], exact=False)).train(0, 1)
    second = _ours(Job(TWO[name], seed=1, exact=False))
    with no_gathering():
        _save(first, folder, shard=True, use_async=True)
    first.train(2, 3).booster.checkpoint_io.wait()
    with no_gathering():
        _load(second, folder)
    assert differences(second.train(2, 3).memory(), first.memory()) == []
    assert {key.split("/")[0] for key in anyshard.open(folder / "optimizer")} == {"optimizer"}


@on_ranks("ddp", "zero2-bf16")
def test_the_options_reach_both_kinds_of_save(folder, setup):
    reports, options = [], {"compress": "lossless", "omit": "weights"}
    first = _ours(Job(TWO[setup]), on_save=reports.append, **options).train(0)
    for name, use_async in (("blocking", False), ("background", True)):
        _save(first, folder / name, use_async=use_async)
        first.booster.checkpoint_io.wait()
        if setup == "ddp":  # ZeRO's shards are too small to compress
            assert codecs_in(folder / name / "optimizer") == {"zstd"}
        else:
            index = (folder / name / "model/model.safetensors.index.json").read_text()
            assert "frozen.weight" in index and "embed.weight" not in index  # it has a master
        second = _load(_ours(Job(TWO[setup], seed=1)), folder / name)
        assert differences(second.memory(), first.memory()) == []
    assert len(reports) == 4
    with pytest.raises(ValueError, match="remove `overlap`"):
        _ours(first, overlap=True)


def _save_each(root, setups):
    for name, setup in setups.items():
        _save(_ours(Job(setup)).train(0, 1), root / name)


def _load_each(root, sources, setups):
    for target, setup in setups.items():
        job, want = _ours(Job(setup, seed=1)), Job(setup).train(0, 1, 2).memory()
        for source in sources:
            wrong = differences(_load(job, root / source).train(2).memory(), want)
            assert not wrong, (source, target, wrong)


def test_resumes_under_another_plugin_and_number_of_ranks(run, tmp_path):  # noqa: F811
    three = {"zero-on-3": Setup(3, "zero", "bf16"), "fsdp-on-3": Setup(3, "fsdp")}
    two = {name: TWO[name] for name in ("ddp", "pp-fp16", "gemini", "moe")}
    run(2, _save_each, tmp_path, two)
    run(3, _save_each, tmp_path, three)
    run(2, _load_each, tmp_path, list(three), TWO)
    run(3, _load_each, tmp_path, list(two), three)


@on_ranks()
def test_use_async_returns_before_either_folder_is_written(folder):
    from anyshard.run import saver

    job, go_on, write = _ours(Job(ZERO)).train(0), threading.Event(), saver.write_files

    def held_up(*arguments):
        assert go_on.wait(120)
        return write(*arguments)

    with mock.patch.object(saver, "write_files", held_up):
        _save(job, folder, use_async=True)
        assert not list(folder.glob("*/anyshard.json"))
        dist.barrier()
        go_on.set()
        job.booster.checkpoint_io._sync_io()
    assert len(list(folder.glob("*/anyshard.json"))) == 2


@contextmanager
def _held_until_waited_for():
    """Saves in the background make no progress until something waits for one."""
    from anyshard.run import background

    task, go_on = background.BackgroundTask, threading.Event()

    def after(event, method):
        return lambda *arguments: (event(), method(*arguments))[1]

    held = {"_run": after(partial(go_on.wait, 60), task._run), "wait": after(go_on.set, task.wait)}
    with mock.patch.multiple(task, **held):
        yield


@on_ranks()
def test_another_booster_waits_for_a_save_that_replaces_an_older_one(folder):
    first, second = _ours(Job(ZERO)).train(0), _ours(Job(ZERO, seed=1))
    _save(first, folder)
    with _held_until_waited_for():
        _save(first.train(1), folder, use_async=True)
        _load(second, folder)
    assert differences(second.memory(), first.memory()) == []


@on_ranks()
def test_the_scheduler_may_go_into_the_folder_of_a_background_save(folder):
    job = _ours(Job(ZERO)).train(0)
    with _held_until_waited_for():
        job.booster.save_model(job.model, folder, use_async=True)
        job.booster.save_lr_scheduler(job.scheduler, f"file://{folder}/scheduler.pt")
        job.booster.checkpoint_io.wait()
    dist.barrier()
    assert torch.load(folder / "scheduler.pt")["last_epoch"] == 1
    assert "model/embed.weight" in anyshard.open(folder)


@on_ranks()
def test_a_rate_that_numpy_computed_loads(folder):
    first, second = _ours(Job(ZERO)), _ours(Job(ZERO))
    for job in (first, second):
        job.scheduler = torch.optim.lr_scheduler.LambdaLR(job.inner, np.cos)
    _save(first.train(0), folder)
    assert _load(second, folder).scheduler.get_last_lr() == first.scheduler.get_last_lr()


@on_ranks("sharded", "unsharded")
def test_the_calls_that_name_a_file_layout_keep_the_masters(folder, name):
    first, second = _ours(Job(ZERO)).train(0, 1), _ours(Job(ZERO, seed=1))
    for part in ("model", "optimizer"):
        path = folder / part
        getattr(first.booster.checkpoint_io, f"save_{name}_{part}")(first.state[part], path, True)
        if (name, part) == ("sharded", "model"):
            path /= "model.safetensors.index.json"
        getattr(second.booster.checkpoint_io, f"load_{name}_{part}")(second.state[part], path)
    assert differences(second.memory(), first.memory()) == ["epoch"]  # the scheduler's


@on_ranks()
def test_the_folders_load_without_a_booster(folder):
    _save(_ours(Job(ZERO)).train(0, 1), folder)
    job = Job(SETUPS["fsdp2"], seed=1)
    state = {"model": job.model, "optimizer": job.optimizer}
    with pytest.raises(anyshard.CheckpointError, match=r"separate checkpoints .* one by one"):
        anyshard.load(folder, state)
    anyshard.load(folder / "model", {"model": job.model})
    anyshard.load(folder / "optimizer", state, strict=False)
    assert differences(job.memory(), Job(SETUPS["fsdp2"]).train(0, 1).memory()) == ["epoch"]


@on_ranks()
def test_an_optimizers_model_is_found_after_the_collector_is_frozen(folder):
    job = _ours(Job(TWO["ddp"])).train(0)
    gc.freeze()
    job.booster.save_optimizer(job.optimizer, folder / "optimizer")
    assert "optimizer/model/embed.weight/exp_avg" in anyshard.open(folder / "optimizer")


@on_ranks()
def test_a_failure_in_the_background_is_raised_on_every_rank(folder):
    from anyshard.run import saver

    job = _ours(Job(ZERO)).train(0)
    failing = mock.Mock(side_effect=OSError("disk full")) if dist.get_rank() else saver.write_files
    with mock.patch.object(saver, "write_files", failing):
        job.booster.save_model(job.model, folder, use_async=True)
        with pytest.raises(anyshard.CheckpointError, match="disk full"):
            job.booster.save_model(job.model, folder, use_async=True)
    job.booster.save_model(job.model, folder, use_async=True)
    job.booster.load_model(job.model, folder)


def _read_own(folder, name, target, **options):
    """ColossalAI stores no masters, so its own loader says what a resume should give."""
    colossal.allow_own_saves()
    make = partial(Job, simple=name in ("tp", "pp-fp16", "gemini"))
    first = make(TWO[name]).train(0, 1)
    _save(first, folder, **options)
    first.booster.checkpoint_io._sync_io()
    dist.barrier()
    ours = _load(_ours(make(TWO[target], seed=1)), folder)
    want = make(TWO[target]).train(0, 1).memory()
    assert [key for key in differences(ours.memory(), want) if "weight" not in key] == []
    if name == target:
        theirs = make(TWO[name], seed=1)
        theirs.booster.load_model(theirs.model, str(folder / "model"))
        assert differences(ours.weights(), theirs.weights()) == []


@on_ranks(*TWO)
def test_reads_colossalais_own_folders(folder, name):
    _read_own(folder / "same", name, name, shard=True)
    if name != "tp":  # its files have the moments of a fused layer in the order of the ranks
        other = {"zero2-bf16": "ddp", "ddp": "pp-fp16", "zero1-fp32": "moe"}.get(name, "zero2-bf16")
        _read_own(folder / "other", name, other, shard=True)


@on_ranks()
def test_only_colossalai_reads_its_moments_of_fused_layers(folder):
    job = Job(TWO["tp"], simple=True).train(0)
    _save(job, folder, shard=True)
    with pytest.raises(anyshard.StateMismatchError, match="order of the tensor-parallel ranks"):
        anyshard.load(folder, job.state)


@on_ranks("tp ddp", "tp zero1-fp32", "ddp tp")
def test_its_moments_of_fused_layers_change_layout_as_with_its_own_loader(folder, name):
    """Both are wrong, for nothing in the files shows the order of the rows."""
    source, target = (partial(Job, TWO[plugin], simple=True) for plugin in name.split())
    _save(source().train(0, 1), folder, shard=True)
    ours, theirs = _load(_ours(target(seed=1)), folder), _load(target(seed=1), folder)
    assert differences(ours.memory(), theirs.memory()) == []
    assert differences(ours.memory(), target().train(0, 1).memory()) != []


@on_ranks("ddp", "zero2-bf16")
def test_reads_colossalais_own_single_files_and_async_saves(folder, name):
    _read_own(folder / "file", name, name)
    _read_own(folder / "async", name, name, shard=True, use_async=True)
    _read_own(folder / "prefix", name, name, shard=True, use_async=True, prefix="actor")
    first, second = Job(TWO[name]).train(0, 1), _ours(Job(TWO[name]).train(0))
    path = str(folder / "optimizer.safetensors")
    first.booster.save_optimizer(first.optimizer, path, use_async=True)
    first.booster.checkpoint_io._sync_io()
    dist.barrier()
    before = second.weights()
    second.booster.load_optimizer(second.optimizer, path)
    want = first.memory() | before | {"epoch": torch.tensor(1)}
    assert differences(second.memory(), want) == []


@on_ranks("ddp", "zero2-bf16")
def test_lora(folder, name):
    from peft import PeftModel

    first, second = (Job(TWO[name], seed, exact=False, lora=True) for seed in (0, 1))
    _save(first.train(0, 1), folder / "theirs", shard=True)
    _save(_ours(first), folder / "ours")
    _load(_ours(second), folder / "ours")
    assert differences(second.memory(), first.memory()) == []

    third = _load(_ours(Job(TWO[name], 2, exact=False, lora=True)), folder / "theirs")
    assert differences(third.net.state_dict(), first.net.state_dict()) == []

    first.booster.save_lora_as_pretrained(first.model, str(folder / "adapter"))
    opened = PeftModel.from_pretrained(Net(), folder / "adapter").to(first.net.head.weight.dtype)
    assert differences(opened.state_dict(), first.net.state_dict()) == []

    anyshard.save(folder / "base", {"model": Net(seed=3)})
    third.booster.load_model(third.model, str(folder / "base"), strict=False)
    got = third.net.blocks[0].qkv.base_layer.weight
    assert got.float().equal(Net(seed=3).blocks[0].qkv.weight)


@on_ranks()
def test_one_call_does_not_replace_anothers_checkpoint(folder):
    job = _ours(Job(ZERO)).train(0)
    job.booster.save_model(job.model, folder, use_async=True)
    with pytest.raises(anyshard.CheckpointError, match="Give each its own folder"):
        job.booster.save_optimizer(job.optimizer, folder)
    with pytest.raises(anyshard.CheckpointError, match="Give each its own folder"):
        job.booster.save_model(job.model, folder, prefix="average")
    job.booster.save_model(job.model, folder)
    job.booster.load_model(job.model, folder)

    theirs = folder.with_name("model.pt")
    Job(ZERO).booster.save_model(job.model, str(theirs))
    dist.barrier()
    with pytest.raises(anyshard.CheckpointError, match=r"pt is a file\. Save to another path"):
        job.booster.save_model(job.model, theirs, use_async=True)
    assert theirs.is_file()


@on_ranks()
def test_an_optimizer_without_a_boosted_model_needs_one_call_with_it(folder):
    from anyshard.integrations.colossalai import CheckpointIO

    io, job = CheckpointIO(), Job(Setup(1, "plain")).train(0)
    with pytest.raises(anyshard.CheckpointError, match="Call save_model or load_model first"):
        io.save_optimizer(job.optimizer, folder / "optimizer")
    io.save_model(job.model, folder / "model")
    io.save_optimizer(job.optimizer, folder / "optimizer")
    assert "optimizer/model/embed.weight/exp_avg" in anyshard.open(folder / "optimizer")


@on_ranks()
def test_the_calls_keep_their_signatures(folder):
    from colossalai.checkpoint_io import CheckpointIO as Theirs

    from anyshard.integrations.colossalai import CheckpointIO

    def arguments(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    parts = ("model", "optimizer", "lr_scheduler")
    calls = [f"{verb}_{part}" for verb in ("save", "load") for part in parts]
    for name in (*calls, "save_lora_as_pretrained"):
        assert arguments(vars(CheckpointIO)[name]) == arguments(getattr(Theirs, name)), name


@on_ranks()
def test_the_manuals_code_runs(folder):
    job, page = Job(ZERO).train(0), (REPOSITORY / "docs/colossalai.md").read_text()
    namespace = {"booster": job.booster, **job.state}
    with chdir(folder.parent):
        for code in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
            exec(code, namespace)
    assert (folder.parent / "run/optimizer/anyshard.json").is_file()
