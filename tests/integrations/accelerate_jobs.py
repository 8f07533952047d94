"""A training loop as Accelerate's users write it, with `save_state` and `load_state`."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import torch
from torch import nn
from torch.utils.data import DataLoader

from support.oracle import gathered

from .launch import Numbers, as_if_launched, force_fsdp, is_sharded

STEPS = 14  # of 4 batches of 2 samples, so an epoch has 6


class Progress:
    def __init__(self):
        self.step, self.average = 0, torch.zeros(())

    def state_dict(self):
        return {"step": self.step, "average": self.average}

    def load_state_dict(self, state):
        self.step, self.average = state["step"], state["average"]


def make_accelerator(stock=False, loaders=None, project=None, **options):
    import accelerate

    from anyshard.integrations.accelerate import Accelerator

    as_if_launched()
    accelerate.state.GradientState._reset_state()
    return (accelerate.Accelerator if stock else Accelerator)(
        cpu=True,
        dataloader_config=accelerate.DataLoaderConfiguration(**loaders or {}),
        project_config=accelerate.utils.ProjectConfiguration(**project or {}),
        **options,
    )


@contextmanager
def warnings_of_anyshard():
    """Gives a list that has their texts afterwards."""
    handler, texts = BufferingHandler(1000), []
    handler.setLevel(logging.WARNING)
    logging.getLogger("anyshard").addHandler(handler)
    try:
        yield texts
    finally:
        logging.getLogger("anyshard").removeHandler(handler)
        texts += [record.getMessage() for record in handler.buffer]


class Job:
    """Two models, optimizers and schedulers, a scaler, a loader and a registered object."""

    def __init__(self, seed=0, *, fsdp=False, noisy=True, shuffle=False, **options):
        import accelerate

        self.accelerator = accelerator = make_accelerator(**options)
        ranks = accelerator.num_processes
        accelerator.gradient_accumulation_steps = 4 // ranks
        if fsdp:
            force_fsdp(accelerator)
            # Or the next `AcceleratorState()`, such as an optimizer's, would undo it.
            accelerate.PartialState._shared_state["distributed_type"] = accelerator.distributed_type
        accelerate.utils.set_seed(seed)
        self.models, self.optimizers, self.schedulers = [], [], []
        for model in (nn.Linear(6, 9), nn.Sequential(nn.Dropout(0.2 * noisy), nn.Linear(9, 2))):
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / 20 / ranks)
            accelerator.register_for_checkpointing(scheduler)  # as Accelerate's manual does
            model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
            assert is_sharded(model) == fsdp
            self.models.append(model)
            self.optimizers.append(optimizer)
            self.schedulers.append(scheduler)
        self.loader = accelerator.prepare(DataLoader(Numbers(noise=0), 2, shuffle=shuffle))
        if not shuffle:  # or the stock loader would draw from the global generator as it resumes
            self.loader.base_dataloader.generator = torch.Generator()
        self.progress = Progress()
        accelerator.register_for_checkpointing(self.progress)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        for optimizer in self.optimizers:
            optimizer.scaler, optimizer._accelerate_step_called = accelerator.scaler, False
            optimizer._optimizer_original_step_method = optimizer.optimizer.step
            optimizer._optimizer_patched_step_method = accelerate.optimizer.patch_optimizer_step(
                optimizer, optimizer.optimizer.step
            )
        torch.manual_seed(seed + accelerator.process_index)
        self.seen, self.rates = [], []

    def train(self, until=STEPS):
        accelerator, loader = self.accelerator, self.loader
        accumulated = accelerator.gradient_accumulation_steps
        first, skipped = divmod(self.progress.step * accumulated, len(loader))
        skips = skipped and not loader.use_stateful_dataloader
        for epoch in range(first, 3):
            batches = loader
            if epoch == first and skips:
                batches = accelerator.skip_first_batches(loader, skipped)
            for index, inputs in batches:
                self.seen += index.tolist()
                self._step(inputs)
                if accelerator.sync_gradients and self.progress.step == until:
                    return self
        raise AssertionError("the data ended")

    def _step(self, inputs):
        accelerator = self.accelerator
        with accelerator.accumulate(*self.models):
            accelerator.backward(self.models[1](self.models[0](inputs)).pow(2).mean())
            if accelerator.sync_gradients:
                self.rates.append(self.optimizers[1].param_groups[0]["lr"])
                self.progress.step += 1
                self.progress.average = 0.5 * self.progress.average + self.rates[-1]
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    def state(self):
        pairs = zip(self.models, self.optimizers, strict=True)
        return {
            "trained": [gathered(model, optimizer) for model, optimizer in pairs],
            "progress": self.progress.state_dict(),
            "scaler": self.accelerator.scaler.state_dict(),
            "step": self.accelerator.step,
        }


def small(seed=0, **options):
    """An accelerator with one model that has taken a step."""
    accelerator = make_accelerator(**options)
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones(3)).sum())
    optimizer.step()
    return accelerator


def state_of(accelerator):
    return gathered(accelerator._models[0], accelerator._optimizers[0])
