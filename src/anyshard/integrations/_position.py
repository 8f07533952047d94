"""A data loader's place in its epoch, for loaders that do not record it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch

from anyshard.errors import log
from anyshard.integrations._generators import States, assign, restoring, states_of
from anyshard.run.introspect import Generators, global_generators, torch_generator

_ON_DEVICES = ("cuda", "xpu", "npu")  # generators that no data loader draws from


def host_generators() -> Generators:
    return {key: g for key, g in global_generators().items() if key not in _ON_DEVICES}


def sampler_of(loader: Any) -> Any:
    """The sampler of single indices, under any batching and sharding."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while True:
        inner = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        if inner is None:
            return sampler
        sampler = inner


class Position:
    """A loader's place: its count of batches, and enough randomness to get there again.

    The generators' states at the start of the epoch give the same order. Their states before the
    latest batch give the same random transforms to a batch that the loader had fetched ahead.
    """

    def __init__(self, loader: Any, width: int) -> None:
        """`width` is the number of samples that all ranks together take for one batch each."""
        self.width, self.batches, self.resuming = width, 0, False
        self._start: States = {}
        self._latest: States = {}
        base = getattr(loader, "base_dataloader", loader)
        if base.persistent_workers:
            # Their seed is drawn in a process's first epoch only, which a resume would shift.
            seed = (base.generator or torch.default_generator).initial_seed()
            base.generator = torch.Generator().manual_seed(seed)
        owners = {"loader": loader, "sampler": sampler_of(loader)}
        self._own = {
            key: torch_generator(owner.generator)
            for key, owner in owners.items()
            if isinstance(getattr(owner, "generator", None), torch.Generator)
        }

    def follow(
        self,
        batches_from: Callable[[int], Iterable[Any]],
        *,
        is_there: bool = False,
        repeat_latest: bool = False,
    ) -> Iterator[Any]:
        """One epoch, or the rest of it. `batches_from(n)` passes over n batches.

        With `is_there`, the loader has found its place by itself. With `repeat_latest`, the latest
        batch was fetched and never used.
        """
        shared = host_generators()
        if not self.resuming:
            self.batches = 0
        self.resuming = False
        live = states_of(shared)
        if not (self.batches and self._start):
            self._start = live | states_of(self._own)
        assign(shared | self._own, self._start)
        iterator = iter(batches_from(0 if is_there else max(self.batches - 2, 0)))
        if self.batches and is_there:
            iterator = chain(list(islice(iterator, 1)), iterator)  # starting it draws a seed
            assign(shared, live)
        elif self.batches:
            if self.batches > 1:
                next(iterator, None)
                assign(shared, self._latest)
            latest = list(islice(iterator, 1))
            assign(shared, live)
            if repeat_latest:
                yield from latest
        before = states_of(shared)
        for batch in iterator:
            self.batches, self._latest = self.batches + 1, before
            yield batch
            before = states_of(shared)

    def first_batch(self, batches: Callable[[], Iterable[Any]], start: States) -> Any:
        """That of an epoch that began with the generators at `start`, which stay as they are."""
        generators = host_generators() | self._own
        with restoring(generators):
            assign(generators, start)
            return next(iter(batches()), None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "width": self.width,
            "start": self._start,
            "latest": self._latest,
            "now": states_of(self._own),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.batches = self.in_own_batches(state["batches"], state["width"], self.width)
        self.resuming = True
        self._start, self._latest = state["start"], state["latest"]
        assign(self._own, state["now"])

    @staticmethod
    def in_own_batches(batches: int, saved_width: int, width: int) -> int:
        batches, again = divmod(batches * saved_width, width)
        if again:
            log.warning("the batch size changed, so %d samples will be seen again", again)
        return batches
