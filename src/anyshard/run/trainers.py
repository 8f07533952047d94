"""Saves for trainers, which name their checkpoints and keep their own beside ours."""

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, CatalogCache, FolderInfo, folder_name
from anyshard.engine.commit.cleanup import Retention, keep_all
from anyshard.engine.commit.root import Root
from anyshard.errors import log, some
from anyshard.format.manifest import Best as Best
from anyshard.run.assets import Assets
from anyshard.run.reports import SaveReport
from anyshard.run.saver import Saver
from anyshard.run.saving import target_at
from anyshard.run.teams import connect_early, form_team, has_sharded_weights, operation
from anyshard.run.trainer_options import TrainerOptions, trainer_options
from anyshard.state.options import Only, SaveOptions
from anyshard.storage import open_store

_MOST_REPORTS = 100  # kept for an integration that never takes them


class PathSaver:
    """Saves in the background to paths that a trainer chooses, and deletes what it has dropped.

    Nothing is deleted before the save that takes its place is durable.

    Attributes:
        resumed: The path of the checkpoint that the trainer has resumed from, if any.
    """

    def __init__(self, options: Mapping[str, Any] | TrainerOptions | None = None) -> None:
        """Check the options with `trainer_options` first, to add names or to refuse some."""
        self.options = options if isinstance(options, TrainerOptions) else trainer_options(options)
        self.resumed: str | None = None
        self._reports: deque[SaveReport] = deque(maxlen=_MOST_REPORTS)
        self._saver: Saver | None = None
        self._root: Root | None = None  # of the last save
        self._last: tuple[Future[str], Root] | None = None  # unless `wait` found it failed
        self._postponed: list[str] = []  # deletions that wait for one more save
        self._warns = False

    def __reduce__(self) -> tuple[Any, ...]:
        return PathSaver, (self.options,)  # trainers are sent to the processes that they spawn

    def prepare(self, state: Mapping[str, Any], only: Only = None) -> None:
        """Collective, before training: try the network, and have the first save prepared.

        The state need only resemble the one that will be saved.
        """
        saver, options = self._live_saver(), self._save_options("model", only)
        team = saver.team
        saver.end_warmup(wait=False)
        sends = has_sharded_weights(state, options.weights_key)
        connect_early(team, "preparing to save", sends)
        with operation(team, team.task):
            # At the first save, the thread of the trainer's data loader may be in the framework.
            if team.must_connect_ahead and team.any(sends):
                team.connect_ahead()
        saver.start_warmup(state, options)

    def _live_saver(self) -> Saver:
        """Raise the last save's error, or return a saver that is idle and whose team works."""
        self.wait()
        if self._saver is None or self._saver.team.watchdog.failure is not None:
            self._close_saver()
            self._saver = Saver(
                form_team(None, self.options.timeout, lasting=True), self.options.memory
            )
        return self._saver

    def _save_options(self, weights: str | None, only: Only) -> SaveOptions:
        options = self.options
        return SaveOptions(weights, only, options.omit, options.compress, options.overlap)

    def _on_save(self, report: SaveReport) -> None:
        self._reports.append(report)
        if self.options.on_save is not None:
            self.options.on_save(report)

    def take_reports(self) -> list[SaveReport]:
        """The saves that have been committed since the last call. Not collective."""
        return [self._reports.popleft() for _ in range(len(self._reports))]

    def _close_saver(self) -> None:
        if self._saver is not None and self._saver.task is None:
            self._saver.end_warmup(wait=False)
            self._saver.team.close()
        self._saver = self._root = None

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
    ) -> Future[str]:
        """Collective: raise the last save's error, or stage this one and return its future."""
        saver = self._live_saver()
        to = replace(target_at(saver.team, path), step=step, retention=retention)
        to.assets, to.metrics, to.best, to.on_save = Assets(assets), metrics, best, self._on_save
        to.root.replicas = self.options.replicas
        place = to.root.store.location
        if not to.name or self._root is None or self._root.store.location != place:
            self._root, saver.lineage = to.root, None
            to.root.catalog.cache = CatalogCache()  # another policy may count other checkpoints
        to.root = self._root
        to.root.over_dcp = over_dcp
        if self.resumed and Path(self.resumed).parent.resolve() == Path(place).resolve():
            to.resumed = Path(self.resumed).name
        task = saver.start(state, self._save_options(weights, only), to)
        self._last = task, to.root
        self._postponed = [other for other in self._postponed if other != path]
        for other in list(self._postponed):
            self._when_durable(partial(self._delete_postponed, other))

        def delete_expired() -> None:
            # Pruning deletes only our own files, and a trainer's callbacks add others.
            for name in saver.expired:
                _delete(os.path.join(os.path.dirname(path), name))

        if saver.team.rank == 0:
            self._when_durable(delete_expired)
        return task

    def delete(self, path: str, is_first_rank: bool) -> None:
        """Delete a checkpoint, ours or the trainer's own, once the last save is durable."""
        if self._last is not None and self._last[1].store.write_back:
            self._postponed.append(path)  # that save may not have been uploaded yet
            self._warns = is_first_rank
        elif not self._when_durable(lambda: _delete(path)) and is_first_rank:
            _delete(path)

    def _delete_postponed(self, path: str) -> None:
        self._postponed.remove(path)
        _delete(path)

    def _when_durable(self, action: Callable[[], None]) -> bool:
        """Have the leader of each disk do it. Returns False if there is no save to wait for."""
        if self._last is None:
            return False
        last, root = self._last

        def run(task: Future[str]) -> None:
            if task.exception() is None and root.is_leader:
                action()

        last.add_done_callback(run)
        return True

    def wait(self) -> None:
        """Block until the last save is durable, and raise its error if it failed."""
        if self._saver is not None and (error := self._saver.take_error()) is not None:
            self._last = None
            raise error

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._close_saver()
            self._last = None
        if self._postponed and self._warns:
            log.warning(
                "%s stays, since the last save may not be uploaded yet", some(self._postponed)
            )
        self._postponed = []


def set_aside(path: str) -> str:
    """Free a path for a save. Returns where its contents went, to `delete` after that save."""
    aside = str(Path(path).with_name(f"replaced-{Path(path).name}.{time.time_ns()}"))
    os.rename(path, aside)
    return aside


def put_file(folder: str, name: str, content: bytes) -> None:
    """Write one of a trainer's own small files, atomically and durably."""
    open_store(folder).put(name, content)


def step_path(root: str, step: int) -> str:
    return os.path.join(root, folder_name(step))


def is_foreign(path: str) -> bool:
    """Whether this rank sees another tool's checkpoint at a path. Any plain file is one."""
    return os.path.isfile(path) or _look(path).status == "foreign"


def is_committed(path: str) -> bool:
    """Whether this rank sees a finished save of ours at a path."""
    return _look(path).status in ("committed", "damaged")


def is_foreign_anywhere(path: str) -> bool:
    """Collective: whether any rank sees another tool's checkpoint at a path."""
    team = form_team()
    with operation(team, "resume"):
        return team.any(is_foreign(path))


def _look(path: str) -> FolderInfo:
    return Catalog(open_store(path), [""]).look("")


def _delete(path: str) -> None:
    if os.path.islink(path) or os.path.isfile(path):
        os.remove(path)
        return
    if (summary := _look(path).summary) is not None:
        folders.remove(open_store(path), summary)  # in the order that is safe against a kill
    shutil.rmtree(path, ignore_errors=True)
