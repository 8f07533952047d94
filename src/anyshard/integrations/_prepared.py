"""Gives a loader that Accelerate has prepared a position that can be saved."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from accelerate import PartialState, skip_first_batches  # type: ignore[import-untyped]
from accelerate.data_loader import (  # type: ignore[import-untyped]
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
)
from torch.utils.data import IterableDataset

from anyshard.integrations._position import Position, sampler_of


class Resumable:
    """A mixin for Accelerate's loaders that adds `state_dict` and `load_state_dict`."""

    position: Position
    iteration: int  # Accelerate's name for the epoch
    _loaded_epoch: int | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._loaded_epoch not in (None, self.iteration):  # the program has moved on from it
            self.position.resuming = False
        self._loaded_epoch, epoch = None, self.iteration
        yield from self.position.follow(self._batches_from)
        self.iteration, self.position.batches = epoch + 1, 0

    def _batches_from(self: Any, count: int) -> Iterable[Any]:
        self.set_epoch(self.iteration)  # the skipping loader's own call does not reach the sampler
        # `skip_first_batches` passes over too few where one rank reads for all.
        if count and not isinstance(self, DataLoaderDispatcher):
            rest: Iterable[Any] = skip_first_batches(self, count)
            return rest
        return islice(super().__iter__(), count, None)  # type: ignore[misc]

    def seek(self, batches: int) -> None:
        """The next iteration starts after that many batches, whatever its epoch."""
        self.position.batches, self.position.resuming, self._loaded_epoch = batches, True, None

    def state_dict(self) -> dict[str, Any]:
        seed = getattr(sampler_of(self), "initial_seed", None)
        return {"epoch": self.iteration, "seed": seed, **self.position.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.iteration = self._loaded_epoch = state["epoch"]
        sampler = sampler_of(self)
        if isinstance(sampler, SeedableRandomSampler) and state["seed"] is not None:
            sampler.initial_seed = state["seed"]
        self.position.load_state_dict(state)

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.load_state_dict(states[0])  # Accelerate takes the order from rank 0 too


class _ResumableShard(Resumable, DataLoaderShard):  # type: ignore[misc]
    """A resumable loader with which each rank reads its own batches."""


class _ResumableDispatcher(Resumable, DataLoaderDispatcher):  # type: ignore[misc]
    """A resumable loader with which one rank reads for all."""


def make_resumable(loader: Any) -> None:
    """In place, since the accelerator refers to the loader too. Other loaders stay as they are."""
    kinds = {DataLoaderShard: _ResumableShard, DataLoaderDispatcher: _ResumableDispatcher}
    if (kind := kinds.get(type(loader))) is None:
        return
    if loader.use_stateful_dataloader:
        if isinstance(loader.dataset, IterableDataset):
            return  # a stream that records its own state need not be read again from its start
        iter(loader.base_dataloader)  # it made one ahead, so its first epoch would draw no seed
    loader.position = Position(loader, _width(loader))
    vars(object)["__class__"].__set__(loader, kind)  # Accelerate hides it behind a property


def _width(loader: Any) -> int:
    batcher = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    shard = next((s for s in (loader.sampler, batcher) if isinstance(s, BatchSamplerShard)), None)
    if isinstance(loader, DataLoaderDispatcher):
        ranks = 1 if loader.split_batches else PartialState().num_processes
    elif shard:
        batcher, ranks = shard, 1 if shard.split_batches else shard.num_processes
    else:
        ranks = getattr(loader.dataset, "num_processes", PartialState().num_processes)
    return int((getattr(batcher, "batch_size", None) or 1) * ranks)
