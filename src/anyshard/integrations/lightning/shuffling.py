"""Finishes an epoch in the order in which it began, on one device or on several.

On several, Lightning replaces a loader's sampler with a `DistributedSampler`, which has another.
"""

from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler


def order_of(loader: Any) -> dict[str, Any] | None:
    """What rebuilds this epoch's order of indices, or None if the sampler is not a plain one."""
    if type(loader.batch_sampler) is not BatchSampler:
        return None
    sampler: object = loader.batch_sampler.sampler
    order: dict[str, Any] = {"sampler": type(sampler).__name__}
    if type(sampler) is DistributedSampler:
        return order | {"shuffle": sampler.shuffle, "seed": sampler.seed, "epoch": sampler.epoch}
    if type(sampler) is RandomSampler:
        is_plain = not sampler.replacement and len(sampler) == len(loader.dataset)
        if is_plain and sampler.generator in (None, loader.generator):
            return order | {"has_generator": sampler.generator is not None}
    return order if type(sampler) is SequentialSampler else None


def batches(loader: Any, order: Mapping[str, Any]) -> Iterator[list[int]]:
    """This rank's batches of indices in that order. The generators are as at the epoch's start."""
    data, live = loader.dataset, loader.batch_sampler
    indices: Any = SequentialSampler(data)
    if order["sampler"] == "DistributedSampler":
        indices = DistributedSampler(data, 1, 0, shuffle=order["shuffle"], seed=order["seed"])
        indices.set_epoch(order["epoch"])
    elif order["sampler"] == "RandomSampler":
        indices = RandomSampler(
            data, generator=loader.generator if order["has_generator"] else None
        )
    rank, ranks = getattr(live.sampler, "rank", 0), getattr(live.sampler, "num_replicas", 1)
    mine = islice(cycle(indices), rank, len(live.sampler) * ranks, ranks)
    yield from BatchSampler(mine, live.batch_size, live.drop_last)
