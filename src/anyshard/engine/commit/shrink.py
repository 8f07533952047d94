"""Cuts a committed checkpoint down to its weights, in place.

Model files stay as they are. Weights that share a state file with other state are copied to a new
file. Then the manifest is replaced, which is the commit, and only then is anything deleted. With a
disk on each node, the checkpoint counts as whole until the last disk has the new manifest.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress

import numpy as np
from msgspec.structs import replace

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.root import Root
from anyshard.engine.read.blocks import (
    Block,
    BlockReader,
    batches,
    data_blocks,
    sidecar_block,
)
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.header import encode_header
from anyshard.format.limits import checked_manifest
from anyshard.format.manifest import MANIFEST, Blob, DataFile, Manifest, file_sizes
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import ShardRecord, decode_sidecar, encode_sidecar
from anyshard.format.weights_only import Entries, files_of, shrunk_manifest, weight_entries
from anyshard.ranks.watchdog import for_each, note_progress
from anyshard.storage import Store, Writer, locate, write_file

_FILE_THREADS = 4


def shrink_or_warn(root: Root, name: str, token: str) -> None:
    """Collective: `shrink` after a save, which has succeeded whatever happens here."""
    try:
        shrink(root, name, token)
    except CheckpointError as error:
        if root.team.watchdog.failure is not None:
            raise
        root.catalog.cache.unshrinkable.add(token)
        if root.team.rank == 0:
            log.warning("shrinking %s failed: %s", printable(name), error)


def shrink(
    root: Root, name: str, token: str, select: Callable[[Manifest], Entries] = weight_entries
) -> bool:
    """Collective, under the lock: shrink the save `token`, on each disk that has it in `name`.

    Returns False if a follower holds it, and it therefore stays whole. An error is raised on all
    ranks. The checkpoint is then whole or shrunk, as after a kill.
    """
    team, disk = root.team, _OnOneDisk(root.store.child(name), token, select)
    changing = root.catalog.changing(name, team.watchdog.timeout * 0.7)

    def on_leaders(step: Callable[[], object]) -> None:
        if root.is_leader:
            root.call(step, "shrinking a checkpoint in")

    def prepare() -> bool:
        with team.together():
            on_leaders(lambda: at_end.enter_context(changing))
            on_leaders(disk.begin)
            if team.any(disk.is_held):
                return False
            on_leaders(disk.write)
            everywhere = team.all_gather_dicts(disk.files, DataFile, to=set(root.leaders))
            on_leaders(lambda: disk.build_manifest(everywhere))
        return True

    with ExitStack() as at_end:
        at_end.callback(root.catalog.forget, name)
        is_ready = False
        try:
            is_ready = prepare()
        finally:
            if not is_ready and team.watchdog.failure is None:
                on_leaders(disk.roll_back)
        if is_ready:
            for step in (disk.publish, disk.clean):
                with team.together():
                    on_leaders(step)
    return is_ready


class _OnOneDisk:
    """A leader's steps, in their order. They do nothing if its disk lacks the checkpoint.

    Attributes:
        files: The shrunk checkpoint's data files that this disk has, by their names without tokens.
    """

    def __init__(self, folder: Store, token: str, select: Callable[[Manifest], Entries]) -> None:
        self._folder, self._token, self._select = folder, token, select
        self._old: Manifest | None = None
        self._new: Manifest | None = None
        self._entries: Entries = {}
        self._encoded = b""
        self._present: dict[str, int] = {}
        self._is_shrunk = False  # as after a kill between the new manifest and the deletions
        self.is_held = False
        self.files: dict[str, DataFile] = {}

    def begin(self) -> None:
        folder = self._folder
        present = self._present = folders.list_files(folder)
        if MANIFEST not in present or (old := folders.read_manifest(folder)).token != self._token:
            return
        if not folders.untouched(folder, old, present):
            raise CheckpointError(
                f"a save over {printable(folder.location)} was killed, and its config and index "
                "may be that save's. Save the step again, or take its weights out with "
                "`anyshard convert`"
            )
        self._entries = self._select(old)
        self._is_shrunk = old.weights_only and self._entries == old.tensors
        if not self._entries:
            raise CheckpointError(
                f"{printable(folder.location)} holds no module, and nothing that was saved as "
                "`weights`, so shrinking would leave nothing of it"
            )
        self.is_held = not (self._is_shrunk or folders.give_notice(folder, old))
        self._old = None if self.is_held else old

    def write(self) -> None:
        if (old := self._old) is None:
            return
        folder, present = self._folder, self._present
        needed = [old.files[number] for number in files_of(old, self._entries)]
        here = [file for file in needed if file_sizes([file]).items() <= present.items()]

        def take(file: DataFile) -> None:
            is_shared = not self._is_shrunk and file.path.startswith("state/rank-")
            self.files[_stem(file)] = _extract(folder, file, self._entries) if is_shared else file

        for_each(take, here, _FILE_THREADS)
        folders.confirm(folder, file_sizes(list(self.files.values())))
        if self.files:
            folder.sync("state")

    def build_manifest(self, everywhere: dict[str, DataFile]) -> None:
        if (old := self._old) is None or self._is_shrunk:
            self._new = old
            return
        needed = {number: old.files[number] for number in files_of(old, self._entries)}
        if lost := [file.path for file in needed.values() if _stem(file) not in everywhere]:
            raise CheckpointError(
                f"{printable(self._folder.location)} has weights in {some(lost)}, but such a file "
                "or its sidecar is missing or of the wrong size. Use another copy of it"
            )
        files = {number: everywhere[_stem(file)] for number, file in needed.items()}
        self._new = shrunk_manifest(old, self._entries, files)
        self._encoded = checked_manifest(self._new)

    def roll_back(self) -> None:
        if self._old is not None and not self._is_shrunk:
            with suppress(OSError):  # the next pruning tries again
                folders.clean(self._folder, self._old)

    def publish(self) -> None:
        if self._encoded:
            note_progress()  # raises on a thread that has been given up on
            self._folder.put(MANIFEST, self._encoded)
            folders.confirm(self._folder, {MANIFEST: len(self._encoded)})

    def clean(self) -> None:
        if self._new is not None:
            # On a write-back mount, deletions may reach the bucket before the new manifest does.
            is_early = bool(self._encoded) and self._folder.write_back
            folders.clean(self._folder, self._new, spare=self._token if is_early else None)


def _stem(file: DataFile) -> str:
    return file.path.rpartition("-")[0]


def _extract(folder: Store, file: DataFile, names: Collection[str]) -> DataFile:
    """A state file with just the shards of these entries. That may be the given one.

    All disks derive the same name and bytes, so replicas stay replicas.
    """
    data = np.empty(file.sidecar.size, np.uint8)
    read_blocks(folder, [sidecar_block(file, data)])
    where = locate(folder, file.sidecar_path)
    records = decode_sidecar(data.tobytes(), file.size - file.header.size, where)
    kept: dict[str, ShardRecord] = {}
    size = 0
    for key, record in records.items():
        if key in names or key.rpartition("@")[0] in names:
            kept[key] = replace(record, start=size)
            size += record.nbytes
    if len(kept) == len(records):
        return file
    header, sidecar = encode_header(kept), encode_sidecar(kept)
    path = f"{_stem(file)}-{digest(file.path.encode())[:12]}.safetensors"
    new = DataFile(path, len(header) + size, Blob.of(header), Blob.of(sidecar))

    def fill(writer: Writer) -> None:
        writer.write(np.frombuffer(header, np.uint8))
        blocks = [b for b in data_blocks(file.path, file.header.size, records) if b.name in kept]
        for block in blocks:
            block.uses.append(writer.write)
        read_blocks(folder, blocks)

    folder.delete(path)  # what a killed shrink has written of it
    write_file(folder, path, new.size, fill)
    folder.put(new.sidecar_path, sidecar)
    return new


def read_blocks(folder: Store, blocks: list[Block]) -> None:
    """Deliver blocks in their order, checked, on this thread."""
    with closing(BlockReader({block.extent.path: [folder] for block in blocks})) as reader:
        for batch in batches([block.extent for block in blocks]):
            reader.load(blocks[batch])
            note_progress()
            for block in blocks[batch]:
                if isinstance(block.problem, OSError):
                    raise block.problem
                if block.problem is not None:
                    raise damaged(locate(folder, block.extent.path), block.problem)
