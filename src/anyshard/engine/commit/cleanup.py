"""Deletes expired checkpoints and what killed saves left. A failure here is only a warning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import CheckpointInfo, FolderInfo, committed_in, merge_disks
from anyshard.engine.commit.lineage import superseded
from anyshard.engine.commit.root import PROBE, Root
from anyshard.engine.commit.survey import TIER_NOTE, read_tier_note
from anyshard.errors import log, printable
from anyshard.format.lineage import Lineage
from anyshard.ranks.watchdog import for_each

_FOLDER_THREADS = 4
_MOST_RECHECKED = 16  # so that a save's calls do not grow with `keep`


class Expiry(NamedTuple):
    """What a retention policy says of a lineage's checkpoints, by name."""

    expired: Sequence[str] = ()
    counted: Sequence[str] = ()  # those that are kept in their place, the most needed first


# Given one lineage's checkpoints, newest first. Only rank 0 asks.
Retention = Callable[[list[CheckpointInfo]], Expiry]


def keep_all(checkpoints: list[CheckpointInfo]) -> Expiry:
    return Expiry()


class Commit(NamedTuple):
    """The checkpoint that has just been committed."""

    name: str
    lineage: Lineage
    replaced: str | None  # the token of the save that was in its folder on this disk


class Pruned(NamedTuple):
    """The outcome of pruning."""

    expired: list[str]
    others: list[str]  # checkpoints of other lineages, which are never pruned


class _Report(NamedTuple):
    """What a leader tells rank 0 of its disk."""

    checkpoints: list[CheckpointInfo]
    write_back: bool


class _Decision(NamedTuple):
    """What rank 0 tells the leaders, once it knows what all disks hold."""

    pruned: Pruned
    counted: list[str]
    newest: dict[str, str]  # for each committed folder its last token; empty if that lacks files


def lock_and_prune(root: Root, retention: Retention = keep_all) -> list[str]:
    """Collective: `prune` outside a save, as the newest checkpoint's job would."""
    root.find_leaders()
    with ExitStack() as locks:
        if root.is_leader:
            root.call(lambda: locks.enter_context(root.lock()), "locking")
        return prune(root, retention, fresh=None).expired


def expire(
    checkpoints: list[CheckpointInfo], retention: Retention, write_back: bool
) -> tuple[list[str], list[str]]:
    """The expired and the counted among one lineage's checkpoints."""
    expired, counted = retention(checkpoints)
    if write_back:  # the newest may not have been uploaded yet, so nothing goes on its word
        before = retention(checkpoints[1:])
        expired, counted = sorted({*expired} & {*before.expired}), [*counted, *before.counted]
    return list(expired), list(dict.fromkeys(counted))[:_MOST_RECHECKED]


def prune(root: Root, retention: Retention, fresh: Commit | None) -> Pruned:
    """Collective, under the lock: apply `retention` to the lineage of `fresh`."""
    where, catalog = printable(root.store.location), root.catalog

    def look() -> list[FolderInfo]:
        if fresh is None:
            return catalog.scan()
        catalog.look(fresh.name)
        catalog.recheck(name for name in catalog.cache.counted if name != fresh.name)
        return catalog.found

    def choose(reports: list[_Report]) -> _Decision:
        checkpoints = merge_disks(report.checkpoints for report in reports)
        newest = {info.name: info.token if info.whole else "" for info in reversed(checkpoints)}
        if not checkpoints:
            return _Decision(Pruned([], []), [], newest)
        lineage = checkpoints[0].lineage if fresh is None else fresh.lineage
        own = superseded(lineage, checkpoints)
        tokens = {info.token for info in own}
        others = [info.name for info in checkpoints if info.token not in tokens]
        spared = {*others, *(info.name for info in root.whole_on_one_disk(own, lineage))}
        expired, counted = expire(own, retention, any(report.write_back for report in reports))
        return _Decision(Pruned([n for n in expired if n not in spared], others), counted, newest)

    found: list[FolderInfo] = []
    if root.is_leader:
        with _warning(f"listing {where}"):
            found = root.call(look, "listing")
    mine = _Report(committed_in(found), root.is_leader and root.store.write_back)
    decision = root.team.all_reduce(mine, _Report, choose, _Decision)
    changed: set[str] = set()
    if found:
        catalog.cache.counted = decision.counted
        with _warning(f"pruning {where}"):
            root.call(lambda: _delete(root, found, decision, fresh, changed), "pruning")
    expired = [name for name in decision.pruned.expired if name not in changed]
    return decision.pruned._replace(expired=expired)


def _delete(
    root: Root,
    found: list[FolderInfo],
    decision: _Decision,
    fresh: Commit | None,
    changed: set[str],
) -> None:
    """On a leader. Folders that are no longer as they were `found` stay, and join `changed`."""
    catalog, expired = root.catalog, set(decision.pruned.expired)
    links = catalog.links

    def is_due(info: FolderInfo) -> bool:
        if info.name in links or (fresh is not None and info.name == fresh.name):
            return False
        if info.summary is None:
            # Without a manifest here, it may still hold files that another disk has committed.
            return info.is_leftover and (info.name not in decision.newest or info.name in expired)
        is_newest = decision.newest[info.name] == info.summary.token
        return info.name in expired or (info.unfinished and is_newest)

    def delete(info: FolderInfo) -> None:
        folder = root.store.child(info.name)
        with _warning(f"removing files of {printable(folder.location)}"):
            now = catalog.look(info.name)
            if (now.status, now.checkpoint) != (info.status, info.checkpoint):
                changed.add(info.name)
            elif now.summary is None:
                _clear(root, now)
            elif info.name in expired:
                catalog.forget(info.name)
                folders.remove(folder, now.summary)
                _settle(root, info.name)
            else:
                if folders.untouched(folder, now.summary):
                    folders.clean(folder, now.summary)
                catalog.cache.folders[info.name] = now._replace(unfinished=False)

    if fresh is not None:
        _clean_up_after(root, fresh)
    for_each(delete, filter(is_due, found), _FOLDER_THREADS)


def _clean_up_after(root: Root, fresh: Commit) -> None:
    """Delete what the commit has replaced, and what killed jobs left at the top of the root."""
    catalog, folder = root.catalog, root.store.child(fresh.name)
    with _warning(f"removing files of {printable(folder.location)}"):
        if (summary := catalog.cache.folders[fresh.name].summary) is not None:
            folders.clean(folder, summary, spare=fresh.replaced if root.store.write_back else None)
        catalog.cache.last_save = catalog.look(fresh.name).checkpoint
    with _warning(f"removing files of {printable(root.store.location)}"):
        note = read_tier_note(catalog)
        if note is not None and note.lineage.clock <= fresh.lineage.clock:
            root.store.delete(TIER_NOTE)
        for path in catalog.listing:
            if path.startswith((PROBE, folders.TEMPORARY)):  # a living job probes again
                root.store.delete(path)


def clear_unfinished(root: Root) -> None:
    """On a leader before a save, so that killed saves cannot keep the disk full for ever.

    With several disks, a folder without a manifest may be part of a checkpoint that another disk
    has committed. That is left to `prune`, which knows.
    """

    def clear(name: str) -> None:
        with _warning(f"clearing {printable(name or root.store.location)}"):
            _clear(root, root.catalog.look(name))

    if root.disks == 1:
        names = {info.name for info in root.catalog.found if info.is_leftover}
        for_each(clear, sorted(names - root.catalog.links), _FOLDER_THREADS)


def _clear(root: Root, info: FolderInfo) -> None:
    if info.is_leftover:
        folders.clean(root.store.child(info.name), None)
        _settle(root, info.name)


def _settle(root: Root, name: str) -> None:
    """Nothing of ours is left in this folder. Some stores go on listing it all the same."""
    root.catalog.cache.folders[name] = FolderInfo(name, "uncommitted")


@contextmanager
def _warning(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("%s failed: %s", doing, printable(error))
