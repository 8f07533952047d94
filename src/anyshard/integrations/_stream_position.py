"""A loader's place in a stream, which can move to another number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from anyshard.errors import log
from anyshard.integrations._position import Position
from anyshard.integrations._stream_order import Order, Remainder, batches_for

State = Mapping[str, Any]


class StreamPosition(Position):
    """A count of batches, and the order that they were counted in.

    While it has a `remainder`, `batches` counts those that were cut from that.
    """

    def __init__(
        self, loader: Any, width: int, stream: Any, order: Order, reader: tuple[int, int]
    ) -> None:
        """`stream` is what the user made. This rank is reader `reader[0]` of `reader[1]`."""
        super().__init__(loader, width)
        self.stream, self.order, self._reader = stream, order, reader
        self.remainder: Remainder | None = None
        self.is_resized = False  # the total batch size has changed in this epoch

    def follow(self, batches_from: Callable[[int], Iterable[Any]], **how: bool) -> Iterator[Any]:
        if not self.resuming:
            self.remainder, self.is_resized = None, False
        yield from super().follow(batches_from, **how)

    def remaining(self, loader: Any, epoch: int, count: int) -> Iterator[Any]:
        """This rank's batches of the remainder, without the first `count`."""
        assert self.remainder is not None
        if not (dist.is_initialized() and dist.get_rank()):
            log.warning(
                "the stream is divided in another way than when this epoch began. To serve each "
                "sample once, each rank that reads it reads all of it until the epoch ends"
            )
        samples = self.remainder.samples(loader, self.stream, epoch, count * self.order.width)
        return batches_for(loader, samples, *self._reader)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"order": asdict(self.order), "is_resized": self.is_resized}
        if self.remainder is not None:
            # Without "batches", so that a release that knows no remainder cannot take it.
            state["remainder"] = asdict(self.remainder) | {"batches": state.pop("batches")}
        return state

    def refusal(self, states: Sequence[State]) -> str | None:
        """Why this job cannot continue from the saved ranks' states, if it cannot."""
        state, live = states[0], self.order
        if len({(one.get("epoch"), batches_in(one)) for one in states}) > 1:
            return "has run out on some of the ranks that saved it, and not on others"
        if "order" not in state or self._is_countable(state):
            return None
        first = Order(**state.get("remainder", state)["order"])
        if first.unknown > 1 or live.unknown > 1:
            return "is divided among the ranks and workers in a way that cannot be rebuilt"
        if first.shards != live.shards:
            return f"had {first.shards} shards when it was saved, and has {live.shards} here"
        return None

    def _is_countable(self, state: State) -> bool:
        """Whether this job's own order reaches the saved place, by a count of batches."""
        if "remainder" in state:
            return False
        saved, live = Order(**state["order"]), self.order
        if not state["batches"] or saved.has_same_batches(live):
            return True
        is_whole = state["batches"] * saved.width % live.width == 0
        return saved.has_same_shares(live) and (is_whole or live.unknown > 1)

    def load_state_dict(self, state: State) -> None:
        self.remainder, self.is_resized = None, False
        if "order" not in state:  # an earlier release saved it, on as many ranks
            super().load_state_dict(state)
            return
        saved, batches = Order(**state["order"]), batches_in(state)
        self.is_resized = state.get("is_resized", False) or saved.width != self.order.width
        if self._is_countable(state):
            batches = self.in_own_batches(batches, saved.width, self.order.width)
        else:
            batches = self._continue(state, saved, batches)
            state = {**state, "start": state.get("remainder", state)["start"]}
        super().load_state_dict({**state, "batches": batches, "width": self.width})

    def _continue(self, state: State, saved: Order, batches: int) -> int:
        """Set the remainder, if one is needed. Returns the count of batches to go on from."""
        live = self.order
        if "remainder" not in state:
            rest = Remainder(order=saved, skipped=batches * saved.batches, start=state["start"])
            batches = 0
        else:
            fields = {key: value for key, value in state["remainder"].items() if key != "batches"}
            rest = Remainder(order=Order(**fields.pop("order")), **fields)
            if saved != live:
                rest.served, batches = rest.served + batches * saved.width, 0
        if rest.order == live and rest.is_even and rest.served % live.width == 0:
            return rest.skipped // live.batches + rest.served // live.width + batches
        self.remainder = rest
        return batches


def warn_of_count() -> None:
    log.warning(
        "the number of ranks changed, and the stream goes on from a count of batches. If its "
        "order depends on the ranks or the batch size, some samples are now skipped or repeated"
    )


def ways_out(start_over: str) -> str:
    return (
        ", so here it would skip some samples and repeat others (resume with the same ranks, "
        f"batch size and workers; or start the stream over, {start_over})"
    )


def batches_in(state: State) -> int:
    return int(state.get("remainder", state)["batches"])


def rewound(state: State, batches: int) -> dict[str, Any]:
    """The state as it was that many batches earlier."""
    earlier = {"batches": max(0, batches_in(state) - batches)}
    if "remainder" in state:
        return {**state, "remainder": state["remainder"] | earlier}
    return {**state, **earlier}
