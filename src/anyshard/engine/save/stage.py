"""Staging: the ranks agree on a plan, and each copies its share of the state into a snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from anyshard.engine.save.census import Census, take_census
from anyshard.engine.save.gather import GatherPlan
from anyshard.engine.save.plan import PlannedFile, SavePlan, make_plan
from anyshard.engine.save.replicas import ReplicaCheck, abstain
from anyshard.engine.save.snapshot import Snapshot, StagingBuffer
from anyshard.engine.shards import HOST, LocalShard, LocalShards, SaveRequest, StagingEvents, Timing
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.format.manifest import DataFile
from anyshard.ranks.team import Team

Copies = dict[str, Array]  # whole local tensors in host memory, by entry name
_ASIDE_BYTES = 16 << 20  # the most that `copy_aside` takes beside the snapshot


@dataclass
class FrozenHistory:
    """What one save tells the next about the files of frozen weights."""

    files: dict[str, DataFile] = field(default_factory=dict)  # this rank's last, by path
    versions: dict[str, str] = field(default_factory=dict)  # on a leader, of the last save's files
    pause: int = 0  # for this many saves they are written, because linking has failed


@dataclass
class Staged:
    """A plan and its snapshot. Later saves reuse both while the state keeps its structure."""

    per_rank: frozenset[str]
    plan: SavePlan
    snapshot: Snapshot
    history: FrozenHistory
    gathers: dict[bool, GatherPlan] = field(default_factory=dict)  # by `skip_frozen`

    def files(self, skip_frozen: bool) -> list[PlannedFile]:
        return [file for file in self.plan.files if not (skip_frozen and file.frozen)]

    def gather_plan(self, team: Team, skip_frozen: bool = False) -> GatherPlan:
        if skip_frozen not in self.gathers:
            self.gathers[skip_frozen] = GatherPlan(self.files(skip_frozen), team.rank, team.size)
        return self.gathers[skip_frozen]


class _Known(NamedTuple):
    """What holds for as long as every rank's request keeps its `signature`."""

    signature: object
    census: Census
    replicas: ReplicaCheck
    single_file: bool


class Stager:
    """Stages one save after another, and keeps the plan and the staging buffer between them."""

    def __init__(self, budget: int | None) -> None:
        """`budget` is the most bytes that a snapshot may take. The rest is read when written."""
        self.staged: Staged | None = None
        self._buffer, self.budget = StagingBuffer(), budget
        self._history = FrozenHistory()
        self._known: _Known | None = None

    def stage(
        self, team: Team, request: SaveRequest, events: StagingEvents | None = None
    ) -> Staged:
        """Collective, on the training thread. Copies the tensors with the timing NOW."""
        begin_copies(request)
        return self.stage_from(team, request, {}, events or StagingEvents.new())

    def stage_from(
        self, team: Team, request: SaveRequest, copies: Copies, events: StagingEvents
    ) -> Staged:
        """Collective: the same on any thread, after `begin_copies` on the training thread.

        `copies` take the place of those shards' data. Any other shard with the timing NOW must
        not change before this returns.
        """
        shards = request.shards_by_name()
        for name, data in copies.items():
            shards[name] = LocalShard(data, shards[name].dtype, shards[name].layout)
        staged = self._update_plan(team, request, shards, readable=shards)
        staged.snapshot.take(shards, events)
        return staged

    def rehearse(self, team: Team, request: SaveRequest) -> None:
        """Collective, beside training: all that `stage` does without reading a tensor."""
        shards = request.shards_by_name()
        values = {name: local for name, local in shards.items() if local.dtype == VALUE}
        self._update_plan(team, request, shards, readable=values)
        self._buffer.touch()

    @property
    def differed(self) -> set[str]:
        """The entries whose replicas have differed, at any save of the present structure."""
        return set() if self._known is None else self._known.replicas.differed

    def forget(self) -> None:
        """Drop the plan after a failure, which may have left the ranks with different ones."""
        self._known = self.staged = None

    def free_buffer(self) -> None:
        """Drop the plan and the buffer. A save in flight keeps its own until it ends."""
        self.forget()
        self._buffer = StagingBuffer()

    def _update_plan(
        self, team: Team, request: SaveRequest, shards: LocalShards, readable: LocalShards
    ) -> Staged:
        """Collective: take the census and make the plan, each only if the last no longer holds.

        Replicas are compared for the `readable` shards alone. If nothing has changed since the last
        save, this takes one round.
        """
        items = [(spec, local.layout, local.timing, local.device) for spec, local in request.items]
        signature = items, request.single_file, request.max_file_bytes, request.twins
        known, per_rank, complete = self._known, None, readable is shards
        if known is not None and known.signature == signature:
            per_rank = known.replicas.find_per_rank(team, readable, complete)
        else:
            abstain(team)
        if known is None or per_rank is None:
            self.forget()
            census = take_census(team, [(spec, local.layout) for spec, local in request.items])
            single_file = team.any(bool(request.single_file))
            replicas = ReplicaCheck(census, team.rank, request.replicas_may_differ)
            known = _Known(signature, census, replicas, single_file)
            self._known, per_rank = known, known.replicas.find_per_rank(team, readable, complete)
            assert per_rank is not None
        if self.staged is None or self.staged.per_rank != per_rank:
            self.staged = None
            census, single_file = known.census, known.single_file
            file_bytes, copies = request.max_file_bytes, request.rank_copies
            plan = make_plan(census, per_rank, team.rank, single_file, file_bytes, copies)
            snapshot = Snapshot(plan, shards, self._buffer, self.budget, request.twins)
            self.staged = Staged(per_rank, plan, snapshot, self._history)
        return self.staged


def begin_copies(request: SaveRequest) -> None:
    """On the training thread: order all copies of the request's tensors after its work so far."""
    shards = request.shards_by_name().values() if request.rank_copies else _shards(request)
    for device in set(map(attrgetter("device"), shards)):
        device.begin()


def _shards(request: SaveRequest) -> Iterable[LocalShard]:
    return map(attrgetter("local"), request.items)


def copy_aside(request: SaveRequest) -> Copies | None:
    """Copy this rank's tensors with the timing NOW. None if they are too large for that.

    A snapshot has only this rank's share of them, which is not known until the ranks have met.
    """
    now, copies, devices = Timing.NOW, {}, set()
    wanted = [
        (spec.name, local)
        for spec, local in request.items
        if local.timing is now and local.dtype != VALUE and spec.alias is None
    ]
    sizes = [prod(local.layout.local_shape) * DTYPES[local.dtype].size for _, local in wanted]
    if sum(sizes) > _ASIDE_BYTES:
        return None
    for name, local in wanted:
        if local.device is HOST and isinstance(local.data, np.ndarray):
            copies[name] = local.data.copy()
            continue
        copies[name] = np.empty(local.layout.local_shape, DTYPES[local.dtype].raw)
        for box in local.layout.boxes:
            local.device.download(local.view(box), local.layout.view(copies[name], box))
        devices.add(local.device)
    for device in devices:
        device.wait()
    return copies
