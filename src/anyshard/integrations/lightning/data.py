"""Continues an epoch where it stopped. Lightning alone would start its loaders over."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from anyshard.errors import log
from anyshard.integrations._generators import restoring
from anyshard.integrations._position import Position, sampler_of
from anyshard.integrations._stream_order import is_from_datasets
from anyshard.integrations.lightning import shuffling, streams
from anyshard.run.introspect import global_generators

_Loader: Any = DataLoader


class _TrainingLoader(_Loader):  # type: ignore[misc]
    """A loader that follows its position, and after a resume starts from there."""

    position: Position
    progress: Any
    began_in: Mapping[str, Any] | None = None  # this epoch's order, if it is not the sampler's

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning makes the iterator before it sets the sampler's epoch.
        if not self.progress.current.ready:
            self.position.resuming = False
        if not self.position.resuming:
            self.began_in = None
        yield from self.position.follow(self._batches_from)

    def _batches_from(self, count: int) -> Iterable[Any]:
        loader: Any = self
        if count or self.began_in:
            key = "sampler" if self.batch_sampler is None else "batch_sampler"
            loader = copy.copy(self)
            indices = shuffling.batches(self, self.began_in) if self.began_in else vars(self)[key]
            skipping = _SkippingSampler(indices, count)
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
        with restoring(global_generators()):
            return super().__iter__()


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
    """A copy that takes part in an exact resume, unless it has its own state."""
    if not isinstance(loader, DataLoader):
        return loader
    if trainer.training and isinstance(loader.dataset, IterableDataset):
        return _adapt_stream(loader, trainer)
    if hasattr(loader, "state_dict"):
        return loader
    if not (trainer.training or trainer.validating or trainer.sanity_checking):
        return loader
    ours: Any = copy.copy(loader)
    kind: type = type(loader)
    ours.__class__ = _mixed(_TrainingLoader if trainer.training else _ValidationLoader, kind)
    if trainer.training:
        size = getattr(loader.batch_sampler, "batch_size", None) or 1
        ours.position = Position(ours, size * getattr(sampler_of(loader), "num_replicas", 1))
        ours.progress = batch_progress(trainer)
    return ours


def _adapt_stream(loader: Any, trainer: Any) -> Any:
    kind: type = type(loader)
    if not hasattr(loader, "state_dict"):
        if not is_from_datasets(loader.dataset):  # we could not tell if it restores its own place
            return loader
        loader = copy.copy(loader)
        loader.__class__ = _mixed(streams.StreamLoader, kind)
        loader.attach(trainer.world_size)
    elif any(base.__name__ == "StatefulDataLoader" for base in kind.__mro__):
        if not isinstance(loader, streams.StatefulStreamLoader):
            # In place, since a data module may save its state too.
            loader.__class__ = _mixed(streams.StatefulStreamLoader, kind)
        loader.trainer = trainer
    return loader


def batch_progress(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def _loaders(trainer: Any) -> list[Any]:
    loaders = trainer.train_dataloader
    return [] if loaders is None else CombinedLoader(loaders).flattened


def positions(trainer: Any) -> list[dict[str, Any] | None]:
    return [
        _position(loader) if isinstance(loader, _TrainingLoader) else None
        for loader in _loaders(trainer)
    ]


def _position(loader: _TrainingLoader) -> dict[str, Any]:
    order = loader.began_in or shuffling.order_of(loader)
    sampler = order["sampler"] if order else type(sampler_of(loader)).__name__
    return {"sampler": sampler, "order": order, **loader.position.state_dict()}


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
        if state["sampler"] == type(sampler_of(loader)).__name__ or progress.is_last_batch:
            continue
        if state.get("order") and shuffling.order_of(loader):
            loader.began_in = state["order"]
        else:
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
    _move(progress, now - done)
    if now != done or not known:
        for loader in ours:
            loader.position.batches, loader.position.resuming = now % max(1, len(loader)), True


def _move(progress: Any, batches: int) -> None:
    for field in ("ready", "started", "processed", "completed"):
        setattr(progress.current, field, max(0, getattr(progress.current, field) + batches))


def stream_states(trainer: Any) -> list[dict[str, Any]]:
    """The state of a stream that is the only loader. Beside others, Lightning may cycle it."""
    loaders = _loaders(trainer)
    if len(loaders) == 1 and isinstance(loaders[0], streams.StreamLoader):
        return [streams.state_of(loaders[0], trainer, batch_progress(trainer))]
    return []


def resume_stream(trainer: Any, saved: Sequence[Mapping[str, Any]], whole_steps: bool) -> None:
    """The same as `resume`, for what `stream_states` gave."""
    loaders, progress = _loaders(trainer), batch_progress(trainer)
    is_inside = progress.current.ready and not progress.is_last_batch
    if is_inside and saved and len(loaders) == 1 and isinstance(loaders[0], streams.StreamLoader):
        now = streams.resume(loaders[0], trainer, progress, saved[0], whole_steps)
        _move(progress, now - progress.current.ready)
    elif is_inside and any(map(streams.starts_over, loaders)):
        log.warning(
            "an IterableDataset starts its epoch over, so some samples are seen again unless the "
            "program restores its position"
        )
    if len(loaders) == 1 and isinstance(getattr(loaders[0], "dataset", None), IterableDataset):
        streams.watch_epoch_start(trainer)
