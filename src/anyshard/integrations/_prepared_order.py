"""Finds out how Accelerate has divided a stream among the ranks."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState  # type: ignore[import-untyped]
from accelerate.data_loader import (  # type: ignore[import-untyped]
    DataLoaderDispatcher,
    IterableDatasetShard,
    prepare_data_loader,
)
from torch.utils.data import ChainDataset, DataLoader

from anyshard.integrations._stream_order import Order, is_from_datasets, node_of, order_of


@dataclass(frozen=True)
class Division:
    """A prepared loader's stream as the user made it, and this rank's place among its readers."""

    stream: Any
    index: int = 0
    count: int = 1
    split_batches: bool = False


def note_division(loader: Any, original: Any, accelerator: Any) -> None:
    """Call it after `prepare_data_loader`: a `datasets` stream's shard has no way back to it."""
    if not is_from_datasets(stream := getattr(original, "dataset", None)) or loader is original:
        return
    division = Division(stream, split_batches=accelerator.split_batches)
    if is_from_datasets(loader.dataset) and loader.dataset is not stream:
        # Ranks that split a model may be one reader. Any other stream shows Accelerate's count.
        mesh = accelerator._prepare_device_mesh()
        probe = DataLoader(ChainDataset([]))
        shard = prepare_data_loader(probe, dispatch_batches=False, torch_device_mesh=mesh).dataset
        division = Division(stream, shard.process_index, shard.num_processes)
    loader._anyshard_division = division


def division_of(loader: Any) -> tuple[Division, Order]:
    dataset, ranks = loader.dataset, PartialState().num_processes
    noted = getattr(loader, "_anyshard_division", None)
    if isinstance(loader, DataLoaderDispatcher):
        division, order = Division(dataset), order_of(loader, dataset)
        if not (loader.split_batches or loader.submesh_tp):
            order = replace(order, batches=ranks)
        is_divided = ranks > 1
    elif isinstance(dataset, IterableDatasetShard):
        count = dataset.num_processes
        division = Division(dataset.dataset, dataset.process_index, count, dataset.split_batches)
        order = order_of(loader, dataset.dataset)
        is_seeded, is_divided = _gets_seeded(dataset.dataset), True
        order = replace(order, batch_size=order.batch_size * count, is_seeded=is_seeded)
    else:
        division = noted or Division(dataset)
        order = replace(order_of(loader, division.stream), files=division.count)
        is_divided = division.count > 1
        if not is_divided and (node := node_of(dataset)):
            division = Division(dataset, node.rank, node.world_size)
        elif not is_divided and noted is None:
            order = replace(order, unknown=ranks)
    if is_divided and order.nodes > 1:  # twice, so that each rank has a part of another stream
        order = replace(order, nodes=1, unknown=ranks)
    return division, order


def former_order(loader: Any, ranks: int, width: int) -> Order:
    """The order on that many ranks, for a checkpoint that has only the `width` of its batches.

    The other settings are taken to be this job's.
    """
    division, live = division_of(loader)
    order = replace(live, batch_size=width, batches=1, files=1, nodes=1, unknown=1)
    is_node = is_from_datasets(division.stream) and division.stream._distributed is not None
    has_mesh = live.width != loader.position.width
    if ranks > 1 and (is_node or has_mesh or live.unknown > 1):
        return replace(order, unknown=ranks)
    if isinstance(loader, DataLoaderDispatcher):
        count = 1 if loader.split_batches else ranks
        return replace(order, batch_size=width // count, batches=count)
    if live.shards >= ranks and not division.split_batches:
        return replace(order, batch_size=width // ranks, files=ranks)
    return replace(order, is_seeded=ranks > 1 and _gets_seeded(division.stream))


def _gets_seeded(stream: Any) -> bool:
    """Whether an `IterableDatasetShard` around it seeds it. One rank has no such wrapper."""
    generator = getattr(stream, "generator", None)
    return isinstance(generator, torch.Generator) and not hasattr(stream, "set_epoch")
