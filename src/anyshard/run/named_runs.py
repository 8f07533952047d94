"""What a trainer that names its own folders finds in them when it starts."""

import os
from collections.abc import Collection
from typing import NamedTuple

from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.cleanup import lock_and_prune
from anyshard.engine.commit.named import OwnCatalog, RunCatalog, is_named
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.survey import Survey, require_newest, survey
from anyshard.errors import log, printable
from anyshard.format.foreign import NOTICE_TO_LIGHTNING as NOTICE_TO_LIGHTNING
from anyshard.format.manifest import MANIFEST
from anyshard.format.names import top
from anyshard.ranks.team import Team
from anyshard.run.sources import resolve
from anyshard.run.teams import form_team, operation
from anyshard.run.trainer_files import saved_at
from anyshard.storage import Store, is_url, locate, open_store
from anyshard.storage.base import TEMPORARY


class Saved(NamedTuple):
    """A finished checkpoint."""

    path: str
    clock: int  # when it was saved, in microseconds
    step: int | None  # None for one that the stock trainer wrote


class Contents(NamedTuple):
    """What a root holds."""

    saves: list[Saved]
    others: list[str]  # the paths of damaged checkpoints, and of those under unknown names


def contents_of(root: str, timeout: float, clear: bool = False) -> Contents:
    """Collective. With `clear`, delete what killed saves left, so their names are free again."""
    team, store = form_team(None, timeout), open_store(root, timeout)
    with operation(team, "resume"):
        found = survey(team, [OwnCatalog(store)], thorough=True)
        require_newest(found, store.location)
        broken = [*found.unreadable, *(info.name for info in found.checkpoints if not info.whole)]
        if team.rank == 0:
            for name in (*broken, *found.unfinished):
                log.warning("passed over %s, which is incomplete", printable(locate(store, name)))
        saves = [
            Saved(locate(store, info.name), info.lineage.clock, info.step)
            for info in found.checkpoints
            if info.whole
        ]
        stock = [locate(store, name) for name in found.foreign if is_named(name)]
        saves += team.broadcast(lambda: [Saved(p, saved_at(p), None) for p in stock], list[Saved])
        others = [] if saves else [*broken, *_unknown(team, store, found)]
        if clear and found.unfinished:
            lock_and_prune(Root(team, OwnCatalog(store), quiet=True))
    return Contents(saves, [locate(store, name) for name in others])


def _unknown(team: Team, store: Store, found: Survey) -> list[str]:
    """Collective: the checkpoints whose names are not `*.ckpt`."""
    unfinished = tuple(f"{name}/" for name in found.unfinished)
    by_step = survey(team, [Catalog(store)], found.disks)
    names = {*found.foreign, *by_step.foreign, *by_step.unreadable}
    names.update(info.name for info in by_step.checkpoints)
    return sorted(name for name in names if not name.startswith(unfinished))


def has_keys(path: str, keys: Collection[str], timeout: float) -> bool:
    """Collective: whether a checkpoint of ours has all these keys of a state."""
    team = form_team(None, timeout)
    with operation(team, "resume"):
        return set(keys) <= set(map(top, resolve(team, path)[0].open().entries))


def is_named_run(path: str) -> bool:
    """Whether this rank sees a folder with `*.ckpt` checkpoints in it, which is none itself."""
    if is_named(os.path.basename(path)):
        return False
    catalog = RunCatalog(open_store(path))
    return bool(catalog.names()) and catalog.is_named and MANIFEST not in catalog.listing


def reserve(path: str) -> None:
    """Make a folder exist now, for a trainer that looks for a free name during the save to it."""
    if is_url(path):
        open_store(path).touch(f"{TEMPORARY}name")  # the save deletes it
    else:
        os.makedirs(path, exist_ok=True)
