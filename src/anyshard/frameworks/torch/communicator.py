"""Reaches the other ranks through torch.distributed, apart from the training's collectives."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from anyshard.errors import CheckpointError
from anyshard.format.schema import digest
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.transport import GlooTransport, never_destroy
from anyshard.ranks.communicator import GroupCache
from anyshard.ranks.deadline import StoreThread
from anyshard.ranks.network import require_descriptors, this_host


class _JobStore:
    """This process's one connection to the job's store, besides the training's.

    With a connection of our own, we and the training never queue behind the other's wait.
    """

    def __init__(self) -> None:
        # Holding it keeps a server on this rank alive for a save after `destroy_process_group`.
        self._default = inner = private.default_store()
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        self.host: str | None = getattr(inner, "host", None)
        self.thread = StoreThread()
        self._client: Any = None
        # Only a new team connects again: `clone` tries for minutes if the server has exited.
        self.failure: str | None = None

    @contextmanager
    def client(self) -> Iterator[Any]:
        if self.failure is not None:
            raise ConnectionError(self.failure)
        if self._client is None:
            require_descriptors(2)  # the server's end may be here too
            self._client = self._default.clone()
        try:
            yield self._client
        except Exception as error:
            self._client = None  # a late answer would be taken for that of the next call
            self.failure = str(error)
            raise


class TorchCommunicator:
    """A `Communicator` for some of the job's ranks, over the job's own key-value store."""

    connects_in_background = True

    def __init__(self, store: _JobStore, ranks: Sequence[int], channel: str = "") -> None:
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        self.cache = GroupCache(store.thread)
        name = digest(f"{list(ranks)}{channel}".encode())
        self._store, self._prefix = store, f"anyshard/{name}/"
        self._host: tuple[str, str] | None = None

    def put(self, key: str, value: bytes) -> None:
        with self._store.client() as client:
            client.set(self._prefix + key, value)

    def has(self, key: str) -> bool:
        with self._store.client() as client:
            return bool(client.check([self._prefix + key]))

    def get(self, keys: Sequence[str]) -> list[bytes]:
        with self._store.client() as client:
            return list(client.multi_get([self._prefix + key for key in keys])) if keys else []

    def add(self, key: str, amount: int) -> int:
        with self._store.client() as client:
            return int(client.add(self._prefix + key, amount))

    def delete(self, key: str) -> None:
        with self._store.client() as client:
            client.delete_key(self._prefix + key)

    def host(self) -> tuple[str, str]:
        self._host = self._host or this_host(self._store.host)
        return self._host

    def listen(self, name: str, address: str) -> GlooTransport:
        return GlooTransport(self.rank, address)


# By the default process group, so that all connections close when that is destroyed.
_jobs: WeakKeyDictionary[Any, tuple[_JobStore, dict[Hashable, TorchCommunicator]]] = (
    WeakKeyDictionary()
)


def _leave_to_parent() -> None:
    """A forked child that saves makes connections of its own."""
    for job in _jobs.values():
        never_destroy(job)  # a `FileStore` would count itself out, and its file go too early
    _jobs.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


def communicator_of(group: Any, channel: str = "") -> TorchCommunicator:
    """The communicator of a process group or a mesh. None stands for all ranks.

    The same ranks' calls on different channels never meet, so they need not come in one order.
    """
    if hasattr(group, "mesh"):
        ranks = tuple(group.mesh.flatten().tolist())
    elif isinstance(group, int):  # what `new_group` gives to ranks outside it
        ranks = ()
    else:
        ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
    if dist.get_rank() not in ranks:
        raise CheckpointError(f"rank {dist.get_rank()} is not a member of `group`")
    for other in [ref() for ref in _jobs.keyrefs()]:  # a model may still refer to a destroyed group
        if other is not None and other is not dist.group.WORLD:
            _jobs.pop(other, None)
    store, known = _jobs.setdefault(dist.group.WORLD, (_JobStore(), {}))
    store.failure = None
    return known.setdefault((ranks, channel), TorchCommunicator(store, ranks, channel))
