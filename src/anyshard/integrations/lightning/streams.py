"""Continues an epoch over a `datasets` stream, which Lightning would start over."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, IterableDataset

from anyshard.errors import StateMismatchError, log, printable
from anyshard.integrations._generators import States
from anyshard.integrations._stream_order import (
    Order,
    has_loaded_state,
    is_from_datasets,
    node_of,
    order_of,
    skipped_by,
)
from anyshard.integrations._stream_position import StreamPosition, rewound, ways_out
from anyshard.integrations._stream_torchdata import Correction, epoch_in, has_stream_state
from anyshard.run.introspect import has_position

RESUME_STREAMS = "resume_streams"  # `on_load_checkpoint` may set this key to False or True
_WAYS_OUT = ways_out(f'by setting checkpoint["{RESUME_STREAMS}"] = False in on_load_checkpoint')

_Loader: Any = DataLoader


class StreamLoader(_Loader):  # type: ignore[misc]
    """A loader over a stream, which after a resume reads it again up to its position."""

    position: StreamPosition
    epoch = 0  # the stream's own, when the iteration began
    has_fetched_ahead = False  # the saved run had, so its latest batch is still due
    first_hash: str | None = None  # of the epoch's first batch, if that was in this job's order

    def attach(self, ranks: int) -> None:
        order, node = order_of(self, self.dataset), node_of(self.dataset)
        if node is None:  # in Lightning, a stream divides itself
            order = replace(order, unknown=ranks)
        reader = (0, 1) if node is None else (node.rank, node.world_size)
        self.position = StreamPosition(
            self, order.width * order.unknown, self.dataset, order, reader
        )

    def __iter__(self) -> Iterator[Any]:
        self.epoch = self.dataset.epoch
        repeat, self.has_fetched_ahead = self.has_fetched_ahead, False
        is_first = not self.position.resuming
        for batch in self.position.follow(self._batches_from, repeat_latest=repeat):
            if is_first:
                self.first_hash, is_first = _hash(batch), False
            yield batch

    def _batches_from(self, count: int) -> Iterable[Any]:
        if self.position.remainder is not None:
            return self.position.remaining(self, self.epoch, count)
        return islice(super().__iter__(), count, None)

    def first_hash_of(self, epoch: int, start: States) -> str | None:
        """The hash of the batch with which the stream would now begin that epoch."""
        loader, live_epoch = copy.copy(self), self.dataset.epoch
        loader.__dict__["persistent_workers"] = False
        self.dataset.set_epoch(epoch)
        batch = self.position.first_batch(super(StreamLoader, loader).__iter__, start)
        self.dataset.set_epoch(live_epoch)
        return _hash(batch)


def _hash(batch: Any) -> str | None:
    from datasets.fingerprint import Hasher  # type: ignore[import-untyped]

    try:
        return str(Hasher.hash(batch))
    except Exception:  # a batch that cannot be pickled is no reason to stop training
        return None


class StatefulStreamLoader(_Loader):  # type: ignore[misc]
    """torchdata's loader over a stream, whose state leaves out what Lightning fetched ahead."""

    trainer: Any
    epoch = 0  # a `datasets` stream's own, when the iteration began
    next_iter_state: Any  # torchdata's name for a state that is loaded and not yet in use
    _before_fetch: Any = None
    _correction: Correction | None = None
    _has_loaded = False  # the stream has been given a state

    def __iter__(self) -> Iterator[Any]:
        if is_from_datasets(self.dataset):
            self._prepare_stream()
        loaded, self._correction = self.next_iter_state, None
        iterator, end = super().__iter__(), object()
        if loaded:
            self._correction = Correction(
                loaded=loaded,
                first=super().state_dict(),
                is_from_datasets=is_from_datasets(self.dataset),
            )
        while True:
            self._before_fetch = super().state_dict()
            if (batch := next(iterator, end)) is end:
                return
            yield batch

    def _prepare_stream(self) -> None:
        """A `datasets` stream starts from a loaded state whenever it is in that state's epoch."""
        if self._has_loaded:
            self.dataset.load_state_dict({})
        if self.next_iter_state and self.next_iter_state["_iterator_finished"]:
            self.next_iter_state = None
        self._has_loaded = bool(self.next_iter_state)
        if self._has_loaded:
            self.dataset.set_epoch(epoch_in(self.next_iter_state))
        self.epoch = self.dataset.epoch

    def state_dict(self) -> Any:
        state = self._before_fetch if _fetched_ahead(self.trainer) else super().state_dict()
        return state if self._correction is None else self._correction.apply(state)


def _fetched_ahead(trainer: Any) -> int:
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def state_of(loader: StreamLoader, trainer: Any, progress: Any) -> dict[str, Any]:
    pending = progress.current.ready % trainer.accumulate_grad_batches
    notes = {"ahead": _fetched_ahead(trainer), "pending": pending, "epoch": loader.epoch}
    notes |= {"skipped": skipped_by(loader.dataset), "first_hash": loader.first_hash}
    return notes | {"state": loader.position.state_dict()}


def starts_over(loader: Any) -> bool:
    """Whether it is a loader over a stream, and has no state that Lightning restores."""
    is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
    return is_stream and not hasattr(loader, "state_dict")


def watch_epoch_start(trainer: Any) -> None:
    """After a resume, Lightning starts its loader before the hook that sets a stream's epoch."""
    trainer.fit_loop.epoch_loop.on_run_start = partial(_on_run_start, trainer)


def _on_run_start(trainer: Any, data_fetcher: Any) -> None:
    loop = trainer.fit_loop.epoch_loop
    type(loop).on_run_start(loop, data_fetcher)
    if loop.batch_progress.current.ready:  # the saved epoch goes on, if only to end
        return
    del loop.on_run_start
    loader = trainer.fit_loop._combined_loader.flattened[0]
    if isinstance(loader, StatefulStreamLoader):
        if loader.next_iter_state and not has_stream_state(loader.next_iter_state):
            loader.next_iter_state = None  # it counts the batches of the epoch that has ended
    if isinstance(loader, StreamLoader | StatefulStreamLoader) and is_from_datasets(loader.dataset):
        if loader.epoch != loader.dataset.epoch:
            iter(data_fetcher)


def check(checkpoint: Mapping[str, Any], notes: dict[str, Any], trainer: Any) -> None:
    """Refuse what the checkpoint alone shows to be impossible, or drop what is not wanted."""
    if trainer.state.fn != TrainerFn.FITTING or "layout" not in notes:
        return
    loop, ranks = checkpoint.get("loops", {}).get("fit_loop", {}), notes["layout"][0]
    states = loop.get("state_dict", {}).get("combined_loader", [])
    has_moved = ranks != trainer.world_size
    is_over = loop.get("epoch_loop.batch_progress", {}).get("is_last_batch", True)
    if not checkpoint.get(RESUME_STREAMS, True) or (is_over and has_moved):
        states[:] = [{} if has_position(state) else state for state in states]
        notes["streams"] = []
    elif checkpoint.get(RESUME_STREAMS):
        for saved in notes.get("streams", ()):
            saved["first_hash"] = None
    if not has_moved:
        return
    counts = f"counts the batches of one of {ranks} ranks"
    if has_position(states):
        raise StateMismatchError(f"the training loader's own state {counts}{_WAYS_OUT}")
    for key in checkpoint.keys() - {"loops", "state_dict"}:
        if has_position(checkpoint[key]):
            name = f"checkpoint[{printable(repr(key))}]"
            cure = ways_out("by removing that position in on_load_checkpoint")
            raise StateMismatchError(f"a stream's position in {name} {counts}{cure}")
    for saved in notes.get("streams", ()):
        if Order(**saved["state"]["order"]).unknown > 1:
            raise StateMismatchError(
                f"the training stream {counts}, and split_dataset_by_node did not divide it"
                + _WAYS_OUT
            )


def resume(
    loader: StreamLoader, trainer: Any, progress: Any, saved: Mapping[str, Any], whole_steps: bool
) -> int:
    """Put the loader where the saved one was. Returns what that is in this job's batches."""
    position, state = loader.position, saved["state"]
    done: int = progress.current.ready
    if has_loaded_state(loader.dataset) or skipped_by(loader.dataset) != saved["skipped"]:
        return done  # the program has moved the stream itself
    order = Order(**state["order"])
    first_hash = saved["first_hash"] if order.has_same_batches(position.order) else None
    if first_hash and loader.first_hash_of(saved["epoch"], state["start"]) != first_hash:
        log.warning(
            "the stream begins with another batch than in the saved run, so it starts where the "
            "program has put it. If only random transforms differ, set "
            'checkpoint["%s"] = True in on_load_checkpoint',
            RESUME_STREAMS,
        )
        iter(trainer.fit_loop._data_fetcher)  # two iterators of one stream share a state
        return done
    lost = saved["pending"] if whole_steps else 0
    is_same = order == position.order and not lost
    if not is_same:
        state = rewound(state, saved["ahead"] + lost)
    if reason := position.refusal([state]):
        raise StateMismatchError(f"the training stream {reason}{_WAYS_OUT}")
    position.load_state_dict(state)
    loader.has_fetched_ahead, loader.first_hash = is_same and bool(saved["ahead"]), first_hash
    loader.dataset.set_epoch(saved["epoch"])  # the hook that did so is not called again
    iter(trainer.fit_loop._data_fetcher)  # it has already fetched the epoch's first batch
    if is_same:
        return done
    now: int = (done - lost) * state["width"] // position.width
    return now - now % trainer.accumulate_grad_batches if whole_steps else now
