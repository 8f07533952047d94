"""The trainers' own ways to save on SIGTERM, when the signal reaches their loaders' workers too."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from anyshard.errors import log
from support.oracle import assert_same, gathered
from support.ranks import run
from support.signalling import signal_my_group

from . import test_lightning, test_trainer
from .launch import backend_for


def _train(root, signal_in=None, resume=None, **options):
    """The last rank's group gets the signal, in the middle of that step."""
    from transformers import TrainerCallback

    class Signal(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step + 1 == signal_in and args.process_index == args.world_size - 1:
                signal_my_group(signal.SIGTERM)

    os.setpgid(0, 0)
    options |= {"dataloader_num_workers": 1, "noisy": False, "num_train_epochs": 1}
    trainer = test_trainer.build(
        root, enable_jit_checkpoint=True, **{"save_strategy": "no"} | options
    )
    trainer.add_callback(Signal())
    with mock.patch.object(log, "warning") as warning:
        trainer.train(resume_from_checkpoint=resume)
    warning.assert_not_called()  # such as that the total batch size changed
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    state = gathered(trainer.model, trainer.optimizer)
    return {"step": trainer.state.global_step, "seen": trainer.seen, "state": state}


def _stop_and_resume(train, root, signal_in, resume, **options):
    """On each rank: a stopped run and its resume must add up to an unbroken one."""
    unbroken = train(root / "unbroken", **options)
    stopped = train(root / "run", signal_in=signal_in, **options)
    resumed = train(root / "run", resume=resume, **options)
    assert stopped["seen"] and resumed["seen"]
    assert stopped["seen"] + resumed["seen"] == unbroken["seen"]
    assert_same(resumed["state"], unbroken["state"])
    return stopped["step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, {}),
        (1, {"eval_strategy": "steps", "eval_steps": 3}),
        (1, {"eval_strategy": "epoch", "save_strategy": "epoch"}),
    ],
)
def test_a_jit_checkpoint_is_of_a_whole_step_on_all_ranks(world, options, tmp_path):
    backend = backend_for(world)
    steps = run(world, _stop_and_resume, _train, tmp_path, 3, True, backend=backend, **options)
    assert steps in ([3] * world, [4] * world)
    at_the_end = [12] if options.get("save_strategy") == "epoch" else []
    assert test_trainer.folders(tmp_path / "run") == steps[:1] + at_the_end


def _fit(root, layout, signal_in=None, resume=None):
    from lightning.pytorch import Callback
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    class Signal(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if (trainer.current_epoch, index) == signal_in:
                # The batch may end before a killed worker is missed, so use one after the signal.
                batches = iter(DataLoader(range(8), num_workers=1, generator=torch.Generator()))
                next(batches)
                signal_my_group(signal.SIGTERM)
                assert len(list(batches)) == 7

    os.setpgid(0, 0)
    saving = {"save_on_exception": True, "every_n_train_steps": 1000, "filename": "stopped"}
    trainer = test_lightning.build(root, layout, saving=saving, callbacks=[Signal()], max_epochs=1)
    torch.manual_seed(0)
    module = test_lightning.module_class()(layout)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    try:
        trainer.fit(module, *test_lightning.loaders(workers=1), ckpt_path=resume)
    except SIGTERMException:
        assert signal_in is not None
    return module.found | {"step": trainer.global_step, "seen": module.seen}


@pytest.mark.lightning
@pytest.mark.parametrize(("world", "layout"), [(1, "single"), (2, "ddp")])
def test_lightning_saves_at_the_end_of_the_batch(world, layout, tmp_path):
    arguments = _fit, tmp_path, (0, 5), tmp_path / "run/stopped.ckpt"
    steps = run(world, _stop_and_resume, *arguments, layout=layout, backend=backend_for(world))
    assert steps == [3] * world
