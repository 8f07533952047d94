"""Makes a result appear whole or not at all, and never in place of what was not asked to go."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.cleanup import lock_and_prune
from anyshard.engine.commit.folder import SCRATCH, has_marker, list_files, read_summary, token_of
from anyshard.engine.commit.root import Root
from anyshard.errors import CheckpointError, printable
from anyshard.format.foreign import DESCRIPTIONS, ENTRY_FILE, REPLACEABLE_FILE
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.storage import Store, open_store, split_location
from anyshard.storage.local import LocalStore


class Destination:
    """The file or folder that a conversion is to write, and what is there already."""

    def __init__(self, location: str, is_file: bool, overwrite: bool) -> None:
        self.store, self.is_file, self.overwrite = open_store(location), is_file, overwrite
        self.location = self.store.location
        self.local = isinstance(self.store, LocalStore)
        parent, self.name = split_location(location)
        self.parent = open_store(parent)

    def check(self, source: str, by_commit: bool) -> None:
        """`by_commit`: the engine replaces a checkpoint there in its own safe order."""
        where = printable(self.location)
        ours, theirs = (p if "://" in p else os.path.realpath(p) for p in (self.location, source))
        if f"{theirs}/".startswith(f"{ours.rstrip('/')}/") and not self._is_run():
            raise CheckpointError(f"{where} holds the source. Give another destination")
        listing = self.store.list()
        contents = {name: item for name, item in listing.items() if not name.startswith(SCRATCH)}
        item = None if listing or not self.name else self.parent.list().get(self.name)
        if self.is_file and (listing or not self.name or (item is not None and item.is_folder)):
            raise CheckpointError(f"{where} is a folder. Give the file's name: {where}/state.pt")
        if not self.is_file and item is not None and not item.is_folder:
            raise CheckpointError(f"{where} is a file, and this format is a folder")
        exists = item is not None if self.is_file else bool(contents)
        if not exists:
            return
        if by_commit and has_marker(listing) and MANIFEST not in listing:
            return  # a killed attempt, which the engine clears
        if self._is_run():
            raise CheckpointError(
                f"{where} is the root of a run. To add to it, convert to {where}/checkpoint-<step>"
            )
        if not self.overwrite:
            raise CheckpointError(f"{where} exists. Give another destination, or --overwrite")
        if not (self.local or self.is_file or (by_commit and MANIFEST in contents)):
            raise CheckpointError(
                f"{where} cannot be replaced in one step, since an object store cannot rename. "
                "Give another destination, or delete it first"
            )

    def takes_commit(self) -> bool:
        """Whether a checkpoint of ours should be saved right here, and not be renamed into place.

        One that joins a run needs the run's lock and sequence, and a save replaces one atomically.
        """
        return step_of(self.name) is not None or not self.local or MANIFEST in self.store.list()

    def _is_run(self) -> bool:
        return any(step_of(name) is not None for name in self.store.list())

    @contextmanager
    def committed(self) -> Iterator[tuple[Store, str]]:
        """For the engine, which commits by itself: the root, and the checkpoint's name in it."""
        root, name = (self.store, "") if step_of(self.name) is None else (self.parent, self.name)
        try:
            yield root, name
        except BaseException:
            with suppress(CheckpointError, OSError):  # else the next save there clears it
                lock_and_prune(Root(Team(timeout=10), Catalog(root, [name])))
            raise

    @contextmanager
    def staged(self, source: str) -> Iterator[tuple[Store, str]]:
        """An empty folder to write to, and if the result is a file, its name there."""
        name = self.name if self.is_file else ""
        if self.local:
            with self._renamed(source) as folder:
                yield LocalStore(folder), name
        elif self.is_file:  # an object appears when it is complete
            yield self.parent, name
        else:  # targets write the file that readers start from last
            try:
                yield self.store, name
            except BaseException:
                with suppress(CheckpointError, OSError):
                    _delete_all(self.store)
                raise

    @contextmanager
    def _renamed(self, source: str) -> Iterator[str]:
        final = Path(os.path.realpath(self.location))
        # A folder that exists stays: it may be a mount point, or hold other things of the user's.
        inside = final.is_dir()
        # Named after the destination, so that the next attempt settles what a killed one left.
        label = "" if inside else f"-{digest(os.fsencode(final.name))}"
        work = (final if inside else final.parent) / f"{SCRATCH}convert{label}"
        new, old, ready = work / "new", work / "old", work / "ready"

        def settle() -> None:
            """Once the old files are all aside the new ones go in; before that, the old go back."""
            if (winner := ready if ready.exists() else old).exists():
                _move(winner, final, _files(winner))
                LocalStore(str(final)).sync()
            for folder in (old, ready, new):
                shutil.rmtree(folder, ignore_errors=True)

        try:
            with LocalStore(str(work)).lock(0):
                try:
                    settle()
                    self.check(source, by_commit=False)
                    new.mkdir()
                    yield str(new)
                    LocalStore(str(new)).sync()
                    self.check(source, by_commit=False)  # something may have appeared meanwhile
                    if inside:
                        _move(final, old, _displaced(final, _files(new))[::-1])
                        new.rename(ready)
                    else:
                        (new / self.name if self.is_file else new).replace(final)
                        LocalStore(str(final.parent)).sync()
                finally:
                    settle()
        finally:
            with suppress(OSError):
                work.rmdir()


def _in_order(paths: Iterable[str]) -> list[str]:
    """The files that readers start from come last."""
    return sorted(paths, key=lambda p: (p == MANIFEST, bool(ENTRY_FILE.fullmatch(p)), p))


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return _in_order(str(path.relative_to(folder)) for path in found)


def _displaced(folder: Path, coming: Collection[str]) -> list[str]:
    """The checkpoint that is in a folder, and whatever else has a new file's name."""
    store = LocalStore(str(folder))
    files = list_files(store)
    paths = {p for p in files if token_of(p) or has_marker([p]) or REPLACEABLE_FILE.fullmatch(p)}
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
        for emptied in Path(path).parents[:-1]:
            with suppress(OSError):
                (folder / emptied).rmdir()


def _delete_all(store: Store) -> None:
    for name, item in store.list().items():
        if item.is_folder:
            _delete_all(store.child(name))
        else:
            store.delete(name)
