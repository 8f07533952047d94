"""A small job for each trainer, which records each step's learning rate and samples.

Each saves after every step in `saves`, so that one run is both the unbroken and the stopped one.
"""

import logging
import random
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import anyshard

from .launch import as_if_launched

SIZE, TOTAL_BATCH = 96, 12
EPOCH = SIZE // TOTAL_BATCH
STEPS = 2 * EPOCH
FIRST, SECOND, LATE = 3, 5, EPOCH + 2  # the steps that are saved


@dataclass(frozen=True)
class Case:
    kind: str = "datasets"  # or "map", or "own"
    shards: int = 12
    is_uneven: bool = False  # two shards, of which the first ends at step `FIRST` on two ranks
    total_batch: int = TOTAL_BATCH
    shuffled: bool = False
    by_node: bool = False
    workers: int = 0
    dispatch: bool = False
    stateful: bool = False
    accumulation: int = 1
    save_state: bool = False  # Accelerate's methods, in place of a state
    registers: bool = False  # an object with the stream's state, for those methods
    as_released: bool = False  # the loader's state is as the first release saved it
    moves_itself: str = ""  # the program gives the stream its position: "skip", "state" or "files"
    noise: str = ""  # a transform draws from "torch", or from the "system"
    insists: bool = False  # on Lightning's resume of the stream
    sets_epoch: bool = True  # in Lightning's hook
    saves_at_epoch_end: bool = False  # in Lightning, and not after the epoch's last batch


def rank_and_world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _generate(shards):
    for shard in shards:
        yield from ({"n": n} for n in shard)


class Own(IterableDataset):
    def __init__(self, rank=0, world=1):
        self.numbers = range(rank, SIZE, world)

    def __iter__(self):
        return ({"n": n} for n in self.numbers)


def _with_noise(sample, source):
    return {"noise": torch.rand(()).item() if source == "torch" else random.SystemRandom().random()}


def dataset(case, first_shard=0):
    import datasets
    from datasets.distributed import split_dataset_by_node

    if case.kind == "map":
        return [{"n": n} for n in range(SIZE)]
    if case.kind == "own":
        return Own(*rank_and_world()) if case.by_node else Own()
    cuts = [FIRST * TOTAL_BATCH // 2] if case.is_uneven else case.shards
    shards = [tuple(part.tolist()) for part in torch.arange(SIZE).tensor_split(cuts)]
    shards = shards[first_shard:]
    data = datasets.IterableDataset.from_generator(_generate, gen_kwargs={"shards": shards})
    if case.noise:
        data = data.map(_with_noise, fn_kwargs={"source": case.noise})
    if case.shuffled:
        data = data.shuffle(seed=1, buffer_size=10, max_buffer_input_shards=1)
    return split_dataset_by_node(data, *rank_and_world()) if case.by_node else data


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, n):
        return {"loss": (self.weight * n / SIZE).pow(2).mean()}


def rate(step):
    return 1 - step / STEPS


def transformers_job(case, root, resume, saves, log, over=False, stock=False):
    import transformers

    from anyshard.integrations.transformers import Trainer

    class Recording(transformers.Trainer if stock else Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            log(self.state.global_step, self.optimizer, inputs)
            return super().training_step(model, inputs, *args, **kwargs)

    class Save(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step in saves

    settings = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "max_steps": STEPS}
    size = case.total_batch // rank_and_world()[1] // case.accumulation
    settings |= {"per_device_train_batch_size": size}
    settings |= {"gradient_accumulation_steps": case.accumulation}
    settings |= {"accelerator_config": {"dispatch_batches": case.dispatch}}
    settings |= {"dataloader_num_workers": case.workers, "ignore_data_skip": over}
    arguments = transformers.TrainingArguments(str(root), learning_rate=0.01, **settings)
    trainer = Recording(Model(), arguments, train_dataset=dataset(case), callbacks=[Save()])
    trainer.remove_callback(transformers.PrinterCallback)
    log.model = trainer.model
    trainer.train(resume and str(resume))


def accelerate_job(case, root, resume, saves, log, over=False, stock=False):
    import accelerate

    from anyshard.integrations.accelerate import Accelerator

    options = {"dispatch_batches": case.dispatch, "use_stateful_dataloader": case.stateful}
    accelerator = (accelerate.Accelerator if stock else Accelerator)(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options)
    )
    model, world = Model(), accelerator.num_processes
    log.model, optimizer = model, torch.optim.SGD(model.parameters(), lr=0.01)
    # A prepared scheduler takes a step for each rank.
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS * world)
    size, shuffle = case.total_batch // world, case.kind == "map"
    loader = DataLoader(dataset(case), size, shuffle, num_workers=case.workers)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    state |= {} if over else {"data": loader}
    if case.registers:
        accelerator.register_for_checkpointing(Holder(loader.dataset))
    batches = loader
    if resume and case.save_state:
        accelerator.load_state(resume)
        state["step"] = int(resume.name.removeprefix("checkpoint-"))
        if not (case.stateful or over):
            batches = accelerator.skip_first_batches(loader, (state["step"] - 1) % EPOCH + 1)
    elif resume:
        anyshard.load(resume, state)
    if case.as_released:
        state["data"] = AsReleased(loader)
    for _ in range(loader.iteration, 2):
        for batch in batches:
            log(state["step"], optimizer, batch)
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            state["step"] += 1
            path = root / f"checkpoint-{state['step']}"
            if state["step"] in saves and case.save_state:
                accelerator.save_state(path)
            elif state["step"] in saves:
                anyshard.save(path, state)
        batches = loader


class Holder:
    def __init__(self, stream):
        self.stream = stream

    def state_dict(self):
        return {"rank": rank_and_world()[0], "stream": self.stream.state_dict()}

    def load_state_dict(self, state):
        self.stream.load_state_dict(state["stream"])


class AsReleased:
    """The first release recorded no order, and left a stateful stream to Accelerate."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        if self.loader.use_stateful_dataloader:
            return self.loader.dl_state_dict
        state = self.loader.state_dict()
        keys = ("epoch", "seed", "batches", "width", "start", "latest", "now")
        return {key: state[key] for key in keys} if "batches" in state else state

    def load_state_dict(self, state):
        raise NotImplementedError


def lightning_job(case, root, resume, saves, log, over=False):
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader

    from anyshard.integrations.lightning import Trainer

    data, world = dataset(case), rank_and_world()[1]
    if resume and case.moves_itself == "skip":
        data = data.skip(FIRST * TOTAL_BATCH)
    elif resume and case.moves_itself == "state":
        list(islice(data, FIRST * TOTAL_BATCH))
        data.load_state_dict(data.state_dict())
    elif resume and case.moves_itself == "files":
        data = dataset(case, first_shard=FIRST)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = log.model = Model()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def on_train_epoch_start(self):
            if case.kind == "datasets" and case.sets_epoch:
                data.set_epoch(self.current_epoch)

        def training_step(self, batch):
            log(self.global_step, self.optimizers(), batch)
            return self.model(batch["n"])

        def on_train_batch_end(self, *_):
            if not case.saves_at_epoch_end:
                self.save()

        def on_train_epoch_end(self):
            if case.saves_at_epoch_end:
                self.save()

        def save(self):
            if self.global_step in saves:
                self.trainer.save_checkpoint(root / f"checkpoint-{self.global_step}")

    class Deciding(Module):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["resume_streams"] = case.insists

    settings = {"accelerator": "cpu", "devices": world, "strategy": "ddp" if world > 1 else "auto"}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    kind = StatefulDataLoader if case.stateful else DataLoader
    loader = kind(data, TOTAL_BATCH // world, case.kind == "map", num_workers=case.workers)
    if not case.saves_at_epoch_end:  # with it, Lightning would skip the next epoch's hook
        settings["max_steps"] = STEPS
    trainer = Trainer(**settings, enable_checkpointing=False, max_epochs=2)
    trainer.fit(Deciding() if over or case.insists else Module(), loader, ckpt_path=resume)


class Log(logging.Handler):
    """What one job trained on, and what anyshard warned of."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.steps, self.warnings, self.model = {}, [], None

    def __call__(self, step, optimizer, batch):
        rate = optimizer.param_groups[0]["lr"]
        self.steps.setdefault(step, (rate, []))[1].extend(batch["n"].tolist())

    def emit(self, record):
        self.warnings.append(record.getMessage())


def run_jobs(job, jobs):
    """`jobs` has the arguments of each, by name. A refused one gives the error's text."""
    as_if_launched()
    # Workers whose loader the garbage collector frees are killed only after this long.
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2
    results = {}
    for name, (case, root, resume, saves, options) in jobs.items():
        torch.manual_seed(0)
        log, error = Log(), None
        logging.getLogger("anyshard").addHandler(log)
        try:
            job(case, Path(root), resume, saves, log, **options)
        except anyshard.StateMismatchError as refusal:
            error = str(refusal)
        logging.getLogger("anyshard").removeHandler(log)
        is_untouched = log.model.weight.item() == 1
        results[name] = log.steps, error, is_untouched, " ".join(log.warnings)
    return results
