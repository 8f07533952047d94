"""All that an accelerator has prepared, as a state whose keys follow the stock files."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.scheduler import AcceleratedScheduler  # type: ignore[import-untyped]
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from anyshard import RNG
from anyshard.integrations._prepared import Resumable, ResumableStream
from anyshard.integrations.accelerate.streams import REGISTERED_POSITION, StreamOrder, check_skip
from anyshard.run.introspect import has_position, is_plain

HEADER = "accelerator"  # what is read first: the other keys, `step`, and the folder's name
_DESCRIBED = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, AcceleratedScheduler)
CUSTOM, LOADER = "custom_checkpoint", "data"


def state_of(accelerator: Any) -> dict[str, Any]:
    registered = custom_objects(accelerator)
    parts = {
        "model": accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": list(map(_unless_in_engine, accelerator._schedulers)),
        "scaler": [accelerator.scaler],
        LOADER: [None if it in registered else _saved_of(it) for it in accelerator._dataloaders],
    }
    state = {
        f"{kind}_{number}" if number else kind: value
        for kind, values in parts.items()
        for number, value in enumerate(values)
        if value is not None
    }
    state |= {f"{CUSTOM}_{number}": value for number, value in enumerate(registered)}
    return state | {"rng": RNG()}


def custom_objects(accelerator: Any) -> list[Any]:
    """A scheduler is often registered before it is prepared. Only its wrapper knows its pace."""
    wrappers = {id(wrapper.scheduler): wrapper for wrapper in accelerator._schedulers}
    return [wrappers.get(id(value), value) for value in accelerator._custom_objects]


def needs_classes(accelerator: Any) -> bool:
    """Whether a registered object's state would load only into one that has the same classes.

    A pickle finds them by name. We take them from the live state, which may have none yet.
    """
    objects = (it for it in accelerator._custom_objects if not isinstance(it, _DESCRIBED))
    return not all(_is_data(it.state_dict()) for it in objects)


def _is_data(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return is_plain(list(value)) and all(map(_is_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return isinstance(value, torch.Tensor | np.ndarray) or is_plain(value)


def first_rank_fallbacks(state: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Stand-ins for the registered objects under `keys` that cannot divide several ranks' states.

    The stock `load_state` gives them rank 0's. Loaders and streams get none, and so are refused.
    """
    return {
        key: _FromFirstRank(value)
        for key, value in state.items()
        if key in keys and key.startswith(CUSTOM)
        if not isinstance(value, (*_DESCRIBED, DataLoader, IterableDataset))
        if not hasattr(value, "load_rank_state_dicts")
    }


class _FromFirstRank:
    """Loads an object from the first of the ranks' saved states."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.state_dict, self.load_state_dict = target.state_dict, target.load_state_dict

    def load_rank_state_dicts(self, states: Sequence[Any]) -> None:
        self.load_state_dict(states[0])

    def _anyshard_refusal(self, states: Sequence[Any], same_world: bool) -> str | None:
        return REGISTERED_POSITION if not same_world and has_position(states) else None


def _unless_in_engine(scheduler: Any) -> Any:
    """One from DeepSpeed's config is saved with its optimizer."""
    return None if type(scheduler.scheduler).__module__.startswith("deepspeed.") else scheduler


def _saved_of(loader: Any) -> Any:
    """As in the stock methods, only a stateful loader skips by itself what it has served."""
    if getattr(loader, "use_stateful_dataloader", False):
        return loader
    if isinstance(loader, ResumableStream):
        return StreamOrder(loader)
    return EpochOrder(loader) if isinstance(loader, Resumable) else None


class EpochOrder:
    """Restores a loader's epoch and its order. Skipping the served batches is the program's job."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._loader.state_dict()
        if state["batches"] and not self._loader.end_of_dataloader:
            state["now"] = state["start"]  # so the next iteration shuffles as this one did
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        position = self._loader.position
        position.resuming = False
        self._loader._anyshard_restored = position.batches > 0

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.load_state_dict(states[0])  # Accelerate takes the order from rank 0 too


def rest_of_epoch(loader: Any, count: int, stock: Any, saved_ranks: int | None) -> Any:
    """The result of `skip_first_batches`, given the stock one.

    `saved_ranks` saved what was loaded last. It is None unless this job has another number.
    """
    if count and vars(loader).get("_anyshard_restored") and loader.loaded_epoch == loader.iteration:
        if isinstance(loader, ResumableStream) and loader.position.is_resized:
            count = loader.position.batches  # the program has counted batches of another size
        return _RestOfEpoch(loader, count, stock)
    if count and isinstance(loader, ResumableStream):
        check_skip(loader, saved_ranks)
    return stock


class _RestOfEpoch:
    """Iterates the restored loader itself once, where the stock result would iterate a copy.

    The global generators then continue exactly, and a save in this epoch knows its place.
    """

    def __init__(self, loader: Any, count: int, stock: Any) -> None:
        self._loader, self._count, self._stock = loader, count, stock

    def __iter__(self) -> Iterator[Any]:
        if vars(self._loader).pop("_anyshard_restored", False):
            self._loader.seek(self._count)
            yield from self._loader
        else:
            yield from self._stock

    def __len__(self) -> int:
        return len(self._stock)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        self._stock.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)
