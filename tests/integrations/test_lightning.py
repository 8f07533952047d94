"""Lightning's ModelCheckpoint and `ckpt_path`, against an unbroken run and the stock Trainer."""

import os
import pickle
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run
from support.staging import WARMUP, allocating_threads

from .launch import Numbers, as_if_launched, backend_for, is_sharded, joined

pytestmark = pytest.mark.lightning


class Stopped(Exception):
    pass


def module_class():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, layout="single", stop=None, setting=None):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 12), nn.Linear(12, 1))
            self.frozen = nn.Parameter(torch.ones(6), requires_grad=False)
            self.seen, self.found = [], {}

        def configure_model(self):
            if self.hparams.layout == "fsdp":
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
            if self.hparams.layout == "tp":
                plan = {"1": ColwiseParallel(), "2": RowwiseParallel()}
                parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.net.parameters(), foreach=False)
            steps = max(36, self.trainer.estimated_stepping_batches)  # builds the loaders early
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def training_step(self, batch, _):
            self.seen += batch[0].tolist()
            return self.net(batch[1] * self.frozen).pow(2).mean()

        def validation_step(self, batch, _):
            self.log("score", {1: 3.0, 2: 1.0}.get(self.current_epoch + 1, 2.0), batch_size=1)

        def snapshot(self):
            return gathered(self, self.trainer.optimizers[0])

        def on_train_start(self):
            self.found["restored"] = self.snapshot()

        def on_train_batch_start(self, batch, index):
            if (self.current_epoch, index) == self.hparams.stop:
                self.found["state"] = self.snapshot()
                raise Stopped

        def on_train_end(self):
            self.found["state"] = self.snapshot()

    return Module


def build(root, layout="single", stock=False, saving=None, callbacks=(), **options):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy

    from anyshard.integrations.lightning import Trainer

    as_if_launched()
    world = dist.get_world_size() if dist.is_initialized() else 1
    strategy = {"single": "auto", "ddp": "ddp"}.get(layout)
    if strategy is None:
        strategy = ModelParallelStrategy(*((world, 1) if layout == "fsdp" else (1, world)))
    saver = ModelCheckpoint(root, **({"every_n_train_steps": 4} if saving is None else saving))
    settings = {"accelerator": "cpu", "devices": world, "strategy": strategy, "logger": False}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 3}
    settings |= {"accumulate_grad_batches": 2, "callbacks": [saver, *callbacks]}
    return (lightning.Trainer if stock else Trainer)(**settings | options)


def loaders(workers=0):
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    training = DataLoader(Numbers(noise=0 if workers else 0.1), 2, shuffle=True, **options)
    return training, DataLoader(Numbers(6, noise=0), 2)


def _fit(root, resume=None, layout="single", stop=None, seed=0, kind=None, workers=0, **options):
    trainer = build(root, layout, **options)
    torch.manual_seed(seed)
    module = (kind or module_class())(layout, stop, setting=threading.Lock)
    torch.manual_seed(seed + (layout != "tp") * trainer.global_rank)
    try:
        trainer.fit(module, *loaders(workers), ckpt_path=resume, weights_only=False)
    except Stopped:
        assert stop is not None
    assert is_sharded(module) == (layout in ("fsdp", "tp"))
    best = trainer.checkpoint_callback.best_model_path
    return module.found | {"seen": module.seen, "best": best}


def fit(world, root, resume=None, **options):
    return run(world, _fit, root, resume, backend=backend_for(world), **options)


def alone(function, *args, **kwargs):
    return run(1, function, *args, backend=None, **kwargs)[0]


def names(root):
    return sorted(path.name for path in root.iterdir())


@pytest.mark.parametrize(
    ("world", "layout", "stop"),
    [(1, "single", (1, 8)), (2, "ddp", (1, 4)), (2, "fsdp", (1, 4)), (2, "tp", (1, 8))],
)
def test_a_run_stopped_in_its_second_epoch_resumes_exactly(world, layout, stop, tmp_path):
    unbroken = fit(world, tmp_path / "unbroken", layout=layout, saving={"save_top_k": 0})
    stopped = fit(world, tmp_path / "run", layout=layout, stop=stop)
    path = Path(stopped[0]["best"])
    assert names(tmp_path / "run") == [path.name]
    assert (path / "anyshard.json").exists()
    resumed = fit(world, tmp_path / "run", path, layout=layout, seed=5)
    for everything, first, second in zip(unbroken, stopped, resumed, strict=True):
        assert first["seen"] + second["seen"] == everything["seen"]
        assert_same(second["state"], everything["state"])


def _from_every_checkpoint(root, layout, saving, **options):
    saving |= {"save_top_k": -1}
    unbroken = _fit(root / "run", layout=layout, saving=saving, max_epochs=2, **options)
    paths = sorted((root / "run").iterdir())[:-1]
    assert paths
    for path in paths:
        silent = saving | {"save_top_k": 0}
        again = _fit(root / "run", path, layout, seed=5, saving=silent, max_epochs=2, **options)
        assert again["seen"] == unbroken["seen"][-len(again["seen"]) :], path
        assert_same(again["state"], unbroken["state"], path.name)


@pytest.mark.parametrize(
    ("world", "layout", "saving", "options"),
    [
        pytest.param(1, "single", {"every_n_train_steps": 6}, {}, id="last-batch"),
        pytest.param(1, "single", {}, {}, id="epoch-end"),
        pytest.param(1, "single", {"every_n_train_steps": 8}, {"workers": 1}, id="workers"),
        pytest.param(1, "single", {}, {"val_check_interval": 7}, id="half-accumulated"),
        pytest.param(2, "ddp", {}, {"val_check_interval": 7}, id="half-accumulated-ddp"),
    ],
)
def test_every_moment_of_saving_resumes_exactly(world, layout, saving, options, tmp_path):
    backend = backend_for(world)
    run(world, _from_every_checkpoint, tmp_path, layout, saving, backend=backend, **options)


def test_ddp_on_two_ranks_resumes_as_fsdp_on_three(tmp_path):
    stopped = fit(2, tmp_path, layout="ddp", stop=(1, 6), saving={"every_n_train_steps": 9})
    resumed = fit(3, tmp_path, stopped[0]["best"], layout="fsdp", seed=5)
    assert_same(resumed[0]["restored"], stopped[0]["state"])
    assert sorted(joined(stopped) + joined(resumed)) == sorted([*range(48)] * 3)


def test_the_last_batch_on_two_ranks_ends_the_epoch_on_one(tmp_path):
    stopped = fit(2, tmp_path, layout="fsdp", stop=(2, 0), saving={"every_n_train_steps": 12})
    (resumed,) = fit(1, tmp_path, stopped[0]["best"], seed=5)
    assert_same(resumed["restored"], stopped[0]["state"])
    assert sorted(resumed["seen"]) == [*range(48)]


def _top_k(root):
    for i, extra in enumerate([{"save_last": True}, {"save_last": "link", "save_top_k": 2}]):
        ours, stock, saving = root / f"ours-{i}", root / f"stock-{i}", {"monitor": "score"} | extra
        best = _fit(ours, saving=saving)["best"]
        _fit(stock, saving=saving, stock=True)
        assert names(ours) == names(stock)
        assert Path(best).name == "epoch=1-step=24.ckpt"

    trainer, module = build(root / "best", saving={"monitor": "score"}), module_class()()
    trainer.fit(module, *loaders())
    trainer.validate(module, loaders()[1], ckpt_path="best", verbose=False)
    saved = anyshard.open(trainer.checkpoint_callback.best_model_path)
    assert_same(gathered(module), {name: saved[name] for name in gathered(module)})
    assert not torch.equal(module.net[1].weight, module.found["state"]["model/net.1.weight"])


def test_model_checkpoint_keeps_what_it_does_with_the_stock_trainer(tmp_path):
    alone(_top_k, tmp_path)


def _from_stock(root):
    saving = {"save_last": True}
    stopped = _fit(root, stock=True, saving=saving, stop=(1, 0))
    assert (root / "last.ckpt").is_file()
    resumed = _fit(root, "last", saving=saving, seed=5, stop=(2, 0))
    assert_same(resumed["restored"], stopped["state"])
    assert names(root) == ["epoch=1-step=24.ckpt", "last.ckpt"]
    assert_same(_fit(root, "last", saving=saving, seed=6)["restored"], resumed["state"])


def test_a_stock_checkpoint_resumes_and_is_replaced(tmp_path):
    alone(_from_stock, tmp_path)


def _hooks(root):
    from lightning.pytorch.callbacks import WeightAveraging

    class Hooked(module_class()):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["frozen"]
            checkpoint["mine"] = (1, torch.arange(3))

        def on_load_checkpoint(self, checkpoint):
            assert_same(checkpoint["mine"], (1, torch.arange(3)))
            checkpoint["state_dict"]["net.2.bias"] = torch.tensor([7.0])

    stopped = _fit(root / "hooked", kind=Hooked, stop=(0, 8))
    assert "model/frozen" not in anyshard.open(stopped["best"])
    restored = _fit(root / "hooked", stopped["best"], kind=Hooked, seed=5, stop=(0, 9))["restored"]
    assert_same(restored, stopped["state"] | {"model/net.2.bias": torch.tensor([7.0])})

    unbroken = _fit(root / "unbroken", callbacks=[WeightAveraging()])
    stopped = _fit(root / "averaged", callbacks=[WeightAveraging()], stop=(1, 8))
    resumed = _fit(root / "averaged", stopped["best"], callbacks=[WeightAveraging()], seed=5)
    assert_same(resumed["state"], unbroken["state"])


def test_hooks_may_change_what_is_saved_and_loaded(tmp_path):
    alone(_hooks, tmp_path)


def _in_the_background(root):
    from lightning.pytorch.callbacks import LambdaCallback

    from anyshard.engine.commit import folder

    stepped, publish, calls = threading.Event(), folder.publish, []

    def held(*args):
        calls.append(args)
        if len(calls) == 2:
            assert stepped.wait(60), "training waited for the save"
            raise OSError(28, "No space left on device")
        publish(*args)

    def step(trainer, *_):
        if trainer.global_step == 10:
            stepped.set()

    with (
        mock.patch.object(folder, "publish", held),
        pytest.raises(anyshard.CheckpointError, match="No space left"),
    ):
        _fit(root, callbacks=[LambdaCallback(on_train_batch_end=step)])
    assert "model/frozen" in anyshard.open(root / "epoch=0-step=4.ckpt")  # was to be replaced
    with pytest.raises(anyshard.CheckpointError, match="never finished"):
        _fit(root, root / "epoch=0-step=8.ckpt")


def test_training_goes_on_during_a_save_and_a_failed_one_deletes_nothing(tmp_path):
    alone(_in_the_background, tmp_path)


def _other_uses(root):
    from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
    from lightning.pytorch.tuner import Tuner

    trainer, module = build(root, max_epochs=1, default_root_dir=root), module_class()()
    assert type(pickle.loads(pickle.dumps(trainer)).strategy) is type(trainer.strategy)
    before = gathered(module)
    Tuner(trainer).lr_find(module, *loaders(), num_training=3, update_attr=False)
    assert_same(gathered(module), before)
    assert not os.listdir(root)

    trainer.fit(module, *loaders())
    trainer.save_checkpoint(root / "weights", weights_only=True)
    other = module_class()()
    anyshard.load(root / "weights", {"model": other})
    assert_same(gathered(other), gathered(module))
    with pytest.raises(KeyError, match="contains only the model"):
        _fit(root, root / "weights")
    with pytest.raises(ValueError, match="does not support Unknown"):
        methods = {k: vars(SingleDeviceStrategy)[k] for k in Strategy.__abstractmethods__}
        build(root, strategy=type("Unknown", (Strategy,), methods)())


def test_the_tuner_pickling_and_saving_by_hand(tmp_path):
    alone(_other_uses, tmp_path)


@dataclass
class Best:
    step: int


def test_a_callback_keeps_a_dataclass_and_a_new_tensor_is_warned_of_once(tmp_path, caplog):
    import lightning

    class Tracker(lightning.Callback):
        best: Best | None = None

        def on_train_batch_end(self, trainer, *_):
            self.best = self.best or Best(trainer.fit_loop.epoch_loop.total_batch_idx)

        def state_dict(self):
            return {"best": self.best}

        def load_state_dict(self, state):
            self.best = state["best"]

    class Grown(module_class()):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.register_buffer("added", torch.ones(1))
            self.strict_loading = False

    _fit(tmp_path, callbacks=[Tracker()], max_epochs=1)
    (path,) = tmp_path.glob("*.ckpt")
    _fit(tmp_path, path, kind=Grown, callbacks=[tracker := Tracker()], max_epochs=2)
    assert tracker.best == Best(0)
    assert sum("model/added" in message for message in caplog.messages) == 1


def _allocations(root, saving):
    with allocating_threads() as threads:
        _fit(root, saving=saving, max_epochs=1)
    return threads


@pytest.mark.parametrize(("saving", "threads"), [(None, [WARMUP]), ({"save_top_k": 0}, [])])
def test_the_first_save_is_prepared_if_there_will_be_one(saving, threads, tmp_path):
    assert alone(_allocations, tmp_path, saving) == threads
