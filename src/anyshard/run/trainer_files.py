"""The paths in a trainer's root, which may be ours or its own. A path may be a URL."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, FolderInfo, folder_name
from anyshard.errors import CheckpointError, printable
from anyshard.interop.files import has_file
from anyshard.run.teams import form_team, operation
from anyshard.storage import Store, is_url, locate, open_store, read_metadata, split_location


def set_aside(path: str) -> str:
    """Free a path for a save. Returns where its contents went, to `delete` after that save."""
    if is_url(path):
        raise CheckpointError(
            f"{printable(path)} is another tool's checkpoint, which an object store cannot replace "
            "atomically. Delete it, or save somewhere else"
        )
    aside = str(Path(path).with_name(f"replaced-{Path(path).name}.{time.time_ns()}"))
    os.rename(path, aside)
    return aside


def put_file(folder: str, name: str, content: bytes) -> None:
    """Write one of a trainer's own small files, atomically and durably."""
    open_store(folder).put(name, content)


def small_file(folder: str, name: str) -> bytes | None:
    """Collective: a small file's contents, from the lowest rank that sees it. None if none does."""
    team, store = form_team(), open_store(folder)

    def read() -> bytes | None:
        with suppress(FileNotFoundError):
            return read_metadata(store, name)
        return None

    def first(contents: list[bytes | None]) -> bytes | None:
        return next((data for data in contents if data is not None), None)

    with operation(team, "resume"):
        looks = team.rank == 0 or not is_url(folder)
        mine = team.call(read, f"reading {printable(locate(store, name))}") if looks else None
        return team.all_reduce(mine, bytes | None, first, bytes | None)


def step_path(root: str, step: int) -> str:
    return os.path.join(root, folder_name(step))


def is_foreign(path: str) -> bool:
    """Whether this rank sees another tool's checkpoint at a path. Any plain file is one."""
    return _is_file(path) or _look(path).status == "foreign"


def is_committed(path: str) -> bool:
    """Whether this rank sees a finished save of ours at a path."""
    return _look(path).status in ("committed", "damaged")


def is_weights_only(path: str) -> bool:
    """Whether this rank sees a shrunk checkpoint at a path."""
    summary = _look(path).summary
    return summary is not None and summary.weights_only


def is_foreign_anywhere(path: str) -> bool:
    """Collective: whether any rank sees another tool's checkpoint at a path."""
    team = form_team()
    with operation(team, "resume"):
        return team.any(is_foreign(path))


def saved_at(path: str) -> int:
    """The clock of a checkpoint of ours, or when another tool's was written, in microseconds."""
    if _is_file(path):
        parent, name = split_location(path)
        return int(open_store(parent).list()[name].written * 1e6)
    if (ours := _look(path).checkpoint) is not None:
        return ours.lineage.clock
    return int(max((item.written for item in open_store(path).list().values()), default=0) * 1e6)


def _is_file(path: str) -> bool:
    if not is_url(path):
        return os.path.isfile(path)
    parent, name = split_location(path)
    return bool(name) and has_file(open_store(parent), name)


def _look(path: str) -> FolderInfo:
    return Catalog(open_store(path), [""]).look("")


def delete_path(path: str) -> bool:
    """Delete a checkpoint, ours or another tool's, with all else in its folder. False if held."""
    if os.path.islink(path) or _is_file(path):
        parent, name = split_location(path)
        open_store(parent).delete(name)
        return True
    summary = _look(path).summary  # ours goes in the order that is safe against a kill
    if summary is not None and not folders.remove(open_store(path), summary):
        return False
    if is_url(path):
        delete_tree(open_store(path))
    else:
        shutil.rmtree(path, ignore_errors=True)
    return True


def delete_tree(folder: Store) -> None:
    for name, item in folder.list(brief=True).items():
        if item.is_folder and not item.is_link:
            delete_tree(folder.child(name))
        else:
            folder.delete(name)
    folder.remove_folder()
