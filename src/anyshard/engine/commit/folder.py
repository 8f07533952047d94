"""The life of one checkpoint folder on one disk: begun, committed, cleaned, removed.

A marker file is there whenever a save or a removal is unfinished. So a folder without a manifest
is unfinished if it has a marker, and a checkpoint that lost its manifest if it has none. The marker
lists the files without a token that are ours to delete. Callers hold the root's lock.

Followers take no lock. One writes its hold, and then looks for a *notice*, which is a marker that
lists the manifest. A deleter writes the notice, and then looks for holds. So however they race, at
least one sees the other, and gives way.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress

import msgspec

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable, some
from anyshard.format.foreign import (
    CHECKPOINT_FILE,
    DCP_DATA,
    DCP_METADATA,
    LOADER_FILE,
    MODEL_FILE,
    MODEL_INDEX,
    TRAINING_FILE,
)
from anyshard.format.manifest import (
    MANIFEST,
    Blob,
    Manifest,
    Summary,
    decode_manifest,
    decode_summary,
)
from anyshard.format.schema import is_inside, parse
from anyshard.ranks.watchdog import for_each, note_progress
from anyshard.storage import FileInfo, Store, locate, read_metadata, read_range
from anyshard.storage.base import NO_SPACE, TEMPORARY, UNKNOWN_SIZE
from anyshard.storage.holds import is_held

SCRATCH = ".anyshard-"  # markers, probes, locks and half-written files all start so
PRUNED = f"{SCRATCH}pruned"  # what is left in this folder lay beside a checkpoint, and is not one

_FILE_THREADS = 4
_MARKER = re.compile(r"\.anyshard-unfinished-([0-9a-f]{12})")
_DATA = re.compile(
    r"(?:state/)?(?:model-\d+-of-\d+|rank-\d+|frozen-\d+)-([0-9a-f]{12})\.(?:safetensors|sums\.json)"
)


def marker(token: str) -> str:
    return f"{SCRATCH}unfinished-{token}"


def token_of(path: str) -> str | None:
    """The save that a data file or a sidecar belongs to."""
    found = _DATA.fullmatch(path)
    return found[1] if found else None


def looks_like_checkpoint(name: str) -> bool:
    """Whether a file's name is one that other checkpoint tools use."""
    return bool(CHECKPOINT_FILE.fullmatch(name)) and token_of(name) is None and not is_litter(name)


def is_foreign(folder: Store, top: Mapping[str, FileInfo]) -> bool:
    """Whether these entries of a folder without a manifest may be another tool's checkpoint."""
    if PRUNED in top:
        return any(map(TRAINING_FILE.fullmatch, top))

    def may_be_state(name: str) -> bool:
        if looks_like_checkpoint(name):
            return True
        if not top[name].is_folder or name == "lost+found":
            return False
        return not all(map(is_litter, folder.list(name)))

    return any(may_be_state(n) for n in top if not n.startswith(SCRATCH) and not is_litter(n))


def is_litter(path: str) -> bool:
    """Whether macOS put the file there, or a mount did for a deleted file that is still open."""
    return path.rpartition("/")[2].startswith(("._", ".DS_Store", ".nfs", ".fuse_hidden"))


def confirm(folder: Store, sizes: Mapping[str, int]) -> None:
    """Raise unless the storage has these files, which it said it had stored, at these sizes."""

    def check(path: str) -> None:
        try:
            with closing(folder.open(path)) as reader:
                problem = "" if reader.size == sizes[path] else f"has {reader.size} bytes"
        except FileNotFoundError:
            problem = "is missing"
        if problem:
            raise CheckpointError(
                f"{printable(locate(folder, path))} {problem}, though the storage took its "
                f"{sizes[path]} bytes without an error. The save has failed, and nothing was "
                "pruned. Check the mount or the server, and save again"
            )

    for_each(check, sizes, _FILE_THREADS if folder.remote else 1)


def list_files(folder: Store, top: Mapping[str, FileInfo] | None = None) -> dict[str, int]:
    """Sizes of the files at the two levels where we keep data. `top` saves listing it again."""
    top = dict(folder.list() if top is None else top)
    note_progress()
    below = folder.list("state") if "state" in top else {}
    items = top | {f"state/{name}": item for name, item in below.items()}
    for path, item in items.items():
        if item.size == UNKNOWN_SIZE and (token_of(path) or path == MANIFEST):
            with closing(folder.open(path)) as reader:  # an I/O error must not pass for damage
                items[path] = FileInfo(reader.size, is_folder=False)
    return {path: item.size for path, item in items.items() if not item.is_folder}


def read_summary(folder: Store) -> Summary:
    return decode_summary(read_metadata(folder, MANIFEST), locate(folder, MANIFEST))


def read_manifest(folder: Store) -> Manifest:
    return decode_manifest(read_metadata(folder, MANIFEST), locate(folder, MANIFEST))


def read_markers(folder: Store, files: Iterable[str]) -> dict[str, list[str]]:
    """For each unfinished save or removal, the files without a token that it owns."""
    markers: dict[str, list[str]] = {}
    for path in files:
        if found := _MARKER.fullmatch(path):
            markers[found[1]] = []
            with suppress(CorruptCheckpointError, FileNotFoundError):
                names = parse(read_metadata(folder, path), list[str], path)
                markers[found[1]] = [name for name in names if is_inside(name)]
    return markers


def has_marker(files: Iterable[str]) -> bool:
    return any(_MARKER.fullmatch(path) for path in files)


def begin(
    folder: Store,
    token: str,
    extras: Collection[str],
    replaced: Summary | None,
    over_dcp: bool = False,
) -> list[str]:
    """Put the marker, unless the save would overwrite foreign files or be shadowed by them.

    With `over_dcp`, other checkpoint files are no obstacle, as they are none to DCP. A checkpoint
    of DCP's own stays whole until the commit. Returns its files, for `publish`.
    """
    files = list_files(folder)
    dcp = [path for path in files if DCP_DATA.fullmatch(path)] if over_dcp else []
    if dcp:
        dcp = [DCP_METADATA, *dcp]
        files = {path: size for path, size in files.items() if path not in dcp}
    owned = {name for names in read_markers(folder, files).values() for name in names}
    owned.update(replaced.fixed_names if replaced else ())
    if MODEL_FILE in files and MODEL_INDEX in extras:
        foreign = [MODEL_FILE]  # transformers would prefer it to our index
    elif MANIFEST in files or any(token_of(path) for path in files):
        foreign = []
    elif over_dcp:
        foreign = [p for p in files if p not in owned and p in extras]
    else:
        theirs = {p for p in files if looks_like_checkpoint(p) and not LOADER_FILE.fullmatch(p)}
        if PRUNED in files:
            theirs = set(filter(TRAINING_FILE.fullmatch, theirs))
        foreign = [p for p in files if p not in owned and (p in extras or p in theirs)]
    if foreign:
        raise CheckpointError(
            f"{printable(folder.location)} holds files that anyshard did not write "
            f"({some(foreign)}). Save to another folder, or move them away"
        )
    folder.put(marker(token), msgspec.json.encode(sorted(owned.union(extras) - {MANIFEST, *dcp})))
    return dcp


def publish(
    folder: Store,
    extras: Mapping[str, bytes],
    manifest: Manifest,
    encoded: bytes,
    dcp: Sequence[str] = (),
) -> None:
    """Commit, once all data is synced. `encoded` is the manifest's bytes.

    `dcp` is what `begin` returned.
    """
    late = {path: extras[path] for path in dcp if path in extras}
    extras = {path: content for path, content in extras.items() if path not in late}
    for path, content in extras.items():
        folder.put(path, content)
        note_progress()
    sizes = {path: len(content) for path, content in extras.items()}
    for path, index in manifest.copies.items():
        source = manifest.files[index]
        if source.path in folder.list():  # else it is on another node's disk
            folder.copy(source.path, path, note_progress)
            sizes[path] = source.size
    confirm(folder, sizes)
    folder.put(MANIFEST, encoded)
    with suppress(OSError):  # pruning reads it again, and counts it only if that works
        confirm(folder, {MANIFEST: len(encoded)})
    for path in dcp:  # its index first, so that DCP cannot load what is out of date
        if path in late:
            folder.put(path, late[path])
        else:
            folder.delete(path)
        note_progress()


def read_extra(folder: Store, path: str, blob: Blob) -> bytes | None:
    """An extra's contents, or None if they are not what the manifest says."""
    with closing(folder.open(path)) as reader:
        if reader.size != blob.size:
            return None
        data = read_range(reader, 0, blob.size)
    return data if Blob.of(data) == blob else None


def untouched(folder: Store, committed: Summary, files: Iterable[str]) -> bool:
    """Whether no killed replacement has published any extras. `files` are those in the folder."""
    if not has_marker(path for path in files if path != marker(committed.token)):
        return True
    try:
        same = all(read_extra(folder, *extra) is not None for extra in committed.extras.items())
    except (FileNotFoundError, CorruptCheckpointError):
        return False
    return same and not committed.copies


def clean(folder: Store, committed: Summary | None, spare: str | None = None) -> None:
    """Delete all that is ours and no part of the committed save, markers last.

    The data files with the token `spare` stay, and so does a marker, until the next cleaning.
    """
    top = folder.list()
    files = list_files(folder, top)
    markers = read_markers(folder, files)
    token, extras = (committed.token, committed.fixed_names) if committed else (None, [])
    owned = {name for names in markers.values() for name in names if name not in extras}
    listed = committed.sizes() if committed else {}  # a shrunk one needs few of its token's files
    stale = [p for p in files if p not in listed and token_of(p) not in (None, spare)]
    stale += [p for p in files if TEMPORARY in p]
    going = [*stale, *sorted(owned - {MANIFEST})]
    if any(map(is_litter, files)):
        gone = [*going, *([MANIFEST, "state", *map(marker, markers)] if committed is None else [])]
        going += [_apple_double(path) for path in (*gone, *_subfolders(owned))]
        going += [p for p in files if committed is None and p.endswith(".DS_Store")]
    for_each(folder.delete, going, _FILE_THREADS)
    _remove_subfolders(folder, owned)
    if committed is None:
        folder.remove_folder("state")
        if MANIFEST in owned or PRUNED in top:
            _mark_pruned(folder, {n: top[n] for n in top.keys() - {*going, "state"}})
        with suppress(FileNotFoundError):
            folder.sync()  # or a power cut could bring back the data without its marker
    elif PRUNED in top:
        folder.delete(PRUNED)
    for unfinished in markers:
        if spare is None or unfinished != token:
            folder.delete(marker(unfinished))
    if committed is None:
        folder.remove_folder()


def _mark_pruned(folder: Store, left: dict[str, FileInfo]) -> None:
    """Have `PRUNED` there only if what is `left` would pass for a checkpoint without it."""
    is_marked = left.pop(PRUNED, None) is not None
    with suppress(OSError):  # such as a full disk; the folder is then just called foreign
        if is_foreign(folder, left) and not any(map(TRAINING_FILE.fullmatch, left)):
            folder.put(PRUNED, b"")
        elif is_marked:
            folder.delete(PRUNED)


def _remove_subfolders(folder: Store, paths: Iterable[str]) -> None:
    for path in _subfolders(paths):
        folder.remove_folder(path)


def _subfolders(paths: Iterable[str]) -> list[str]:
    """The folders above these files, the deepest first."""
    return sorted({p[:i] for p in paths for i, c in enumerate(p) if c == "/"}, reverse=True)


def _apple_double(path: str) -> str:
    """The file in which macOS keeps another's attributes."""
    above, slash, name = path.rpartition("/")
    return f"{above}{slash}._{name}"


def give_notice(folder: Store, committed: Summary) -> bool:
    """Before any file of a committed save is deleted. False if a follower holds it: then leave it.

    After True, no follower takes the checkpoint until `clean` has deleted the marker.
    """
    notice = marker(committed.token)
    folder.put(notice, msgspec.json.encode([*committed.fixed_names, MANIFEST]))
    if is_held(folder):
        folder.delete(notice)
        return False
    return True


def has_notice(folder: Store, files: Iterable[str]) -> bool:
    """Whether one of these files is a marker that says that the checkpoint is going."""
    return any(MANIFEST in owned for owned in read_markers(folder, files).values())


def remove(folder: Store, committed: Summary) -> bool:
    """Delete a checkpoint, unless a follower holds it. Returns whether it has gone."""
    try:
        if not give_notice(folder, committed):
            return False
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        if is_held(folder):
            return False
        # With no room for a marker, the manifest says what is ours until all of that has gone.
        for_each(folder.delete, [*committed.sizes(), *committed.fixed_names], _FILE_THREADS)
        _remove_subfolders(folder, committed.fixed_names)
    folder.delete(MANIFEST)
    folder.sync()
    clean(folder, None)
    return True


def abandon(folder: Store, token: str) -> None:
    """Free the space of a save that failed before it published anything."""
    files = list_files(folder)
    if MANIFEST not in files and all(token_of(path) in (None, token) for path in files):
        clean(folder, None)
        return
    for_each(folder.delete, [path for path in files if token_of(path) == token], _FILE_THREADS)
    folder.delete(marker(token))
