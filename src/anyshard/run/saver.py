"""A save from top to bottom: stage, write in a transaction, publish, prune.

`Checkpointer`, `save`, `convert` and the integrations all save through a `Saver`.
"""

import operator
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.commit.catalog import CheckpointInfo, folder_name
from anyshard.engine.commit.cleanup import Retention, keep_all
from anyshard.engine.commit.lineage import likely_parent, new_job, next_save
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.transaction import begin
from anyshard.engine.save.metadata import agree_on_metadata
from anyshard.engine.save.overlap import BackgroundCopy
from anyshard.engine.save.reuse import hash_frozen, remember_frozen, reuse_frozen
from anyshard.engine.save.stage import Copies, Staged, Stager, begin_copies, copy_aside
from anyshard.engine.save.write import write_files
from anyshard.engine.shards import SaveRequest, StagingEvents
from anyshard.errors import CheckpointError, printable
from anyshard.format.codecs import Compress
from anyshard.format.lineage import Lineage
from anyshard.format.manifest import Best
from anyshard.format.weights_only import Entries
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.background import BackgroundTask
from anyshard.run.checks import check_metrics, check_step
from anyshard.run.replacing import shrunk_by_save
from anyshard.run.reports import OnSave, SaveReport, send
from anyshard.run.staging import StateStager
from anyshard.run.teams import operation
from anyshard.run.tiers import Promoter
from anyshard.run.warmup import Warmup
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.options import SaveOptions
from anyshard.state.tree import gc_paused
from anyshard.storage import locate


@dataclass
class SaveTarget:
    """Where a checkpoint goes, what it records beside the state, and what it makes expire."""

    root: Root
    step: int
    name: str | None = None  # of the folder in the root, if not `checkpoint-<step>`
    metrics: Mapping[str, Any] | None = None
    best: Best | None = None
    assets: Assets | None = None
    retention: Retention = keep_all
    damaged: Collection[str] = ()  # tokens of checkpoints that a restore has passed over
    resumed: str | None = None  # the folder in the root that a trainer has resumed from
    durable: bool = False  # send it on from a fast tier, whether or not it is its turn
    may_shrink: bool = False  # see `run/replacing.py`
    last_check: Callable[[], None] = lambda: None  # once all is written; it may raise to abort
    on_save: OnSave | None = None

    @property
    def folder(self) -> str:
        return folder_name(self.step) if self.name is None else self.name

    @property
    def path(self) -> str:
        return locate(self.root.store, self.folder)

    def checked(self) -> "SaveTarget":
        """With the user's step and metrics as plain numbers. Raises if they are none."""
        return replace(self, step=check_step(self.step), metrics=check_metrics(self.metrics))


class _Saved(NamedTuple):
    """Where a checkpoint has gone, and its size."""

    path: str
    size: int


class Saver:
    """Saves for one team, with one save in flight. It reuses its plan and its staging buffer."""

    def __init__(
        self, team: Team, memory: int | None = None, promoter: Promoter | None = None
    ) -> None:
        """`memory` bounds the snapshot. With a `promoter`, targets are in its fast tier."""
        self.team, self.stager, self.promoter = team, Stager(memory), promoter
        self.cache = DescriptionCache()
        self._staging = StateStager(team, self.stager, self.cache)
        self.warmup: Warmup | None = None
        self.task: BackgroundTask | None = None  # the last save, until `take_error`
        self.lineage: Lineage | None = None  # of its last save, or as a restore has set it
        self.expired: list[str] = []  # what the last save has pruned
        self._has_saved = False  # the last save has succeeded

    def start(
        self, state: Mapping[Any, Any], options: SaveOptions, to: SaveTarget
    ) -> BackgroundTask:
        """Collective: wait for the last save, stage this one, and commit it in the background."""
        began, team, step = time.monotonic(), self.team, printable(to.step)[:40]
        unseen = self.take_error(unseen_only=True)
        self.require_team()
        side_jobs = self.warmup, None if unseen is None else self.promoter
        self.end_warmup(wait=True)
        if any(job is not None and job.is_broken for job in side_jobs):
            team.watchdog.count_wait(since=began)
        team.task, events = f"save(step={step})", StagingEvents.new()
        is_alone, self._has_saved = self._meets_in_background(options), False
        if is_alone:
            return self._start_alone(state, options, to, events, began)
        with self._staging.together(events):
            if unseen is not None:
                raise CheckpointError(
                    f"step {step} was not saved, because the save before it failed: {unseen}"
                ) from unseen
            to = to.checked()
            request, staged = self._staging.stage(state, options, to.assets, events)
            if team.must_connect_ahead and (
                to.root.replicas > 1 or self.promoter or staged.gather_plan(team).any_rank_sends
            ):
                team.connect_ahead()
        until = None if request.is_guarded else events.copied
        if staged.snapshot.over_budget:
            until = events.drained
        return self._launch(lambda: (request, staged), options, to, began, until)

    def _meets_in_background(self, options: SaveOptions) -> bool:
        """Whether this save may return before the ranks have met.

        Not after a failure: some ranks may not have seen its error, and then all must raise it.
        """
        if not (options.overlap and self._has_saved and self.team.size > 1):
            return False
        needs_all = options.omit == "weights" or self.team.must_connect_ahead
        return not needs_all and self.stager.budget is None

    def _start_alone(
        self,
        state: Mapping[Any, Any],
        options: SaveOptions,
        to: SaveTarget,
        events: StagingEvents,
        began: float,
    ) -> BackgroundTask:
        """Collective: describe the state, and leave the rounds of staging to the background.

        Either all ranks raise or all get a future, so that their programs take the same branch.
        """
        staging, taken = self._staging, threading.Event()
        described: tuple[SaveRequest, Copies] | Exception
        until: threading.Event | None = None
        with staging.together(events), gc_paused():
            try:
                to = to.checked()
                request = staging.describe(state, options, to.assets, events)
                begin_copies(request)
                copies = copy_aside(request)
                described = request, copies or {}
                if not request.is_guarded:
                    until = events.copied
                elif copies is None:  # too large to copy aside, so wait for the snapshot
                    until = taken
            except Exception as error:
                described = staging.error_for_future(error)

        def stage() -> tuple[SaveRequest, Staged]:
            try:
                with staging.together(events):
                    if isinstance(described, Exception):
                        raise described
                    request, copies = described
                    return request, staging.stage_described(request, copies, options, events)
            finally:
                taken.set()

        return self._launch(stage, options, to, began, until)

    def _launch(
        self,
        stage: Callable[[], tuple[SaveRequest, Staged]],
        options: SaveOptions,
        to: SaveTarget,
        began: float,
        until: threading.Event | None,
    ) -> BackgroundTask:
        """Commit in the background what `stage` gives. Returns once `until` is set."""
        team, blocked = self.team, Future[float]()

        def in_background() -> str:  # must not refer to `state`, which the caller may want to free
            try:
                request, staged = stage()
                with operation(team, team.task):
                    saved = self._commit(request, staged, to, options.compress)
            except BaseException:
                self.cache.clear()  # a stuck worker may still be reading
                raise
            durable = time.monotonic() - began
            if self.promoter is not None:
                self.promoter.start_if_due()
            self._has_saved = True
            self._report(to, saved, blocked.result(), durable)
            return saved.path

        task = BackgroundTask(in_background)
        try:
            if until is not None:
                until.wait()
            self.task = task
        except BaseException as error:  # the state may change now, which would tear the save
            team.abort(f"rank {team.rank} was interrupted by {type(error).__name__}")
            raise
        finally:
            blocked.set_result(time.monotonic() - began)
        return task

    def save(self, state: Mapping[Any, Any], options: SaveOptions, to: SaveTarget) -> None:
        """Collective: stage and commit on this thread."""
        began, events, self._has_saved = time.monotonic(), StagingEvents.new(), False
        try:
            with operation(self.team, f"save({to.folder})"):
                request, staged = self._staging.stage(state, options, to.assets, events, once=True)
                saved = self._commit(request, staged, to, options.compress)
        finally:
            events.set()
        elapsed, self._has_saved = time.monotonic() - began, True
        self._report(to, saved, blocked=elapsed, durable=elapsed)

    def save_request(self, request: SaveRequest, to: SaveTarget, task: str) -> None:
        """Collective: the same for write items that come from no live state."""
        with operation(self.team, task):
            self._commit(request, self.stager.stage(self.team, request), to, compress=None)

    def _commit(
        self, request: SaveRequest, staged: Staged, to: SaveTarget, compress: Compress | None
    ) -> _Saved:
        """Collective: make the snapshot a checkpoint, in the root if a fast tier cannot take it."""
        team, promoter, tier = self.team, self.promoter, to.root
        snapshot = staged.snapshot

        def on_copied() -> None:
            if not snapshot.over_budget:  # else the cached tensors may be streamed
                self.cache.release()

        with closing(BackgroundCopy(team, request, snapshot, on_copied)) as copy:
            copy.start()
            if promoter is not None:
                promoter.wait_for(team, to.folder)
            attempt = partial(self._transact, request, staged, copy, compress)
            if promoter is None:
                return attempt(to)
            self.lineage = promoter.begin_job(team, self.lineage, to.step)
            try:
                with team.together(meet_at_end=False):
                    return attempt(to)
            except CheckpointError as error:
                was_committed = snapshot.drained.is_set()  # only then is it released
                if was_committed or team.watchdog.failure is not None:
                    raise
                cause = str(error)
            copy.wait()  # if it was the copy that failed, the root would do no better
            root, name, retention = promoter.bypass(team, to.folder)
            saved = attempt(replace(to, root=root, name=name, retention=retention))
            text = "saves that the fast tier cannot take go straight to the root, more slowly: %s"
            tier.warn_once(text, cause)
            return saved

    def _transact(
        self,
        request: SaveRequest,
        staged: Staged,
        copy: BackgroundCopy,
        compress: Compress | None,
        to: SaveTarget,
    ) -> _Saved:
        """Collective: write, publish and prune in one root."""
        root, promoter = to.root, self.promoter
        copy.wait_for_weights()  # within the attempt, so that all ranks handle a failure alike
        frozen_hash = hash_frozen(root.team, staged)
        root.find_leaders()
        metadata = agree_on_metadata(root, request, staged.plan)
        above = 0 if promoter is None else promoter.highest_sequence
        choose = partial(self._next_lineage, to, staged.plan.tensors)
        names, token = metadata.file_names(), metadata.token
        with begin(root, to.folder, names, choose, token=token, above=above) as transaction:
            self.lineage = transaction.order.lineage
            try:
                reused = reuse_frozen(transaction, staged, frozen_hash)
                written = write_files(
                    transaction, staged, compress, request.format_tag, reused is not None
                )
                copy.wait()
            finally:
                if not root.is_tier:  # else the root may need it
                    staged.snapshot.release()  # now, since a failure first waits for all ranks
            to.last_check()
            mine = [*written, *(reused or ())]
            files = transaction.gather_files(mine)
            remember_frozen(transaction, staged, mine)
            manifest, extras = None, dict[str, bytes]()
            if root.is_leader:
                manifest, extras = metadata.build(
                    transaction, files, to.step, to.metrics or {}, to.best, to.damaged, frozen_hash
                )
            transaction.publish(manifest, extras)
            self.cache.release()
            staged.snapshot.release()
            self.expired = transaction.prune(to.retention)
        if promoter is not None:
            promoter.note_save(transaction, staged.plan, to.durable)
        return _Saved(to.path, transaction.nbytes)

    def _next_lineage(
        self, to: SaveTarget, entries: Entries, older: list[CheckpointInfo]
    ) -> Lineage:
        if to.may_shrink and (old := shrunk_by_save(to.root, to.folder, entries, older)):
            return old.lineage
        if self.lineage is not None:
            return next_save(self.lineage, older)
        last = to.root.catalog.cache.last_save
        if last and older and last.token == older[0].token and last.step <= to.step:
            return next_save(last.lineage, older)  # a loop of `save` calls is one job
        parent = next((info for info in older if info.name == to.resumed), None)
        return next_save(new_job(parent or likely_parent(to.step, older), older), older)

    def _report(self, to: SaveTarget, saved: _Saved, blocked: float, durable: float) -> None:
        report = SaveReport(
            step=operator.index(to.step),
            path=saved.path,
            bytes=saved.size,
            seconds_blocked=blocked,
            seconds_until_durable=durable,
        )
        send(report, self.team.rank, to.on_save)

    def wait(self, unseen_only: bool = False) -> None:
        """Wait for the save in flight and for the copy from the fast tier. Raise what failed."""
        error = self.take_error(unseen_only)
        if self.promoter is not None:
            copy_error = self.promoter.take_error()
            error = error or copy_error
        if error is not None:
            raise error

    def take_error(self, unseen_only: bool = False) -> BaseException | None:
        """Wait for the save in flight, and hand over its error, which is then forgotten."""
        task = self.task
        error = None if task is None else task.wait()
        self.task = None
        return None if unseen_only and task is not None and task.error_seen else error

    def require_team(self) -> None:
        """A timeout breaks a team for good. Only a `Checkpointer` keeps its saver after one."""
        if (failure := self.team.watchdog.failure) is not None:
            raise CheckpointError(f"this Checkpointer is closed; make a new one. Cause: {failure}")

    def raise_late_failure(self) -> None:
        """Raise, once, what broke the team at the end of a save that had already succeeded.

        The other ranks raise it in this same call, so a new team would wait for them in vain.
        """
        if self._has_saved and (failure := self.team.watchdog.failure) is not None:
            self._has_saved = False
            raise CheckpointError(f"this save was not made. Cause: {failure}")

    def start_warmup(self, state: Mapping[Any, Any], options: SaveOptions) -> None:
        """Have the next optimizer step prepare the first save. All ranks call it after a round."""
        team = self.team.branch("preparing the first save")
        self.warmup = Warmup(team, self.stager, state, options, self.cache)
        self.warmup.start_after_next_step()

    def end_warmup(self, wait: bool) -> None:
        if self.warmup is not None:
            self.warmup.end(wait)
            self.warmup = None
