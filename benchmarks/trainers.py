"""How long the first save blocks in the trainers, beside their later ones."""

import time
from statistics import median

import harness
import lightning
import torch
import transformers
from harness import ratio, run

from anyshard.integrations.lightning import Trainer as LightningTrainer
from anyshard.integrations.transformers import Trainer

EVERY, SAVES = 4, 4  # the last save is not counted, since the trainer waits for it
SAMPLES = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * (2 * EVERY * SAVES)


def _time_saves(trainer, method, saver):
    """Gives a list that receives the slowest rank's seconds in each call of the method."""
    blocked, save = [], getattr(trainer, method)

    def timed(*args, **kwargs):
        began = harness.start_clock()
        save(*args, **kwargs)
        blocked.append(harness.across_ranks(time.perf_counter() - began))
        saver().wait()  # so that no save waits for the one before

    setattr(trainer, method, timed)
    return blocked


def in_transformers(options, folder):
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        max_steps=EVERY * SAVES,
        save_steps=EVERY,
        save_total_limit=1,
        use_cpu=options.device == "cpu",
        disable_tqdm=True,
    )
    trainer = Trainer(harness.llama(options, layout=None), arguments, train_dataset=SAMPLES)
    trainer.remove_callback(transformers.PrinterCallback)
    blocked = _time_saves(trainer, "_save_checkpoint", lambda: trainer._anyshard.saver)
    trainer.train()
    return blocked


class _Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def in_lightning(options, folder):
    trainer = LightningTrainer(
        accelerator=options.device,
        devices=1,
        max_steps=EVERY * SAVES,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=EVERY),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    blocked = _time_saves(trainer, "save_checkpoint", lambda: trainer.strategy._path_saver)
    trainer.fit(_Module(harness.llama(options, layout=None)), torch.utils.data.DataLoader(SAMPLES))
    return blocked


def trainers(options, folder):
    for name, job in (("transformers", in_transformers), ("Lightning", in_lightning)):
        first, *later, _ = run(1, job, options, folder / name)
        ratio(f"First save over a later one, in {name}", first, median(later), "<=", 2)
