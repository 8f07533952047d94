"""Shrinks one checkpoint to its weights, from outside the run."""

import os
import re
from contextlib import ExitStack, closing
from itertools import islice
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, FolderInfo, committed_in
from anyshard.engine.commit.cleanup import report_disk
from anyshard.engine.commit.named import RunCatalog, is_named
from anyshard.engine.commit.reports import RootReport
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.shrink import shrink
from anyshard.engine.commit.survey import resumable
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable, some
from anyshard.format.foreign import STEP_FOLDER
from anyshard.format.header import decode_header
from anyshard.format.manifest import Blob, DataFile, Manifest
from anyshard.format.names import lineage, top, unescape
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import ShardRecord, encode_sidecar
from anyshard.format.weights_only import (
    Entries,
    lacks_state,
    model_file_entries,
    optimizers_in,
    weight_entries,
)
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import for_each, note_progress
from anyshard.run.saving import target_at
from anyshard.run.step_folders import list_folders
from anyshard.storage import Location, Store, locate, open_store, read_range, split_location

_FILE_THREADS = 4
_VERL_FOLDER = re.compile(r"(?P<run>.*)/global_step_(?P<step>[0-9]{1,18})(/(?P<role>[^/]+))?")


class Shrinking(NamedTuple):
    """What was done to a checkpoint, or in a dry run what would be."""

    path: str
    kept: list[str]  # top-level keys of the state
    dropped: list[str]  # the same, or what goes from within a kept one
    before: int  # bytes
    after: int | None  # None in a dry run


def shrink_checkpoint(location: Location, force: bool, dry_run: bool) -> Shrinking:
    """Without `force`, refuse the checkpoint that its run resumes from, and an incomplete one."""
    team = Team()
    to = target_at(team, location)
    root, name = Root(team, Catalog(to.root.store, None if to.folder else [""])), to.folder
    folder = root.store.child(name)
    with team.together("shrink"), ExitStack() as locks:
        # Before the lock too, which would create the folder.
        root.call(lambda: _require_checkpoint(root.catalog.look(name), folder), "listing")
        if not dry_run:
            root.find_leaders()
            root.call(lambda: locks.enter_context(root.lock()), "locking")
        manifest, entries, lost_state = root.call(lambda: _examine(root, name, force), "listing")
        after = None
        if not dry_run:
            if lost_state:
                root.call(lambda: _restore_sidecars(folder, manifest), "checking the weights in")
            if not shrink(root, name, manifest.token, lambda _: entries):
                raise CheckpointError(
                    f"{printable(folder.location)} is held by a process that reads it with "
                    "anyshard.follow. Try again once that has moved on"
                )
            if folder.write_back and not manifest.weights_only:
                log.warning(
                    "this mount uploads files late, so the dropped state stays until the next "
                    "save, or until you run this again once the upload has ended"
                )
            after = root.call(lambda: folders.read_summary(folder), "reading").nbytes
    return Shrinking(
        path=folder.location,
        kept=sorted({unescape(top(entry)) for entry in entries}),
        dropped=_dropped(manifest, entries),
        before=manifest.nbytes,
        after=after,
    )


def _dropped(manifest: Manifest, entries: Entries) -> list[str]:
    kept = {above for name in entries for above in lineage(name)}
    gone = ([above for above in lineage(name) if above not in kept] for name in manifest.tensors)
    return sorted({unescape(names[-1]) for names in gone if names})


def _require_checkpoint(info: FolderInfo, folder: Store) -> None:
    where = printable(folder.location)
    parent, _ = split_location(folder.location)
    if info.status in ("damaged", "denied"):
        raise CheckpointError(f"{where} cannot be shrunk: {info.problem}")
    if info.summary is None and RunCatalog(folder).names():
        raise CheckpointError(
            f"{where} is a run's root. Give one of its checkpoints, or shrink all but the last "
            "with `anyshard prune --keep 1 --weights-every 1`"
        )
    if info.summary is None:
        raise CheckpointError(
            f"{where} is no finished checkpoint of anyshard's, and only those can be shrunk. "
            "`anyshard convert --to hf` takes the weights out of another tool's"
        )
    if "://" not in parent and os.path.islink(folder.location):
        raise CheckpointError(
            f"{where} is a link, perhaps into another run. Give the checkpoint's own path"
        )


def _examine(root: Root, name: str, force: bool) -> tuple[Manifest, Entries, bool]:
    """The manifest, what is to stay of it, and whether the folder `state` has been deleted."""
    folder = root.store.child(name)
    where = printable(folder.location)
    _require_checkpoint(info := root.catalog.look(name), folder)
    manifest = folders.read_manifest(folder)
    absent = [path for path, size in manifest.sizes().items() if info.files.get(path) != size]
    if _lost_state(manifest, absent):
        return manifest, _salvage(manifest, where), True
    if absent and (manifest.weights_only or not force):
        raise CheckpointError(
            f"{where} is incomplete here: {some(absent, 2)} missing or of the wrong size. If each "
            "node has its own disk, have the job shrink it, with Keep(weights_every=...). If "
            "those files are lost, --force keeps the weights, as long as all of them are there"
        )
    if manifest.weights_only:
        return manifest, manifest.tensors, False
    if not force and _is_resumed(root, name):
        raise CheckpointError(
            f"{where} is the checkpoint that its run would resume from, and no run can resume "
            "from weights alone. Shrink an older one, or give --force if the run is over"
        )
    return manifest, weight_entries(manifest), False


def _is_resumed(root: Root, name: str) -> bool:
    """Whether a restore would take this checkpoint, in a run that we can tell the order of."""
    catalog = root.catalog
    if not name:  # a trainer's folders are each a root of their own
        parent, name = split_location(root.store.location)
        if STEP_FOLDER.fullmatch(name):
            steps = [f.name for f in list_folders(open_store(parent)) if f.kind == "checkpoint"]
            return name in steps[: 1 + root.store.write_back]
        if found := _VERL_FOLDER.fullmatch(root.store.location):
            return not _has_later_step(found["run"], int(found["step"]), found["role"] or "")
        if not is_named(name):
            return False
        catalog = RunCatalog(open_store(parent))
    catalog.scan()
    report = RootReport.of_one(report_disk(catalog))
    bad = {token for info in report.checkpoints for token in info.damaged}

    def has_optimizer(other: str) -> bool:
        return bool(optimizers_in(folders.read_manifest(catalog.root.child(other)).tensors))

    for note in (None, *report.notes):
        line = resumable(report.checkpoints, note)
        names = [info.name for info in line if info.whole and info.token not in bad]
        if name not in names:
            continue
        newer = iter(names[: names.index(name)])
        if has_optimizer(name):  # a later save of just the model does not stand in for it
            newer = filter(has_optimizer, newer)
        needed = 1 + report.write_back  # on such a mount, the newest may not be uploaded yet
        if len(list(islice(newer, needed))) < needed:
            return True
    return False


def _has_later_step(run: str, step: int, role: str) -> bool:
    """Whether a verl run has a later checkpoint of this role that it can resume from."""
    store = open_store(run)
    matches = (_VERL_FOLDER.fullmatch(f"/{name}") for name in store.list(brief=True))
    later = [f"{m[0]}/{role}".strip("/") for m in matches if m and int(m["step"]) > step]
    return any(info.can_resume for info in committed_in(Catalog(store, later).scan()))


def _lost_state(manifest: Manifest, absent: list[str]) -> bool:
    """Also if a killed shrink has put back some of the model files' sidecars."""
    sidecars = {file.sidecar_path for file in _model_files(manifest)}
    return bool(absent) and lacks_state(manifest, {*absent, *sidecars})


def _model_files(manifest: Manifest) -> list[DataFile]:
    return [file for file in manifest.files if not file.path.startswith("state/")]


def _salvage(manifest: Manifest, where: str) -> Entries:
    """What is left of the weights without the state files."""
    left, weights = model_file_entries(manifest), weight_entries(manifest)
    lost = [name for name in weights if name not in left]
    if omitted := [name for name in lost if weights[name].rounded]:
        raise CorruptCheckpointError(
            f"{where} cannot be shrunk: its folder `state` is gone, and had the only copy of "
            f"{some(omitted, 3)}. Put that folder back"
        )
    if lost:
        log.warning("%s were in the folder `state` of %s, and are lost", some(lost, 3), where)
    return left


def _restore_sidecars(folder: Store, manifest: Manifest) -> None:
    """Hash the model files again. The manifest has each sidecar's checksum, which proves them."""
    forms = {}
    for entry in manifest.tensors.values():
        forms[entry.key] = entry.dtype, entry.shape
        forms.update((shard.key, (entry.dtype, shard.key_shape)) for shard in entry.mapped or ())

    def restore(file: DataFile) -> None:
        where, records = locate(folder, file.path), {}
        with closing(folder.open(file.path)) as reader:
            header = read_range(reader, 0, file.header.size)
            if Blob.of(header) != file.header:
                raise damaged(where, "its header fails its checksum")
            for key, tensor in decode_header(header, file.size, where).items():
                if key not in forms:
                    raise damaged(where, f"the manifest does not describe its {key}")
                record = records[key] = ShardRecord(*forms[key], tensor.data_offsets[0])
                at, checksums = len(header) + record.start, []
                for size in record.block_sizes():
                    checksums.append(digest(read_range(reader, at, size)))
                    at += size
                    note_progress()
                record.checksums = "".join(checksums)
        sidecar = encode_sidecar(records)
        if Blob.of(sidecar) != file.sidecar:
            raise damaged(where, "its weights fail their checksum")
        folder.put(file.sidecar_path, sidecar)

    for_each(restore, _model_files(manifest), _FILE_THREADS)
