"""Our Trainer's folders among other code: the stock Trainer, restart scripts and callbacks."""

import json
import os
import shutil
from contextlib import closing
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import anyshard
from anyshard.errors import log
from anyshard.tools.convert import convert
from anyshard.tools.verify import verify
from support.oracle import assert_same, gathered
from support.ranks import run
from support.shell import cli

from .launch import backend_for
from .test_trainer import _train, _with_deepspeed, alone, build, flip_a_bit, folders, llama, lora

pytestmark = pytest.mark.slow
CURE = "anyshard convert RUN OUT --to trainer"


def _stock_fails(root, match=CURE, **options):
    stock = build(root, kind="stock", save_total_limit=1, **options)
    with pytest.raises(RuntimeError, match=match):
        stock.train(resume_from_checkpoint=True)
    assert stock.seen == []


def _leaving(root):
    from transformers import AutoModelForCausalLM, TrainerState

    _train(root / "lora", stop=4, model=lora)
    _stock_fails(root / "lora", model=lora)
    trained, path = build(root / "run", stop=4), root / "run/checkpoint-4"
    trained.train()
    _stock_fails(root / "run")
    assert verify(path).ok
    assert TrainerState.load_from_json(path / "trainer_state.json").global_step == 4
    assert_same(gathered(AutoModelForCausalLM.from_pretrained(path)), gathered(trained.model))

    convert(str(path), str(root / "copy/checkpoint-4"))
    _stock_fails(root / "copy")
    convert(str(path), str(root / "hf"), to="hf")
    assert CURE in (path / "HOW_TO_LOAD.txt").read_text()
    assert not {"optimizer.pt", "scheduler.pt", "HOW_TO_LOAD.txt"} & {*os.listdir(root / "hf")}
    (path / "anyshard.json").unlink()  # as when only the model's files are uploaded
    shutil.rmtree(path / "state")
    other = llama(5)
    anyshard.load(path, {"model": other})
    assert_same(gathered(other), gathered(trained.model))


def test_the_stock_trainer_refuses_our_folder_and_names_the_cure(tmp_path):
    alone(_leaving, tmp_path)


def _leaving_on_ranks(root):
    _train(root, stop=4)
    _stock_fails(root)
    _stock_fails(root, match="DTensor", fsdp=True)


def test_the_stock_trainer_does_not_train_on_under_ddp_or_fsdp(tmp_path):
    run(2, _leaving_on_ranks, tmp_path, backend=backend_for(2))
    assert verify(tmp_path / "checkpoint-4").ok


def _leaving_deepspeed(root):
    _with_deepspeed(root, 2, None, stop=4)
    with pytest.raises(ValueError, match="Can't find a valid checkpoint"):
        _with_deepspeed(root, 2, True, kind="stock")


@pytest.mark.deepspeed
def test_the_stock_trainer_does_not_train_on_under_deepspeed(tmp_path):
    run(2, _leaving_deepspeed, tmp_path)


def killed_save(path):
    (path / "state").mkdir(parents=True)
    (path / ".anyshard-unfinished-0123456789ab").write_text("[]")


def _restarts(root):
    from transformers.trainer_utils import get_last_checkpoint

    options = {"max_steps": 10, "lr_scheduler_type": "constant"}
    unbroken = _train(root / "unbroken", "auto", **options)
    out = root / "run"
    killed_save(out / "checkpoint-4")
    assert _train(out, "auto", stop=4, **options)["start"] == 0
    killed_save(out / "checkpoint-8")
    with pytest.raises(anyshard.CheckpointError, match=r'never finished.*="auto"') as caught:
        _train(out, get_last_checkpoint(out))
    assert type(caught.value) is anyshard.CorruptCheckpointError
    assert _train(root / "elsewhere", out, stop=5, **options)["start"] == 4  # by the run's root
    for start in (4, 10):  # the second finds the run finished, in the middle of an epoch
        resumed = _train(out, "auto", seed=5, **options)
        assert resumed["start"] == start
        assert_same(resumed["state"], unbroken["state"])
    assert folders(out) == [4, 8, 10]


def test_auto_serves_the_first_launch_and_every_restart(tmp_path):
    alone(_restarts, tmp_path)


def _not_fresh(root):
    _train(root / "damaged", stop=4)
    path = root / "damaged/checkpoint-4"
    for name in ("no-manifest", "no-file", "no-state", "shrunk", "stock"):
        shutil.copytree(path, root / name / "checkpoint-4")
    shutil.copytree(path, root / "set-aside/replaced-checkpoint-4.1")
    shutil.copytree(path, root / "a-checkpoint")
    llama(0).save_pretrained(root / "from-the-hub/last-checkpoint")
    cli("shrink", root / "shrunk/checkpoint-4", "--force")
    flip_a_bit(path)
    (root / "no-manifest/checkpoint-4/anyshard.json").unlink()
    next((root / "no-file/checkpoint-4/state").glob("rank-*.safetensors")).unlink()
    (root / "no-state/checkpoint-4/trainer_state.json").unlink()
    shutil.rmtree(root / "stock/checkpoint-4")
    llama(0).save_pretrained(root / "stock/checkpoint-4")  # as far as a killed stock save got
    for out in sorted(root.iterdir()):
        with pytest.raises(anyshard.CheckpointError, match=r"not a fresh run|checksum") as caught:
            _train(out, "auto")
        assert type(caught.value).__name__ in anyshard.__all__
    with pytest.raises(anyshard.CorruptCheckpointError, match=r'trainer_state\.json.*="auto"'):
        _train(root / "stock", root / "stock/checkpoint-4")
    with pytest.raises(anyshard.CheckpointError, match="not a fresh run"):
        _train(root / "damaged", "auto", checkpoint_options={"root": root / "new"})
    with pytest.raises(anyshard.CheckpointError, match=r"weights only.*from_pretrained"):
        _train(root / "shrunk", root / "shrunk/checkpoint-4")
    _stock_fails(root / "shrunk")


def test_a_root_with_checkpoints_is_never_a_fresh_run(tmp_path):
    alone(_not_fresh, tmp_path)


def _followed(root):
    from transformers import TrainerCallback

    held, kept = [], {}

    class Evaluate(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step in (2, 8):
                held.append(next(paths))
                torch.save([], f"{held[-1]}/outputs.pt")
            assert verify(held[-1]).ok
            kept[state.global_step] = folders(root)

    options = {"save_steps": 2, "save_total_limit": 1}
    with closing(anyshard.follow(root, timeout=0)) as paths:
        trainer = build(root, stop=10, **options)
        trainer.add_callback(Evaluate())
        trainer.train("auto")
    assert kept == {2: [2], 4: [2, 4], 6: [2, 6], 8: [2, 8], 10: [8, 10]}
    cli("prune", root, "--keep", 1)
    assert sorted(os.listdir(root / "checkpoint-8")) == [".anyshard-pruned", "outputs.pt"]
    with mock.patch.object(log, "warning") as warning:
        assert _train(root, "auto", stop=11, **options)["start"] == 10
    warning.assert_not_called()


def test_a_follower_holds_against_the_limit_and_its_files_trouble_no_resume(tmp_path):
    alone(_followed, tmp_path)


def _exporting(root, model, resume=None, **options):
    from transformers import TrainerCallback

    class Export(TrainerCallback):
        def on_save(self, args, state, control, model, processing_class, **_):
            path = f"{args.output_dir}/checkpoint-{state.global_step}"
            model.config.note = state.global_step  # so that config.json surely changes
            model.save_pretrained(path)
            if state.is_world_process_zero:
                processing_class.model_max_length = state.global_step
                processing_class.save_pretrained(path)

    trainer = build(root, model=model, **options)
    trainer.add_callback(Export())
    trainer.train(resume)
    return gathered(trainer.model, trainer.optimizer)


@pytest.mark.parametrize(("world", "model"), [(1, llama), (2, lora)])
def test_save_pretrained_in_a_callback_leaves_the_checkpoint_intact(world, model, tmp_path):
    def train(*args, **options):
        return run(world, _exporting, tmp_path, model, *args, backend=backend_for(world), **options)

    unbroken = train(stop=8)
    first, last = tmp_path / "checkpoint-4", tmp_path / "checkpoint-8"
    assert verify(first).ok and verify(last).ok
    assert json.loads((first / "tokenizer_config.json").read_text())["model_max_length"] == 4
    assert_same(train(first, seed=5, stop=8), unbroken)  # saves step 8 over the callback's files
    assert verify(last).ok
    weights = "adapter_model.safetensors" if model is lora else "model.safetensors"
    convert(str(last), str(tmp_path / "copy"))
    convert(str(tmp_path / "copy"), str(tmp_path / "hf"), to="hf")
    assert_same(load_file(tmp_path / "hf" / weights), load_file(last / weights))

    # Changes that the run did not make are still found, and do not reach the state.
    name = weights if model is lora else "config.json"
    shutil.copyfile(last / name if model is lora else os.devnull, first / name)
    assert list(verify(first).damaged) == [name]
    assert_same(train(first, seed=5, stop=8), unbroken)
