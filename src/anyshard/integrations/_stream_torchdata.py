"""Reads and corrects the state that torchdata's loader has over a stream."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

State = Mapping[str, Any]


def _readers(state: State) -> list[Any]:
    """The part of each worker, or that of the main process."""
    workers = state.get("_snapshot", {}).get("_worker_snapshots")
    return [workers[key] for key in sorted(workers)] if workers else [state]


def _count(state: State) -> int:
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state["_num_yielded"])


def has_stream_state(state: State) -> bool:
    """Whether the stream or its iterator gave a state. If not, torchdata reads it again."""
    reader = _readers(state)[0]
    of_iterator = (reader.get("fetcher_state") or {}).get("dataset_iter_state")
    return reader.get("dataset_state") is not None or of_iterator is not None


def epoch_in(state: State) -> int:
    """The epoch of a `datasets` stream, which ignores a state from any other."""
    return int(_readers(state)[0]["dataset_state"]["epoch"])


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Corrects the states of an iterator that began from a loaded one, for a second resume.

    Attributes:
        loaded: The state that it was given.
        first: The state that it gave before its first batch, which should have been the same.
        is_from_datasets: Whether it reads a `datasets` stream.
    """

    loaded: State
    first: State
    is_from_datasets: bool

    def apply(self, state: State) -> State:
        if self.loaded["_iterator_finished"]:  # torchdata has started a new epoch instead
            return state
        if not has_stream_state(state):
            return self._without_reread_batches(state)
        if not self.is_from_datasets:
            return state
        # Until it is read, such a stream gives the state of its start, and not the loaded one.
        state = copy.deepcopy(state)
        for now, first, loaded in zip(
            _readers(state), _readers(self.first), _readers(self.loaded), strict=True
        ):
            if now["dataset_state"] == first["dataset_state"]:
                now["dataset_state"] = loaded["dataset_state"]
        return state

    def _without_reread_batches(self, state: State) -> State:
        """torchdata counts those on top of the loaded count."""
        extra = _count(self.first) - _count(self.loaded)
        if "_snapshot" not in state:
            return {**state, "_num_yielded": state["_num_yielded"] - extra}
        step = state["_snapshot"]["_snapshot_step"] - extra
        return {**state, "_snapshot": state["_snapshot"] | {"_snapshot_step": step}}
