"""`--to anyshard`: a save, by the one engine, of tensors that stream from the source."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.root import Root
from anyshard.engine.read.removal import require_unchanged
from anyshard.engine.read.scan import WINDOW, Copy
from anyshard.engine.read.source import Source
from anyshard.engine.shards import (
    Device,
    EntrySpec,
    LocalShard,
    RankCopies,
    SaveRequest,
    Timing,
    WriteItem,
)
from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import VALUE, Array, widens
from anyshard.format.foreign import (
    CONFIG,
    DCP_METADATA,
    NOTICE_TO_DCP,
    NOTICES_TO_TRAINER,
    STEP_FOLDER,
    TRAINER_STATE,
)
from anyshard.format.names import EXTRA, escape
from anyshard.format.records import METADATA
from anyshard.interop.writing.job import Job, Output
from anyshard.interop.writing.model import model_of
from anyshard.layout import Box, BoxIndex, Layout, Shape
from anyshard.layout.box import Index
from anyshard.ranks.team import Team
from anyshard.run.saver import Saver, SaveTarget
from anyshard.state.optimizer_dicts import NESTED


@dataclass(frozen=True, slots=True)
class _OutputView:
    """A box of an output, standing where the engine expects a live tensor."""

    output: Output
    box: Box
    in_order: bool = True  # whether the engine will go through the output in row-major order

    @property
    def shape(self) -> Shape:
        return self.box.shape

    def __getitem__(self, index: Index) -> "_OutputView":
        spans = [span for span in index if isinstance(span, slice)]
        inner = Box(tuple(s.start for s in spans), tuple(s.stop - s.start for s in spans))
        return _OutputView(self.output, inner.shift(self.box.offset), self.in_order)


class _SourceDevice(Device):
    """Lets the engine read a source as if it were live memory on a device.

    Each writing thread goes through a tensor in order, so it keeps the window that it is in.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread = threading.local()
        self.failure: CheckpointError | None = None

    def download(self, view: Any, into: Array) -> None:
        try:
            if view.in_order:
                self._download_in_order(view, into)
            else:
                into[...] = self._job.read(view.output, view.box)
        except CheckpointError as error:
            self.failure = self.failure or error
            raise

    def _download_in_order(self, view: _OutputView, into: Array) -> None:
        mine = self._thread
        if getattr(mine, "output", None) is not view.output:
            windows = BoxIndex(list(Box.whole(view.output.shape).chunks(WINDOW)))
            mine.output, mine.windows, mine.number = view.output, windows, None
        for number, common in mine.windows.meeting(view.box):
            window = mine.windows.boxes[number]
            if mine.number != number:
                mine.data = None
                mine.data, mine.number = self._job.read(view.output, window), number
            into[common.within(view.box).slices()] = mine.data[common.within(window).slices()]


def _describe(job: Job, device: _SourceDevice) -> SaveRequest:
    """The source's entries as write items, with the per-rank copies of all its ranks."""
    source, model = job.source, model_of(job)
    request = SaveRequest(
        extras=model.assets,
        weights=job.weights,
        single_file=model.single_file if model.keys else None,
        max_file_bytes=job.max_shard_size,
        layout=source.layout or f"converted from {source.format}",
        lossy=set(source.lossy),
        modules=dict(source.modules or {}) if source.manifest is None else source.manifest.modules,
        transformed=_is_transformed(source),
        by_fqn=source.manifest is not None and source.manifest.by_fqn,
        weights_only=source.manifest is not None and source.manifest.weights_only,
    )
    if CONFIG in model.assets and job.weights == source.weights:
        request.model_files = source.model_files
    per_rank: dict[str, dict[int, LocalShard]] = {}

    def shard_of(name: str, copy: Copy) -> LocalShard:
        if copy.dtype == VALUE:
            return LocalShard.of_value(job.scanner.encoded(copy))
        output = job.output(name, copy.rank)
        job.expect([output])
        if not widens(copy.dtype, output.dtype):
            request.lossy.add(f"weights cast to {output.dtype}")
        view = _OutputView(output, Box.whole(output.shape), in_order=name not in model.mapped)
        return LocalShard(view, output.dtype, Layout.whole(output.shape), device, Timing.STREAM)

    for name, entry in source.entries.items():
        if name in job.scanner.refused:
            continue
        key = model.keys.get(name)
        alias = entry.alias if key is None else None
        copies = job.scanner.copies(name)
        if alias is not None:
            local = LocalShard(None, entry.dtype, Layout.whole(entry.shape))
        elif copies[0].rank is None:
            local = shard_of(name, copies[0])
        else:
            per_rank[name] = {copy.rank or 0: shard_of(name, copy) for copy in copies}
            # The manifest describes the lowest rank's copy, and a model file holds it once more.
            local = per_rank[name][copies[0].rank] if key is None else shard_of(name, copies[0])
        spec = EntrySpec(name, local.dtype, entry.role, entry.origin, key, alias=alias)
        request.items.append(WriteItem(spec._replace(mapped=model.mapped.get(name, ())), local))
    # Loading tells by the number of ranks whether generators and loaders can go on.
    keeps_ranks = per_rank or source.manifest is not None
    request.rank_copies = RankCopies(source.world_size if keeps_ranks else 1, per_rank)
    return request


def write(job: Job) -> None:
    source, device = job.source, _SourceDevice(job)
    request = _describe(job, device)
    if STEP_FOLDER.fullmatch(job.final_name):
        request.extras = {**request.extras, DCP_METADATA: NOTICE_TO_DCP}
    if TRAINER_STATE in request.extras and any(n.startswith("optimizer/") for n in source.entries):
        request.extras = {**NOTICES_TO_TRAINER, **request.extras}
    job.note_positional()
    job.note_refused()
    step = step_of(job.name)
    if step is None:
        step = source.step
    elif source.step not in (0, step):
        job.note(f"step {source.step} becomes step {step}, as {printable(job.name)} says")
    saver = Saver(Team(), memory=0)
    root = Root(saver.team, Catalog(job.folder, None if job.name else [""]))
    check = partial(require_unchanged, Team(), source)
    target = SaveTarget(root, step, job.name, source.metrics, last_check=check)
    try:
        saver.save_request(request, target, "convert")
    except CheckpointError as error:
        raise device.failure or error from None


def _is_transformed(source: Source) -> bool:
    if source.manifest is not None:
        return source.manifest.transformed
    # An optimizer's state dict that was taken apart in more than the usual way.
    signs = (f"/{METADATA}", f"/{EXTRA}/", escape(NESTED))
    return any(sign in name for name in source.entries for sign in signs)
