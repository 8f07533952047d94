"""A position in a data set that means the same on any number of ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar, overload

import numpy as np

from anyshard.errors import StateMismatchError, log
from anyshard.run.checks import check_count
from anyshard.state import registry

Batch = TypeVar("Batch")

_USE = "DataLoader(dataset, batch_sampler=sampler)"
_END: Any = object()


class Sampler:
    """Batches of indices that serve each sample once per epoch, also across a change of ranks.

    Give it to a loader as `batch_sampler`, put it in the state, and loop over
    `sampler.batches(loader)`. A run then resumes in the middle of an epoch, on any number of ranks
    and with any batch size. All ranks get the same number of batches, and none is empty. The last
    two of an epoch may be short; where even that leaves a rank without a sample, it repeats one.

    Args:
        data: The data set, or its length. It may change only between epochs.
        batch_size: Samples for each rank in a step.
        seed: Decides the order, and must be the same on all ranks.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether to leave out the samples that do not fill a last step.
        group: The ranks that get different samples; by default all. With tensor or pipeline
            parallelism, pass the data-parallel group or mesh.
        rank: This rank's place among `num_replicas`. Give both of these in place of `group`.
        num_replicas: How many ranks get different samples.

    Example:
        >>> dataset = torch.randn(100, 8)
        >>> sampler = anyshard.Sampler(dataset, batch_size=16)
        >>> loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler)
        >>> state = {"data": sampler}
        >>> with anyshard.Checkpointer("runs/data") as checkpoints:
        ...     step = checkpoints.restore(state).step
        ...     for epoch in range(sampler.epoch, 2):
        ...         for batch in sampler.batches(loader):
        ...             step += 1
        ...             saving = checkpoints.save_if_due(step, state, every=5)
    """

    def __init__(
        self,
        data: int | Sized,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        group: Any = None,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        self._size = check_count("len(data)", len(data) if isinstance(data, Sized) else data)
        self._batch_size = check_count("batch_size", batch_size)
        self._seed = check_count("seed", seed, 0) if shuffle else None
        self._drop_last, self._group = drop_last, group
        self._place: tuple[int, int] | None = None
        if rank is not None or num_replicas is not None:
            if group is not None or rank is None or num_replicas is None:
                raise ValueError("give a Sampler either `group`, or both `rank` and `num_replicas`")
            rank = check_count("rank", rank, 0)
            self._place = rank, check_count("num_replicas", num_replicas, rank + 1)
        self._epoch = 0
        self._position = 0  # how much of the epoch's order all ranks together have been handed
        self._starting = self._iter_called = False  # see `_start`

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It goes up when a loop over `batches` runs to its end."""
        return self._epoch

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        full, rest = divmod(self._size, self._batch_size * self._rank_and_replicas()[1])
        return full + 1 if rest and not self._drop_last else full

    @overload
    def batches(self, loader: None = None) -> Iterator[list[int]]: ...
    @overload
    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]: ...
    def batches(self, loader: Iterable[Any] | None = None) -> Iterator[Any]:
        """Iterate over the rest of this epoch.

        A batch counts as served when it leaves this iterator, however far ahead the loader has
        read. So put any prefetcher of your own inside this call, not around it.

        Args:
            loader: An iterable that takes its indices from this sampler, in order, such as
                `DataLoader(dataset, batch_sampler=sampler)`.

        Yields:
            The loader's batches or, without a loader, lists of indices.

        Raises:
            ValueError: The loader does not give this sampler's batches, or `drop_last` leaves none.

        Example:
            >>> list(anyshard.Sampler(5, batch_size=2, shuffle=False).batches())
            [[0, 1], [2, 3], [4]]
        """
        loader = self if loader is None else loader
        self._check_loader(loader)
        while True:
            steps = self._steps(self._position)
            for step, batch in zip_longest(steps, self._start(loader), fillvalue=_END):
                if step is _END or batch is _END:
                    raise ValueError(f"the loader must give the sampler's batches; use {_USE}")
                self._position = step[1]
                before = self.state_dict()
                yield batch
                if self.state_dict() != before:  # the loop restored a checkpoint: go on from there
                    break
            else:
                self._epoch, self._position = self._epoch + 1, 0
                return

    def __iter__(self) -> Iterator[list[int]]:
        """For the loader that `batches` starts. Any other loop raises a RuntimeError."""
        if not self._starting:
            raise RuntimeError(
                "loop over sampler.batches(loader), not over the loader or the sampler: a loader "
                "reads ahead, so the sampler could not tell which samples have been trained on"
            )
        self._iter_called = True
        return self._indices(self._seed, self._epoch, self._position)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as plain values. A save calls this.

        It is the same on all ranks that have taken the same number of batches.

        Example:
            >>> anyshard.Sampler(100, batch_size=16).state_dict()
            {'size': 100, 'seed': 0, 'epoch': 0, 'position': 0}
        """
        return {
            "size": self._size,
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position. A load calls this.

        The saved order carries on, whatever `seed` and `shuffle` this sampler was built with.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateMismatchError: `state` is not a Sampler's, or was taken in the middle of an epoch
                over a data set of another size.

        Example:
            >>> old, new = (anyshard.Sampler(5, batch_size=n, shuffle=False) for n in (2, 3))
            >>> next(old.batches())
            [0, 1]
            >>> new.load_state_dict(old.state_dict())
            >>> list(new.batches())
            [[2, 3, 4]]
        """
        if state.keys() != self.state_dict().keys():
            raise StateMismatchError("what was saved in a Sampler's place is not a Sampler's state")
        if state["size"] != self._size and state["position"]:
            raise StateMismatchError(
                f"the Sampler was part of the way through {state['size']} samples, and now has "
                f"{self._size}. Use the same data, or leave it out of the state to start afresh"
            )
        self._seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]

    def load_rank_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Continue from the positions that several ranks saved.

        A load calls this in place of `load_state_dict` when the number of ranks has changed. Ranks
        that never took a batch, such as a pipeline's middle stages, do not count.

        Args:
            states: What `state_dict` returned on each rank.

        Raises:
            StateMismatchError: The ranks had different seeds, sizes or positions.

        Example:
            >>> old = [anyshard.Sampler(8, 2, rank=rank, num_replicas=2) for rank in (0, 1)]
            >>> taken = [next(sampler.batches()) for sampler in old]
            >>> new = anyshard.Sampler(8, 4)
            >>> new.load_rank_state_dicts([sampler.state_dict() for sampler in old])
            >>> len(list(new.batches()))
            1
        """
        started = [s for s in states if s.get("epoch") or s.get("position")] or states
        if any(state != started[0] for state in started):
            raise StateMismatchError(
                "the ranks' Samplers had different seeds, sizes or positions, so they cannot be "
                "divided anew. Resume on as many ranks, or leave the Sampler out of the state"
            )
        self.load_state_dict(started[0])

    def _rank_and_replicas(self) -> tuple[int, int]:
        """Looked up late, since a sampler may be built before the process group."""
        if self._place is None and (found := registry.communicator(self._group)) is not None:
            self._place = found.rank, found.size
        return self._place or (0, 1)

    def _steps(self, start: int) -> Iterator[tuple[int, int]]:
        """For each remaining step, the range of the epoch's order that the ranks divide."""
        _, replicas = self._rank_and_replicas()
        full = self._batch_size * replicas
        while (left := self._size - start) >= (full if self._drop_last else 1):
            take = min(full, left)
            if 0 < left - take < replicas <= left - replicas and not self._drop_last:
                take = left - replicas  # so that the last step has a sample for every rank
            yield start, start + take
            start += take

    def _indices(self, seed: int | None, epoch: int, position: int) -> Iterator[list[int]]:
        rank, replicas = self._rank_and_replicas()
        order: Any = range(self._size)
        if seed is not None:
            # Unlike `Generator`, `RandomState` gives the same order in every version of NumPy.
            words = [*divmod(seed % (1 << 64), 1 << 32), epoch]
            order = np.random.RandomState(words).permutation(self._size)
        for start, stop in self._steps(position):
            if stop - start < replicas and rank == 0:
                log.warning(
                    "epoch %d ends with %d samples for %d ranks, so some are served twice; "
                    "drop_last=True would leave them out",
                    epoch, stop - start, replicas,
                )  # fmt: skip
            mine = order[start + rank : stop : replicas]
            yield [int(i) for i in mine] or [int(order[(start + rank) % self._size])]

    def _check_loader(self, loader: Iterable[Any]) -> None:
        if len(self) == 0:
            raise ValueError(f"with drop_last=True, {self._size} samples do not fill one step")
        if getattr(loader, "in_order", True) is False:
            raise ValueError("a Sampler needs its batches in order; drop in_order=False")
        if isinstance(loader, Sized) and len(loader) != len(self):
            raise ValueError(
                f"the loader has {len(loader)} batches and the sampler {len(self)}. Build it as "
                f"{_USE}, and let nothing else shard it"
            )

    def _start(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Start the loader, and check that it turns to this sampler for its indices.

        Starting a loader draws a seed. Where an unbroken run would not have started one at this
        point, the global generators are put back as they were.
        """
        resumed = self._position or (self._epoch and getattr(loader, "persistent_workers", False))
        self._starting, self._iter_called = True, False
        try:
            with registry.generators_kept() if resumed else nullcontext():
                source = iter(loader)
            first = list(islice(source, 1))  # some loaders only now turn to their sampler
        finally:
            self._starting = False
        if not self._iter_called:
            raise ValueError(f"the loader does not use this sampler; build it as {_USE}")
        return chain(first, source)
