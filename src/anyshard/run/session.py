"""What a Checkpointer holds once its ranks have met, and the background half of its saves."""

from collections.abc import Callable
from typing import NamedTuple

from anyshard.engine.catalog import Catalog, Save, folder_name, survey
from anyshard.engine.commit import Root
from anyshard.engine.save import Label, Saver
from anyshard.engine.team import Team
from anyshard.errors import CheckpointError, printable, some
from anyshard.run.loading import LoadOptions, LoadReport, State, load_newest
from anyshard.run.logs import log
from anyshard.run.retention import Keep, as_policy, doomed
from anyshard.run.saving import Captured, persist
from anyshard.run.sources import candidates
from anyshard.run.teams import operation
from anyshard.run.tiers import FastTier, Promoter
from anyshard.storage import Store, locate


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
            if found.foreign and not choices:
                raise CheckpointError(
                    f"{where} holds checkpoints that this run did not write "
                    f"({some(found.foreign)}), so it is not a fresh run. Choose an empty root, and "
                    "call anyshard.load(path, state) to continue from one of them"
                )
            if found.foreign and team.rank == 0:
                log.warning("ignoring what other tools left in %s: %s", where, some(found.foreign))
            report = load_newest(team, choices, state, options) if choices else LoadReport()
            self.damaged.update(c.token for c in choices[: len(report.skipped)] if c.token)
            return report

    def write(self, captured: Captured, label: Label, durable: bool) -> int:
        """Collective, in the background. Returns, on rank 0, the checkpoint's size."""
        fast, promoter = self._placement.fast, self.promoter
        label.damaged = set(self.damaged)
        if fast is None or promoter is None:
            with operation(self.team, self.team.task):
                return persist(self.saver, self.root, captured, label, self._doomed).size

        def doomed_here(saves: list[Save]) -> list[str]:
            names = doomed(as_policy(fast.keep), saves, self.damaged)
            return [name for name in names if name != promoter.in_use()]

        promoter.land(label.name)
        label.above = promoter.highest_sequence
        with operation(self.team, self.team.task):
            written = persist(self.saver, self.root, captured, label, doomed_here)
            promoter.highest_sequence = written.sequence
            promote = self.team.any(durable) or written.sequence % fast.durable_every == 0
        if promote and (error := promoter.start(label.name, written.writers, self._doomed)):
            raise CheckpointError(
                f"{label.name} is in the fast tier, but the one before it never reached the "
                f"durable root: {error}"
            ) from error
        return written.size

    def _doomed(self, saves: list[Save]) -> list[str]:
        return doomed(self._placement.keep, saves, self.damaged)

    def land_copy(self) -> BaseException | None:
        """Wait for the copy to the durable root, and hand over its error."""
        if self.promoter is None or self.promoter.flight is None:
            return None
        error = self.promoter.flight.land()
        self.promoter.flight = None
        return error
