"""Under each trainer, a model's and an optimizer's own state dict code runs once a save or load."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import anyshard
from support.oracle import assert_same
from support.ranks import run

from .launch import as_if_launched, backend_for

calls = Counter()
SAVED_ONCE = {"model saved": 1, "optimizer saved": 1}
LOADED_ONCE = {"model loaded": 1, "optimizer loaded": 1}


class Fused(nn.Linear):
    """Its state dict has the weight in two halves, and its loading code needs both."""

    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, labels=None):
        self.total += x.sum()
        return {"loss": super().forward(x).pow(2).mean()}

    def _save_to_state_dict(self, state, prefix, keep_vars):
        calls["model saved"] += 1
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "gate"], state[prefix + "up"] = state.pop(prefix + "weight").chunk(2)

    def _load_from_state_dict(self, state, prefix, *rest):
        calls["model loaded"] += 1
        state[prefix + "weight"] = torch.cat([state.pop(prefix + "gate"), state.pop(prefix + "up")])
        super()._load_from_state_dict(state, prefix, *rest)


class Decaying(torch.optim.AdamW):
    """It keeps a count outside its `state`."""

    ticks = 0

    def step(self, closure=None):
        self.ticks += 1
        for group in self.param_groups:
            group["eps"] = 1e-3 / self.ticks
        return super().step(closure)

    def state_dict(self):
        calls["optimizer saved"] += 1
        return super().state_dict() | {"ticks": self.ticks}

    def load_state_dict(self, state):
        calls["optimizer loaded"] += 1
        self.ticks = state["ticks"]
        super().load_state_dict(state)


def samples():
    values = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
    return [{"x": x} for x in values]


def counted():
    found = dict(calls)
    calls.clear()
    return found


def tensors(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in named}


def module_class():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Fused()

        def configure_optimizers(self):
            return Decaying(self.parameters())

        def training_step(self, batch, _):
            return self.net(**batch)["loss"]

        def on_train_start(self):
            self.restored = tensors(self)

    return Module


def fit(steps, resume=None, kind=None, world=1, **options):
    from anyshard.integrations.lightning import Trainer

    as_if_launched()
    options |= {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    options |= {"accelerator": "cpu", "devices": world, "strategy": "ddp" if world > 1 else "auto"}
    trainer = Trainer(max_steps=steps, enable_model_summary=False, **options)
    torch.manual_seed(0 if resume is None else 1)
    module = (kind or module_class())()
    trainer.fit(module, DataLoader(samples(), 2), ckpt_path=resume)
    return trainer, module


def _lightning(root, options):
    from lightning.pytorch.callbacks import LambdaCallback

    saved = {}

    def save(trainer, module, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint(root / "two")
            saved.update(tensors(module))

    trainer, unbroken = fit(4, callbacks=[LambdaCallback(on_train_batch_end=save)], **options)
    assert counted() == SAVED_ONCE
    _, resumed = fit(4, root / "two", **options)
    assert counted() == LOADED_ONCE
    assert_same(resumed.restored, saved)  # under DDP, each rank has its own buffer
    assert_same(tensors(resumed), tensors(unbroken))
    assert "net.gate" in trainer.strategy.lightning_module_state_dict()


@pytest.mark.lightning
@pytest.mark.parametrize(
    ("world", "precision"), [(1, "32-true"), (1, "bf16-true"), (1, "64-true"), (2, "32-true")]
)
def test_lightning(world, precision, tmp_path):
    options = {"world": world, "precision": precision}
    run(world, _lightning, tmp_path, options, backend=backend_for(world))


def _replacing(root):
    class Replacing(module_class()):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.up"] = torch.ones(2, 6)

    trainer, stopped = fit(2)
    trainer.save_checkpoint(root / "two")
    expected = tensors(stopped)
    expected["net.weight"][2:] = 1
    assert_same(fit(3, root / "two", Replacing)[1].restored, expected)


@pytest.mark.lightning
def test_a_lightning_hook_replaces_one_of_the_keys_that_the_loading_code_needs(tmp_path):
    run(1, _replacing, tmp_path, backend=None)


def _changing(root):
    class Widened(module_class()):
        def on_fit_start(self):
            self.double()

        def training_step(self, batch, _):
            return self.net(batch["x"].double())["loss"]

    class Offloaded(module_class()):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            anyshard.offload(optimizer, master_weights=True)
            return optimizer

    for kind, precision in (Widened, "32-true"), (Offloaded, "bf16-true"):
        options = {"kind": kind, "precision": precision}
        unbroken = tensors(fit(8, **options)[1])
        fit(4, **options)[0].save_checkpoint(root / kind.__name__)
        assert_same(tensors(fit(8, root / kind.__name__, **options)[1]), unbroken)
    with pytest.raises(anyshard.StateMismatchError, match="cast=True"):
        fit(8, root / "Widened")


@pytest.mark.lightning
def test_a_model_that_is_widened_or_gets_masters_after_lightning_loads_it(tmp_path):
    run(1, _changing, tmp_path, backend=None)


@pytest.mark.lightning
def test_lightning_warns_once_of_a_new_parameter(tmp_path, caplog):
    class Grown(module_class()):
        def __init__(self):
            super().__init__()
            self.added = nn.Parameter(torch.ones(1))
            self.strict_loading = False

    fit(2)[0].save_checkpoint(tmp_path / "two")
    fit(3, tmp_path / "two", Grown)
    assert sum("(model/added" in message for message in caplog.messages) == 1


def _transformers(root):
    from transformers import TrainingArguments

    from anyshard.integrations.transformers import Trainer

    def train(name, saving, resume=None):
        torch.manual_seed(0 if resume is None else 1)
        model = Fused()
        options = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2}
        args = TrainingArguments(root / name, max_steps=4, **saving, **options)
        optimizers = Decaying(model.parameters()), None
        Trainer(model, args, train_dataset=samples(), optimizers=optimizers).train(resume)
        return tensors(model)

    counted()
    unbroken = train("run", {"save_steps": 2})
    # Accelerate itself saves and loads the optimizer once as it wraps it, to move its state.
    wrapping = Counter(["optimizer saved", "optimizer loaded"])
    assert counted() == wrapping + Counter(SAVED_ONCE) + Counter(SAVED_ONCE)
    resumed = train("again", {"save_strategy": "no"}, str(root / "run" / "checkpoint-2"))
    assert counted() == wrapping + Counter(LOADED_ONCE)
    assert_same(resumed, unbroken)


@pytest.mark.slow
def test_the_transformers_trainer(tmp_path):
    run(1, _transformers, tmp_path, backend=None)


def _accelerate(root):
    from anyshard.integrations.accelerate import Accelerator

    as_if_launched()

    def prepared(seed):
        torch.manual_seed(seed)
        model = Fused()
        model, optimizer = Accelerator(cpu=True).prepare(model, Decaying(model.parameters()))
        counted()
        return {"model": model, "optimizer": optimizer}

    def step(state):
        state["model"](torch.ones(6))["loss"].backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    first, second = prepared(0), prepared(1)
    step(first)
    anyshard.save(root / "one", first)
    assert counted() == SAVED_ONCE
    anyshard.load(root / "one", second)
    assert counted() == LOADED_ONCE
    step(first)
    step(second)
    assert_same(tensors(second["model"]), tensors(first["model"]))


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
def test_accelerate(world, tmp_path):
    run(world, _accelerate, tmp_path, backend=backend_for(world))
