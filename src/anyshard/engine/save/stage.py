"""A save from end to end: agree on a plan and copy, then write and commit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.folder import INDEX
from anyshard.engine.commit.transaction import Begun, Content, Root
from anyshard.engine.save.census import Census, Structure, take_census
from anyshard.engine.save.gather import Round, needs_transport, schedule
from anyshard.engine.save.plan import SavePlan, make_plan
from anyshard.engine.save.replicas import Replicas
from anyshard.engine.save.reuse import content_hash, take_over
from anyshard.engine.save.snapshot import Snapshot, StagingBuffer
from anyshard.engine.save.write import write_files
from anyshard.engine.shards import LocalShard, SaveRequest
from anyshard.errors import CheckpointError, printable
from anyshard.format.codecs import Compress
from anyshard.format.dtypes import VALUE
from anyshard.format.manifest import Blob, DataFile, Manifest
from anyshard.ranks.team import Team


@dataclass
class Prepared:
    """All that can be reused while the state keeps its structure."""

    per_rank: frozenset[str]
    plan: SavePlan
    snapshot: Snapshot
    # By whether the frozen files are among those written: the rounds, and if any rank sends.
    exchanges: dict[bool, tuple[list[Round], bool]] = field(default_factory=dict)


@dataclass
class Label:
    """What a save is called and remembered by."""

    name: str
    step: int
    metrics: Mapping[str, float | None]
    damaged: Collection[str] = ()
    above: int = 0  # a sequence in another root that this save must exceed


class Written(NamedTuple):
    size: int  # known to rank 0
    sequence: int
    writers: list[int]  # of the manifest's files


class Saver:
    def __init__(
        self, team: Team, budget: int | None = None, compress: Compress | None = None
    ) -> None:
        self.team = team
        self.arena = StagingBuffer()
        self._budget, self._compress = budget, compress
        self._structure: tuple[Structure, object] | None = None
        self._counted: tuple[Census, Replicas] | None = None
        self._prepared: Prepared | None = None

    @property
    def has_plan(self) -> bool:
        return self._prepared is not None

    def capture(self, holdings: SaveRequest) -> Snapshot:
        """Collective, on the training thread."""
        live: dict[str, LocalShard] = {spec.name: local for spec, local in holdings.items}
        for device in {local.device for local in live.values()}:
            device.begin()
        snapshot = self._prepare(self.team, holdings, live, live)
        snapshot.take(live)
        return snapshot

    def rehearse(self, team: Team, holdings: SaveRequest) -> None:
        """Collective, beside training: all that `capture` does without reading a tensor."""
        live = {spec.name: local for spec, local in holdings.items}
        values = {name: local for name, local in live.items() if local.dtype == VALUE}
        self._prepare(team, holdings, live, values)
        self.arena.touch()

    def adopt(self, plan: SavePlan, live: Mapping[str, LocalShard]) -> Snapshot:
        """In place of `capture`, for a process that writes the files of all ranks."""
        self._prepared = Prepared(frozenset(), plan, Snapshot(plan, live, self.arena, self._budget))
        self._prepared.snapshot.take(live)
        return self._prepared.snapshot

    def _prepare(
        self,
        team: Team,
        holdings: SaveRequest,
        live: Mapping[str, LocalShard],
        readable: Mapping[str, LocalShard],
    ) -> Snapshot:
        """The plan is made again only if it has to be."""
        structure = [(spec, local.layout) for spec, local in holdings.items]
        signature = structure, [(local.timing, local.device) for _, local in holdings.items]
        if team.any(signature != self._structure) or self._counted is None:
            self.forget()
            census = take_census(team, structure)
            self._structure, self._counted = signature, (census, Replicas(census, team.rank))
        census, replicas = self._counted
        per_rank = replicas.per_rank(team, readable, complete=readable is live)
        if self._prepared is None or self._prepared.per_rank != per_rank:
            self._prepared = None
            plan = make_plan(census, per_rank, team.rank, team.any(bool(holdings.single_file)))
            snapshot = Snapshot(plan, live, self.arena, self._budget)
            self._prepared = Prepared(per_rank, plan, snapshot)
        return self._prepared.snapshot

    def forget(self) -> None:
        """After a failure, which may have left the ranks with different ideas of the plan."""
        self._structure = self._counted = self._prepared = None

    def persist(
        self,
        root: Root,
        holdings: SaveRequest,
        label: Label,
        doomed: Callable[[list[CheckpointInfo]], Collection[str]],
    ) -> Written:
        """Collective, in the background: make the snapshot a checkpoint."""
        team, prepared = self.team, self._prepared
        assert prepared is not None
        plan, snapshot = prepared.plan, prepared.snapshot
        self._finish_copying(snapshot, holdings)
        root.probe()
        model_files = [file for file in plan.files if file.weights]
        described = holdings.requires <= {w.spec.key for file in model_files for w in file.weights}
        mine = {**(holdings.model_extras if described else {}), **holdings.extras}
        extras = team.all_gather_unique(mine, mine.__getitem__, bytes, to=set(root.leaders))
        single, lossy, created = team.all_reduce(
            (holdings.single_file, holdings.lossy),
            tuple[str | None, list[str]],
            _common_facts,
            tuple[str | None, list[str], str],
        )
        frozen = [file for file in plan.files if file.frozen]
        content = content_hash(team, frozen, snapshot) if frozen else None
        size = sequence = 0

        def write(begun: Begun) -> list[DataFile]:
            nonlocal sequence
            sequence = max(begun.sequence, label.above + 1)
            try:
                kept = take_over(root, begun, frozen, content) if content else None
                files = [file for file in plan.files if kept is None or not file.frozen]
                if (key := kept is None) not in prepared.exchanges:
                    prepared.exchanges[key] = schedule(files, team.rank), needs_transport(files)
                rounds, sending = prepared.exchanges[key]
                if sending:
                    team.transport()
                written = write_files(
                    team, begun, files, rounds, snapshot, self._compress, holdings.format_tag
                )
                return [*written, *(kept or ())]
            finally:
                snapshot.let_go()

        def describe(begun: Begun, written: list[DataFile]) -> Content:
            nonlocal size
            records = {record.path: record for record in written}
            contents = dict(extras)
            if model_files and single is None:
                contents[INDEX] = _index(plan, begun.token)
            known = {save.token for save in begun.older}
            damaged = {*label.damaged, *(t for save in begun.older for t in save.damaged)}
            manifest = Manifest(
                step=label.step,
                sequence=sequence,
                token=begun.token,
                created=created,
                world_size=plan.world_size,
                metrics=dict(label.metrics),
                layout=holdings.layout,
                weights=holdings.weights if model_files else None,
                lossy=lossy,
                frozen=content,
                damaged=sorted({*label.damaged, *damaged & known}),
                files=[records[file.path(begun.token)] for file in plan.files],
                extras={path: Blob.of(data) for path, data in contents.items()},
                copies={single: plan.world_size} if single and model_files else {},
                cuts=plan.cuts,
                rank_sets=plan.rank_sets,
                tensors=plan.tensors,
            )
            size = manifest.nbytes
            return Content(manifest, contents)

        names = [*extras, *([single or INDEX] if model_files else [])]
        root.commit(label.name, names, write, describe, doomed=doomed)
        return Written(size, sequence, [file.writer for file in plan.files])

    def _finish_copying(self, snapshot: Snapshot, holdings: SaveRequest) -> None:
        self.team.call(snapshot.take_rest, "copying the state")
        for check in holdings.checks:
            if (name := check()) is not None:
                raise CheckpointError(
                    f"{printable(name)} changed before it was copied, so nothing was saved. With "
                    "overlap=True only the optimizer's step may change it; use overlap=False"
                )
        snapshot.copied.set()


def _common_facts(facts: list[tuple[str | None, list[str]]]) -> tuple[str | None, list[str], str]:
    single = next((name for name, _ in facts if name), None)
    lossy = sorted({choice for _, choices in facts for choice in choices})
    return single, lossy, datetime.now(UTC).isoformat(timespec="seconds")


def _index(plan: SavePlan, token: str) -> bytes:
    """The index that `transformers` reads."""
    weights = [(weight, file) for file in plan.files for weight in file.weights]
    index = {
        "metadata": {"total_size": sum(weight.nbytes for weight, _ in weights)},
        "weight_map": dict(sorted((w.spec.key, file.path(token)) for w, file in weights)),
    }
    return msgspec.json.format(msgspec.json.encode(index)) + b"\n"
