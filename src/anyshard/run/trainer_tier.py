"""A fast tier in front of a trainer's root, in which the trainer chooses the folders' names.

The tier always has `checkpoint-<step>` folders. A copy takes the name that the trainer gave.
"""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from anyshard.engine.commit.catalog import Catalog, FolderInfo
from anyshard.engine.commit.lineage import ancestors
from anyshard.engine.commit.named import RunCatalog
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.survey import TIER_NOTE, survey
from anyshard.errors import CheckpointError
from anyshard.format.lineage import Lineage
from anyshard.ranks.team import Team
from anyshard.run.retention import RunRetention
from anyshard.run.saver import Saver, SaveTarget
from anyshard.run.teams import form_team, operation
from anyshard.run.tiers import Destination, Promoter
from anyshard.run.trainer_files import saved_at
from anyshard.run.trainer_options import TrainerOptions
from anyshard.storage import locate, open_store

_NEVER = 1 << 63


class Arrival(NamedTuple):
    """A save that is durable at the trainer's path: its root, and what it has pruned there."""

    root: Root
    expired: list[str]


class _AnyFolders(RunCatalog):
    """Every folder of a root, with the lineage that it was saved with. Only for reading."""

    def names(self) -> list[str]:
        super().names()
        return [name for name, item in self.listing.items() if item.is_folder]

    def _look(self, name: str) -> FolderInfo:
        return Catalog._look(self, name)


class TrainerTier(Promoter):
    """Sends on a job's first step, every `durable_every`th after it, and those that are asked for.

    It counts steps and not saves, since a trainer may save one step under several names.
    """

    def __init__(self, team: Team, options: TrainerOptions, root: str) -> None:
        """Collective. `team` is the one that saves."""
        assert options.fast is not None
        catalog = Catalog(open_store(options.fast.root, options.timeout))
        store = open_store(root, options.timeout)
        if store.location == catalog.root.location:
            raise ValueError("the fast tier needs a root of its own")
        copying = form_team(None, options.timeout, lasting=True)
        durable = Root(copying, Catalog(store), options.replicas, quiet=True)
        retention = RunRetention(None)
        retention.restored = True  # the trainer has, or has chosen not to
        never_due = dataclasses.replace(options.fast, durable_every=_NEVER)
        super().__init__(never_due, catalog, durable, retention)
        self._listed, self.location = _AnyFolders(store), store.location
        self.lineage: Lineage | None = None  # of its last save
        self._every, self._steps, self._last_step = options.fast.durable_every, 0, -1
        self._tier_root = Root(team, catalog, options.replicas, is_tier=True)
        self._target: SaveTarget | None = None  # of the last save, at the trainer's path
        self._other_names: list[SaveTarget] = []  # its step's earlier saves that were not sent on
        self._arrival = Future[Arrival]()
        self.open()

    def route(self, to: SaveTarget) -> tuple[SaveTarget, Future[Arrival]]:
        """The save's target in the tier, and a future that is done if it reaches `to`."""
        if to.step != self._last_step:
            self._steps, self._last_step, self._other_names = self._steps + 1, to.step, []
        elif self._target is not None and self.fast_only and self._target.path != to.path:
            self._other_names.append(self._target)
        # The trainer may ask for its best checkpoint at any time.
        is_ranked = to.best is not None and to.best.metric in (to.metrics or {})
        durable = to.durable or is_ranked or (self._steps - 1) % self._every == 0
        self._target, self._arrival = to, Future()
        in_tier = dataclasses.replace(
            to, root=self._tier_root, name=None, retention=self.expired, durable=durable
        )
        return in_tier, self._arrival

    def after_save(self, saver: Saver, task: Future[str]) -> None:
        """Once the last routed save has ended."""
        assert self._target is not None
        self.lineage = saver.lineage
        if task.exception() is None and self.was_bypassed:
            self._arrival.set_result(Arrival(self._target.root, saver.expired))

    def bypass(self, team: Team, name: str) -> Destination:
        assert self._target is not None
        self._wait_for_copy(team)
        self._target.root.catalog.cache.last_save = None  # copies have changed the root since
        return Destination(self._target.root, self._target.folder, self._target.retention)

    def _copier(self, name: str, writers: Sequence[int]) -> Callable[[], str]:
        assert self._target is not None
        others, self._other_names = self._other_names, []
        last = partial(self._copy_to, self._target, self._arrival, name, writers)

        def copy() -> str:  # a step that is sent on gets all of its names
            for to in others:
                self._copy_to(to, Future(), name, writers)
            return last()

        return copy

    def _copy_to(
        self, to: SaveTarget, arrival: Future[Arrival], name: str, writers: Sequence[int]
    ) -> str:
        root = self._durable
        if not to.name:  # a folder that stands alone
            root = Root(root.team, Catalog(to.root.store, [""]), root.replicas, quiet=True)
        expired = self._copy(name, Destination(root, to.folder, to.retention), writers)
        if not to.name and root.is_leader:  # as a commit in the root itself does
            with suppress(OSError, CheckpointError):
                self._durable.store.delete(TIER_NOTE)
        arrival.set_result(Arrival(root, expired))
        return to.path

    def newer_than(self, team: Team, path: str | None) -> list[str]:
        """Collective: the whole checkpoints that only the tier has, and are newer than `path`."""
        with operation(team, "resume"):
            self._wait_for_copy(team)
            found = survey(team, [self._catalog, self._listed], thorough=True)
            mine = 0 if path is None else team.call(partial(saved_at, path), "reading")
            clock = team.all_reduce(mine, int, max, int)
        own = [info for info in found.without_orphans if info.token in found.in_tier_only]
        line = ancestors(own[0].lineage, found.checkpoints) if own else []
        newer = [info for info in line if info in own and info.lineage.clock > clock]
        return [locate(self._fast, info.name) for info in newer if info.can_resume]
