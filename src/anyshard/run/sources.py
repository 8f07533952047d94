"""Finds out what a path is: one of our checkpoints, a run's root, or another tool's."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, file_names
from anyshard.engine.commit.disks import Disks, find_disks, split_disks
from anyshard.engine.commit.folder import has_marker, token_of
from anyshard.engine.commit.named import RunCatalog, step_at_most
from anyshard.engine.commit.survey import Survey, announce, left_behind, require_newest, survey
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.opening import open_checkpoint
from anyshard.engine.read.removal import is_being_removed, raise_if_removed, removed
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable, some
from anyshard.format.foreign import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    CONFIG,
    DCP_DATA,
    DCP_METADATA,
    ENTRY_FILE,
    MODEL_INDEX,
)
from anyshard.format.manifest import MANIFEST
from anyshard.interop.files import has_file
from anyshard.interop.formats import open_foreign
from anyshard.ranks.team import Team
from anyshard.state.categories import category_of
from anyshard.storage import Location, Store, locate, open_store, split_location


class Candidate(NamedTuple):
    """A checkpoint that has not been opened yet. Opening is collective."""

    path: str
    open: Callable[[], Source]
    token: str | None = None  # known if it was found in a run's root, with a readable manifest
    hint: str = ""  # ends the error, if this is the last candidate and none is whole
    step: int | None = None  # known if `token` is


def candidates(
    team: Team, roots: Sequence[Store], found: Survey, checkpoints: Sequence[CheckpointInfo]
) -> Iterator[Candidate]:
    """These checkpoints of a run, after those whose manifest is unreadable, which may be newer."""

    def fail(reason: str) -> Source:
        raise CorruptCheckpointError(reason)

    def whole(save: CheckpointInfo) -> NativeSource:
        folders = [root.child(save.name) for root in roots]
        checkpoint = open_checkpoint(team, folders, save.token, found.disks)
        if checkpoint.manifest.weights_only and not save.weights_only:
            raise removed(checkpoint.path)
        checkpoint.require_all_files()
        return checkpoint

    hint = left_behind(found)
    for name, reason in found.unreadable.items():
        yield Candidate(locate(roots[0], name), partial(fail, reason), hint=hint)
    for save in checkpoints:
        opener = partial(whole, save)
        yield Candidate(locate(roots[0], save.name), opener, save.token, hint, save.step)


class _Signs(NamedTuple):
    """What a path looks like, on one disk or on any."""

    has_manifest: bool = False
    has_marker: bool = False
    has_data: bool = False  # files that are named as ours are
    is_no_file: bool = False
    is_no_model: bool = False
    has_dcp: bool = False  # which stays the checkpoint until a save of ours over it commits
    has_entry: bool = False  # a file from which another tool's reader starts


def _signs_of(files: Collection[str], is_file: bool) -> _Signs:
    has_index = DCP_METADATA in files or f"__0{DCP_METADATA}" in files  # or one for each rank
    is_model = {CONFIG, MODEL_INDEX} <= set(files) or {ADAPTER_CONFIG, ADAPTER_FILE} <= set(files)
    return _Signs(
        has_manifest=MANIFEST in files,
        has_marker=has_marker(files),
        has_data=any(map(token_of, files)),
        is_no_file=not is_file,
        is_no_model=not is_model,
        has_dcp=has_index and any(map(DCP_DATA.fullmatch, files)),
        has_entry=any(map(ENTRY_FILE.fullmatch, files)),
    )


def _on_any_disk(everyone: list[_Signs]) -> _Signs:
    return _Signs(*map(any, zip(*everyone, strict=True)))


def resolve(
    team: Team, location: Location, state: Mapping[Any, Any] = {}, *, as_dcp: bool = False
) -> list[Candidate]:
    """Collective: what a path stands for. More than one if it is the root of a run.

    `state` is what it is to be loaded into, if anything. With `as_dcp`, a checkpoint that DCP has
    written over one of ours is taken, as DCP would.
    """
    parent, name = split_location(location)
    store, above = (open_store(place, team.watchdog.timeout) for place in (location, parent))
    where = printable(store.location)

    def look() -> tuple[dict[str, int], bool]:
        try:
            top = store.list(brief=True)
        except PermissionError:  # a bucket may let one read an object, and list nothing
            if name and has_file(above, name):
                return {}, True
            raise
        return file_names(store, top), bool(name) and not top and has_file(above, name)

    def look_on(disks: Disks) -> tuple[dict[str, int], _Signs]:
        """Collective: the files, on a leader; and what the path looks like on any disk."""
        files, mine = dict[str, int](), _Signs()
        if disks.led_by(team.rank):
            files, is_file = team.call(look, f"listing {where}")
            mine = _signs_of(files, is_file)
        return files, team.all_reduce(mine, _Signs, _on_any_disk, _Signs)

    files, signs = look_on(disks := find_disks(team, [store]))
    if (signs.has_data or signs.has_marker) and not signs.has_manifest:
        files, signs = look_on(disks := split_disks(team, [store], disks, {MANIFEST: None}))
    if not signs.is_no_file and name == MANIFEST:
        return resolve(team, parent, state)
    if signs.has_manifest:
        if signs.has_dcp and not signs.has_marker:  # a save of ours over it would have deleted it
            if newer := _written_over(team, store, as_dcp):
                return [Candidate(newer.path, lambda: newer)]
        return [Candidate(store.location, partial(open_checkpoint, team, [store], disks=disks))]
    if (signs.has_data or signs.has_marker) and not (signs.has_marker and signs.has_dcp):
        may_be_model = not (signs.has_marker or signs.is_no_model)
        if may_be_model and (model := _model_without_manifest(team, store, files, state)):
            return [Candidate(model.path, lambda: model)]
        raise_if_removed(
            team, store.location, lambda: bool(files) and is_being_removed(store, files)
        )
        cause = "its save never finished" if signs.has_marker else f"{MANIFEST} is missing"
        raise CorruptCheckpointError(f"{where} is incomplete: {cause}. Use an older checkpoint")
    if not signs.is_no_file:  # a bucket may refuse to list it as a root
        if one := _open_foreign(team, above, name):
            return [Candidate(one.path, lambda: one)]
        raise CheckpointError(f"{where} is no kind of checkpoint that anyshard knows")
    # A model's folder stands for that model, even with `*.ckpt` folders in it.
    found = survey(team, [Catalog(store) if signs.has_entry else RunCatalog(store)], disks)
    if found.checkpoints or found.unreadable:
        require_newest(found, store.location)
        line = found.line
        if 0 < len(found.resumable) < len(line) and team.any(not _is_modules(state)):
            line = found.resumable
        last = line[0].step if line else 0
        if line and team.rank == 0:
            announce(found, line[0], store.location)
        later = [name for name in found.foreign if step_at_most(name) > last]
        if later and team.rank == 0:
            log.warning("passed over %s, which another tool wrote; give its own path", some(later))
        return list(candidates(team, [store], found, line))
    source = _open_foreign(team, store)
    if source is not None:
        return [Candidate(source.path, lambda: source)]
    contents = team.call(store.list, f"listing {where}")
    if not contents:
        raise CheckpointError(f"there is no checkpoint at {where}: it is empty or does not exist")
    raise CheckpointError(
        f"{where} is no kind of checkpoint that anyshard knows; it holds {some(sorted(contents))}"
        + (f". Did you mean {some(found.foreign, 3)}?" if found.foreign else "")
    )


def _is_modules(state: Mapping[Any, Any]) -> bool:
    return all(category_of(value) == "module" for value in state.values())


def _open_foreign(team: Team, store: Store, file: str | None = None) -> Source | None:
    """Collective: each rank reads for itself, and all hear here of one that could not."""
    where = printable(store.location if file is None else locate(store, file))
    source = team.call(partial(open_foreign, team, store, file), f"reading {where}")
    team.barrier()
    return source


def _written_over(team: Team, store: Store, as_dcp: bool) -> Source | None:
    """Collective: warn of a folder that has two checkpoints. With `as_dcp`, open DCP's."""
    where = printable(store.location)
    if team.rank == 0:
        log.warning(
            "%s has both anyshard's checkpoint and DCP's, and %s is read. If the other is the "
            "newer, move %s away",
            where,
            *(("DCP's", "DCP's files") if as_dcp else ("anyshard's", MANIFEST)),
        )
    return _open_foreign(team, store) if as_dcp else None


def _model_without_manifest(
    team: Team, store: Store, files: Collection[str], state: Mapping[Any, Any]
) -> Source | None:
    """Collective: a folder of ours as a Hugging Face folder, if just a model is wanted of it."""
    if team.any(len(state) > 1 or not _is_modules(state)):
        return None
    where = printable(store.location)
    source = _open_foreign(team, store)
    if source is None or {entry.origin for entry in source.entries.values()} != {"torch"}:
        return None  # only the manifest said how Paddle's weights are laid out
    if team.rank == 0 and any(path.startswith("state/") for path in files):
        log.warning("%s has no %s, so only its model is read, without checksums", where, MANIFEST)
    return source


def newest(found: Sequence[Candidate]) -> Candidate:
    """What a root stands for. Only its step can tell if an unreadable checkpoint is the newest."""

    def step(candidate: Candidate) -> int:
        name = candidate.path.rpartition("/")[2]
        return step_at_most(name) if candidate.step is None else candidate.step

    readable = [candidate for candidate in found if candidate.token is not None]
    return max([*readable[:1], *(c for c in found if c.token is None)], key=step)
