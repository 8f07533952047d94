"""Checks that tensors saved apart are equal before they are loaded into one."""

import threading
from collections.abc import Sequence

import numpy as np

from anyshard.engine.read.plan import ReadRequest, ReadTarget, plan_load
from anyshard.engine.read.source import Source
from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, some
from anyshard.format.dtypes import Array
from anyshard.layout import Box
from anyshard.ranks.team import Team

Tie = tuple[LocalShard, Sequence[ReadRequest]]  # a live tensor, and the entries that would fill it

_ODD = np.uint64(0x9E3779B97F4A7C15)


class _Fingerprint:
    """A hash of elements and their positions that does not depend on how they arrive."""

    def __init__(self) -> None:
        self.value = 0
        self._lock = threading.Lock()

    def put(self, box: Box, data: Array) -> None:
        position = np.zeros(1, np.uint64)
        for start, length in zip(*box, strict=True):
            along = np.arange(start + 1, start + length + 1, dtype=np.uint64)
            position = (position[:, None] * _ODD + along).reshape(-1)
        flat = np.ascontiguousarray(data).reshape(-1)
        bits = flat.view(np.uint64).reshape(-1, 2) if flat.itemsize == 16 else flat[:, None]
        mixed = position
        for column in bits.T:
            mixed = (mixed * _ODD + column) * _ODD
            mixed ^= mixed >> np.uint64(29)
        total = int((mixed * _ODD).sum())
        with self._lock:
            self.value = (self.value + total) % (1 << 64)


def check_ties(team: Team, source: Source, ties: Sequence[Tie]) -> None:
    """Collective: read the entries of each tie without keeping them, and raise if they differ."""
    hashes = [[_Fingerprint() for _ in requests] for _, requests in ties]
    reads = []
    for (local, requests), fingerprints in zip(ties, hashes, strict=True):
        for request, fingerprint in zip(requests, fingerprints, strict=True):
            targets = [ReadTarget(box, local.dtype, fingerprint.put) for box in local.layout.boxes]
            reads.append(request._replace(targets=targets))
    plan_load(team, source, reads).run(team)
    for (_, requests), fingerprints in zip(ties, hashes, strict=True):
        if len({fingerprint.value for fingerprint in fingerprints}) > 1:
            names = some(request.name for request in requests)
            raise StateMismatchError(
                f"{names} are tied here but differ in the checkpoint. "
                "Give each memory of its own, or drop one with `rename`. Nothing was loaded"
            )
