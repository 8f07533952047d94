"""A fast place that takes every save, in front of the run's durable root."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, committed_in
from anyshard.engine.commit.cleanup import Expiry, Retention
from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.folder import read_extra
from anyshard.engine.commit.lineage import likely_parent, next_save
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.survey import TIER_NOTE, survey
from anyshard.engine.commit.transaction import Transaction, begin
from anyshard.engine.read.opening import open_checkpoint
from anyshard.engine.save.plan import SavePlan
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.lineage import Lineage, TierNote
from anyshard.format.manifest import Manifest
from anyshard.format.schema import damaged
from anyshard.ranks.team import Team
from anyshard.run.background import BackgroundTask
from anyshard.run.checks import check_count
from anyshard.run.retention import Keep, RunRetention, as_policy
from anyshard.run.teams import operation
from anyshard.storage import Location, Store, locate, read_metadata

_OWNER = ".anyshard-tier"


@dataclass(frozen=True)
class FastTier:
    """A local disk or tmpfs that takes every save, in front of a slower root.

    A restore takes the newest checkpoint of either place. A save that the tier cannot take, as
    when it is full, goes straight to the root.

    Args:
        root: A folder of this run's own. It may be a different disk on each node.
        durable_every: Every so many saves are copied to the Checkpointer's root in the background.
        keep: How many checkpoints stay in the tier, or a `Keep`. None keeps all.

    Example:
        >>> tier = anyshard.FastTier("/dev/shm/run", durable_every=10)
        >>> checkpoints = anyshard.Checkpointer("s3://bucket/run", keep=3, fast=tier)
    """

    root: Location
    _: KW_ONLY
    durable_every: int = 1
    keep: int | Keep | None = 2

    def __post_init__(self) -> None:
        check_count("durable_every", self.durable_every)
        if (keep := as_policy(self.keep)) is not None and keep.weights_every is not None:
            raise ValueError(
                "a fast tier keeps only checkpoints to resume from. Give `weights_every` to the "
                "Checkpointer's own `keep`"
            )


def serves(fast: Store, root: Store) -> bool:
    """Whether a tier has been claimed for this root."""
    try:
        return read_metadata(fast, _OWNER) == _as_owner(root)
    except FileNotFoundError:
        return False


def _as_owner(root: Store) -> bytes:
    location = root.location
    return os.fsencode(location if "://" in location else os.path.realpath(location))


def check_tier(fast: FastTier | None) -> FastTier | None:
    if fast is not None and not isinstance(fast, FastTier):
        raise TypeError(f"`fast` is an anyshard.FastTier or None, not {type(fast).__name__}")
    return fast


class Destination(NamedTuple):
    """A folder in a durable root, and the retention there."""

    root: Root
    name: str
    retention: Retention


class Promoter:
    """Copies checkpoints from the fast tier to the durable root, while later saves go on."""

    def __init__(
        self, tier: FastTier, fast: Catalog, durable: Root, retention: RunRetention
    ) -> None:
        """`durable` has a team of its own. Call `open` before the first save."""
        self._tier, self._durable, self.retention = tier, durable, retention
        self._fast, self._catalog = fast.root, fast
        self._listed = durable.catalog  # all of the run's checkpoints in the durable root
        self._direct: Root | None = None  # the durable root again, for the saving team
        self._job: Lineage | None = None  # the last that `begin_job` has given
        self.highest_sequence = 0  # in either place, so that the next save is newer than both
        self.fast_only: str | None = None  # the last save, if it is not sent on
        self.was_bypassed = False  # the last save went straight to the durable root
        self._unsent: tuple[str, list[int]] | None = None  # its name and its files' writers
        self._task: BackgroundTask | None = None
        self._copying: str | None = None

    @property
    def is_broken(self) -> bool:
        return self._durable.team.watchdog.failure is not None

    def open(self) -> None:
        """Collective: claim the tier for this run, and list the durable root."""
        team = self._durable.team
        with operation(team, "listing the durable root"):
            team.call(self._claim, f"reading {printable(self._fast.location)}")
            found = survey(team, [self._listed]).checkpoints
        self.highest_sequence = max((info.sequence for info in found), default=0)

    def _claim(self) -> None:
        """Scratch disks outlive runs, and a new run must not resume an old one's checkpoints."""
        ours = _as_owner(self._durable.store)
        try:
            owner = read_metadata(self._fast, _OWNER)
        except FileNotFoundError:
            with suppress(OSError, CheckpointError):  # then its saves go to the root
                self._fast.put(_OWNER, ours)
            return
        if owner != ours:
            raise CheckpointError(
                f"{printable(self._fast.location)} is the fast tier of the run in "
                f"{printable(os.fsdecode(owner))}. Give this run a folder of its own; or, if it is "
                f"that run and its root has moved, delete {_OWNER} there"
            )

    def begin_job(self, team: Team, lineage: Lineage | None, step: int) -> Lineage:
        """Collective, before each save: its job's lineage, which a restore may have given.

        Before a job's first save, the durable root gets a note of the job. By that, a restore
        tells this run from one whose root was deleted, and other hosts learn of a roll-back.
        """
        if lineage is not None and self._job is not None and lineage.job == self._job.job:
            return lineage
        self._wait_for_copy(team)
        if lineage is None:
            found = survey(team, [self._catalog, self._listed])
            lineage = found.continuing(likely_parent(step, found.without_orphans))
        self._job = team.broadcast(partial(next_save, lineage, []), Lineage)
        try:
            with self._holding_up(team):
                self._leave_note(self._job)
        except CheckpointError as error:
            if team.rank == 0:
                log.warning("%s. Saves go on in the fast tier", error)
            return self._job
        return replace(self._job, noted=True)

    def _leave_note(self, lineage: Lineage) -> None:
        root = self._durable

        def write() -> None:
            self._listed.update()
            note = TierNote(lineage, root_was_empty=not committed_in(self._listed.found))
            root.store.put(TIER_NOTE, msgspec.json.encode(note))

        with operation(root.team, "leaving a note in the durable root"):
            root.find_leaders()
            if root.is_leader:
                root.call(write, "writing to")

    def bypass(self, team: Team, name: str) -> Destination:
        """For a save that the tier cannot take. Waits for the copy in flight."""
        self._wait_for_copy(team)
        if self._direct is None:
            self._direct = Root(team, self._durable.catalog, self._durable.replicas, quiet=True)
        return Destination(self._direct, name, self.retention.expired)

    def expired(self, checkpoints: list[CheckpointInfo]) -> Expiry:
        """The fast tier's retention. A checkpoint stays while it is being copied."""
        names, counted, _ = self.retention.expired_under(as_policy(self._tier.keep), checkpoints)
        in_use = None if self._task is None or self._task.done() else self._copying
        return Expiry([name for name in names if name != in_use], counted)

    def wait_for(self, team: Team, name: str) -> None:
        """Before a save replaces the folder `name`: wait if that is being copied."""
        if name == self._copying:
            self._wait_for_copy(team)

    def _wait_for_copy(self, team: Team) -> None:
        if self._task is not None:
            with self._holding_up(team):
                self._task.wait()

    @contextmanager
    def _holding_up(self, team: Team) -> Iterator[None]:
        """The saving team waits for ours. If ours loses a rank, it must not wait for that anew."""
        began = time.monotonic()
        try:
            yield
        finally:
            if self.is_broken:
                team.watchdog.count_wait(since=began)

    def note_save(self, transaction: Transaction, plan: SavePlan, durable: bool) -> None:
        """Collective, on the saving team: agree on whether a committed save is sent on."""
        self.highest_sequence = transaction.order.sequence
        self._unsent = self.fast_only = None
        self.was_bypassed = not transaction.root.is_tier
        if self.was_bypassed:
            return
        self._unsent = transaction.name, [file.writer for file in plan.files]
        asked = transaction.root.team.any(durable)
        if not asked and self.highest_sequence % self._tier.durable_every:
            self.fast_only = transaction.name

    def start_if_due(self) -> None:
        if self.fast_only is None:
            self.send_on()

    def send_on(self) -> None:
        """Collective: start the copy of the last save. Then raise if the one before has failed."""
        if self._unsent is None:
            return
        (name, writers), self._unsent, self.fast_only = self._unsent, None, None
        copy = self._copier(name, writers)
        error = self.take_error()
        self._copying, self._task = name, BackgroundTask(copy)
        if error is not None:
            raise CheckpointError(
                f"{name} is in the fast tier, but the one before it never reached the "
                f"durable root: {error}"
            ) from error

    def _copier(self, name: str, writers: Sequence[int]) -> Callable[[], str]:
        """A collective function that copies the last save, and returns the path of the copy."""
        to = Destination(self._durable, name, self.retention.expired)

        def copy() -> str:
            self._copy(name, to, writers)
            return locate(to.root.store, name)

        return copy

    def _copy(self, name: str, to: Destination, writers: Sequence[int]) -> list[str]:
        """Collective, in the background. Returns what has expired at the destination."""
        team = to.root.team
        with operation(team, f"copying {name} to the durable root"):
            expired = mirror(self._fast.child(name), to, writers)
        if team.rank == 0:
            log.info("copied %s to %s", name, printable(locate(to.root.store, to.name)))
        return expired

    def take_error(self) -> BaseException | None:
        """Wait for the copy in flight, and hand over its error, which is then forgotten."""
        error = None if self._task is None else self._task.wait()
        self._task = None
        return error


def mirror(folder: Store, to: Destination, writers: Sequence[int]) -> list[str]:
    """Collective: commit a checkpoint to a second root, and return what has expired there.

    Each rank copies the files that it wrote.
    """
    team, (root, name, retention) = to.root.team, to
    checkpoint = open_checkpoint(team, [folder])
    checkpoint.share_reads(False)
    manifest = checkpoint.manifest
    mine = [f for f, writer in zip(manifest.files, writers, strict=True) if writer == team.rank]
    lineage, token = manifest.lineage, manifest.token
    assert lineage is not None
    with begin(root, name, manifest.fixed_names, lambda _: lineage, token=token) as transaction:
        copy_files(team, checkpoint.fetcher, mine, transaction.folder)
        transaction.gather_files(mine)
        extras = {}
        if root.is_leader:
            extras = team.call(lambda: _read_extras(folder, manifest), "reading")
        transaction.publish(manifest, extras)
        return transaction.prune(retention)


def _read_extras(folder: Store, manifest: Manifest) -> dict[str, bytes]:
    extras = {}
    for path, blob in manifest.extras.items():
        if (data := read_extra(folder, path, blob)) is None:
            raise damaged(locate(folder, path), "it fails its checksum")
        extras[path] = data
    return extras
