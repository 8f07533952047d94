"""Reaches the other ranks through torch.distributed, apart from the training's collectives."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from anyshard.errors import CheckpointError
from anyshard.format.dtypes import Array
from anyshard.format.schema import digest
from anyshard.frameworks.torch import private
from anyshard.ranks.communicator import Transfer

_NEVER = timedelta(days=7)  # the watchdog keeps the time: it knows if others make progress


class GlooTransport:
    """A `Transport` over a gloo group of our own, whatever back end the training uses."""

    def __init__(self, store: PrefixStore, rank: int, size: int, timeout: float) -> None:
        # Built directly: `new_group` needs every rank of the job, and dies with the default group.
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        self._peers = [peer for peer in range(size) if peer != rank]

    def send(self, peer: int, data: Array) -> Transfer:
        return partial(self._group.send([torch.from_numpy(data)], peer, 0).wait, _NEVER)

    def receive(self, peer: int, into: Array) -> Transfer:
        return partial(self._group.recv([torch.from_numpy(into)], peer, 0).wait, _NEVER)

    def abort(self) -> None:
        # Gloo has no abort, but one timeout closes every connection of the group.
        for peer in self._peers:
            with suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


class TorchCommunicator:
    """A `Communicator` for a process group or a mesh, over the job's own key-value store."""

    def __init__(self, group: Any) -> None:
        if hasattr(group, "mesh"):
            ranks = group.mesh.flatten().tolist()
        elif isinstance(group, int):  # what `new_group` gives to ranks outside it
            ranks = []
        else:
            ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        if dist.get_rank() not in ranks:
            raise CheckpointError(f"rank {dist.get_rank()} is not a member of `group`")
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        # Holding it keeps a server on this rank alive after `destroy_process_group`.
        self._default = private.default_store()
        prefix = f"anyshard/{digest(repr(ranks).encode())}"
        # Our own connection, so that we and the training never queue behind the other's wait.
        own = self._default.clone() if self.size > 1 else self._default
        self._store: Any = PrefixStore(prefix, own)

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def get(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._store.multi_get(list(keys))) if keys else []

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def connect(self, name: str, timeout: float) -> GlooTransport:
        store = PrefixStore(f"{name}/gloo", self._store)
        return GlooTransport(store, self.rank, self.size, timeout)
