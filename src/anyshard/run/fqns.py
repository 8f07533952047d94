"""Saves and loads state dicts by the rules of `torch.distributed.checkpoint` (DCP).

`state/fqns.py` says how DCP's dotted names, the FQNs, map to entries.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.folder import read_summary
from anyshard.engine.commit.root import Root
from anyshard.engine.save.plan import SavePlan
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import DCP_DATA, DCP_METADATA
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import digest
from anyshard.layout import Box, Shape
from anyshard.ranks.communicator import Communicator
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.background import BackgroundTask
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.saver import Saver, SaveTarget
from anyshard.run.sources import resolve
from anyshard.run.step_folders import as_step_folder
from anyshard.run.teams import operation, start_of_call
from anyshard.run.trainer_options import TrainerOptions
from anyshard.state.fqns import BY_RANK, fqn_of, parents_of
from anyshard.state.fqns import OwnEntry as OwnEntry
from anyshard.state.fqns import StateDicts as StateDicts
from anyshard.state.options import SaveOptions
from anyshard.state.restore.fqns import ByFqn as ByFqn
from anyshard.state.tree import gc_paused
from anyshard.storage import Location, Store, open_store, split_location


@dataclass(frozen=True)
class Ranks:
    """How to reach the other ranks of a call, and how many seconds to wait without progress."""

    communicator: Callable[[], Communicator] | None = None
    timeout: float = 600

    def team(self, *, one_call: bool) -> Team:
        communicator = None if self.communicator is None else self.communicator()
        return Team(communicator, self.timeout, one_call=one_call)


@dataclass(frozen=True, kw_only=True)
class FqnSave:
    """The arguments of one save.

    Attributes:
        state: Takes the state apart. An error in it is raised on all ranks.
        weights: The keys that lead to the dict for the model files.
        overwrite: Whether to replace a checkpoint that is at `path`.
    """

    path: Location
    ranks: Ranks
    state: Callable[[], StateDicts]
    weights: tuple[str, ...] | None
    assets: Any
    overwrite: bool
    options: TrainerOptions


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

    def __init__(self) -> None:
        # A blocking save writes from the live tensors, so its plan has no snapshot.
        self._savers: dict[bool, Saver] = {}  # by whether they save in the background
        self._last: Saver | None = None  # they share its team
        self._lock = threading.RLock()
        self._warned: set[str] = set()

    def save(self, save: FqnSave) -> Saved:
        """Collective: save, and wait until that is durable."""
        self._wait()
        with self._lock:
            saver = self._idle_saver(save, background=False)
            saver.save(*self._prepare(saver.team, save))
            return self._saved(saver, save)

    def start(self, save: FqnSave) -> tuple[BackgroundTask, Saved]:
        """Collective: take a snapshot, and commit it in the background."""
        self._wait()
        with self._lock, gc_paused():
            saver = self._idle_saver(save, background=True)
            task = saver.start(*self._prepare(saver.team, save))
            return task, self._saved(saver, save)

    def free_buffer(self) -> None:
        """Let go of the staging buffer, unless another thread is using it. Not collective."""
        if self._lock.acquire(blocking=False):
            for saver in self._savers.values():
                saver.stager.free_buffer()
            self._lock.release()

    def _wait(self) -> None:
        """Wait for the save in flight, whose error is in its future and the log.

        Do it before taking the lock too, since a callback of that future may itself save.
        """
        for saver in list(self._savers.values()):
            if (task := saver.task) is not None:
                task.wait()

    def _idle_saver(self, save: FqnSave, background: bool) -> Saver:
        self._wait()
        if self._last is not None:
            self._last.raise_late_failure()
        if self._last is None or self._last.team.watchdog.failure is not None:
            team = save.ranks.team(one_call=False)
            self._savers.clear()
        else:
            team = self._last.team
        saver, memory = self._savers.get(background), save.options.memory if background else 0
        if saver is None or saver.stager.budget != memory:
            saver = self._savers[background] = Saver(team, memory)
        self._last = saver
        saver.take_error()
        team.watchdog.timeout = save.ranks.timeout  # a job may change it as it runs
        saver.lineage = None  # each path may be in another root
        return saver

    def _prepare(self, team: Team, save: FqnSave) -> tuple[dict[Any, Any], SaveOptions, SaveTarget]:
        with start_of_call(team, "save"):
            to = _target(team, save)
            if not save.overwrite and team.rank == 0:
                _refuse_existing(team, save.path)
            dicts, options = save.state(), SaveOptions(save.weights, compress=save.options.compress)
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


def _target(team: Team, save: FqnSave) -> SaveTarget:
    """As in DCP, the folder stands alone, even if it is named like one of a run's."""
    root = Root(team, Catalog(open_store(save.path, team.watchdog.timeout), [""]))
    root.over_dcp, root.replicas = True, save.options.replicas
    step = step_of(split_location(save.path)[1]) or 0
    to = SaveTarget(root, step, name="", assets=Assets(save.assets), on_save=save.options.on_save)
    return as_step_folder(to)


def _refuse_existing(team: Team, path: Location) -> None:
    store = open_store(path, team.watchdog.timeout)
    where = printable(store.location)
    if team.call(store.list, f"listing {where}").keys() & {MANIFEST, DCP_METADATA}:
        raise CheckpointError(
            f"Checkpoint already exists at {where}, and the writer has overwrite=False. Save to "
            "another folder, or pass overwrite=True"
        )


def load_by_fqn(
    path: Location, flatten: Callable[[], tuple[dict[str, Any], ByFqn]], ranks: Ranks
) -> None:
    """Collective: load into the flat state that `flatten` makes, whose error all ranks raise.

    As in DCP, ranks that name different checkpoints each load their own.
    """
    team = ranks.team(one_call=True)
    with operation(team, "load"):
        with gc_paused():
            leaves, rules = flatten()
        store = open_store(path, ranks.timeout)
        if _is_one_checkpoint(team, store):
            _load(team, store, leaves, rules)
        else:
            with operation(alone := Team(timeout=ranks.timeout), "load"):
                _load(alone, store, leaves, rules)


def _is_one_checkpoint(team: Team, store: Store) -> bool:
    """Collective: whether the ranks give one path, or paths to one save, such as two mounts."""

    def identity() -> str:
        files = store.list()
        if any(map(DCP_DATA.fullmatch, files)):
            return f"DCP's at {store.location}"
        return read_summary(store).token if MANIFEST in files else ""

    def agree(text: str) -> bool:
        return team.all_reduce(digest(text.encode()), str, lambda all_: len(set(all_)) == 1, bool)

    where = printable(store.location)
    return agree(store.location) or agree(team.call(identity, f"reading {where}"))


def _load(team: Team, store: Store, leaves: dict[str, Any], rules: ByFqn) -> None:
    """Collective."""
    options = LoadOptions(
        strict=True,
        cast=True,
        rename=None,
        transpose=None,
        share_reads=None,
        only=None,
        by_fqn=rules,
    )
    find = partial(resolve, team, store.location, leaves, as_dcp=True)
    found = find()
    is_root = any(candidate.token for candidate in found)
    load_newest(team, found, leaves, options, find if is_root else None)
