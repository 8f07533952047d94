"""Saves for trainers, which name their checkpoints and keep their own beside ours."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anyshard.engine.commit.catalog import CatalogCache
from anyshard.engine.commit.cleanup import Retention, keep_all
from anyshard.engine.commit.root import Root
from anyshard.errors import log, some
from anyshard.format.manifest import Best as Best
from anyshard.run.assets import Assets
from anyshard.run.reports import SaveReport
from anyshard.run.saver import Saver, SaveTarget
from anyshard.run.saving import target_at
from anyshard.run.teams import connect_early, form_team, has_sharded_weights, operation
from anyshard.run.trainer_files import delete_path
from anyshard.run.trainer_files import is_committed as is_committed
from anyshard.run.trainer_files import is_foreign as is_foreign
from anyshard.run.trainer_files import is_foreign_anywhere as is_foreign_anywhere
from anyshard.run.trainer_files import put_file as put_file
from anyshard.run.trainer_files import set_aside as set_aside
from anyshard.run.trainer_files import small_file as small_file
from anyshard.run.trainer_files import step_path as step_path
from anyshard.run.trainer_options import TrainerOptions, trainer_options
from anyshard.run.trainer_tier import Arrival, TrainerTier
from anyshard.state.options import Only, SaveOptions
from anyshard.storage import Store, split_location

_MOST_REPORTS = 100  # kept for an integration that never takes them


class PathSaver:
    """Saves in the background to paths or URLs that a trainer chooses, and deletes what it drops.

    Nothing is deleted before the save that takes its place is durable at its own path.

    With the option `fast`, a save to a path directly in `root` goes to the tier first, and only
    some saves go on to their paths; see `TrainerTier`. The integration then sets `root`, resumes
    from what `with_tier` returns, and calls `flush` at the end of training.

    Attributes:
        root: The folder of the trainer's run. Only a fast tier needs it.
        resumed: The path of the checkpoint that the trainer has resumed from, if any.
    """

    def __init__(
        self, options: Mapping[str, Any] | TrainerOptions | None = None, root: str | None = None
    ) -> None:
        """Check the options with `trainer_options` first, to add names or to refuse some."""
        self.options = options if isinstance(options, TrainerOptions) else trainer_options(options)
        self.root = root
        self.resumed: str | None = None
        self._reports: deque[SaveReport] = deque(maxlen=_MOST_REPORTS)
        self._saver: Saver | None = None
        self._tier: TrainerTier | None = None
        self._root: Root | None = None  # of the last save's path
        self._arrival: Future[Arrival] | None = None  # of the last save, unless `wait` saw it fail
        self._store: Store | None = None  # which that save goes to
        self._postponed: list[str] = []  # deletions that wait for a save to reach its path
        self._held: list[str] = []  # deletions that a follower has held up
        self._warns = False

    def __reduce__(self) -> tuple[Any, ...]:
        return PathSaver, (self.options, self.root)  # trainers are sent to processes they spawn

    def prepare(self, state: Mapping[str, Any], only: Only = None) -> None:
        """Collective, before training: try the network, and have the first save prepared.

        The state need only resemble the one that will be saved.
        """
        saver, options = self._live_saver(), self._save_options("model", only)
        self._live_tier(saver)
        team = saver.team
        saver.end_warmup(wait=False)
        sends = has_sharded_weights(state, options.weights_key) or self.options.replicas > 1
        connect_early(team, "preparing to save", sends)
        with operation(team, team.task):
            # At the first save, the thread of the trainer's data loader may be in the framework.
            if team.must_connect_ahead and team.any(sends):
                team.connect_ahead()
        saver.start_warmup(state, options)

    def with_tier(self, paths: Sequence[str]) -> list[str]:
        """Collective: `root`'s checkpoints to resume from, newest first, after any in the tier."""
        if self.options.fast is None:
            return list(paths)
        saver = self._live_saver()
        tier = self._live_tier(saver)
        newer = [] if tier is None else tier.newer_than(saver.team, next(iter(paths), None))
        return [*newer, *paths]

    def save(
        self,
        path: str,
        step: int,
        state: Mapping[str, Any],
        *,
        weights: str | None = "model",
        only: Only = None,
        assets: Mapping[str, bytes] | None = None,
        retention: Retention = keep_all,
        over_dcp: bool = False,
        metrics: Mapping[str, Any] | None = None,
        best: Best | None = None,
        durable: bool = False,
        resumable: bool = True,
    ) -> Future[str]:
        """Collective: raise the last save's error, or stage this one and return its future.

        With a fast tier, a save is sent on out of turn if any rank says `durable`, or if it has the
        metric of `best`. One that is not `resumable` goes straight to its path.
        """
        saver = self._live_saver()
        to = replace(self._target(saver, path), step=step, retention=retention, durable=durable)
        to.assets, to.metrics, to.best, to.on_save = Assets(assets), metrics, best, self._on_save
        to.root.over_dcp = over_dcp
        options, tier = self._save_options(weights, only), self._live_tier(saver)
        if tier is not None and resumable and split_location(path)[0] == tier.location:
            in_tier, arrival = tier.route(to)
            saver.promoter, saver.lineage = tier, tier.lineage
            task = saver.start(state, options, in_tier)
            task.add_done_callback(partial(tier.after_save, saver))
        else:
            if saver.promoter is not None:
                saver.wait()  # or the copy of an older save could replace this one
                saver.promoter = saver.lineage = None
            task, arrival = saver.start(state, options, to), Future[Arrival]()
            task.add_done_callback(partial(_arrive, arrival, saver, to.root))
        self._arrival, self._store = arrival, to.root.store
        self._delete_on_arrival(path, is_first_rank=saver.team.rank == 0)
        return task

    def _target(self, saver: Saver, path: str) -> SaveTarget:
        """Saves to one root share its `Root`, which remembers what it has seen."""
        to = target_at(saver.team, path)
        place = to.root.store.location
        if not to.name or self._root is None or self._root.store.location != place:
            self._root, saver.lineage = to.root, None
            to.root.catalog.cache = CatalogCache()  # another policy may count other checkpoints
            to.root.replicas = self.options.replicas
        to.root = self._root
        if self.resumed and Path(self.resumed).parent.resolve() == Path(place).resolve():
            to.resumed = Path(self.resumed).name
        return to

    def _save_options(self, weights: str | None, only: Only) -> SaveOptions:
        options = self.options
        return SaveOptions(weights, only, options.omit, options.compress, options.overlap)

    def _live_saver(self) -> Saver:
        """Raise the last save's error, or return a saver that is idle and whose teams work."""
        self.wait()
        if self._saver is not None:
            self._saver.raise_late_failure()
        is_broken = self._tier is not None and self._tier.is_broken
        if self._saver is None or self._saver.team.watchdog.failure is not None or is_broken:
            self.wait(for_copy=True)
            self._close_saver()
            team = form_team(None, self.options.timeout, lasting=True)
            self._saver = Saver(team, self.options.memory)
        return self._saver

    def _live_tier(self, saver: Saver) -> TrainerTier | None:
        """Collective the first time. A tier serves one root, which is the first that is set."""
        if self._tier is None and self.options.fast is not None and self.root is not None:
            self._tier = TrainerTier(saver.team, self.options, self.root)
        return self._tier

    def _close_saver(self) -> None:
        if self._saver is not None and self._saver.task is None:
            self._saver.end_warmup(wait=False)
            self._saver.team.close()
        self._saver = self._root = self._tier = None

    def _on_save(self, report: SaveReport) -> None:
        self._reports.append(report)
        if self.options.on_save is not None:
            self.options.on_save(report)

    def take_reports(self) -> list[SaveReport]:
        """The saves that have been committed since the last call. Not collective."""
        return [self._reports.popleft() for _ in range(len(self._reports))]

    def delete(self, path: str, is_first_rank: bool) -> None:
        """Delete a checkpoint, ours or the trainer's own, once a later save is at its path."""
        if self._arrival is None or self._store is None:
            if is_first_rank:
                self._delete(path)
            return
        self._postponed.append(path)
        self._warns = is_first_rank
        if not self._store.write_back:  # else the last save may not have been uploaded yet
            self._on_arrival(partial(self._delete_postponed, path))

    def _delete_on_arrival(self, path: str, is_first_rank: bool) -> None:
        """Have the save to `path` delete what has been put off, and what expires with it."""
        held, self._held = self._held, []
        self._postponed = [other for other in (*self._postponed, *held) if other != path]
        for other in list(self._postponed):
            self._on_arrival(partial(self._delete_postponed, other))

        def delete_expired(arrival: Arrival) -> None:
            # Pruning deletes only our own files, and a trainer's callbacks add others.
            for name in arrival.expired:
                delete_path(os.path.join(split_location(path)[0], name))

        if is_first_rank:
            self._on_arrival(delete_expired)

    def _delete_postponed(self, path: str, arrival: Arrival) -> None:
        if path in self._postponed:
            self._postponed.remove(path)
            if arrival.root.is_leader:
                self._delete(path)

    def _delete(self, path: str) -> None:
        if not delete_path(path):
            self._held.append(path)

    def _on_arrival(self, action: Callable[[Arrival], None]) -> None:
        """Do it once the last save is durable at its path, which it may never be."""
        assert self._arrival is not None
        self._arrival.add_done_callback(lambda arrival: action(arrival.result()))

    def wait(self, for_copy: bool = False) -> None:
        """Block until the last save is committed, and raise its error if it failed. Not collective.

        With `for_copy`, also wait for any copy from the fast tier.
        """
        error = None if self._saver is None else self._saver.take_error()
        if for_copy and self._tier is not None:
            copy_error = self._tier.take_error()
            error = error or copy_error
        if error is not None:
            # What the failed save was to replace stays. With a tier, it may be all the root has.
            self._arrival, self._postponed = None if self._tier is None else Future(), []
            raise error

    def flush(self) -> None:
        """Collective: block until the last save is durable at its path, whatever its turn."""
        self.wait(for_copy=True)
        if self._tier is not None:
            self._tier.send_on()
            self.wait(for_copy=True)

    def close(self) -> None:
        try:
            self.wait(for_copy=True)
            if self._tier and self._tier.fast_only and self._saver and self._saver.team.rank == 0:
                log.warning("%s is only in the fast tier", self._tier.fast_only)
        finally:
            self._close_saver()
            self._arrival = None
        if self._postponed and self._warns and self.options.fast is None:
            log.warning(
                "%s stays, since the last save may not be uploaded yet", some(self._postponed)
            )
        self._postponed = []


def _arrive(arrival: Future[Arrival], saver: Saver, root: Root, task: Future[str]) -> None:
    if task.exception() is None:
        arrival.set_result(Arrival(root, saver.expired))
