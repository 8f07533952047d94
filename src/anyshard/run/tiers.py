"""A fast place that takes every save, in front of the run's durable root."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass

from anyshard.engine.commit.catalog import CheckpointInfo, survey
from anyshard.engine.commit.mirror import mirror
from anyshard.engine.commit.transaction import Root
from anyshard.errors import CheckpointError, printable
from anyshard.run.background import BackgroundTask
from anyshard.run.checks import check_count
from anyshard.run.logs import log
from anyshard.run.retention import Keep, as_policy
from anyshard.run.teams import operation
from anyshard.storage import Location, Store, locate, read_metadata

_OWNER = ".anyshard-tier"


@dataclass(frozen=True)
class FastTier:
    """A local disk or tmpfs that takes every save and keeps `keep` of them.

    Every `durable_every`-th save is then copied to the Checkpointer's root in the background.
    """

    root: Location
    _: KW_ONLY
    durable_every: int = 1
    keep: int | Keep | None = 2

    def __post_init__(self) -> None:
        check_count("durable_every", self.durable_every)
        as_policy(self.keep)


class Promoter:
    """Copies checkpoints to the durable root, one at a time, while later saves go on."""

    def __init__(self, fast: Store, durable: Root) -> None:
        """Collective. `durable` has a team of its own."""
        self._fast, self._durable = fast, durable
        self._name: str | None = None
        self.flight: BackgroundTask | None = None
        with operation(durable.team, "listing the durable root"):
            durable.team.call(self._claim, f"reading {printable(fast.location)}")
            saves = survey(durable.team, [durable.catalog]).saves
        self.highest_sequence = max((save.sequence for save in saves), default=0)

    def _claim(self) -> None:
        """Scratch disks outlive runs, and a new run must not resume an old one's checkpoints."""
        location = self._durable.store.location
        ours = os.fsencode(location if "://" in location else os.path.realpath(location))
        try:
            owner = read_metadata(self._fast, _OWNER)
        except FileNotFoundError:
            self._fast.put(_OWNER, ours)
            return
        if owner != ours:
            raise CheckpointError(
                f"{printable(self._fast.location)} is the fast tier of the run in "
                f"{printable(os.fsdecode(owner))}. Give this run a folder of its own; or, if it is "
                f"that run and its root has moved, delete {_OWNER} there"
            )

    def in_use(self) -> str | None:
        """The fast tier's folder that is being copied."""
        return None if self.flight is None or self.flight.done() else self._name

    def land(self, name: str | None = None) -> None:
        """Wait for the copy in flight; given a name, only if it is that folder's."""
        if self.flight is not None and name in (None, self._name):
            self.flight.land()

    def start(
        self,
        name: str,
        writers: Sequence[int],
        doomed: Callable[[list[CheckpointInfo]], Collection[str]],
    ) -> BaseException | None:
        """Returns the error of the copy before this one, if it failed."""
        team, path = self._durable.team, locate(self._durable.store, name)

        def copy() -> str:
            with operation(team, f"copying {name} to the durable root"):
                mirror(self._fast, self._durable, name, writers, doomed)
            if team.rank == 0:
                log.info("copied %s to %s", name, printable(path))
            return path

        error = None if self.flight is None else self.flight.land()
        self._name = name
        self.flight = BackgroundTask(copy)
        return error
