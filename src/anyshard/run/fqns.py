"""Saves and loads state dicts by the rules of `torch.distributed.checkpoint` (DCP).

`state/fqns.py` says how DCP's dotted names, the FQNs, map to entries.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.save.plan import SavePlan
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import DCP_METADATA
from anyshard.format.manifest import MANIFEST
from anyshard.layout import Box, Shape
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.saver import Saver, SaveTarget
from anyshard.run.saving import target_at
from anyshard.run.sources import resolve
from anyshard.run.step_folders import as_step_folder
from anyshard.run.teams import form_team, operation
from anyshard.state.fqns import BY_RANK, fqn_of, parents_of
from anyshard.state.fqns import OwnEntry as OwnEntry
from anyshard.state.fqns import StateDicts as StateDicts
from anyshard.state.options import SaveOptions
from anyshard.state.restore.fqns import ByFqn as ByFqn
from anyshard.state.tree import gc_paused
from anyshard.storage import Location, open_store


@dataclass(frozen=True, kw_only=True)
class FqnSave:
    """The arguments of one save.

    Attributes:
        state: Takes the state apart. An error in it is raised on all ranks.
        weights: The keys that lead to the dict for the model files.
        overwrite: Whether to replace a checkpoint that is at `path`.
    """

    path: Location
    group: Any
    state: Callable[[], StateDicts]
    weights: tuple[str, ...] | None
    assets: Any
    overwrite: bool


class SavedLeaf(NamedTuple):
    """What a save has stored for an FQN. A plain value has the dtype None."""

    dtype: str | None
    shape: Shape
    boxes: tuple[Box, ...]


class Saved(NamedTuple):
    """Where a save goes, and its plan."""

    path: Location
    plan: SavePlan

    def leaves(self) -> dict[str, SavedLeaf]:
        """By FQN, what all ranks together save."""
        entries, leaves = self.plan.tensors, {}
        parents = parents_of(entries)
        cuts = [tuple(Box(shard.offset, shard.shape) for shard in cut) for cut in self.plan.cuts]
        for name, entry in entries.items():
            if name not in parents and name != BY_RANK:
                boxes = (Box.whole(entry.shape),) if entry.cut is None else cuts[entry.cut]
                dtype = None if entry.dtype == VALUE else entry.dtype
                leaves[fqn_of(name)] = SavedLeaf(dtype, entry.shape, boxes)
        return leaves


class FqnSaver:
    """Saves for one group of ranks, with one save in flight. It keeps its plans and its buffer."""

    def __init__(self, *, alone: bool) -> None:
        """With `alone`, this process saves without the job's other ranks."""
        self._alone = alone
        # A blocking save writes from the live tensors, so its plan has no snapshot.
        self._savers: dict[bool, Saver] = {}  # by whether they save in the background
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def save(self, save: FqnSave) -> Saved:
        """Collective: save, and wait until that is durable."""
        with self._lock:
            saver = self._idle_saver(save.group, background=False)
            saver.save(*self._prepare(saver.team, save))
            return self._saved(saver, save)

    def start(self, save: FqnSave) -> tuple[Future[str], Saved]:
        """Collective: take a snapshot, and commit it in the background."""
        with self._lock, gc_paused():
            saver = self._idle_saver(save.group, background=True)
            task = saver.start(*self._prepare(saver.team, save))
            return task, self._saved(saver, save)

    def wait(self) -> None:
        """Wait for the save in flight. Its error is in its future and the log, as under DCP."""
        for saver in list(self._savers.values()):
            if (task := saver.task) is not None:
                task.wait()

    def _idle_saver(self, group: Any, background: bool) -> Saver:
        self.wait()
        saver = self._savers.get(background)
        if saver is None or saver.team.watchdog.failure is not None:
            team = Team() if self._alone else form_team(group, lasting=True)
            saver = self._savers[background] = Saver(team, memory=None if background else 0)
        saver.take_error()
        saver.lineage = None  # each path may be in another root
        return saver

    def _prepare(self, team: Team, save: FqnSave) -> tuple[dict[Any, Any], SaveOptions, SaveTarget]:
        with _before_first_round(team):
            to = as_step_folder(replace(target_at(team, save.path), assets=Assets(save.assets)))
            to.root.over_dcp = True
            if not save.overwrite and team.rank == 0:
                _refuse_existing(team, save.path)
            dicts, options = save.state(), SaveOptions(save.weights)
        # Any key would do, but a save warns of a state that lacks the one for the weights.
        key = options.weights_key if options.weights_key in dicts.nested else None
        return {key: dicts}, options, to

    def _saved(self, saver: Saver, save: FqnSave) -> Saved:
        """What the last save stores. Rank 0 warns, once for each, of leaves that differed."""
        staged = saver.stager.staged
        assert staged is not None
        new = (saver.stager.differed | staged.per_rank) - self._warned
        if new and BY_RANK not in staged.plan.tensors and saver.team.rank == 0:
            self._warned |= new
            if leaves := new - parents_of(staged.plan.tensors):
                log.warning(
                    "the ranks have different values for %s. As in DCP, a load gives all ranks one "
                    "of them. To keep each, put the rank in the key",
                    some(sorted(map(fqn_of, leaves))),
                )
        return Saved(save.path, staged.plan)


@contextmanager
def _before_first_round(team: Team) -> Iterator[None]:
    """Collective: a block whose error the other ranks get in their save's first round."""
    try:
        with team.together("save", meet_at_end=False):
            yield
    except BaseException:
        team.end_call()
        raise


def _refuse_existing(team: Team, path: Location) -> None:
    store = open_store(path, team.watchdog.timeout)
    where = printable(store.location)
    if team.call(store.list, f"listing {where}").keys() & {MANIFEST, DCP_METADATA}:
        raise CheckpointError(
            f"Checkpoint already exists at {where}, and the writer has overwrite=False. Save to "
            "another folder, or pass overwrite=True"
        )


def load_by_fqn(
    path: Location,
    flatten: Callable[[], tuple[dict[str, Any], ByFqn]],
    group: Any,
    *,
    alone: bool,
) -> None:
    """Collective: load into the flat state that `flatten` makes, whose error all ranks raise."""
    team = Team() if alone else form_team(group)
    with operation(team, "load"):
        with gc_paused():
            leaves, rules = flatten()
        options = LoadOptions(
            strict=True,
            cast=True,
            rename=None,
            transpose=None,
            share_reads=None,
            only=None,
            by_fqn=rules,
        )
        find = partial(resolve, team, open_store(path).location, leaves)
        found = find()
        is_root = any(candidate.token for candidate in found)
        load_newest(team, found, leaves, options, find if is_root else None)
