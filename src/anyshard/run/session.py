"""What a Checkpointer holds once its ranks have met, and the background half of its saves."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, folder_name, survey
from anyshard.engine.commit.transaction import Root
from anyshard.engine.save.stage import Label, Saver
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.manifest import MANIFEST
from anyshard.ranks.team import Team
from anyshard.run.loading import LoadOptions, LoadReport, State, load_newest
from anyshard.run.logs import log
from anyshard.run.retention import Keep, as_policy, doomed, unknown_metric
from anyshard.run.saving import Captured, persist
from anyshard.run.sources import candidates
from anyshard.run.teams import operation
from anyshard.run.tiers import FastTier, Promoter
from anyshard.storage import Store, locate, obstacle


class Placement(NamedTuple):
    """The options that say where checkpoints go, and which stay."""

    stores: list[Store]  # the one that takes every save first, the durable one last
    keep: Keep | None
    fast: FastTier | None
    replicas: int


class Session:
    def __init__(self, new_team: Callable[[], Team], placement: Placement, saver: Saver) -> None:
        self.team, self.saver = saver.team, saver
        self.catalogs = [Catalog(store) for store in placement.stores]
        self.root = Root(self.team, self.catalogs[0], placement.replicas)
        self.damaged: set[str] = set()  # tokens that a restore has passed over
        self.promoter: Promoter | None = None
        self._placement = placement
        self._restored = False
        self._written: set[str] = set()
        self._fast_only: str | None = None  # the last save, if it was not sent on
        self._warned: set[str] = set()
        if placement.fast is not None:
            durable = Root(
                new_team(), Catalog(placement.stores[-1]), placement.replicas, quiet=True
            )
            self.promoter = Promoter(self.root.store, durable)

    def restore(self, state: State, step: int | None, options: LoadOptions) -> LoadReport:
        """Collective."""
        team, stores = self.team, [catalog.root for catalog in self.catalogs]
        where = printable(stores[-1].location)
        with operation(team, "restore" if step is None else f"restore(step={step})"):
            found = survey(team, self.catalogs)
            choices = list(candidates(team, stores, found))
            if step is not None:
                choices = [c for c in choices if c.path == locate(stores[0], folder_name(step))]
                if not choices:
                    steps = some(sorted({save.step for save in found.saves}), 20) or "none"
                    raise CheckpointError(f"{where} has no step {step}; it has {steps}")
            if not choices:
                self._require_fresh(stores[-1], found.foreign)
            if found.foreign and team.rank == 0:
                log.warning("ignoring what other tools left in %s: %s", where, some(found.foreign))
            report = load_newest(team, choices, state, options) if choices else LoadReport()
            self.damaged.update(c.token for c in choices[: len(report.skipped)] if c.token)
            self._restored = True
            return report

    def _require_fresh(self, root: Store, foreign: list[str]) -> None:
        where = printable(root.location)
        if why := self.team.call(lambda: obstacle(root), f"looking at {where}"):
            raise CheckpointError(
                f"a run's root is a folder, and {why}. To read a checkpoint that is one file, "
                "call anyshard.load(path, state)"
            )
        if MANIFEST in foreign:
            raise CheckpointError(
                f"{where} is one checkpoint, not a fresh run. Give the run's root and "
                "restore(state, step=...), or call anyshard.load(path, state)"
            )
        if foreign:
            raise CheckpointError(
                f"{where} holds checkpoints that this run did not write ({some(foreign)}), so it "
                "is not a fresh run. Choose an empty root, and call anyshard.load(path, state) to "
                "continue from one of them"
            )
        if self.team.rank == 0:
            log.info("no checkpoint in %s, so this is a fresh run", where)

    def write(self, captured: Captured, label: Label, durable: bool) -> int:
        """Collective, in the background. Returns, on rank 0, the checkpoint's size."""
        fast, promoter = self._placement.fast, self.promoter
        label.damaged = set(self.damaged)
        self._written.add(label.name)
        in_root = partial(self._doomed, self._placement.keep)
        if fast is None or promoter is None:
            with operation(self.team, self.team.task):
                return persist(self.saver, self.root, captured, label, in_root).size

        def doomed_here(saves: list[CheckpointInfo]) -> list[str]:
            names = self._doomed(as_policy(fast.keep), saves)
            return [name for name in names if name != promoter.in_use()]

        promoter.land(label.name)
        label.above = promoter.highest_sequence
        with operation(self.team, self.team.task):
            written = persist(self.saver, self.root, captured, label, doomed_here)
            promoter.highest_sequence = written.sequence
            promote = self.team.any(durable) or written.sequence % fast.durable_every == 0
        self._fast_only = None if promote else label.name
        if promote and (error := promoter.start(label.name, written.writers, in_root)):
            raise CheckpointError(
                f"{label.name} is in the fast tier, but the one before it never reached the "
                f"durable root: {error}"
            ) from error
        return written.size

    def _doomed(self, keep: Keep | None, saves: list[CheckpointInfo]) -> list[str]:
        """What the policy says, unless that looks like a mistake which would cost a run."""
        if any(save.metrics for save in saves) and (problem := unknown_metric(keep, saves)):
            self._warn_once(problem)
            return []
        ahead = set() if self._restored else {s.name for s in saves if s.step > saves[0].step}
        if ahead := ahead - self._written:
            self._warn_once(
                "the root holds later steps, and this run did not call `restore`. They are not "
                "pruned, but a save of the same step replaces one, and `restore` now takes this "
                "run's saves for the newest"
            )
        return [name for name in doomed(keep, saves, self.damaged) if name not in ahead]

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)

    def leave(self) -> None:
        if self._fast_only is not None and self.team.rank == 0:
            log.warning(
                "%s is only in the fast tier. Give a run's last save durable=True", self._fast_only
            )

    def land_copy(self) -> BaseException | None:
        """Wait for the copy to the durable root, and hand over its error."""
        if self.promoter is None or self.promoter.flight is None:
            return None
        error = self.promoter.flight.land()
        self.promoter.flight = None
        return error
