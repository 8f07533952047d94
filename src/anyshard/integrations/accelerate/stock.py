"""Writes and reads folders with Accelerate's own `save_state` and `load_state`."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
from torch.utils.data import SequentialSampler

from anyshard.errors import StateMismatchError, log, printable
from anyshard.frameworks.torch.pace import TorchPacing
from anyshard.integrations._position import sampler_of
from anyshard.integrations._prepared import Resumable, ResumableStream
from anyshard.integrations.accelerate.state import custom_objects
from anyshard.integrations.accelerate.streams import StockObject, StockStream

# The main process writes it when it saves alone, since the files then do not show how many ran.
_PROCESSES = "num_processes.txt"
_MODEL = "model.safetensors"
_FILES = re.compile(
    r"model_\d+\.safetensors|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?(_rank\d+)?\.bin"
    rf"|(pytorch_model_fsdp|optimizer)_\d+|pytorch_model(_\d+)?|{re.escape(_PROCESSES)}"
)


def save(
    accelerator: Any, path: str, *, weights: list[Any] | None, alone: bool, **arguments: Any
) -> None:
    """`weights` are the models' state dicts as the pre-hooks left them, if those have run."""

    def hand_over(models: list[Any], theirs: list[Any], folder: str) -> None:
        theirs[:] = weights or []

    with ExitStack() as stack:
        naming = accelerator.project_configuration
        stack.enter_context(_swapped(naming, automatic_checkpoint_naming=False, iteration=0))
        if weights is not None:
            hooks = {0: hand_over} if accelerator._save_model_state_pre_hook else {}
            stack.enter_context(_swapped(accelerator, _save_model_state_pre_hook=hooks))
        accelerate.Accelerator.save_state(accelerator, path, **arguments)
    if accelerator.is_main_process and alone:
        Path(path, _PROCESSES).write_text(str(accelerator.num_processes))
    elif accelerator.is_main_process:
        Path(path, _PROCESSES).unlink(missing_ok=True)


def load(accelerator: Any, path: str, **arguments: Any) -> int:
    """Load a stock folder on any number of processes. Returns the number that saved it."""
    ranks = _processes_of(path) or accelerator.num_processes
    paced = {
        id(scheduler): _Scheduler(scheduler, ranks, accelerator.is_main_process)
        for scheduler in accelerator._schedulers
        if type(scheduler) is accelerate.scheduler.AcceleratedScheduler
        and accelerator.distributed_type.value != "XLA"  # whose processes are in no torch group
    }
    registered = [paced.get(id(value), value) for value in custom_objects(accelerator)]
    if ranks != accelerator.num_processes:
        registered = list(map(StockObject, registered))
    with _swapped(
        accelerator,
        _schedulers=[paced.get(id(value), value) for value in accelerator._schedulers],
        _custom_objects=registered,
        _dataloaders=[_for_stock_state(it, ranks, accelerator) for it in accelerator._dataloaders],
    ):
        accelerate.Accelerator.load_state(accelerator, path, **arguments)
    if ranks != accelerator.num_processes:  # it counts batches, of which a step may now have more
        accelerator.step -= accelerator.step % accelerator.gradient_accumulation_steps
    return ranks


def update_model_file(accelerator: Any, path: str) -> None:
    """Overwrite the folder's `model.safetensors`, if it has one, as the stock `save_state` does.

    `from_pretrained` and the stock `load_state` prefer that file, and would get old weights.
    """
    on_each_node = accelerator.project_configuration.save_on_each_node
    writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
    if writes and accelerator._models and Path(path, _MODEL).is_file():
        weights = accelerator.get_state_dict(accelerator._models[0], unwrap=False)
        temporary = Path(path, f".{_MODEL}.{accelerator.process_index}")
        accelerate.utils.save(weights, temporary, on_each_node, safe_serialization=True)
        temporary.replace(Path(path, _MODEL))


def files_in(path: str) -> dict[str, int]:
    """If the folder has a stock checkpoint: when each of its files and folders was written.

    `model.safetensors` is not among them, since it may be the user's export too.
    """
    if not _processes_of(path):
        return {}
    return {e.path: e.stat().st_mtime_ns for e in os.scandir(path) if _FILES.fullmatch(e.name)}


def remove(files: Mapping[str, int]) -> None:
    """Delete those of `files_in` that no hook has written again. Another host may be doing so."""
    for path, written in files.items():
        with suppress(FileNotFoundError):
            if os.path.isdir(path) and os.stat(path).st_mtime_ns == written:
                shutil.rmtree(path, ignore_errors=True)
            elif os.stat(path).st_mtime_ns == written:
                os.remove(path)


def _processes_of(path: str) -> int:
    """How many processes the job had that saved a stock folder, or 0 if it is none."""
    with suppress(OSError, ValueError):
        return int(Path(path, _PROCESSES).read_text())
    return len(list(Path(path).glob("random_states_*.pkl")))


@contextmanager
def _swapped(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class _Scheduler:
    """Loads a prepared scheduler from the state that `ranks` processes gave it."""

    def __init__(self, scheduler: Any, ranks: int, warns: bool) -> None:
        self._scheduler, self._ranks, self._warns = scheduler, ranks, warns
        self._is_loaded = False  # it may be registered too

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._is_loaded:
            return
        inner, self._is_loaded = self._scheduler.scheduler, True
        pacing, name = TorchPacing(self._scheduler, inner), printable(type(inner).__name__)
        convert, warning, problem = pacing.retime(state, None, [], self._ranks)
        if problem is not None:
            raise StateMismatchError(f"the {name} {problem}")
        if warning is not None and self._warns:
            log.warning("%s: %s", warning, name)
        inner.load_state_dict(state if convert is None else convert(state))


def _for_stock_state(loader: Any, ranks: int, accelerator: Any) -> Any:
    if isinstance(loader, ResumableStream):
        return StockStream(loader, ranks, same_world=ranks == accelerator.num_processes)
    return _Loader(loader) if isinstance(loader, Resumable) else loader


class _Loader:
    """Loads one of our loaders from its own state, or from that of a stock stateful loader."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.dataset = loader, loader.dataset
        self.use_stateful_dataloader = loader.use_stateful_dataloader

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader = self._loader
        if "epoch" in state:
            loader.load_state_dict(state)
            return
        if state["_iterator_finished"]:
            return
        if isinstance(loader, accelerate.data_loader.DataLoaderDispatcher):
            raise StateMismatchError(
                "with dispatch_batches=True, a stock loader's state counts the batches that it has "
                "read ahead. Delete dl_state_dict.bin from the folder, and call skip_first_batches"
            )
        if "_snapshot" in state:  # it had workers
            loader.seek(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
        else:
            loader.seek(state["_num_yielded"])
        if not isinstance(sampler_of(loader), SequentialSampler):
            log.warning(
                "a stock loader's state gives only its count of batches, so the rest of this epoch "
                "may come in another order, and repeat some samples in place of others"
            )
