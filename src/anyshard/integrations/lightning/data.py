"""Continues an epoch where it stopped. Lightning alone would start its loaders over."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from anyshard.errors import log
from anyshard.integrations._generators import assign, states_of
from anyshard.integrations._position import Position, sampler_of
from anyshard.run.introspect import global_generators

_Loader: Any = DataLoader


class _TrainingLoader(_Loader):  # type: ignore[misc]
    """A loader that follows its position, and after a resume starts from there."""

    position: Position
    progress: Any

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning makes the iterator before it sets the sampler's epoch.
        if not self.progress.current.ready:
            self.position.resuming = False
        yield from self.position.follow(self._batches_from)

    def _batches_from(self, count: int) -> Iterable[Any]:
        loader: Any = self
        if count:
            key = "sampler" if self.batch_sampler is None else "batch_sampler"
            loader = copy.copy(self)
            skipping = _SkippingSampler(vars(self)[key], count)
            vars(loader).update({key: skipping, "persistent_workers": False})
        batches: Iterable[Any] = super(_TrainingLoader, loader).__iter__()
        return batches

    def state_dict(self) -> dict[str, Any]:
        """Only tells Lightning that we resume: it may build loaders before it reads their state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class _ValidationLoader(_Loader):  # type: ignore[misc]
    """A loader whose iterators leave the global generators as they were."""

    def __iter__(self) -> Any:
        # Lightning skips a validation that was due at the resumed step, so it must draw nothing.
        generators = global_generators()
        before = states_of(generators)
        iterator = super().__iter__()
        assign(generators, before)
        return iterator


class _SkippingSampler:
    """A sampler without its first `count` items."""

    def __init__(self, indices: Iterable[Any], count: int) -> None:
        self._indices, self._count = indices, count

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self._indices, self._count, None)


@cache
def _mixed(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours,) if theirs is DataLoader else (ours, theirs), {})


def adapt(loader: Any, trainer: Any) -> Any:
    """A copy that takes part in an exact resume, unless it is a stream or has its own state."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "state_dict"):
        return loader
    if not (trainer.training or trainer.validating or trainer.sanity_checking):
        return loader
    if trainer.training and isinstance(loader.dataset, IterableDataset):
        return loader
    ours: Any = copy.copy(loader)
    kind: type = type(loader)
    ours.__class__ = _mixed(_TrainingLoader if trainer.training else _ValidationLoader, kind)
    if trainer.training:
        size = getattr(loader.batch_sampler, "batch_size", None) or 1
        ours.position = Position(ours, size * getattr(sampler_of(loader), "num_replicas", 1))
        ours.progress = batch_progress(trainer)
    return ours


def batch_progress(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def _loaders(trainer: Any) -> list[Any]:
    loaders = trainer.train_dataloader
    return [] if loaders is None else CombinedLoader(loaders).flattened


def positions(trainer: Any) -> list[dict[str, Any] | None]:
    return [
        {"sampler": type(sampler_of(loader)).__name__, **loader.position.state_dict()}
        if isinstance(loader, _TrainingLoader)
        else None
        for loader in _loaders(trainer)
    ]


def resume(trainer: Any, saved: Sequence[Mapping[str, Any] | None], whole_steps: bool) -> None:
    """Put the loaders, and Lightning's count of batches, where the saved run was.

    `whole_steps` says that the gradients of a half-accumulated step are lost, so it starts over.
    """
    loaders, progress = _loaders(trainer), batch_progress(trainer)
    ours = [loader for loader in loaders if isinstance(loader, _TrainingLoader)]
    if any(loader.position.batches for loader in ours):  # beside a stream, Lightning fetches ahead
        log.warning("loaders that are combined with an IterableDataset start their epoch over")
        return
    states = [state for state in saved if state is not None]
    done = now = progress.current.ready
    known = bool(ours) and len(states) == len(ours)
    if not known:
        states = []
    for loader, state in zip(ours, states, strict=False):
        loader.position.load_state_dict(state)
        if state["sampler"] != type(sampler_of(loader)).__name__ and not progress.is_last_batch:
            log.warning(
                "Lightning shuffles in another way on this number of ranks, so the rest of this "
                "epoch repeats some samples and misses others"
            )
    if known and len(ours) == len(loaders):
        now = done * states[0]["width"] // ours[0].position.width
        if progress.is_last_batch:
            now = trainer.num_training_batches
        elif whole_steps:
            now -= now % trainer.accumulate_grad_batches
    for field in ("ready", "started", "processed", "completed"):
        setattr(progress.current, field, max(0, getattr(progress.current, field) + now - done))
    if now != done or not known:
        for loader in ours:
            loader.position.batches, loader.position.resuming = now % max(1, len(loader)), True
