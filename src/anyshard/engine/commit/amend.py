"""Records in a manifest that its own job has rewritten some of the extras and copies.

A trainer's callback may call `save_pretrained` on the folder that was just committed. No load
reads those files, but verification checks them, and could not tell such a change from damage.
"""

import posixpath
from collections.abc import Collection
from contextlib import closing

import xxhash

from anyshard.engine.commit.folder import read_summary
from anyshard.format.manifest import MANIFEST, Blob, decode_manifest, encode_manifest
from anyshard.storage import Store, locate, read_metadata, read_range

_CHUNK_BYTES = 8 << 20


class Amendment:
    """Watches a committed checkpoint. Only what changes from now on is ever recorded."""

    def __init__(self, root: Store, name: str) -> None:
        self._root, self._folder = root, root.child(name)
        summary = read_summary(self._folder)
        self._token = summary.token
        self._versions = _versions(self._folder, summary.fixed_names)

    def commit(self, timeout: float) -> None:
        """Replace the manifest, if any of the files has been rewritten or deleted."""
        folder, now = self._folder, _versions(self._folder, self._versions)
        changed = [path for path, version in self._versions.items() if now.get(path) != version]
        if not changed:
            return
        blobs = {path: _blob(folder, path) for path in changed if path in now}
        with self._root.lock(timeout) as check_lock:
            try:
                data = read_metadata(folder, MANIFEST)
            except FileNotFoundError:  # it has been pruned
                return
            manifest = decode_manifest(data, locate(folder, MANIFEST))
            if manifest.token != self._token:
                return
            for path in changed:
                manifest.extras.pop(path, None)
                manifest.copies.pop(path, None)
            manifest.extras.update(blobs)
            check_lock()
            folder.put(MANIFEST, encode_manifest(manifest))
        self._versions = now


def _versions(folder: Store, paths: Collection[str]) -> dict[str, tuple[int, int]]:
    """The size and time of each of these files that exists."""
    listed = {
        posixpath.join(parent, name): (item.size, item.modified)
        for parent in {posixpath.dirname(path) for path in paths}
        for name, item in folder.list(parent).items()
    }
    return {path: listed[path] for path in paths if path in listed}


def _blob(folder: Store, path: str) -> Blob:
    hasher = xxhash.xxh3_64()
    with closing(folder.open(path)) as reader:
        for at in range(0, reader.size, _CHUNK_BYTES):
            hasher.update(read_range(reader, at, min(_CHUNK_BYTES, reader.size - at)))
        return Blob(reader.size, hasher.hexdigest())
