"""A run's checkpoints."""

import math
import operator
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, Self

from anyshard.engine.commit.catalog import Catalog, folder_name, step_of
from anyshard.engine.save.stage import Label, Saver
from anyshard.errors import CheckpointError, printable
from anyshard.format.codecs import Compress
from anyshard.interop.translate import Transpose
from anyshard.ranks.team import Team
from anyshard.run.advice import advise
from anyshard.run.assets import Assets
from anyshard.run.background import BackgroundTask
from anyshard.run.checks import check_count, check_seconds
from anyshard.run.loading import LoadOptions, LoadReport, State
from anyshard.run.logs import log
from anyshard.run.preemption import Due
from anyshard.run.retention import Keep, as_policy
from anyshard.run.saving import Captured, capture, launch
from anyshard.run.session import Placement, Session
from anyshard.run.teams import form_team
from anyshard.run.tiers import FastTier
from anyshard.run.warmup import Warmup
from anyshard.state.options import Omit, Only, SaveOptions
from anyshard.state.restore.renaming import Rename
from anyshard.storage import Location, open_store


class Checkpointer:
    """Saves a run to `root/checkpoint-<step>` in the background, and restores it.

    Every rank of `group` makes the same calls to `save`, `save_if_due` and `restore`, in the same
    order. `docs/api.md` explains the options.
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
        memory: int | None = None,
        group: Any = None,
        timeout: float = 600,
    ) -> None:
        if fast is not None and not isinstance(fast, FastTier):
            raise TypeError(f"`fast` is an anyshard.FastTier or None, not {type(fast).__name__}")
        replicas = check_count("replicas", replicas)
        memory = None if memory is None else check_count("memory", memory, least=0)
        self._group, self._timeout = group, check_seconds("timeout", timeout)
        stores = [
            open_store(place, self._timeout) for place in ([fast.root, root] if fast else [root])
        ]
        self._placement = Placement(stores, as_policy(keep), fast, replicas)
        if len({store.location for store in stores}) < len(stores):
            raise ValueError("the fast tier needs a root of its own")
        self._contents = SaveOptions(weights, only, omit, compress, overlap)
        self._assets, self._memory = Assets(assets), memory
        self._session: Session | None = None
        self._flight: BackgroundTask | None = None
        self._warmup: Warmup | None = None
        self._due: Due | None = None
        self._closed = self._preempted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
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
        """Snapshot `state` now and write it in the background. Returns a future of its path.

        It first waits for the previous save. If that failed and nobody has seen the error, this
        call raises it and saves nothing; the next call works again. With a fast tier, `durable`
        sends this save on to the root, whether or not it is its turn.
        """
        began = time.monotonic()
        unseen = self._land()
        session = self._connect()
        shown = printable(step)[:40]
        self._end_warmup(wait=True)

        def prepare() -> tuple[Captured, Label]:
            if unseen is not None:
                raise CheckpointError(
                    f"step {shown} was not saved, because the save before it failed: {unseen}"
                ) from unseen
            label = Label(folder_name(_step(step)), _step(step), _metrics(metrics))
            return capture(session.saver, state, self._contents, self._assets), label

        write = partial(session.write, durable=durable)
        self._flight = launch(session.saver, session.root, shown, prepare, write, began)
        if self._due is not None:
            self._due.saved()
        return self._flight

    def save_if_due(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        every: int | None = None,
        seconds: float | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> Future[str] | None:
        """Call it after each step. It saves if `step` is a multiple of `every`, or `seconds` have
        passed since the last save, or any rank has received SIGTERM or SIGUSR1.

        After a signal it also waits until the save is durable, and sets `preempted`.
        """
        check_count("every", 1 if every is None else every)
        if self._due is None or self._closed:
            self._connect()
            self._due = Due(self._new_team())
        verdict = self._due.check(None if seconds is None else check_seconds("seconds", seconds))
        if verdict is None and (every is None or _step(step) % every):
            return None
        stop = verdict is not None and verdict.stop
        if stop:
            self._land()  # an earlier failure has been logged, and must not cost the last chance
        future = self.save(step, state, metrics=metrics, durable=stop)
        if stop:
            self.wait()
            self._preempted = True
            if self._connect().team.rank == 0:
                log.warning("a signal asked the job to stop; step %d is saved", step)
        return future

    def restore(
        self,
        state: State,
        *,
        step: int | None = None,
        strict: bool = True,
        cast: bool = False,
        rename: Rename = None,
        transpose: Transpose = None,
        share_reads: bool | None = None,
    ) -> LoadReport:
        """Load the newest whole checkpoint, or that of `step`, into `state` in place.

        On a fresh run nothing changes, and the report's `path` is None and its `step` 0.
        """
        options = LoadOptions(strict, cast, rename, transpose, share_reads, self._contents.only)
        if self._flight is not None:
            self._flight.land()
        session = self._connect()
        self._end_warmup(wait=False)
        advise(session.team.rank, state)
        report = session.restore(state, None if step is None else _step(step), options)
        self._warmup = Warmup(self._new_team(), session.saver, state, self._contents)
        return report

    def steps(self) -> list[int]:
        """The committed steps that this rank sees in any tier, in ascending order."""
        team = Team(timeout=self._timeout)
        with team.together("steps"):
            found = [
                item
                for store in self._placement.stores
                for item in team.call(Catalog(store).scan, f"listing {printable(store.location)}")
            ]
        return sorted({step_of(item.name) or 0 for item in found if item.summary is not None})

    def wait(self) -> None:
        """Block until the last save is durable, and raise its error if it failed."""
        error = None if self._flight is None else self._flight.land()
        self._flight = None
        self._raise_first(error)

    def close(self) -> None:
        """Wait, raise an error that nobody has seen yet, and release everything."""
        try:
            self._raise_first(self._land())
            if self._session is not None:
                self._session.leave()
        finally:
            self._end_warmup(wait=False)
            if self._due is not None:
                self._due.close()
            self._closed, self._session, self._due = True, None, None

    def _raise_first(self, error: BaseException | None) -> None:
        copying = None if self._session is None else self._session.land_copy()
        if (first := error or copying) is not None:
            raise first

    def _land(self) -> BaseException | None:
        """Wait for the save in flight. Returns its error if nobody has seen that."""
        flight = self._flight
        error = None if flight is None else flight.land()
        self._flight = None
        return None if flight is None or flight.noticed else error

    def _end_warmup(self, wait: bool) -> None:
        if self._warmup is not None:
            self._warmup.end(wait)
            self._warmup = None

    def _new_team(self) -> Team:
        return form_team(self._group, self._timeout)

    def _connect(self) -> Session:
        if self._closed:
            raise CheckpointError("this Checkpointer is closed; make a new one")
        if self._session is None:
            saver = Saver(self._new_team(), self._memory, self._contents.compress)
            self._session = Session(self._new_team, self._placement, saver)
        if (failure := self._session.team.watchdog.failure) is not None:
            raise CheckpointError(f"this Checkpointer is closed; make a new one. Cause: {failure}")
        return self._session


def _step(step: Any) -> int:
    whole = hasattr(step, "__index__") and not isinstance(step, bool)
    if not whole or not 0 <= operator.index(step) < 1 << 63:
        raise CheckpointError(
            f"a step is a whole number from 0, not {printable(repr(step))[:60]}; "
            "the call is save(step, state)"
        )
    return operator.index(step)


def _metrics(metrics: Mapping[str, Any] | None) -> dict[str, float | None]:
    """A value that is not finite is recorded as none, and so is never the best."""
    try:
        numbers = {
            "" + key: float(value.item() if hasattr(value, "item") else value)
            for key, value in (metrics or {}).items()
        }
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"`metrics` must map names to numbers: {printable(error)}") from error
    return {key: value if math.isfinite(value) else None for key, value in numbers.items()}
