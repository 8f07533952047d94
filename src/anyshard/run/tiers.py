"""A fast place that takes every save, in front of the run's durable root."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from anyshard.engine.commit.catalog import CheckpointInfo, survey
from anyshard.engine.commit.cleanup import Retention
from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.transaction import Transaction, begin
from anyshard.engine.read.native import open_checkpoint
from anyshard.engine.save.plan import SavePlan
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.manifest import Blob, Manifest
from anyshard.format.schema import damaged
from anyshard.run.background import BackgroundTask
from anyshard.run.checks import check_count
from anyshard.run.retention import Keep, RunRetention, as_policy
from anyshard.run.teams import operation
from anyshard.storage import Location, Store, locate, read_metadata

_OWNER = ".anyshard-tier"


@dataclass(frozen=True)
class FastTier:
    """A local disk or tmpfs that takes every save, in front of a slower root.

    A restore takes the newest checkpoint of either place.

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
        as_policy(self.keep)


class Promoter:
    """Copies checkpoints from the fast tier to the durable root, while later saves go on."""

    def __init__(self, tier: FastTier, fast: Store, durable: Root, retention: RunRetention) -> None:
        """`durable` has a team of its own. Call `open` before the first save."""
        self._tier, self._fast, self._durable, self._retention = tier, fast, durable, retention
        self.highest_sequence = 0  # in either place, so that the next save is newer than both
        self.fast_only: str | None = None  # the last save, if it is not sent on
        self._due: tuple[str, list[int]] | None = None  # else its name and its files' writers
        self._task: BackgroundTask | None = None
        self._copying: str | None = None

    def open(self) -> None:
        """Collective: claim the tier for this run, and list the durable root."""
        team = self._durable.team
        with operation(team, "listing the durable root"):
            team.call(self._claim, f"reading {printable(self._fast.location)}")
            found = survey(team, [self._durable.catalog]).checkpoints
        self.highest_sequence = max((info.sequence for info in found), default=0)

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

    def expired(self, checkpoints: list[CheckpointInfo]) -> list[str]:
        """The fast tier's retention. A checkpoint stays while it is being copied."""
        names = self._retention.expired_under(as_policy(self._tier.keep), checkpoints)
        in_use = None if self._task is None or self._task.done() else self._copying
        return [name for name in names if name != in_use]

    def wait_for(self, name: str) -> None:
        """Before a save replaces the folder `name`: wait if that is being copied."""
        if self._task is not None and name == self._copying:
            self._task.wait()

    def note_save(self, transaction: Transaction, plan: SavePlan, durable: bool) -> None:
        """Collective, on the saving team: agree on whether a committed save is sent on."""
        self.highest_sequence = transaction.sequence
        asked = transaction.root.team.any(durable)
        if asked or transaction.sequence % self._tier.durable_every == 0:
            self._due, self.fast_only = (transaction.name, [f.writer for f in plan.files]), None
        else:
            self._due, self.fast_only = None, transaction.name

    def start_if_due(self) -> None:
        """Start the copy of the last save, and then raise if the copy before it has failed."""
        if self._due is None:
            return
        name, writers = self._due
        team, path = self._durable.team, locate(self._durable.store, name)

        def copy() -> str:
            with operation(team, f"copying {name} to the durable root"):
                mirror(self._fast, self._durable, name, writers, self._retention.expired)
            if team.rank == 0:
                log.info("copied %s to %s", name, printable(path))
            return path

        error = self.take_error()
        self._copying, self._task = name, BackgroundTask(copy)
        if error is not None:
            raise CheckpointError(
                f"{name} is in the fast tier, but the one before it never reached the "
                f"durable root: {error}"
            ) from error

    def take_error(self) -> BaseException | None:
        """Wait for the copy in flight, and hand over its error, which is then forgotten."""
        error = None if self._task is None else self._task.wait()
        self._task = None
        return error


def mirror(
    source: Store, root: Root, name: str, writers: Sequence[int], retention: Retention
) -> None:
    """Collective: commit a checkpoint to a second root. Each rank copies the files it wrote."""
    team, folder = root.team, source.child(name)
    checkpoint = open_checkpoint(team, [folder])
    checkpoint.share_reads(False)
    manifest = checkpoint.manifest
    mine = [f for f, writer in zip(manifest.files, writers, strict=True) if writer == team.rank]
    with begin(root, name, manifest.fixed_names, token=manifest.token) as transaction:
        copy_files(team, checkpoint.fetcher, mine, transaction.folder)
        transaction.gather_files(mine)
        extras = {}
        if root.is_leader:
            extras = team.call(lambda: _read_extras(folder, manifest), "reading")
        transaction.publish(manifest, extras)
        transaction.prune(retention)


def _read_extras(folder: Store, manifest: Manifest) -> dict[str, bytes]:
    extras = {path: read_metadata(folder, path) for path in manifest.extras}
    for path, data in extras.items():
        if Blob.of(data) != manifest.extras[path]:
            raise damaged(locate(folder, path), "it fails its checksum")
    return extras
