"""Puts a conversion's files in place on a mount, and undoes or completes what a kill interrupted.

The best way is one rename of the finished folder. Where the folder exists already, or the mount
cannot rename one atomically, the files move one by one, and those that readers start from go last.
Where not even files can be renamed, they are written to a local disk and copied in that order.
"""

import filecmp
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import msgspec

from anyshard.engine.commit.folder import SCRATCH, has_marker, list_files, read_summary, token_of
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.foreign import DESCRIPTIONS, ENTRY_FILE, REPLACEABLE_FILE
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import digest, is_inside
from anyshard.storage.base import TEMPORARY, LockCheck
from anyshard.storage.local import LocalStore
from anyshard.storage.local.files import FileReader, copy_contents
from anyshard.storage.local.scratch import scratch_folder
from anyshard.storage.local.store import CANNOT_RENAME

_NAME = f"{SCRATCH}convert"
_LEASE_WAIT_SECONDS = 30  # a killed attempt's lease on another host runs out in a third of this


class Workspace:
    """The hidden folder in which the file or folder `final` is prepared.

    `new` holds the result, and `old` the files that it displaces. While the result moves in, a
    journal says how to settle a kill: `ready` to go on, and `incoming`, which lists it, to go back.
    """

    def __init__(self, final: Path, folder: Path, is_file: bool = False) -> None:
        self._final, self._is_file, self._folder = final, is_file, folder
        self._store = LocalStore(str(folder))
        self._into = final.parent if is_file else final
        self._new, self._old = folder / "new", folder / "old"
        self._ready, self._incoming = folder / "ready", folder / "incoming"
        self._check_lock: LockCheck = lambda: None

    @classmethod
    def choose(cls, final: Path, is_file: bool) -> "Workspace":
        # A folder that exists stays: it may be a mount point, or hold other things of the user's.
        return cls(final, final / _NAME if final.is_dir() else _beside(final), is_file)

    @classmethod
    def clear_leftovers(cls, final: Path) -> None:
        """Settle what killed attempts at `final` left, whichever format they were writing."""
        for folder in (_beside(final), final / _NAME):
            if os.path.isdir(folder):
                with cls(final, folder).locked():
                    pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other attempts out, and leave nothing behind."""
        try:
            wait = _LEASE_WAIT_SECONDS if self._store.remote else 0
            with self._store.lock(wait) as self._check_lock:
                self._settle()
                try:
                    yield
                finally:
                    self._check_lock()  # after a long pause, the folder may be another attempt's
                    self._settle()
        finally:
            self._remove_folder()

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """An empty folder to write the result to."""
        if self._can_rename:
            self._new.mkdir()
            yield self._new
        else:
            self._displaced_by([])  # so that a refusal comes before the work
            with scratch_folder() as folder:
                yield Path(folder)

    def publish(self, staged: Path) -> None:
        self._check_lock()
        LocalStore(str(staged)).sync()
        if self._can_rename and self._rename_whole():
            LocalStore(str(self._final.parent)).sync()
            return
        paths = _files(staged)
        if displaced := self._displaced_by(paths):
            _move(self._final, self._old, displaced[::-1])
            self._store.put(self._ready.name, b"\n")  # `_settle` does the rest
        else:
            self._add(staged, paths)

    def _displaced_by(self, paths: Collection[str]) -> list[str]:
        if self._is_file:
            displaced = [self._final.name] if self._final.exists() else []
        else:
            displaced = _displaced(self._final, paths)
        if displaced and not self._can_rename:
            raise CheckpointError(
                f"{printable(self._final)} cannot be replaced in one step, since its mount cannot "
                "rename. Give another destination, or delete it first"
            )
        return displaced

    @cached_property
    def _can_rename(self) -> bool:
        before, after = (self._folder / f"{TEMPORARY}{name}" for name in ("before", "after"))
        try:
            before.write_bytes(b"\n")
            os.replace(before, after)
        except OSError as error:
            if error.errno not in CANNOT_RENAME:
                raise
            before.unlink()
            return False
        after.unlink()
        return True

    def _rename_whole(self) -> bool:
        if self._is_file:
            (self._new / self._final.name).replace(self._final)
            return True
        # A FUSE program may rename a folder by moving its files, in any order.
        if self._final.exists() or self._store.mount.is_fuse:
            return False
        try:
            self._new.replace(self._final)
        except OSError:  # if the cause is another, it will also stop the files
            return False
        return True

    def _add(self, staged: Path, paths: Sequence[str]) -> None:
        """Bring in files that displace nothing."""
        sizes = {path: (staged / path).stat().st_size for path in paths}
        with open(self._incoming, "xb") as journal:
            journal.write(msgspec.json.encode((self._is_file, sizes)))
            journal.flush()
            os.fsync(journal.fileno())
        into = LocalStore(str(self._into))
        for path in paths:
            if self._can_rename:
                _move(staged, self._into, [path])
                continue
            with (
                closing(FileReader(str(staged / path))) as reader,
                closing(into.create(path, reader.size)) as writer,
            ):
                copy_contents(reader, writer)
                writer.finish()
        into.sync()
        LocalStore(str(self._final.parent)).sync()
        self._incoming.unlink()

    def _settle(self) -> None:
        """Once the old files are all aside the new ones go in; before that, the old go back."""
        for temporary in self._folder.glob(f"{TEMPORARY}*"):
            temporary.unlink(missing_ok=True)
        if self._incoming.exists():
            self._take_back()
        if self._ready.exists():
            # Older releases rename the result's folder to `ready`.
            winner = self._ready if self._ready.is_dir() else self._new
        else:
            winner = self._old
        if paths := _files(winner):
            self._require_vacant(winner, paths)
            _move(winner, self._final, paths)
            LocalStore(str(self._final)).sync()
        # Without `ready`, any old file that stayed would later go back.
        for path in _files(self._old):
            (self._old / path).unlink()
        if self._ready.is_file():
            self._ready.unlink()
        for folder in (self._old, self._ready, self._new):
            shutil.rmtree(folder, ignore_errors=True)

    def _require_vacant(self, folder: Path, paths: Sequence[str]) -> None:
        """Refuse to settle over files that somebody has put in the destination since the kill."""
        taken = [path for path in paths if os.path.lexists(self._final / path)]
        # A bucket renames by copying, and so may be left with a file under both names.
        same, _, _ = filecmp.cmpfiles(folder, self._final, taken, shallow=False)
        if others := sorted({*taken} - {*same}):
            raise CheckpointError(
                f"{printable(self._final)} has files that were written since a conversion to it "
                f"was killed ({some(others)}). Take what you need from {printable(self._folder)}, "
                "which has what that conversion wrote and replaced, and delete that folder"
            )

    def _take_back(self) -> None:
        """Delete the part of a result that has arrived, so that the same command can run again."""
        is_file, sizes = False, dict[str, int]()
        with suppress(msgspec.MsgspecError):  # a journal that was cut short: nothing has moved yet
            journal = self._incoming.read_bytes()
            is_file, sizes = msgspec.json.decode(journal, type=tuple[bool, dict[str, int]])
        into = self._final.parent if is_file else self._final
        ours = [p for p in sizes if (p == self._final.name if is_file else is_inside(p))]
        found = {path: (into / path).stat().st_size for path in ours if (into / path).is_file()}
        store = LocalStore(str(into))
        others = [] if is_file else [p for p in list_files(store) if p not in sizes]
        if self._is_part(found, sizes) and not any(map(_is_checkpoint_file, others)):
            for path in reversed(_in_order(found)):
                store.delete(path)
            for path in ours:
                _remove_emptied(into, path)
            if not is_file and self._folder.parent != self._final:
                store.remove_folder()
        self._incoming.unlink()

    def _is_part(self, found: dict[str, int], sizes: dict[str, int]) -> bool:
        """Whether these files are an unfinished result, and not what somebody has put there since.

        One file of another size speaks for all: other weights of the same model have our sizes.
        """
        if not sizes or found.get(last := _in_order(sizes)[-1]) == sizes[last]:
            return False
        short = [path for path in found if found[path] < sizes[path]]
        if any(found[path] > sizes[path] for path in found):
            return False
        return not short or (short == _in_order(found)[-1:] and not self._can_rename)

    def _remove_folder(self) -> None:
        # FUSE and NFS keep a file that was deleted while open under another name, for a moment.
        for pause in (0, 0.01, 0.1, 0.5):
            time.sleep(pause)
            with suppress(OSError):
                self._folder.rmdir()
            if not self._store.remote or not self._folder.exists():
                return


def _beside(final: Path) -> Path:
    """Named after the destination, so that the next attempt finds what a killed one left."""
    return final.parent / f"{_NAME}-{digest(os.fsencode(final.name))}"


def _in_order(paths: Iterable[str]) -> list[str]:
    """The files that readers start from come last."""
    return sorted(paths, key=lambda p: (p == MANIFEST, bool(ENTRY_FILE.fullmatch(p)), p))


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return _in_order(str(path.relative_to(folder)) for path in found)


def _is_checkpoint_file(path: str) -> bool:
    ours = path == MANIFEST or token_of(path) or has_marker([path])
    return bool(ours or REPLACEABLE_FILE.fullmatch(path))


def _displaced(folder: Path, coming: Collection[str]) -> list[str]:
    """The checkpoint that is in a folder, and whatever else has a new file's name."""
    store = LocalStore(str(folder))
    files = list_files(store)
    paths = set(filter(_is_checkpoint_file, files))
    with suppress(FileNotFoundError, CheckpointError):
        paths.update(read_summary(store).fixed_names)
    paths.update(coming, DESCRIPTIONS, [MANIFEST])
    for path in paths:
        parent = (folder / path).parent
        if (folder / path).is_dir() or parent.resolve() != parent or parent.is_file():
            raise CheckpointError(
                f"{printable(folder / path)} cannot be replaced, since a folder, a file or a link "
                "is in the way. Give another destination"
            )
    return _in_order(path for path in paths if os.path.lexists(folder / path))


def _move(folder: Path, into: Path, paths: Sequence[str]) -> None:
    for path in paths:
        (into / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).rename(into / path)
        _remove_emptied(folder, path)


def _remove_emptied(folder: Path, path: str) -> None:
    for emptied in Path(path).parents[:-1]:
        with suppress(OSError):
            (folder / emptied).rmdir()
