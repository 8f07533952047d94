"""Deletes expired checkpoints and what killed saves left. A failure here is only a warning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import (
    Catalog,
    CheckpointInfo,
    FolderInfo,
    committed_in,
)
from anyshard.engine.commit.lineage import newest, superseded
from anyshard.engine.commit.reports import DiskReport, RootReport, decide_for_disks
from anyshard.engine.commit.root import PROBE, Root
from anyshard.engine.commit.shrink import shrink_or_warn
from anyshard.engine.commit.survey import TIER_NOTE, read_tier_note, resumable
from anyshard.errors import log, printable
from anyshard.format.lineage import Lineage
from anyshard.ranks.watchdog import for_each
from anyshard.storage.base import TEMPORARY
from anyshard.storage.holds import HOLD, clear_dead_holds, is_held

_FOLDER_THREADS = 4
_MOST_RECHECKED = 16  # so that a save's calls do not grow with `keep`


class Expiry(NamedTuple):
    """What a retention policy says of a lineage's checkpoints, by name."""

    expired: Sequence[str] = ()
    counted: Sequence[str] = ()  # those that are kept in their place, the most needed first
    shrunk: Sequence[str] = ()  # those that are kept as weights only, and are still more than that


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
    counted: list[str]  # those that the next save must look at again


class Decision(NamedTuple):
    """What rank 0 tells the leaders, once it knows what all disks hold."""

    pruned: Pruned
    last_tokens: dict[str, str]  # by committed folder; empty if that save lacks files
    to_shrink: dict[str, str] = {}  # noqa: RUF012  # tokens by folder


def lock_and_prune(root: Root, retention: Retention = keep_all) -> list[str]:
    """Collective: `prune` outside a save, as the newest checkpoint's job would."""
    root.find_leaders()
    with ExitStack() as locks:
        if root.is_leader:
            root.call(lambda: locks.enter_context(root.lock()), "locking")
        return prune(root, retention, fresh=None).expired


def report_disk(catalog: Catalog) -> DiskReport:
    """The report on a root that has just been scanned."""
    checkpoints, note = committed_in(catalog.found), read_tier_note(catalog)
    return DiskReport(checkpoints, catalog.root.write_back, None if note is None else note.lineage)


def expire(
    root: Root, report: RootReport, retention: Retention, lineage: Lineage | None = None
) -> Decision:
    """Apply `retention` to what a save supersedes; by default, the root's newest checkpoint."""
    checkpoints = report.checkpoints
    if not checkpoints:
        return Decision(Pruned([], [], []), last_tokens={})
    lineage = lineage or newest(checkpoints).lineage
    own = superseded(lineage, checkpoints)
    expired, counted, shrunk = retention(own)
    if report.write_back:
        before = retention(own[1:])  # the newest may not be uploaded yet: nothing goes on its word
        expired, counted = sorted({*expired} & {*before.expired}), [*counted, *before.counted]
        shrunk = [name for name in shrunk if name in before.shrunk]
    tokens = {info.token for info in own}
    others = [info.name for info in checkpoints if info.token not in tokens]
    spared = {*others, *(info.name for info in root.whole_on_one_disk(own, lineage))}
    for note in report.notes:
        spared.update(info.name for info in resumable(checkpoints, note)[:1])
    pruned = Pruned(
        expired=[name for name in expired if name not in spared],
        others=others,
        counted=list(dict.fromkeys(counted))[:_MOST_RECHECKED],
    )
    last_tokens = {info.name: info.token if info.whole else "" for info in reversed(checkpoints)}
    due, failed = {*shrunk} - spared - root.catalog.links, root.catalog.cache.unshrinkable
    to_shrink = {i.name: i.token for i in reversed(own) if i.name in due and i.token not in failed}
    return Decision(pruned, last_tokens, to_shrink)


def prune(root: Root, retention: Retention, fresh: Commit | None) -> Pruned:
    """Collective, under the lock: delete what has expired now that `fresh` is committed."""
    where, catalog = printable(root.store.location), root.catalog

    def look() -> DiskReport:
        if fresh is None:
            catalog.scan()
            return report_disk(catalog)
        catalog.look(fresh.name)
        catalog.recheck(name for name in catalog.cache.counted if name != fresh.name)
        return DiskReport(committed_in(catalog.found), root.store.write_back)

    def decide(report: RootReport) -> Decision:
        return expire(root, report, retention, None if fresh is None else fresh.lineage)

    mine, found = DiskReport(), list[FolderInfo]()
    if root.is_leader:
        with _warning(f"listing {where}"):
            mine, found = root.call(look, "listing"), catalog.found
    decision = decide_for_disks(root.team, mine, decide, Decision)
    changed: set[str] = set()
    if found:
        catalog.cache.counted = decision.pruned.counted
        with _warning(f"pruning {where}"):
            changed = root.call(lambda: _delete(root, found, decision, fresh), "pruning")
    for name, token in decision.to_shrink.items():
        shrink_or_warn(root, name, token)
    expired = [name for name in decision.pruned.expired if name not in changed]
    return decision.pruned._replace(expired=expired)


def _delete(
    root: Root, found: list[FolderInfo], decision: Decision, fresh: Commit | None
) -> set[str]:
    """On a leader. Returns the folders that stay because they are held, or have changed."""
    catalog, expired, changed = root.catalog, set(decision.pruned.expired), set()
    links = catalog.links

    def is_due(info: FolderInfo) -> bool:
        if info.name in links or (fresh is not None and info.name == fresh.name):
            return False
        if info.summary is None:
            # Without a manifest here, it may still hold files that another disk has committed.
            return info.is_leftover and (
                info.name not in decision.last_tokens or info.name in expired
            )
        is_newest = decision.last_tokens[info.name] == info.summary.token
        return info.name in expired or (info.unfinished and is_newest)

    def delete(info: FolderInfo) -> None:
        folder = root.store.child(info.name)
        changing = catalog.changing(info.name, root.team.watchdog.timeout * 0.7)
        with _warning(f"removing files of {printable(folder.location)}"), changing:
            now = catalog.look(info.name)
            if (now.status, now.checkpoint) != (info.status, info.checkpoint):
                changed.add(info.name)
            elif now.summary is None:
                _clear(root, now)
            elif info.name in expired:
                catalog.forget(info.name)
                if folders.remove(folder, now.summary):
                    _settle(root, info.name)
                else:
                    catalog.cache.folders[info.name] = now
                    changed.add(info.name)
            elif not is_held(folder, other_than=now.summary.token):
                if folders.untouched(folder, now.summary, now.files):
                    folders.clean(folder, now.summary)
                catalog.cache.folders[info.name] = now._replace(unfinished=False)

    if fresh is not None:
        _clean_up_after(root, fresh)
    for_each(delete, filter(is_due, found), _FOLDER_THREADS)
    if any(path.startswith(HOLD) for path in catalog.listing):
        clear_dead_holds(root.store)
    return changed


def _clean_up_after(root: Root, fresh: Commit) -> None:
    """Delete what the commit has replaced, and what killed jobs left at the top of the root."""
    catalog, folder = root.catalog, root.store.child(fresh.name)
    with _warning(f"removing files of {printable(folder.location)}"):
        summary = catalog.cache.folders[fresh.name].summary
        # A follower may be reading the replaced save. Its files then stay, and so does the marker.
        if summary is not None and not (fresh.replaced and is_held(folder, summary.token)):
            folders.clean(folder, summary, spare=fresh.replaced if root.store.write_back else None)
        catalog.cache.last_save = catalog.look(fresh.name).checkpoint
    with _warning(f"removing files of {printable(root.store.location)}"):
        note, lineage = read_tier_note(catalog), fresh.lineage
        if note and note.lineage.job in (lineage.job, *lineage.ancestors, *lineage.rolled_back):
            root.store.delete(TIER_NOTE)
        for path in catalog.listing:
            if path.startswith((PROBE, TEMPORARY)):  # a living job probes again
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
