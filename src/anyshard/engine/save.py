"""A save from end to end: agree on a plan and copy, then write and commit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from threading import Event
from typing import NamedTuple

import msgspec

from anyshard.engine.catalog import Save
from anyshard.engine.census import Census, Structure, take_census
from anyshard.engine.commit import Begun, Content, Root
from anyshard.engine.exchange import Round, needs_transport, schedule
from anyshard.engine.folder import INDEX
from anyshard.engine.held import Holdings, Local
from anyshard.engine.plan import Plan, make_plan
from anyshard.engine.replicas import Replicas
from anyshard.engine.snapshot import Arena, Snapshot
from anyshard.engine.team import Team
from anyshard.engine.write import write_files
from anyshard.errors import CheckpointError, printable
from anyshard.format.manifest import Blob, DataFile, Manifest


class Gates(NamedTuple):
    """When a save in flight no longer needs the live state. Both open even if it fails."""

    copied: Event  # for tensors with the timing LATER
    drained: Event  # for those with STREAM


@dataclass
class Prepared:
    """All that can be reused while the state keeps its structure."""

    per_rank: frozenset[str]
    plan: Plan
    snapshot: Snapshot
    rounds: list[Round] | None = None


@dataclass
class Label:
    """What a save is called and remembered by."""

    name: str
    step: int
    metrics: Mapping[str, float | None]
    damaged: Collection[str] = ()


class Saver:
    def __init__(self, team: Team, budget: int | None = None) -> None:
        self.team = team
        self.arena = Arena()
        self._budget = budget
        self._structure: tuple[Structure, object] | None = None
        self._counted: tuple[Census, Replicas] | None = None
        self._prepared: Prepared | None = None

    def capture(self, holdings: Holdings) -> Snapshot:
        """Collective, on the training thread. The plan is made again only if it has to be."""
        team, items = self.team, holdings.items
        live: dict[str, Local] = {spec.name: local for spec, local in items}
        for device in {local.device for local in live.values()}:
            device.begin()
        structure = [(spec, local.layout) for spec, local in items]
        signature = structure, [(local.timing, local.device) for _, local in items]
        if team.any(signature != self._structure) or self._counted is None:
            self._structure = self._counted = self._prepared = None
            census = take_census(team, structure)
            self._structure, self._counted = signature, (census, Replicas(census, team.rank))
        census, replicas = self._counted
        per_rank = replicas.per_rank(team, live)
        if self._prepared is None or self._prepared.per_rank != per_rank:
            self._prepared = None
            plan = make_plan(census, per_rank, team.rank, team.any(bool(holdings.single_file)))
            snapshot = Snapshot(plan, live, self.arena, self._budget)
            self._prepared = Prepared(per_rank, plan, snapshot)
        self._prepared.snapshot.take(live)
        return self._prepared.snapshot

    def forget(self) -> None:
        """After a failure, which may have left the ranks with different ideas of the plan."""
        self._structure = self._counted = self._prepared = None

    def persist(
        self,
        root: Root,
        holdings: Holdings,
        label: Label,
        doomed: Callable[[list[Save]], Collection[str]],
    ) -> int:
        """Collective, in the background: make the snapshot a checkpoint. Rank 0 learns its size."""
        team, prepared = self.team, self._prepared
        assert prepared is not None
        plan, snapshot = prepared.plan, prepared.snapshot
        team.call(snapshot.take_rest, "copying the state")
        for check in holdings.checks:
            if (name := check()) is not None:
                raise CheckpointError(
                    f"{printable(name)} changed before it was copied, so nothing was saved. With "
                    "overlap=True only the optimizer's step may change it; use overlap=False"
                )
        snapshot.copied.set()
        if prepared.rounds is None:
            prepared.rounds = schedule(plan.files, team.rank)
        rounds = prepared.rounds
        if needs_transport(plan.files):
            team.transport()
        model_files = [file for file in plan.files if file.weights]
        described = holdings.requires <= {w.spec.key for file in model_files for w in file.weights}
        mine = {**(holdings.model_extras if described else {}), **holdings.extras}
        root.probe()
        extras = team.pool(mine, mine.__getitem__, bytes, to=set(root.keepers))
        single = team.decide(holdings.single_file, str | None, _first, str | None)
        created = team.decide(None, None, lambda _: _now(), str)
        size = 0

        def write(begun: Begun) -> list[DataFile]:
            try:
                return write_files(team, begun.folder, begun.token, plan.files, rounds, snapshot)
            finally:
                snapshot.let_go()

        def describe(begun: Begun, written: list[DataFile]) -> Content:
            nonlocal size
            records = {record.path: record for record in written}
            contents = dict(extras)
            copies: dict[str, str] = {}
            if model_files and single is None:
                contents[INDEX] = _index(plan, begun.token)
            elif single is not None and root.keepers[model_files[0].writer] == team.rank:
                copies[single] = model_files[0].path(begun.token)
            known = {save.token for save in begun.older}
            damaged = {*label.damaged, *(t for save in begun.older for t in save.damaged)}
            manifest = Manifest(
                step=label.step,
                sequence=begun.sequence,
                token=begun.token,
                created=created,
                world_size=team.size,
                metrics=dict(label.metrics),
                layout=holdings.layout,
                weights=holdings.weights if model_files else None,
                lossy=holdings.lossy,
                damaged=sorted(damaged & known),
                files=[records[file.path(begun.token)] for file in plan.files],
                extras={path: Blob.of(data) for path, data in contents.items()},
                copies={single: team.size} if single and model_files else {},
                cuts=plan.cuts,
                rank_sets=plan.rank_sets,
                tensors=plan.tensors,
            )
            size = manifest.nbytes
            return Content(manifest, {**contents, **copies})

        names = [*extras, *([single or INDEX] if model_files else [])]
        root.commit(label.name, names, write, describe, doomed=doomed)
        return size


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _first(values: list[str | None]) -> str | None:
    return next(filter(None, values), None)


def _index(plan: Plan, token: str) -> bytes:
    """The index that `transformers` reads."""
    weights = [(weight, file) for file in plan.files for weight in file.weights]
    index = {
        "metadata": {"total_size": sum(weight.nbytes for weight, _ in weights)},
        "weight_map": dict(sorted((w.spec.key, file.path(token)) for w, file in weights)),
    }
    return msgspec.json.format(msgspec.json.encode(index)) + b"\n"
