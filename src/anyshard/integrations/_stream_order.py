"""The order in which a job gets a stream's samples, and how another job continues in it.

A stream has no indices. Which samples a job has seen depends on how it was divided among ranks and
workers. So a job that divides it in another way reads it as the first did, drops what was served,
and cuts the rest into its own batches.
"""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from anyshard.errors import log
from anyshard.integrations._generators import States, assign, restoring
from anyshard.integrations._position import host_generators

Turn = list[list[Any]]  # a batch of each share, which is empty if that share has ended


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that decides which samples of a stream are in which step.

    The stream is divided into *shares*, each of which one loader reads.

    Attributes:
        batch_size: The samples in a batch of one share.
        workers: The processes that take turns in reading one share. Even 0 and 1 differ, since
            `datasets` shuffles with another seed in a worker.
        drop_last: Whether each of those drops a last batch that is short.
        batches: How many batches of each share make one batch for every rank.
        files: The number of shares that Accelerate made with `shard`.
        nodes: The number of shares that `split_dataset_by_node` made, with its `strategy`.
        unknown: The number of ranks, if they divide the stream in a way that cannot be rebuilt.
        shards: The `num_shards` of a whole `datasets` stream. 0 for any other stream.
        is_seeded: Whether Accelerate seeds the stream's `generator` with the epoch.
    """

    batch_size: int
    workers: int
    drop_last: bool
    batches: int = 1
    files: int = 1
    nodes: int = 1
    strategy: str = "auto"
    unknown: int = 1
    shards: int = 0
    is_seeded: bool = False

    @property
    def width(self) -> int:
        return self.batch_size * self.batches * self.files * self.nodes

    def has_same_batches(self, other: "Order") -> bool:
        """Whether both cut a stream into batches in the same way, whatever its number of shards."""
        return replace(self, shards=other.shards) == other

    def has_same_shares(self, other: "Order") -> bool:
        """Whether both read the same shares straight through, so that a count of samples moves."""
        sized = replace(self, batch_size=other.batch_size, batches=other.batches)
        return self.workers <= 1 and replace(sized, drop_last=other.drop_last) == other


def is_from_datasets(stream: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(stream).__mro__)


def node_of(stream: Any) -> Any:
    """The `rank`, `world_size` and `strategy` that `split_dataset_by_node` was given, or None."""
    node = stream._distributed if is_from_datasets(stream) else None
    return node if node is not None and node.world_size > 1 else None


def order_of(loader: Any, stream: Any) -> Order:
    """The order of a loader that reads `stream` with no further division."""
    order = Order(
        batch_size=loader.batch_size or 1,
        workers=loader.num_workers,
        drop_last=loader.drop_last,
        shards=whole(stream).num_shards if is_from_datasets(stream) else 0,
    )
    if node := node_of(stream):
        return replace(order, nodes=node.world_size, strategy=getattr(node, "strategy", "auto"))
    return order


def has_shuffle_buffer(stream: Any) -> bool:
    """The state of a `datasets` stream leaves out the samples that wait in such a buffer."""
    return bool(_stages(stream, "BufferShuffledExamplesIterable"))


def skipped_by(stream: Any) -> int:
    """The samples that the program's own calls of `skip` take off a `datasets` stream."""
    return sum(stage.n for stage in _stages(stream, "SkipExamplesIterable"))


def has_loaded_state(stream: Any) -> bool:
    """Whether the program has called `load_state_dict` on a `datasets` stream."""
    return bool(stream._starting_state_dict)


def _stages(stream: Any, kind: str) -> list[Any]:
    stages = [stream._ex_iterable] if is_from_datasets(stream) else []
    for stage in stages:  # which grows
        inner = getattr(stage, "ex_iterable", None)
        stages += getattr(stage, "ex_iterables", []) if inner is None else [inner]
    return [stage for stage in stages if type(stage).__name__ == kind]


def whole(stream: Any) -> Any:
    """A copy of a `datasets` stream that `split_dataset_by_node` has not divided."""
    from datasets.distributed import split_dataset_by_node  # type: ignore[import-untyped]

    copy = split_dataset_by_node(stream, 0, 1)
    copy._distributed = None
    return copy


def _share(stream: Any, order: Order, index: int, epoch: int) -> Any:
    from datasets.distributed import split_dataset_by_node

    share = whole(stream)
    if order.files > 1:
        share = share.shard(num_shards=order.files, index=index)
    if order.nodes > 1:
        options = {} if order.strategy == "auto" else {"strategy": order.strategy}
        share = split_dataset_by_node(share, index, order.nodes, **options)
    share.set_epoch(epoch)
    return share


@dataclass(kw_only=True)
class Remainder:
    """What is left of an epoch that began in another order than this job's.

    Attributes:
        order: The order in which the epoch began.
        skipped: The batches of each share that were served in that order.
        served: The samples that have been served since.
        start: The generators' states at the start of the epoch, from which a stream may shuffle.
        is_even: Whether all batches read so far were full, so that all shares are equally far.
    """

    order: Order
    skipped: int
    served: int = 0
    start: States
    is_even: bool = True

    def samples(self, loader: Any, stream: Any, epoch: int, more: int) -> Iterator["_Sample"]:
        """All ranks' samples, without the first `more`. `loader` has the workers' settings."""
        generators = host_generators()
        with restoring(generators):
            assign(generators, self.start)
            unserved = self._unserved(self._turns(loader, stream, epoch))
            samples = islice(unserved, self.served + more, None)
            first = list(islice(samples, 1))
        yield from first
        yield from samples

    def _turns(self, loader: Any, stream: Any, epoch: int) -> Iterable[Turn]:
        order = self.order
        options: dict[str, Any] = {"generator": loader.generator}
        if order.workers:
            options |= {"num_workers": order.workers, "worker_init_fn": loader.worker_init_fn}
            options |= {"multiprocessing_context": loader.multiprocessing_context}
        if order.is_seeded:
            stream.generator.manual_seed(epoch)
        if not order.shards:  # not wrapped, since a `worker_init_fn` may set its attributes
            size, drop = order.batch_size, order.drop_last
            return DataLoader(stream, size, drop_last=drop, collate_fn=_one_share, **options)
        shares = [_share(stream, order, i, epoch) for i in range(order.files * order.nodes)]
        return DataLoader(_Turns(shares, order), None, collate_fn=list, **options)

    def _unserved(self, turns: Iterable[Turn]) -> Iterator["_Sample"]:
        to_skip = [self.skipped] * (self.order.files * self.order.nodes)
        for turn in turns:
            self.is_even &= all(len(batch) == self.order.batch_size for batch in turn)
            for share, batch in enumerate(turn):
                if batch and to_skip[share]:
                    to_skip[share] -= 1
                else:
                    yield from batch


class _Sample:
    """A sample that leaves a worker as bytes. Most are other ranks', and are never unpickled."""

    def __init__(self, value: Any) -> None:
        self._is_pickled = get_worker_info() is not None
        self._value = pickle.dumps(value) if self._is_pickled else value

    def get(self) -> Any:
        return pickle.loads(self._value) if self._is_pickled else self._value


def _one_share(batch: list[Any]) -> Turn:
    return [list(map(_Sample, batch))]


class _Turns(IterableDataset[Turn]):
    """Reads all shares side by side. In a worker, each share gives that worker's part of it."""

    def __init__(self, shares: list[Any], order: Order) -> None:
        self._shares, self._order = shares, order

    def __iter__(self) -> Iterator[Turn]:
        size, drop_last = self._order.batch_size, self._order.drop_last
        batches = [_chunks(map(_Sample, share), size, drop_last) for share in self._shares]
        return map(list, zip_longest(*batches, fillvalue=[]))


def _chunks(samples: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    while chunk := list(islice(samples, size)):
        if len(chunk) == size or not drop_last:
            yield chunk


def batches_for(loader: Any, samples: Iterator[_Sample], index: int, count: int) -> Iterator[Any]:
    """The batches of reader `index` of `count`, as `loader` would make them. All get as many."""
    for chunk in _chunks(samples, (loader.batch_size or 1) * count, loader.drop_last):
        if lacking := -len(chunk) % count:
            log.warning("%d samples are repeated to fill the epoch's last batches", lacking)
            chunk += (chunk * count)[:lacking]
        size = len(chunk) // count
        mine = [sample.get() for sample in chunk[index * size : (index + 1) * size]]
        yield loader.collate_fn(mine[0] if loader.batch_size is None else mine)
