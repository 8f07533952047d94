"""A save from top to bottom: stage, write in a transaction, publish, prune.

`Checkpointer`, `save`, `convert` and the integrations all save through a `Saver`.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.commit.catalog import CheckpointInfo, folder_name
from anyshard.engine.commit.cleanup import Retention, keep_all
from anyshard.engine.commit.lineage import likely_parent, new_job, next_save
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.transaction import begin
from anyshard.engine.save.metadata import agree_on_metadata
from anyshard.engine.save.replicas import have_all_failed
from anyshard.engine.save.reuse import hash_frozen, remember_frozen, reuse_frozen
from anyshard.engine.save.stage import (
    Copies,
    Staged,
    Stager,
    begin_copies,
    copy_aside,
    finish_staging,
)
from anyshard.engine.save.write import write_files
from anyshard.engine.shards import SaveRequest, StagingEvents, Timing
from anyshard.errors import CheckpointError, log, printable, size_text
from anyshard.format.codecs import Compress
from anyshard.format.lineage import Lineage
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.background import BackgroundTask
from anyshard.run.checks import advise, check_metrics, check_step
from anyshard.run.teams import operation
from anyshard.run.tiers import Promoter
from anyshard.run.warmup import Warmup
from anyshard.state.flatten import check_selection, flatten
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.options import SaveOptions
from anyshard.state.order import CallOrder, agree_on_order
from anyshard.state.rounding import omit_rounded_weights
from anyshard.state.tree import find_nodes, gc_paused
from anyshard.storage import locate


@dataclass
class SaveTarget:
    """Where a checkpoint goes, what it records beside the state, and what it makes expire."""

    root: Root
    step: int
    name: str | None = None  # of the folder in the root, if not `checkpoint-<step>`
    metrics: Mapping[str, Any] | None = None
    assets: Assets | None = None
    retention: Retention = keep_all
    damaged: Collection[str] = ()  # tokens of checkpoints that a restore has passed over
    resumed: str | None = None  # the folder in the root that a trainer has resumed from
    durable: bool = False  # send it on from a fast tier, whether or not it is its turn
    last_check: Callable[[], None] = lambda: None  # once all is written; it may raise to abort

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
    """Where a checkpoint has gone, and on the leaders its size."""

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
        self.warmup: Warmup | None = None
        self.task: BackgroundTask | None = None  # the last save, until `take_error`
        self.lineage: Lineage | None = None  # of its last save, or as a restore has set it
        self.expired: list[str] = []  # what the last save has pruned
        self._order: CallOrder | None = None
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
        if self._meets_in_background(options):
            return self._start_alone(state, options, to, events, began)
        with self._staging(events):
            if unseen is not None:
                raise CheckpointError(
                    f"step {step} was not saved, because the save before it failed: {unseen}"
                ) from unseen
            to = to.checked()
            request, staged = self._stage(state, options, to.assets, events)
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
        team, taken = self.team, threading.Event()
        described: tuple[SaveRequest, Copies] | Exception
        until: threading.Event | None = None
        with self._staging(events), gc_paused():
            try:
                to = to.checked()
                request = self._describe(state, options, to.assets, events)
                begin_copies(request)
                copies = copy_aside(request)
                described = request, copies or {}
                if not request.is_guarded:
                    until = events.copied
                elif copies is None:  # too large to copy aside, so wait for the snapshot
                    until = taken
            except Exception as error:
                described = self._error_for_future(error)

        def stage() -> tuple[SaveRequest, Staged]:
            try:
                with self._staging(events):
                    if isinstance(described, Exception):
                        raise described
                    request, copies = described
                    staged = self.stager.stage_from(team, request, copies, events)
                    self._after_staging(request, staged, options)
                    return request, staged
            finally:
                taken.set()

        return self._launch(stage, options, to, began, until)

    def _error_for_future(self, error: Exception) -> Exception:
        """Collective, on a rank that could not describe its state. Raises if no rank could."""
        try:
            if not have_all_failed(self.team):
                return error
        except CheckpointError as shared:  # such as steps that differ; the others' futures have it
            return shared
        raise error

    @contextmanager
    def _staging(self, events: StagingEvents) -> Iterator[None]:
        """Collective: a block before the commit. If it fails, the save has ended."""
        self._has_saved = False
        try:
            with self.team.together(meet_at_end=False):
                yield
        except BaseException:
            events.set()
            self.stager.forget()
            self.cache.clear()
            self.team.end_call()
            raise

    def _launch(
        self,
        stage: Callable[[], tuple[SaveRequest, Staged]],
        options: SaveOptions,
        to: SaveTarget,
        began: float,
        until: threading.Event | None,
    ) -> BackgroundTask:
        """Commit in the background what `stage` gives. Returns once `until` is set."""
        team, blocked = self.team, time.monotonic() - began

        def in_background() -> str:  # must not refer to `state`, which the caller may want to free
            try:
                request, staged = stage()
                if self.promoter is not None:
                    self.promoter.wait_for(team, to.folder)
                with operation(team, team.task):
                    saved = self._commit(request, staged, to, options.compress)
            except BaseException:
                self.cache.clear()  # a stuck worker may still be reading
                raise
            if self.promoter is not None:
                self.promoter.start_if_due()
            self._has_saved = True
            self._log(saved, blocked, durable=time.monotonic() - began)
            return saved.path

        task = BackgroundTask(in_background)
        if until is not None:
            try:
                until.wait()
            except BaseException as error:  # the state may change now, which would tear the save
                team.abort(f"rank {team.rank} was interrupted by {type(error).__name__}")
                raise
            blocked = time.monotonic() - began
        self.task = task
        return task

    def save(self, state: Mapping[Any, Any], options: SaveOptions, to: SaveTarget) -> None:
        """Collective: stage and commit on this thread."""
        began, events = time.monotonic(), StagingEvents.new()
        try:
            with operation(self.team, f"save({to.folder})"):
                request, staged = self._stage(state, options, to.assets, events, once=True)
                saved = self._commit(request, staged, to, options.compress)
        finally:
            events.set()
        elapsed = time.monotonic() - began
        self._log(saved, blocked=elapsed, durable=elapsed)

    def save_request(self, request: SaveRequest, to: SaveTarget, task: str) -> None:
        """Collective: the same for write items that come from no live state."""
        with operation(self.team, task):
            self._commit(request, self.stager.stage(self.team, request), to, compress=None)

    @gc_paused()
    def _stage(
        self,
        state: Mapping[Any, Any],
        options: SaveOptions,
        assets: Assets | None,
        events: StagingEvents,
        once: bool = False,
    ) -> tuple[SaveRequest, Staged]:
        """Collective, on the training thread: flatten the state, plan, and take the snapshot."""
        request = self._describe(state, options, assets, events, once)
        staged = self.stager.stage(self.team, request, events)
        self._after_staging(request, staged, options)
        return request, staged

    def _describe(
        self,
        state: Mapping[Any, Any],
        options: SaveOptions,
        assets: Assets | None,
        events: StagingEvents,
        once: bool = False,
    ) -> SaveRequest:
        """Flatten the state, and have its optimizers wait for the `events` if they must.

        Collective at the first save, and with `omit="weights"`. With `once`, nothing is cached.
        """
        team = self.team
        advise(team.rank, state, options.weights)
        if self._order is None:  # only once, so that later saves spend no round on it
            self._order = agree_on_order(team, state)
        tree = find_nodes(state, options.weights, self._order)
        request = flatten(tree, options, cache=None if once else self.cache)
        if options.omit == "weights":
            omit_rounded_weights(team, request)
        if team.rank == 0 and assets is not None:
            request.extras = assets.read()
        now = Timing.NOW  # looking it up takes longer than the rest of the loop
        if any(local.timing is not now for _, local in request.items):
            for view in (view for views in tree.optimizers.values() for view in views):
                if not view.wait_for_save(events) and options.overlap:
                    request.is_guarded = False
        return request

    def _after_staging(self, request: SaveRequest, staged: Staged, options: SaveOptions) -> None:
        if options.only is not None:
            check_selection(staged.plan.tensors)
        request.items = []  # the snapshot refers to the little that is still needed
        if not staged.snapshot.reads_later:
            self.cache.release()

    def _commit(
        self, request: SaveRequest, staged: Staged, to: SaveTarget, compress: Compress | None
    ) -> _Saved:
        """Collective: make the snapshot a checkpoint, in the root if a fast tier cannot take it."""
        team, promoter, tier = self.team, self.promoter, to.root
        try:
            finish_staging(team, request, staged.snapshot)
            if not staged.snapshot.over_budget:  # else the cached tensors may be streamed
                self.cache.release()
            attempt = partial(self._transact, request, staged, compress, hash_frozen(team, staged))
            if promoter is None:
                return attempt(to)
            self.lineage = promoter.begin_job(team, self.lineage, to.step)
            try:
                with team.together(meet_at_end=False):
                    return attempt(to)
            except CheckpointError as error:
                was_committed = staged.snapshot.drained.is_set()  # only then is it released
                if was_committed or team.watchdog.failure is not None:
                    raise
                cause = str(error)
            root, retention = promoter.durable_root(team), promoter.retention.expired
            saved = attempt(replace(to, root=root, retention=retention))
            text = "saves that the fast tier cannot take go straight to the root, more slowly: %s"
            tier.warn_once(text, cause)
            return saved
        finally:
            staged.snapshot.release()

    def _transact(
        self,
        request: SaveRequest,
        staged: Staged,
        compress: Compress | None,
        frozen_hash: str | None,
        to: SaveTarget,
    ) -> _Saved:
        """Collective: write, publish and prune in one root."""
        root, promoter = to.root, self.promoter
        root.find_leaders()
        metadata = agree_on_metadata(root, request, staged.plan)
        above = 0 if promoter is None else promoter.highest_sequence
        choose = partial(self._next_lineage, to)
        names, token = metadata.file_names(), metadata.token
        with begin(root, to.folder, names, choose, token=token, above=above) as transaction:
            self.lineage = transaction.order.lineage
            try:
                reused = reuse_frozen(transaction, staged, frozen_hash)
                written = write_files(
                    transaction, staged, compress, request.format_tag, reused is not None
                )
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
                    transaction, files, to.step, to.metrics or {}, to.damaged, frozen_hash
                )
            transaction.publish(manifest, extras)
            self.cache.release()
            staged.snapshot.release()
            self.expired = transaction.prune(to.retention)
        if promoter is not None:
            promoter.note_save(transaction, staged.plan, to.durable)
        return _Saved(to.path, 0 if manifest is None else manifest.nbytes)

    def _next_lineage(self, to: SaveTarget, older: list[CheckpointInfo]) -> Lineage:
        if self.lineage is not None:
            return next_save(self.lineage, older)
        last = to.root.catalog.cache.last_save
        if last and older and last.token == older[0].token and last.step <= to.step:
            return next_save(last.lineage, older)  # a loop of `save` calls is one job
        parent = next((info for info in older if info.name == to.resumed), None)
        return next_save(new_job(parent or likely_parent(to.step, older), older), older)

    def _log(self, saved: _Saved, blocked: float, durable: float) -> None:
        if self.team.rank == 0:
            text = "saved %s: %s, blocked for %.3f s, durable after %.3f s"
            log.info(text, printable(saved.path), size_text(saved.size), blocked, durable)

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

    def start_warmup(self, state: Mapping[Any, Any], options: SaveOptions) -> None:
        """Have the next optimizer step prepare the first save. All ranks call it after a round."""
        team = self.team.branch("preparing the first save")
        self.warmup = Warmup(team, self.stager, state, options, self.cache)
        self.warmup.start_after_next_step()

    def end_warmup(self, wait: bool) -> None:
        if self.warmup is not None:
            self.warmup.end(wait)
            self.warmup = None
