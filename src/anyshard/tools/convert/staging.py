"""Makes a result appear whole or not at all, and never in place of what was not asked to go."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.cleanup import lock_and_prune
from anyshard.engine.commit.folder import SCRATCH, has_marker
from anyshard.engine.commit.root import Root
from anyshard.errors import CheckpointError, printable
from anyshard.format.manifest import MANIFEST
from anyshard.ranks.team import Team
from anyshard.storage import FileInfo, Store, open_store, split_location
from anyshard.storage.local import LocalStore
from anyshard.storage.local.scratch import clear_scratch
from anyshard.tools.convert.workspace import Workspace


class Destination:
    """The file or folder that a conversion is to write, and what is there already."""

    def __init__(self, location: str, is_file: bool, overwrite: bool) -> None:
        self.store, self.is_file, self.overwrite = open_store(location), is_file, overwrite
        self.location = self.store.location
        self.local = isinstance(self.store, LocalStore)
        parent, self.name = split_location(location)
        self.parent = open_store(parent)

    def clear_leftovers(self) -> None:
        """Clear what killed conversions have left."""
        clear_scratch()
        if self.local:
            Workspace.clear_leftovers(Path(os.path.realpath(self.location)))

    def _item(self) -> FileInfo | None:
        if not self.local:
            return self.parent.list().get(self.name)
        # Not by a listing, which a shared parent folder may forbid.
        return FileInfo(0, os.path.isdir(self.location)) if os.path.exists(self.location) else None

    def check(self, source: str, by_commit: bool) -> None:
        """`by_commit`: the engine replaces a checkpoint there in its own safe order."""
        where = printable(self.location)
        ours, theirs = (p if "://" in p else os.path.realpath(p) for p in (self.location, source))
        if f"{theirs}/".startswith(f"{ours.rstrip('/')}/") and not self._is_run():
            raise CheckpointError(f"{where} holds the source. Give another destination")
        listing = self.store.list()
        contents = {name: item for name, item in listing.items() if not name.startswith(SCRATCH)}
        item = None if listing or not self.name else self._item()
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
            with self._on_a_mount(source) as folder:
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
    def _on_a_mount(self, source: str) -> Iterator[str]:
        workspace = Workspace.choose(Path(os.path.realpath(self.location)), self.is_file)
        with workspace.locked(), workspace.stage() as staged:
            self.check(source, by_commit=False)
            yield str(staged)
            self.check(source, by_commit=False)  # something may have appeared meanwhile
            workspace.publish(staged)


def _delete_all(store: Store) -> None:
    for name, item in store.list().items():
        if item.is_folder:
            _delete_all(store.child(name))
        else:
            store.delete(name)
