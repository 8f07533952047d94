"""Gives a loader that Accelerate has prepared a position that can be saved."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, cast

from accelerate import PartialState, skip_first_batches  # type: ignore[import-untyped]
from accelerate.data_loader import (  # type: ignore[import-untyped]
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
)
from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]
from torch.utils.data import DataLoader, IterableDataset

from anyshard.errors import StateMismatchError, log
from anyshard.integrations._position import Position, sampler_of
from anyshard.integrations._prepared_order import division_of, former_order
from anyshard.integrations._stream_order import has_shuffle_buffer, is_from_datasets
from anyshard.integrations._stream_position import StreamPosition, ways_out
from anyshard.integrations._stream_torchdata import Correction, has_stream_state

_START_OVER = "by leaving it out of the state, or with ignore_data_skip=True in a Trainer"
_EXACT = "anyshard_is_exact"


class Resumable:
    """A mixin for Accelerate's loaders that adds `state_dict` and `load_state_dict`."""

    position: Position
    iteration: int  # Accelerate's name for the epoch
    loaded_epoch: int | None = None  # from a load until the next iteration or `seek`

    def __iter__(self) -> Iterator[Any]:
        if self.loaded_epoch not in (None, self.iteration):  # the program has moved on from it
            self.position.resuming = False
        self.loaded_epoch, epoch = None, self.iteration
        yield from self._follow()
        self.iteration, self.position.batches = epoch + 1, 0

    def _follow(self) -> Iterator[Any]:
        return self.position.follow(self._batches_from)

    def _batches_from(self: Any, count: int) -> Iterable[Any]:
        self.set_epoch(self.iteration)  # the skipping loader's own call does not reach the sampler
        # `skip_first_batches` passes over too few where one rank reads for all.
        if count and not isinstance(self, DataLoaderDispatcher):
            rest: Iterable[Any] = skip_first_batches(self, count)
            return rest
        return islice(super().__iter__(), count, None)  # type: ignore[misc]

    def seek(self, batches: int) -> None:
        """The next iteration starts after that many batches, whatever its epoch."""
        self.position.batches, self.position.resuming, self.loaded_epoch = batches, True, None

    def state_dict(self) -> dict[str, Any]:
        seed = getattr(sampler_of(self), "initial_seed", None)
        return {"epoch": self.iteration, "seed": seed, **self.position.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.iteration = self.loaded_epoch = state["epoch"]
        sampler = sampler_of(self)
        if isinstance(sampler, SeedableRandomSampler) and state["seed"] is not None:
            sampler.initial_seed = state["seed"]
        self.position.load_state_dict(state)

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.load_state_dict(states[0])  # Accelerate takes the order from rank 0 too


class ResumableStream(Resumable):
    """The same over an `IterableDataset`.

    It finds its place by reading the stream again. With `use_stateful_dataloader`, torchdata's
    state is saved too, and spares that where it is exact.
    """

    position: StreamPosition
    _copy: Any = None  # the loader that reads in this one's place, to skip batches
    _shortcut: Any = None  # torchdata's state after the latest batch that was served
    _correction: Correction | None = None  # for such states, if this iteration began from one
    _is_there = False  # torchdata has been given that state
    _is_counted = True  # False while only that state tells the place
    _is_exact = False  # we took that state, and not Accelerate
    _is_over = False  # the epoch's last batch has been served

    def _follow(self: Any) -> Iterator[Any]:
        if not self.position.resuming and self._is_counted:
            if self._is_there and not self.has_own_state():
                self._give_torchdata(None)
            self._is_over = False
        is_there, self._is_there = self._is_there, False
        self._copy = None
        if self._is_over:
            self.position.resuming = False
        else:
            for batch in self.position.follow(self._batches_from, is_there=is_there):
                self._is_over = (self if self._copy is None else self._copy).end_of_dataloader
                self._shortcut = self._corrected_state() if self._copy is None else None
                self._is_exact = True
                yield batch
        self.position.remainder, self._is_over, self._is_counted = None, False, True
        if not self.has_own_state():
            self._shortcut = None

    def seek(self: Any, batches: int) -> None:
        if self.position.remainder is not None:  # no count of this job's batches leads there
            batches = self.position.batches
        elif batches != self.position.batches:
            if self._is_there:
                self._give_torchdata(None)
            self._is_there = self._is_over = False
        super().seek(batches)

    def _give_torchdata(self: Any, state: Any) -> None:
        self.base_dataloader.load_state_dict(state or {})
        self.base_dataloader.next_iter_state = state  # an empty state leaves the last one in place

    def _start_torchdata(self: Any) -> None:
        loader, self._correction = self.base_dataloader, None
        if self.use_stateful_dataloader and (loaded := loader.next_iter_state):
            self.set_epoch(self.iteration)
            first = loader.state_dict()  # which makes the iterator that the next `iter` gives
            self._correction = Correction(
                loaded=loaded, first=first, is_from_datasets=is_from_datasets(self.dataset)
            )

    def _corrected_state(self) -> Any:
        state = self._torchdata_state()
        return state if self._correction is None else self._correction.apply(state)

    def _torchdata_state(self: Any) -> Any:
        return self.dl_state_dict if self.use_stateful_dataloader else None

    def _batches_from(self: Any, count: int) -> Iterable[Any]:
        if self.position.remainder is None:
            self._start_torchdata()
            batches: Iterable[Any] = super()._batches_from(count)
            self._copy = None if isinstance(batches, islice) else batches
            return batches
        self.set_epoch(self.iteration)
        batches = self.position.remaining(self, self.iteration, count)
        if isinstance(self, DataLoaderDispatcher):  # which fails if there is nothing to dispatch
            self.position.remainder.is_even = False  # only one rank finds out, and all must agree
            first = list(islice(batches, int(PartialState().is_main_process)))
            if not broadcast_object_list([bool(first)])[0]:
                return ()
            batches = chain(first, batches)
        self._copy = skip_first_batches(self, 0)
        self._copy.base_dataloader = DataLoader(
            _Batches(batches), None, collate_fn=lambda batch: batch, pin_memory=self.pin_memory
        )
        return cast(Iterator[Any], iter(self._copy))

    def state_dict(self) -> dict[str, Any]:
        if not self._is_counted:
            return dict(self._shortcut) | {_EXACT: self._is_exact}
        return super().state_dict() | {"is_over": self._is_over, "torchdata": self._shortcut}

    def load_state_dict(self: Any, state: Mapping[str, Any]) -> None:
        if reason := self.refusal([state], same_world=True):  # a caller that has not asked
            raise StateMismatchError(f"the stream {reason}{ways_out(_START_OVER)}")
        self._is_counted, self._is_over = "epoch" in state, False
        if not self._is_counted:
            self._load_torchdata_alone(state)
            return
        super().load_state_dict(state)
        self._shortcut = state["torchdata"] if self._takes_shortcut(state) else None
        self._is_over, self._is_there = state.get("is_over", False), self._shortcut is not None
        if self._is_there:
            self.position.remainder = None
        if (rest := self.position.remainder) and rest.order.files * rest.order.nodes > 1:
            self._is_over = False  # that was one share's end, and the others may be longer
        if self.use_stateful_dataloader:
            self._give_torchdata(self._shortcut)

    def _load_torchdata_alone(self: Any, state: Mapping[str, Any]) -> None:
        """The state of Accelerate's own loader, which is what earlier releases saved."""
        self._shortcut = dict(state)
        self._is_exact = self._shortcut.pop(_EXACT, False)
        self.base_dataloader.load_state_dict(self._shortcut)
        if (ahead := self.position.order.batches - 1) and not self._is_exact:
            log.warning(
                "Accelerate saved this stream's position with %d batches read ahead, which may "
                "now be skipped. Checkpoints from here on are exact",
                ahead,
            )

    def _takes_shortcut(self: Any, state: Mapping[str, Any]) -> bool:
        if not self.use_stateful_dataloader or state.get("torchdata") is None:
            return False
        if not has_stream_state(state["torchdata"]):  # an `IterableDatasetShard` hides it too
            return False
        if self.has_own_state():
            return True
        is_same = state["order"] == asdict(self.position.order)
        return is_same and not (state["is_over"] or has_shuffle_buffer(self.dataset))

    def has_own_state(self: Any) -> bool:
        """Whether it is the user's own stream, which may be unable to start its epoch again."""
        is_stateful = self.use_stateful_dataloader and hasattr(self.dataset, "state_dict")
        return is_stateful and not self.position.order.shards

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.load_state_dict(self._with_orders(states)[0])

    def _with_orders(self, states: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """The states of another number of ranks. Earlier releases recorded no order."""
        order = states[0].get("order") or asdict(
            former_order(self, len(states), states[0]["width"])
        )
        return [{**state, "order": order, "torchdata": None} for state in states]

    def refusal(self, states: Sequence[Mapping[str, Any]], same_world: bool) -> str | None:
        """Why this job cannot continue from the saved ranks' states, if it cannot."""
        if "epoch" not in states[0]:
            is_stateful = getattr(self, "use_stateful_dataloader", False)
            return None if same_world and is_stateful else "has only torchdata's position"
        if same_world:
            return None if self._takes_shortcut(states[0]) else self.position.refusal(states)
        if self.has_own_state():
            return "keeps its own position"
        return self.position.refusal(self._with_orders(states))

    def _anyshard_refusal(self, states: Sequence[Mapping[str, Any]], same_world: bool) -> Any:
        """A load asks this before it changes anything."""
        reason = self.refusal(states, same_world)
        return reason and reason + ways_out(_START_OVER)


class _Batches(IterableDataset[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class _StreamShard(ResumableStream, DataLoaderShard):  # type: ignore[misc]
    """A resumable loader with which each rank reads its own batches of a stream."""


class _StreamDispatcher(ResumableStream, DataLoaderDispatcher):  # type: ignore[misc]
    """A resumable loader with which one rank reads a stream for all."""

    _before_fetch: Any = None

    def _fetch_batches(self, iterator: Any) -> Any:
        # Accelerate takes the state in the middle of fetching ahead, which loses those batches.
        if self.use_stateful_dataloader:
            self._before_fetch = self.base_dataloader.state_dict()
        return super()._fetch_batches(iterator)

    def _torchdata_state(self) -> Any:
        return super()._torchdata_state() if self.end_of_dataloader else self._before_fetch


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
        iter(loader.base_dataloader)  # it made one ahead, so its first epoch would draw no seed
    if isinstance(loader.dataset, IterableDataset):
        kind = _StreamShard if kind is _ResumableShard else _StreamDispatcher
        division, order = division_of(loader)
        reader = division.index, division.count
        loader.position = StreamPosition(loader, _width(loader), division.stream, order, reader)
    else:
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
