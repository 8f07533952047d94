"""`convert --to lightning`: stock, then anyshard, then stock again, against an unbroken stock run.

The stock Trainer restores no generator, so the module seeds each epoch, as its users must.
"""

import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, RandomSampler

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run
from support.shell import cli, error

from .launch import Numbers, as_if_launched, backend_for, is_sharded

pytestmark = pytest.mark.lightning
RELEASED = Path(__file__).parents[1] / "compat" / "v1"


def module_class():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width, labels, lock=None, fsdp=False, compiled=False):
            super().__init__()
            self.save_hyperparameters(logger=False, ignore="fsdp")
            self.net = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, width), nn.Linear(width, 1))
            self.scale, self.fsdp = nn.Parameter(torch.ones(6)), fsdp
            if compiled:
                self.net = torch.compile(self.net, backend="eager")

        def configure_model(self):
            if self.fsdp:
                fully_shard(self, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            parameters = list(self.parameters())[::-1]
            groups = [{"params": parameters[:3], "lr": 0.02}, {"params": parameters[3:]}]
            optimizer = torch.optim.AdamW(groups, lr=0.01, fused=True)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def on_train_epoch_start(self):
            torch.manual_seed(100 * self.current_epoch + self.global_rank)

        def forward(self, inputs):
            return self.net(inputs * self.scale)

        def training_step(self, batch, _):
            return self(batch[1]).pow(2).mean()

    return Module


def fit(root, epochs, *, ours=False, resume=None, every=None, state=None, **settings):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy

    from anyshard.integrations.lightning import Trainer

    class Counter(lightning.Callback):
        batches = 0

        def on_train_batch_end(self, *_):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches, "state": state}

        def load_state_dict(self, saved):
            self.batches = saved["batches"]

    as_if_launched()
    world = dist.get_world_size() if dist.is_initialized() else 1
    data, counter = Numbers(12, noise=0), Counter()
    strategy = "ddp" if world > 1 else "auto"
    trainer = (Trainer if ours else lightning.Trainer)(
        accelerator="cpu",
        devices=world,
        strategy=ModelParallelStrategy(world, 1) if settings.get("fsdp") else strategy,
        logger=False,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(root, "end", every_n_train_steps=every), counter],
    )
    torch.manual_seed(1 if resume else 0)
    module = module_class()(4, {1: "one"}, **settings)
    # A resume makes its first iterator before the epoch is seeded, so that must draw nothing.
    loader = DataLoader(data, 2, sampler=RandomSampler(data), generator=torch.Generator())
    trainer.fit(module, loader, ckpt_path=resume)
    assert is_sharded(module) == module.fsdp
    state = gathered(module, trainer.optimizers[0])
    rates = trainer.lr_scheduler_configs[0].scheduler.get_last_lr()
    return {"state": state, "rates": rates, "counts": (trainer.global_step, counter.batches)}


def convert(source, destination):
    if not dist.is_initialized() or dist.get_rank() == 0:
        assert not cli("convert", source, destination, "--to", "lightning").stderr
    if dist.is_initialized():
        dist.barrier()
    return destination


def there_and_back(root):
    unbroken = fit(root / "unbroken", 4)
    fit(root / "first", 1)
    fit(root / "ours", 2, ours=True, resume=root / "first/end.ckpt")
    file = convert(root / "ours/end.ckpt", root / "out.ckpt")
    fit(root / "second", 2)
    module = module_class().load_from_checkpoint(file)
    return unbroken, fit(root / "last", 4, resume=file), dict(module.hparams), module.state_dict()


@pytest.mark.parametrize("world", [1, 2])
def test_stock_to_anyshard_to_stock_is_an_unbroken_run(world, tmp_path):
    results = run(world, there_and_back, tmp_path, backend=backend_for(world))
    ours, stock = (
        torch.load(tmp_path / name, weights_only=True) for name in ("out.ckpt", "second/end.ckpt")
    )
    for unbroken, resumed, hparams, weights in results:
        assert_same(resumed, unbroken)
        assert hparams == {"width": 4, "labels": {1: "one"}, "lock": None, "compiled": False}
        assert_same(weights, stock["state_dict"])
    assert ours.pop("callbacks").keys() == stock.pop("callbacks").keys()  # they have other paths
    assert_same(ours, stock)


def leave_fsdp(root):
    fit(root / "fsdp", 1, ours=True, fsdp=True)
    file = convert(root / "fsdp/end.ckpt", root / "out.ckpt")
    ours = fit(root / "ours", 2, ours=True, resume=root / "fsdp/end.ckpt")
    return ours, fit(root / "stock", 2, resume=file)


def test_what_fsdp_saved_resumes_unsharded(tmp_path):
    for ours, stock in run(2, leave_fsdp, tmp_path):
        assert_same(stock, ours)


@dataclass
class Tally:
    count: int = 0


def oddities(root):
    with torch.compiler.set_stance("force_eager"):
        fit(root / "odd", 1, ours=True, every=4, lock=threading.Lock, compiled=True)
    warnings = cli("convert", root / "odd/end.ckpt", root / "odd.ckpt", "--to", "lightning").stderr
    assert "within an epoch" in warnings and "load_from_checkpoint: lock" in warnings
    module = module_class().load_from_checkpoint(root / "odd.ckpt")
    assert module.hparams.lock is None
    saved = anyshard.open(root / "odd/end.ckpt")
    assert_same(module.state_dict()["net._orig_mod.1.bias"], saved["model/net.1.bias"])
    fit(root / "tally", 1, ours=True, state=Tally())
    line = error("convert", root / "tally/end.ckpt", root / "tally.ckpt", "--to", "lightning")
    assert "has a dataclass" in line and "lightning/callbacks" in line


def test_compiled_parts_objects_and_a_place_within_an_epoch(tmp_path):
    run(1, oddities, tmp_path, backend=None)


def test_a_released_checkpoint_converts_and_another_kind_is_refused(tmp_path):
    out = tmp_path / "out.ckpt"
    assert "Use --to trainer" in error("convert", RELEASED / "transformers", out, "--to=lightning")
    result = cli("convert", RELEASED / "lightning", out, "--to", "lightning")
    assert "default step is assumed" in result.stderr
    saved, original = torch.load(out, weights_only=True), anyshard.open(RELEASED / "lightning")
    assert saved["global_step"] == 2 and saved["lr_schedulers"] == []
    assert "combined_loader" not in saved["loops"]["fit_loop"]["state_dict"]
    assert_same(saved["state_dict"]["line.bias"], original["model/line.bias"])
    moment = saved["optimizer_states"][0]["state"][1]["exp_avg"]
    assert_same(moment, original["optimizer/model/line.bias/exp_avg"])
