"""More committed checkpoints, each saved by one process: odd objects, and the trainers' own.

`python tests/compat/single_specimens.py FOLDER` adds them to a new format version's set.
"""

import random
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from torch import nn

import anyshard

PACKED = [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])]
DATA = [{"x": torch.tensor([i / 8])} for i in range(16)]


def seed(number):
    for generator in (random.seed, np.random.seed, torch.manual_seed):
        generator(number)


def objects(value):
    """With enough frozen weights for files of their own."""
    model = nn.Linear(512, 513).requires_grad_(False)
    model.weight.fill_(value), model.bias.fill_(value)
    sampler = anyshard.Sampler(10, 2, shuffle=False)
    return {"model": model, "data": sampler, "rng": anyshard.RNG(), "packed": None, "sparse": None}


class Line(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        nn.init.ones_(self.weight), nn.init.ones_(self.bias)

    def forward(self, x):
        return {"loss": (super().forward(x) - torch.rand(1)).square().mean()}


def with_transformers(folder, resume=None):
    """Four steps, with a save after the second. Returns the weights and the steps taken."""
    from transformers import TrainingArguments

    from anyshard.integrations.transformers import Trainer

    model, calls = Line(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    options = {"per_device_train_batch_size": 2, "learning_rate": 0.1, "disable_tqdm": True}
    args = TrainingArguments(
        folder, max_steps=4, save_steps=2, use_cpu=True, report_to=[], **options
    )
    Trainer(model=model, args=args, train_dataset=DATA).train(resume)
    return model.state_dict(), len(calls)


def with_lightning(folder, resume=None):
    """Likewise."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from anyshard.integrations.lightning import Trainer

    calls = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line()

        def training_step(self, batch, index):
            calls.append(1)
            return self.line(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    seed(3)
    saver = ModelCheckpoint(folder, "checkpoint-{step}", every_n_train_steps=2, save_top_k=-1)
    module, quiet = Module(), {"logger": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=4, callbacks=[saver], accelerator="cpu", **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(DATA, 2, shuffle=True), ckpt_path=resume)
    return module.state_dict(), len(calls)


def _write(folder):
    state = objects(0.25) | {"packed": PACKED, "sparse": torch.eye(2).to_sparse()}
    next(state["data"].batches())
    seed(5)
    anyshard.save(folder / "objects", state)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        with_transformers("a"), with_lightning("b")
        shutil.copytree("a/checkpoint-2", folder / "transformers")
        shutil.copytree("b/checkpoint-step=2.ckpt", folder / "lightning")


if __name__ == "__main__":
    _write(Path(sys.argv[1]).resolve())
