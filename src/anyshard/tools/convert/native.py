"""`--to anyshard`: a save, by the one engine, of tensors that stream from the source."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.transaction import Root
from anyshard.engine.device import Device
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.scan import WINDOW, Copy
from anyshard.engine.save.census import describe, tally
from anyshard.engine.save.plan import PlannedShard, SavePlan, make_plan
from anyshard.engine.save.stage import Label, Saver
from anyshard.engine.shards import EntrySpec, Kind, LocalShard, SaveRequest, Timing, WriteItem
from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import VALUE, Array, widens
from anyshard.format.manifest import ManifestEntry
from anyshard.layout import Box, BoxIndex, Layout, Shape
from anyshard.layout.box import Index
from anyshard.ranks.team import Team
from anyshard.tools.convert.job import Job, Output
from anyshard.tools.convert.weights import model_of

_KINDS: Mapping[str, Kind] = {"parameter": "parameter", "buffer": "buffer", "state": "state"}


@dataclass(frozen=True, slots=True)
class _View:
    """A box of an output, standing where the engine expects a live tensor."""

    output: Output
    box: Box

    @property
    def shape(self) -> Shape:
        return self.box.shape

    def __getitem__(self, index: Index) -> "_View":
        spans = [span for span in index if isinstance(span, slice)]
        inner = Box(tuple(s.start for s in spans), tuple(s.stop - s.start for s in spans))
        return _View(self.output, inner.shift(self.box.offset))


class _SourceDevice(Device):
    """Each writing thread goes through a tensor in order, so it keeps the window it is in."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread = threading.local()
        self.failure: CheckpointError | None = None

    def download(self, view: Any, into: Array) -> None:
        mine = self._thread
        if getattr(mine, "output", None) is not view.output:
            windows = BoxIndex(list(Box.whole(view.output.shape).chunks(WINDOW)))
            mine.output, mine.windows, mine.number = view.output, windows, None
        for number, common in mine.windows.meeting(view.box):
            window = mine.windows.boxes[number]
            if mine.number != number:
                mine.data = None
                try:
                    mine.data, mine.number = self._job.read(view.output, window), number
                except CheckpointError as error:
                    self.failure = self.failure or error
                    raise
            into[common.within(view.box).slices()] = mine.data[common.within(window).slices()]


class _Save:
    """The source as holdings and a plan. One process writes the files of all its ranks."""

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, _SourceDevice(job)
        self.keys, _, assets, single = model_of(job)
        self.live: dict[str, LocalShard] = {}
        self.own: dict[str, list[Copy]] = {}
        self.outputs: list[Output] = []
        source = job.source
        self.holdings = SaveRequest(
            extras=assets,
            weights=job.weights,
            single_file=single if self.keys else None,
            layout=source.layout or f"converted from {source.format}",
            lossy=list(source.lossy),
        )
        for name in source.entries:
            if name not in job.scanner.refused:
                self._hold(name)

    def _local(self, name: str, copy: Copy) -> LocalShard:
        if copy.dtype == VALUE:
            return LocalShard.of_value(self.job.scanner.encoded(copy))
        output = self.job.output(name, copy.rank)
        self.outputs.append(output)
        if not widens(copy.dtype, output.dtype):
            if (choice := f"weights cast to {output.dtype}") not in self.holdings.lossy:
                self.holdings.lossy.append(choice)
        view = _View(output, Box.whole(output.shape))
        return LocalShard(
            view, output.dtype, Layout.whole(output.shape), self.device, Timing.STREAM
        )

    def _hold(self, name: str) -> None:
        entry, key = self.job.source.entries[name], self.keys.get(name)
        spec = EntrySpec(name, entry.dtype, _KINDS[entry.role], entry.origin, key)
        if entry.alias is not None and key is None:
            nothing = LocalShard(None, entry.dtype, Layout.whole(entry.shape))
            self.holdings.items.append(WriteItem(spec._replace(alias=entry.alias), nothing))
            return
        copies = self.job.scanner.copies(name)
        if copies[0].rank is not None:
            self.own[name] = copies
            self.live.update((_private(name, copy), self._local(name, copy)) for copy in copies)
            if key is None:
                # The manifest describes the lowest rank's copy, and ties may refer to it.
                local = self.live[_private(name, copies[0])]
                self.holdings.items.append(WriteItem(spec._replace(dtype=local.dtype), local))
                return
        local = self.live[name] = self._local(name, copies[0])
        self.holdings.items.append(WriteItem(spec._replace(dtype=local.dtype), local))

    def plan(self) -> SavePlan:
        job, source = self.job, self.job.source
        outline, sheets = describe([(spec, local.layout) for spec, local in self.holdings.items])
        # Loading tells by the number of ranks whether generators and loaders can go on.
        ranks = source.world_size if self.own or isinstance(source, NativeSource) else 1
        census = tally([outline], sheets)._replace(world_size=ranks)
        single = self.holdings.single_file is not None
        plan = make_plan(census, self.own.keys(), 0, single, job.max_shard_size)
        plan.files[0].pieces = [p for p in plan.files[0].pieces if p.name not in self.own]
        sets: dict[tuple[int, ...], int] = {}
        for name, copies in self.own.items():
            for copy in copies:
                private = _private(name, copy)
                piece = PlannedShard(name, private, self.live[private].dtype, None)
                plan.files[copy.rank or 0].pieces.append(piece)
            number = sets.setdefault(tuple(copy.rank or 0 for copy in copies), len(sets))
            tensor: ManifestEntry = plan.tensors[name]
            plan.tensors[name] = msgspec.structs.replace(tensor, ranks=number)
        plan.rank_sets = [list(holders) for holders in sets]
        for file in plan.files:
            file.writer = 0
        return plan


def _private(name: str, copy: Copy) -> str:
    """A rank's own copy goes by a name that no entry can have, while it is being written."""
    return f"/{copy.rank}/{name}"


def write(job: Job) -> None:
    source, save = job.source, _Save(job)
    plan = save.plan()
    job.expect(save.outputs)
    job.note_positional()
    job.note_refused()
    step = step_of(job.name)
    if step is not None and source.step not in (0, step):
        job.note(f"step {source.step} becomes step {step}, as {printable(job.name)} says")
    metrics = source.manifest.metrics if isinstance(source, NativeSource) else {}
    label = Label(job.name, source.step if step is None else step, metrics)
    saver = Saver(Team(), budget=0)
    root = Root(saver.team, Catalog(job.folder, None if job.name else [""]))
    snapshot = saver.adopt(plan, save.live)
    try:
        with saver.team.together("convert"):
            saver.persist(root, save.holdings, label, lambda _: ())
    except CheckpointError as error:
        raise save.device.failure or error from None
    finally:
        snapshot.let_go()
