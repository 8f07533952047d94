"""Resumes an `IterableDataset` through `load_state` and `skip_first_batches`."""

from collections.abc import Mapping, Sequence
from typing import Any

from anyshard.errors import StateMismatchError, log, printable
from anyshard.integrations._prepared_order import former_order
from anyshard.integrations._stream_position import warn_of_count, ways_out
from anyshard.run.introspect import has_position

_WAYS_OUT = ways_out("by not calling skip_first_batches")
REGISTERED_POSITION = "has the position of one rank's stream" + ways_out(
    "by registering in its place an object whose load_rank_state_dicts leaves the position out"
)


class StreamOrder:
    """Restores a stream's epoch and position, which only `skip_first_batches` then goes to.

    So that call, and not the load, is what refuses: a program may mean to start the stream over.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._loader.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load([state], same_world=True)

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._load(states, same_world=False)

    def _load(self, states: Sequence[Mapping[str, Any]], same_world: bool) -> None:
        loader, position = self._loader, self._loader.position
        loader._anyshard_restored, loader._anyshard_refused = False, None
        if reason := loader.refusal(states, same_world):
            loader._anyshard_refused, loader.iteration = reason, states[0].get("epoch", 0)
            return
        if same_world:
            loader.load_state_dict(states[0])
        else:
            loader.load_rank_state_dicts(states)
        position.resuming = False
        loader._anyshard_restored = position.batches > 0 or position.remainder is not None
        if position.remainder is not None:
            log.warning(
                "the stream is divided in another way than when it was saved. Only the method "
                "`accelerator.skip_first_batches` continues it with each sample once"
            )


def check_skip(loader: Any, saved_ranks: int | None) -> None:
    """Before skipping by the program's count alone. `saved_ranks` is None if it has not changed."""
    if reason := vars(loader).get("_anyshard_refused"):
        raise StateMismatchError(f"the stream {reason}{_WAYS_OUT}")
    if saved_ranks is None:
        return
    former, live = former_order(loader, saved_ranks, loader.position.width), loader.position.order
    if former.has_same_shares(live):
        return
    if max(former.files, former.unknown, live.files, live.unknown) > 1:
        raise StateMismatchError(
            f"the stream was saved by {saved_ranks} ranks with no position{_WAYS_OUT}"
        )
    warn_of_count()


class StockObject:
    """Loads a registered object from the stock folder of another number of ranks."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def load_state_dict(self, state: Any) -> None:
        if has_position(state) and not hasattr(self._target, "load_rank_state_dicts"):
            name = printable(type(self._target).__name__)
            raise StateMismatchError(f"the registered {name} {REGISTERED_POSITION}")
        self._target.load_state_dict(state)


class StockStream:
    """Loads a stateful loader from a stock folder, in which all ranks have written one file."""

    def __init__(self, loader: Any, saved_ranks: int, same_world: bool) -> None:
        self._loader, self._saved_ranks, self._same_world = loader, saved_ranks, same_world

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader = self._loader
        if reason := loader.refusal([state], self._same_world):
            cure = ways_out("by deleting dl_state_dict.bin from the folder")
            raise StateMismatchError(f"the stream {reason}{cure}")
        if "epoch" in state and self._saved_ranks > 1 and not loader.has_own_state():
            state = state | {"torchdata": None}  # it may be another rank's
        elif self._saved_ranks > 1:
            log.warning(
                "a stock folder has the position of only one rank's stream, so some samples may "
                "now be skipped or repeated"
            )
        if self._same_world:
            loader.load_state_dict(state)
        else:
            loader.load_rank_state_dicts([state])
