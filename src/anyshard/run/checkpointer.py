"""A run's checkpoints."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Self

from anyshard.engine.commit.catalog import Catalog, folder_name, step_of
from anyshard.engine.commit.root import Root
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.codecs import Compress
from anyshard.interop.translate import Transpose
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.checks import advise, check_count, check_seconds, check_size, check_step
from anyshard.run.loading import LoadOptions, LoadReport, State
from anyshard.run.preemption import SaveTrigger
from anyshard.run.reports import OnSave, check_on_save
from anyshard.run.resume import BestStep, restore_run
from anyshard.run.retention import Keep, RunRetention, as_policy
from anyshard.run.saver import Saver, SaveTarget
from anyshard.run.teams import connect_early, form_team, has_sharded_weights, operation
from anyshard.run.tiers import FastTier, Promoter, check_tier
from anyshard.state.options import Omit, Only, SaveOptions
from anyshard.state.restore.renaming import Rename
from anyshard.storage import Location, open_store


class Checkpointer:
    """Saves a run to `root/checkpoint-<step>` in the background, and restores it under any layout.

    Every rank of `group` makes the same calls to `save`, `save_if_due` and `restore`, in the same
    order. A failure on one rank raises `CheckpointError` on all. Use it as a context manager, or
    call `close`, so that a failure of the last save is raised too.

    Args:
        root: The run's folder, or an `s3://`, `gs://` or `az://` URL. It is not touched before
            the first `save` or `restore`.
        keep: How many of the last checkpoints to keep, or a `Keep`. None keeps all.
        fast: A `FastTier` that takes every save first.
        replicas: On how many nodes' disks each file lies, if the root is local to each node.
        weights: The key of the module, or the dict of tensors, that is written as model files,
            which `transformers` opens.
        only: Which of the modules' tensors to save: "trainable", regular expressions, or a
            function of the name. `restore` then expects no others.
        omit: "masters" leaves out master weights; "weights" those that their masters reproduce.
        compress: "lossless", or "int8" or "int4" for Adam's moments.
        assets: Files to commit beside the weights: a path, a dict from name to bytes, an object
            with `save_pretrained` such as a tokenizer, or a list of those.
        overlap: Copy parameters and optimizer state in the background too. The next optimizer
            step waits for that copy, and nothing else may change them before. After the first
            save, the ranks also meet in the background.
        memory: The most that a rank's snapshot may take, in bytes or as a size such as "4GB".
            `save` blocks while the rest is written.
        group: The process group or device mesh that saves together. By default, all ranks.
        timeout: Seconds without progress after which every rank raises.
        on_save: Called with a `SaveReport` once a save is committed: on every rank, in the
            background, and before the save's future is done. An error in it is only logged.

    Example:
        >>> state = {"model": model, "optimizer": optimizer, "rng": anyshard.RNG()}
        >>> with anyshard.Checkpointer("runs/first", keep=3) as checkpoints:
        ...     start = checkpoints.restore(state).step  # 0 on a fresh run
        ...     for step in range(start + 1, 1001):
        ...         train_one_step()
        ...         if step % 100 == 0:
        ...             checkpoints.save(step, state)
    """

    def __init__(
        self,
        root: Location,
        *,
        keep: int | Keep | None = None,
        fast: FastTier | None = None,
        replicas: int = 1,
        weights: str | None = "model",
        only: Only = None,
        omit: Omit = None,
        compress: Compress | None = None,
        assets: Any = None,
        overlap: bool = False,
        memory: int | str | None = None,
        group: Any = None,
        timeout: float = 600,
        on_save: OnSave | None = None,
    ) -> None:
        self._on_save = check_on_save(on_save)
        self._fast, self._replicas = check_tier(fast), check_count("replicas", replicas)
        self._memory = None if memory is None else check_size("memory", memory)
        self._group, self._timeout = group, check_seconds("timeout", timeout)
        places = [fast.root, root] if fast else [root]  # saves go to the first
        self._stores = [open_store(place, self._timeout) for place in places]
        self._retention = RunRetention(as_policy(keep))
        if len({store.location for store in self._stores}) < len(places):
            raise ValueError("the fast tier needs a root of its own")
        self._options = SaveOptions(weights, only, omit, compress, overlap)
        self._assets = Assets(assets)
        self._catalogs = [Catalog(store) for store in self._stores]
        self._saver: Saver | None = None  # made, with the root, when the ranks first meet
        self._root: Root | None = None
        self._trigger: SaveTrigger | None = None
        self._closed = self._preempted = self._network_tried = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        try:
            self.close()
        except CheckpointError:
            if kind is None:  # else it is logged, and must not hide the program's own error
                raise

    @property
    def preempted(self) -> bool:
        """Whether `save_if_due` has answered a signal with a durable save. The loop should stop."""
        return self._preempted

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        durable: bool = False,
    ) -> Future[str]:
        """Copy `state` now, and write it in the background. Every rank calls it.

        It first waits for the previous save. If that failed and nobody has seen the error, this
        call raises it and saves nothing; the next call works again.

        Args:
            step: A whole number from 0. Saving a step again replaces it atomically.
            state: A dict of modules, optimizers, schedulers, tensors, plain values and objects
                with `state_dict`. Give the objects themselves, not their `state_dict()`.
            metrics: Numbers to record by name, for `Keep(best=...)`.
            durable: With a fast tier, send this save on to the root even if it is not its turn.

        Returns:
            A future of the checkpoint's path, which is done once the checkpoint is committed.

        Example:
            >>> checkpoints.save(100, state, metrics={"loss": 0.42})
        """
        saver = self._connect()
        assert self._root is not None
        to = SaveTarget(
            self._root,
            step,
            metrics=metrics,
            assets=self._assets,
            retention=(saver.promoter or self._retention).expired,
            damaged=set(self._retention.damaged),
            durable=durable,
            best=self._retention.best,
            on_save=self._on_save,
        )
        future = saver.start(state, self._options, to)
        with suppress(CheckpointError):  # a bad step on only some ranks is the future's to raise
            self._retention.saved.add(folder_name(check_step(step)))
        if self._trigger is not None:
            self._trigger.saved()
        return future

    def save_if_due(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        every: int | None = None,
        seconds: float | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> Future[str] | None:
        """Save if it is time, or if any rank has received SIGTERM or SIGUSR1.

        Every rank calls it after each step. After a signal it also waits until the save is
        durable, and sets `preempted`.

        Args:
            step: The step that has just ended.
            state: As for `save`.
            every: Save when `step` is a multiple of this.
            seconds: Save when this long has passed since the last save.
            metrics: As for `save`.

        Returns:
            The future of the save, or None if none was due.

        Example:
            >>> checkpoints.save_if_due(step, state, every=1000, seconds=1800)
            >>> if checkpoints.preempted:
            ...     sys.exit(0)
        """
        check_count("every", 1 if every is None else every)
        saver = self._connect()
        if self._trigger is None:
            saver.require_team()
            team, began = form_team(self._group, self._timeout, lasting=True), time.monotonic()
            self._connect_early(team, "agreeing on a step to save", state)
            with operation(team, team.task):  # it meets now, while all ranks are here
                pass
            if team.watchdog.failure is not None:
                saver.team.watchdog.count_wait(since=began)
            self._trigger = SaveTrigger(team, self._group)
        seconds = None if seconds is None else check_seconds("seconds", seconds)
        vote = self._trigger.check(step, seconds)
        if vote is None and (every is None or check_step(step) % every):
            return None
        if vote is None or not vote.stop:
            return self.save(step, state, metrics=metrics)
        saver.take_error()  # an earlier failure has been logged, and must not cost the last chance
        future = self.save(step, state, metrics=metrics, durable=True)
        self.wait()
        self._preempted = True
        saver.require_team()
        if saver.team.rank == 0:
            log.warning("a signal asked the job to stop; step %d is saved", step)
        return future

    def restore(
        self,
        state: State,
        *,
        step: int | Literal["best"] | None = None,
        strict: bool = True,
        cast: bool = False,
        rename: Rename = None,
        transpose: Transpose = None,
        share_reads: bool | None = None,
    ) -> LoadReport:
        """Load the newest whole checkpoint into `state`, in place. Every rank calls it.

        The layout may differ from the one that saved. Damaged checkpoints are passed over with a
        warning. On a fresh run nothing changes.

        Args:
            state: As for `save`, built and sharded as this job trains it.
            step: Load this step, not the newest. "best" is the best by `Keep(best=...)`: this
                Checkpointer's, or else the one that the run was last saved under.
            strict: Whether a name that only the state or only the checkpoint has is an error.
            cast: Allow casts that lose precision.
            rename: From saved names to the state's: a dict from regular expression to
                replacement, or a function. None as the result drops the entry.
            transpose: Regular expressions for the matrices to transpose, between frameworks.
            share_reads: Whether one rank reads what several need, and passes it on. By default,
                on object stores and network file systems.

        Returns:
            A `LoadReport`. On a fresh run its `path` is None and its `step` is 0.

        Raises:
            StateMismatchError: If the state does not fit the checkpoint. Nothing is loaded.
            CorruptCheckpointError: If the root has checkpoints, and none is whole.

        Example:
            >>> start = checkpoints.restore(state).step
        """
        options = LoadOptions(strict, cast, rename, transpose, share_reads, self._options.only)
        saver = self._connect()
        if saver.task is not None:
            saver.task.wait()  # its error stays for the next `save` or `close`
        saver.require_team()
        saver.end_warmup(wait=False)
        advise(saver.team.rank, state)
        which: int | BestStep | None = None
        if step is not None:
            is_best = isinstance(step, str) and step == "best"
            which = BestStep(self._retention.best) if is_best else check_step(step)
        self._connect_early(saver.team, "restore", state)
        report, damaged, saver.lineage = restore_run(
            saver.team, self._catalogs, state, which, options
        )
        self._retention.restored = True
        self._retention.damaged.update(damaged)
        saver.start_warmup(state, self._options)
        return report

    def steps(self) -> list[int]:
        """The committed steps that this rank sees in any tier, ascending. One rank may call it.

        Example:
            >>> checkpoints.restore(state, step=checkpoints.steps()[-2])
        """
        team, found = Team(timeout=self._timeout), []
        with team.together("steps"):
            for store in self._stores:  # with new catalogs, since a save may be using ours
                found += team.call(Catalog(store).scan, f"listing {printable(store.location)}")
        return sorted({step_of(info.name) or 0 for info in found if info.summary is not None})

    def wait(self) -> None:
        """Block until the last save and any copy from the fast tier have ended. Raise what failed.

        Example:
            >>> checkpoints.save(100, state)
            >>> checkpoints.wait()
        """
        if self._saver is not None:
            self._saver.wait()

    def close(self) -> None:
        """Wait, raise an error that nobody has seen yet, and release memory and signal handlers.

        Leaving a `with` block does the same.

        Example:
            >>> checkpoints.close()
        """
        saver = self._saver
        try:
            if saver is not None:
                saver.wait(unseen_only=True)
                if saver.promoter and saver.promoter.fast_only and saver.team.rank == 0:
                    text = "%s is only in the fast tier. Give a run's last save durable=True"
                    log.warning(text, saver.promoter.fast_only)
        finally:
            if saver is not None:
                saver.end_warmup(wait=False)
            if self._trigger is not None:
                self._trigger.close()
            self._closed = True
            self._root = self._trigger = None
            if saver is not None and saver.task is None:  # else `wait` must still find the save
                saver.team.close()
                self._saver = None

    def _connect_early(self, team: Team, task: str, state: Mapping[Any, Any]) -> None:
        needed = not self._network_tried and team.size > 1
        needed = needed and (
            self._replicas > 1 or has_sharded_weights(state, self._options.weights_key)
        )
        connect_early(team, task, needed)
        self._network_tried = True

    def _connect(self) -> Saver:
        """Collective the first time, if there is a fast tier."""
        if self._closed:
            raise CheckpointError("this Checkpointer is closed; make a new one")
        if self._saver is None:
            team, promoter = form_team(self._group, self._timeout, lasting=True), None
            self._root = Root(team, self._catalogs[0], self._replicas, is_tier=bool(self._fast))
            if self._fast is not None:
                copying = form_team(self._group, self._timeout, lasting=True)
                durable = Root(copying, Catalog(self._stores[1]), self._replicas, quiet=True)
                promoter = Promoter(self._fast, self._catalogs[0], durable, self._retention)
                began = time.monotonic()
                promoter.open()
                if promoter.is_broken:
                    team.watchdog.count_wait(since=began)
            self._saver = Saver(team, self._memory, promoter)
        return self._saver
