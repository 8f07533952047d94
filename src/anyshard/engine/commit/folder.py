"""The life of one checkpoint folder on one disk: begun, committed, cleaned, removed.

A marker file is there whenever a save or a removal is unfinished. So a folder without a manifest
is unfinished if it has a marker, and a checkpoint that lost its manifest if it has none. The marker
lists the files without a token that are ours to delete. Callers hold the root's lock.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import msgspec

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable, some
from anyshard.format.foreign import CHECKPOINT_FILE, MODEL_FILE, MODEL_INDEX
from anyshard.format.manifest import (
    MANIFEST,
    Blob,
    Manifest,
    Summary,
    decode_summary,
)
from anyshard.format.schema import is_inside, parse
from anyshard.ranks.watchdog import note_progress
from anyshard.storage import FileInfo, Store, locate, read_metadata

SCRATCH = ".anyshard-"  # markers, probes, locks and half-written files all start so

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
    return CHECKPOINT_FILE.fullmatch(name) is not None and token_of(name) is None


def list_files(folder: Store, top: Mapping[str, FileInfo] | None = None) -> dict[str, int]:
    """Sizes of the files at the two levels where we keep data. `top` saves listing it again."""
    top = dict(folder.list() if top is None else top)
    note_progress()
    below = folder.list("state") if "state" in top else {}
    items = top | {f"state/{name}": item for name, item in below.items()}
    return {path: item.size for path, item in items.items() if not item.is_folder}


def read_summary(folder: Store) -> Summary:
    return decode_summary(read_metadata(folder, MANIFEST), locate(folder, MANIFEST))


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


def begin(folder: Store, token: str, extras: Collection[str], replaced: Summary | None) -> None:
    """Put the marker, unless the save would overwrite foreign files or be shadowed by them."""
    files = list_files(folder)
    owned = {name for names in read_markers(folder, files).values() for name in names}
    owned.update(replaced.fixed_names if replaced else ())
    if MODEL_FILE in files and MODEL_INDEX in extras:
        foreign = [MODEL_FILE]  # transformers would prefer it to our index
    elif MANIFEST in files or any(token_of(path) for path in files):
        foreign = []
    else:
        foreign = [p for p in files if p not in owned and (p in extras or looks_like_checkpoint(p))]
    if foreign:
        raise CheckpointError(
            f"{printable(folder.location)} holds files that anyshard did not write "
            f"({some(foreign)}). Save to another folder, or move them away"
        )
    folder.put(marker(token), msgspec.json.encode(sorted(owned.union(extras))))


def publish(folder: Store, extras: Mapping[str, bytes], manifest: Manifest, encoded: bytes) -> None:
    """Commit, once all data is synced. `encoded` is the manifest's bytes."""
    for path, content in extras.items():
        folder.put(path, content)
    for path, index in manifest.copies.items():
        source = manifest.files[index].path
        if source in folder.list():  # else it is on another node's disk
            folder.copy(source, path, note_progress)
    folder.put(MANIFEST, encoded)


def untouched(folder: Store, committed: Summary) -> bool:
    """Whether a killed replacement ended before it had published any of its extras."""
    try:
        found = {path: Blob.of(read_metadata(folder, path)) for path in committed.extras}
    except (FileNotFoundError, CorruptCheckpointError):
        return False
    return found == committed.extras and not committed.copies


def clean(folder: Store, committed: Summary | None) -> None:
    """Delete all that is ours and no part of the committed save, markers last."""
    files = list_files(folder)
    markers = read_markers(folder, files)
    token, extras = (committed.token, committed.fixed_names) if committed else (None, [])
    owned = {name for names in markers.values() for name in names if name not in extras}
    stale = [p for p in files if token_of(p) not in (None, token) or f"{SCRATCH}tmp-" in p]
    for path in (*stale, *owned - {MANIFEST}):
        folder.delete(path)
        note_progress()
    for path in sorted({p[:i] for p in owned for i, c in enumerate(p) if c == "/"}, reverse=True):
        folder.remove_folder(path)
    if committed is None:
        folder.remove_folder("state")
        with suppress(FileNotFoundError):
            folder.sync()  # or a power cut could bring back the data without its marker
    for unfinished in markers:
        folder.delete(marker(unfinished))
    if committed is None:
        folder.remove_folder()


def remove(folder: Store, committed: Summary) -> None:
    # That the marker lists the manifest tells a reader that this is a removal, and not a save.
    folder.put(marker(committed.token), msgspec.json.encode([*committed.fixed_names, MANIFEST]))
    folder.delete(MANIFEST)
    folder.sync()
    clean(folder, None)


def abandon(folder: Store, token: str) -> None:
    """Free the space of a save that failed before it published anything."""
    files = list_files(folder)
    if MANIFEST not in files and all(token_of(path) in (None, token) for path in files):
        clean(folder, None)
        return
    for path in files:
        if token_of(path) == token:
            folder.delete(path)
            note_progress()
    folder.delete(marker(token))
