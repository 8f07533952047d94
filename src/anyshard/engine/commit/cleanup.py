"""Deletes expired checkpoints and what killed saves left. A failure here is only a warning."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import CheckpointInfo, FolderInfo, committed_in, merge_disks
from anyshard.engine.commit.root import PROBE, Root
from anyshard.errors import log, printable, some

# Given a root's checkpoints, newest first, the names of the expired ones. Only rank 0 asks.
Retention = Callable[[list[CheckpointInfo]], Collection[str]]


def keep_all(checkpoints: list[CheckpointInfo]) -> Collection[str]:
    return ()


class _Decision(NamedTuple):
    """What rank 0 tells the leaders, once it knows what all disks hold."""

    expired: list[str]
    newest: dict[str, str]  # for each committed folder its last token; empty if that lacks files


def lock_and_prune(root: Root, retention: Retention = keep_all) -> list[str]:
    """Collective: `prune` outside a save."""
    root.find_leaders()
    with ExitStack() as locks:
        if root.is_leader:
            root.call(lambda: locks.enter_context(root.lock()), "locking")
        return prune(root, retention, fresh=None)


def prune(root: Root, retention: Retention, fresh: str | None) -> list[str]:
    """Collective, under the lock. `fresh` has just been committed. Returns the expired names."""
    where, found = printable(root.store.location), []
    if root.is_leader:
        with _warning(f"listing {where}"):
            found = root.call(root.catalog.scan, "listing")

    def choose(reports: list[list[CheckpointInfo]]) -> _Decision:
        checkpoints = merge_disks(reports)
        newest = {info.name: info.token if info.whole else "" for info in reversed(checkpoints)}
        return _Decision(list(retention(checkpoints)), newest)

    decision = root.team.all_reduce(committed_in(found), list[CheckpointInfo], choose, _Decision)
    if found:
        with _warning(f"pruning {where}"):
            root.call(lambda: _delete(root, found, decision, fresh), "pruning")
    return decision.expired


def _delete(root: Root, found: list[FolderInfo], decision: _Decision, fresh: str | None) -> None:
    links = root.links()
    for info in found:
        if info.name in links and info.name != fresh:
            continue
        folder, summary = root.store.child(info.name), info.summary
        with _warning(f"removing files of {printable(folder.location)}"):
            if summary is None:
                # Without a manifest here, it may still hold files that another disk has committed.
                needed = info.name in decision.newest and info.name not in decision.expired
                if info.is_leftover and not needed:
                    folders.clean(folder, None)
            elif info.name in decision.expired:
                folders.remove(folder, summary)
            elif info.name == fresh:
                folders.clean(folder, summary)
            elif info.unfinished and decision.newest[info.name] == summary.token:
                if folders.untouched(folder, summary):
                    folders.clean(folder, summary)
    if fresh is not None:
        for path in root.store.list():
            if path.startswith(PROBE):  # a killed job's; a living one probes again
                root.store.delete(path)


def clear_unfinished(root: Root, found: Sequence[FolderInfo]) -> None:
    """On a leader before a save, so that killed saves cannot keep the disk full for ever.

    With several disks, a folder without a manifest may be part of a checkpoint that another disk
    has committed. That is left to `prune`, which knows.
    """
    if len(set(root.leaders)) == 1:
        names = [info.name for info in found if info.is_leftover]
        with _warning(f"clearing {some(names)}"):
            for name in names:
                folders.clean(root.store.child(name), None)


@contextmanager
def _warning(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("%s failed: %s", doing, printable(error))
