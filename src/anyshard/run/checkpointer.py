"""A run's checkpoints."""

import math
import operator
import time
from collections.abc import Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

from anyshard.engine.catalog import Catalog, folder_name, survey
from anyshard.engine.commit import Root
from anyshard.engine.save import Label, Saver
from anyshard.engine.team import Team
from anyshard.errors import CheckpointError, printable, some
from anyshard.frameworks.collect import Only
from anyshard.frameworks.renaming import Rename, Renamer
from anyshard.run.flight import Flight
from anyshard.run.loading import LoadOptions, LoadReport, State, load_newest
from anyshard.run.logs import log
from anyshard.run.retention import Keep, as_policy, doomed
from anyshard.run.saving import Contents, capture, log_save, persist
from anyshard.run.sources import candidates
from anyshard.run.teams import check_timeout, form_team, operation
from anyshard.storage import Location, locate, open_store


class Checkpointer:
    """Saves a run to `root/checkpoint-<step>` in the background, and restores it.

    Every rank of `group` makes the same calls to `save` and `restore`, in the same order.
    `docs/api.md` explains the options.
    """

    def __init__(
        self,
        root: Location,
        *,
        keep: int | Keep | None = None,
        weights: str | None = "model",
        only: Only = None,
        assets: Any = None,
        overlap: bool = False,
        memory: int | None = None,
        group: Any = None,
        timeout: float = 600,
    ) -> None:
        if memory is not None and (not isinstance(memory, int) or memory < 0):
            raise ValueError(f"`memory` is a number of bytes or None, not {memory!r}")
        self._store = open_store(root)
        self._keep = as_policy(keep)
        self._contents = Contents.of(weights, only, assets)
        self._overlap, self._memory = overlap, memory
        self._group, self._timeout = group, check_timeout(timeout)
        self._engine: tuple[Saver, Root] | None = None
        self._flight: Flight | None = None
        self._damaged: set[str] = set()
        self._closed = False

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

    def save(
        self, step: int, state: Mapping[Any, Any], *, metrics: Mapping[str, Any] | None = None
    ) -> Future[str]:
        """Snapshot `state` now and write it in the background. Returns a future of its path.

        It first waits for the previous save. If that failed and nobody has seen the error, this
        call raises it and saves nothing; the next call works again.
        """
        began = time.monotonic()
        unseen = self._land()
        saver, root = self._connect()
        team = saver.team
        try:
            with team.together(f"save(step={printable(step)[:40]})"):
                if unseen is not None:
                    raise CheckpointError(
                        f"step {printable(step)} was not saved, because the previous save had "
                        f"failed: {unseen}"
                    ) from unseen
                label = Label(
                    folder_name(_step(step)), _step(step), _metrics(metrics), self._damaged
                )
                captured = capture(saver, state, self._contents, self._overlap)
        except BaseException:
            saver.forget()
            team.settle()
            raise
        path, blocked = locate(self._store, label.name), time.monotonic() - began

        def write() -> str:
            with operation(team, team.task):
                size = persist(
                    saver, root, captured, label, lambda s: doomed(self._keep, s, self._damaged)
                )
            if team.rank == 0:
                log_save(path, size, blocked, time.monotonic() - began)
            return path

        self._flight = Flight(write)
        if captured.snapshot.over_budget:
            captured.snapshot.drained.wait()
            blocked = time.monotonic() - began
        return self._flight

    def restore(
        self,
        state: State,
        *,
        step: int | None = None,
        strict: bool = True,
        cast: bool = False,
        rename: Rename = None,
        share_reads: bool | None = None,
    ) -> LoadReport:
        """Load the newest whole checkpoint, or that of `step`, into `state` in place.

        On a fresh run nothing changes, and the report's `path` is None and its `step` 0.
        """
        if self._flight is not None:
            self._flight.land()
        Renamer(rename)
        saver, root = self._connect()
        team, where = saver.team, printable(self._store.location)
        options = LoadOptions(strict, cast, rename, share_reads, self._contents.only)
        with operation(team, "restore" if step is None else f"restore(step={printable(step)})"):
            found = survey(team, [root.catalog])
            choices = list(candidates(team, [self._store], found))
            if step is not None:
                path = locate(self._store, folder_name(_step(step)))
                choices = [choice for choice in choices if choice.path == path]
                if not choices:
                    steps = some(sorted(save.step for save in found.saves), 20) or "none"
                    raise CheckpointError(f"{where} has no step {step}; it has {steps}")
            if found.foreign and not choices:
                raise CheckpointError(
                    f"{where} holds checkpoints that this run did not write "
                    f"({some(found.foreign)}), so it is not a fresh run. Choose an empty root, and "
                    "call anyshard.load(path, state) to continue from one of them"
                )
            if found.foreign and team.rank == 0:
                log.warning("ignoring what other tools left in %s: %s", where, some(found.foreign))
            report = load_newest(team, choices, state, options) if choices else LoadReport()
            self._damaged.update(c.token for c in choices[: len(report.skipped)] if c.token)
            return report

    def steps(self) -> list[int]:
        """The committed steps that this rank sees, in ascending order."""
        team = Team(timeout=self._timeout)
        with team.together("steps"):
            found = team.call(Catalog(self._store).scan, f"listing {self._store.location}")
        return [int(item.name.rpartition("-")[2]) for item in found if item.summary is not None]

    def wait(self) -> None:
        """Block until the last save is durable, and raise its error if it failed."""
        if self._flight is not None:
            error = self._flight.land()
            self._flight = None
            if error is not None:
                raise error

    def close(self) -> None:
        """Wait, raise an error that nobody has seen yet, and release everything."""
        unseen = self._land()
        self._closed, self._engine = True, None
        if unseen is not None:
            raise unseen

    def _land(self) -> BaseException | None:
        flight = self._flight
        error = None if flight is None else flight.land()
        self._flight = None
        return None if flight is None or flight.noticed else error

    def _connect(self) -> tuple[Saver, Root]:
        if self._engine is None and not self._closed:
            team = form_team(self._group, self._timeout)
            self._engine = Saver(team, self._memory), Root(team, Catalog(self._store))
        if self._engine is None:
            raise CheckpointError("this Checkpointer is closed; make a new one")
        if (failure := self._engine[0].team.watch.failure) is not None:
            raise CheckpointError(f"this Checkpointer is closed; make a new one. Cause: {failure}")
        return self._engine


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
            "" + k: float(v.item() if hasattr(v, "item") else v) for k, v in (metrics or {}).items()
        }
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"`metrics` must map names to numbers: {printable(error)}") from error
    return {key: value if math.isfinite(value) else None for key, value in numbers.items()}
