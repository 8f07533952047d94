"""Hands a run's new checkpoints to another process, and holds each while that uses it."""

import errno
import time
import weakref
from collections.abc import Generator

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import FolderInfo, committed_in, merge_disks
from anyshard.engine.commit.lineage import newest
from anyshard.engine.commit.named import RunCatalog, without_repeats
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable
from anyshard.format.foreign import STEP_FOLDER
from anyshard.format.manifest import MANIFEST, Summary
from anyshard.storage import Location, Store, locate, obstacle, open_store
from anyshard.storage.base import NO_SPACE
from anyshard.storage.holds import Hold

_LOCAL_POLL, _REMOTE_POLL = 0.05, 1.0  # seconds
_SCAN_SHARE = 1 / 50  # of the time may go to looking into every folder
_PATIENCE = 10.0  # seconds for a checkpoint that cannot be taken yet, before later ones go first
_CANNOT_WRITE = (errno.EROFS, errno.EACCES, errno.EPERM, *NO_SPACE)

_Save = tuple[str, int]


def follow(root: Location, timeout: float | None = None) -> Generator[str, None, None]:
    """Yield the path of each checkpoint that a run commits, starting with its newest.

    It is for an evaluator, an exporter or a server beside the training job. A checkpoint is not
    pruned until the loop moves on or ends, or the process dies. The job never waits for that: a
    later save prunes it. A loop that is slower than the job gets, in the order of saving, those
    that the job has kept. It is not collective, and needs no framework.

    Args:
        root: The run's folder or URL, which need not exist yet. Holds are small files in it, so
            in a root that you may only read, there is a warning and nothing is held.
        timeout: The loop ends once it has waited this many seconds for a checkpoint. With None it
            waits for ever, and with 0 not at all.

    Raises:
        CheckpointError: `root` cannot be a run's root, or the storage failed.

    Example:
        for path in anyshard.follow("runs/demo", timeout=3600):
            anyshard.load(path, {"model": model})
            evaluate(model)
    """
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and timeout >= 0):
        raise ValueError(f"`timeout` must be None or a number of seconds from 0, not {timeout!r}")
    store = open_store(root)
    if why := obstacle(store):
        raise CheckpointError(f"there can be no run at {printable(store.location)}: {why}")
    return _paths(_Follower(store), float("inf") if timeout is None else timeout)


def _paths(follower: "_Follower", timeout: float) -> Generator[str, None, None]:
    try:
        while (path := follower.wait_for_next(timeout)) is not None:
            yield path
            follower.release()
    except OSError as error:
        where = printable(follower.root.location)
        raise CheckpointError(f"could not follow {where}: {printable(error)}") from error
    finally:
        follower.release()


class _AnyCatalog(RunCatalog):
    """Also finds the `step-<n>` folders of a torchtitan run."""

    def names(self) -> list[str]:
        return super().names() or sorted(filter(STEP_FOLDER.fullmatch, self.listing))


class _Follower:
    """One loop's view of a root: which saves it has dealt with, and the one that it holds."""

    def __init__(self, root: Store) -> None:
        self.root, self._catalog = root, _AnyCatalog(root)
        self._done: set[_Save] | None = None  # None before the first look
        self._waiting_since: dict[_Save, float] = {}
        self._next_scan = 0.0
        self._release: weakref.finalize[[], _Follower] | None = None
        self._warned: set[str] = set()

    def wait_for_next(self, timeout: float) -> str | None:
        """Hold the next checkpoint and return its path, or None if there is none in time."""
        deadline = time.monotonic() + timeout
        pause = _REMOTE_POLL if self.root.remote else _LOCAL_POLL
        while True:
            is_last_look = time.monotonic() >= deadline
            self._look(thorough=is_last_look)
            for info in self._pending():
                if self._take(info):
                    return locate(self.root, info.name)
                if self._is_worth_waiting_for(info) and time.monotonic() < deadline + _PATIENCE:
                    time.sleep(_LOCAL_POLL)
                    break
            else:
                if is_last_look:
                    return None
                time.sleep(max(0, min(pause, deadline - time.monotonic())))

    def release(self) -> None:
        if self._release is not None:
            self._release()

    def _look(self, thorough: bool) -> None:
        """As a rule, only into new folders. A step that is saved again shows only in a scan."""
        catalog, began = self._catalog, time.monotonic()
        if not thorough and began < self._next_scan:
            catalog.update(again=[info.name for info in catalog.found if self._may_change(info)])
            jobs = {job for job, _ in self._done or ()}
            if all(_save_in(info)[0] in jobs for info in catalog.found if info.summary):
                return  # else a job has started, and may have rolled back
        catalog.scan()
        self._next_scan = began + (time.monotonic() - began) / _SCAN_SHARE
        if MANIFEST in catalog.listing and not catalog.found:
            where = printable(self.root.location)
            raise CheckpointError(f"{where} is one checkpoint. Give the run's root, which holds it")

    def _may_change(self, info: FolderInfo) -> bool:
        if info.summary is None:
            return info.unfinished or info.status == "damaged"  # a mount may show a manifest late
        return _save_in(info) not in (self._done or ())

    def _pending(self) -> list[FolderInfo]:
        """The checkpoints that are still to be yielded, the oldest first."""
        found = {info.name: info for info in self._catalog.found}
        checkpoints = merge_disks([committed_in(found.values())])
        distinct = without_repeats(checkpoints)
        if self._done is None:
            whole = [info for info in distinct if info.whole]
            first = newest(whole) if whole else None
            self._done = {
                _save_in(found[info.name])
                for info in checkpoints
                if first and info != first and (info.whole or info.step < first.step)
            }
        repeats = {info.name for info in checkpoints} - {info.name for info in distinct}
        self._done.update(_save_in(found[name]) for name in repeats)
        damaged = {token for info in checkpoints for token in info.damaged}
        sound = [found[info.name] for info in reversed(checkpoints) if info.token not in damaged]
        return [info for info in sound if _save_in(info) not in self._done]

    def _take(self, info: FolderInfo) -> bool:
        """Hold the checkpoint, and only then look whether it is still there and is to stay."""
        assert info.summary and info.checkpoint and self._done is not None
        if not info.checkpoint.whole:
            return False
        folder = self.root.child(info.name)
        try:
            self._hold(folder, info.summary)
            files = {*folder.list(brief=True), folders.marker(info.summary.token)}
            stays = not folders.has_notice(folder, files)
            stays = stays and folders.read_summary(folder) == info.summary
        except CorruptCheckpointError:
            stays = False
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            stays = False
        if stays:
            self._done.add(_save_in(info))
        else:
            self.release()
        return stays

    def _hold(self, folder: Store, summary: Summary) -> None:
        try:
            # A finalizer also runs at exit, if the loop is still open then.
            self._release = weakref.finalize(self, Hold(folder, summary.token).release)
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            self._warn_once(
                "checkpoints are not held, since nothing can be written to %s (%s). The job may "
                "prune one that is in use. Allow writing there, or have the job keep more",
                printable(self.root.location),
                printable(error.strerror),
            )

    def _is_worth_waiting_for(self, info: FolderInfo) -> bool:
        """Of one that could not be taken. A deleter may withdraw, and a mount show files late."""
        since = self._waiting_since.setdefault(_save_in(info), time.monotonic())
        if time.monotonic() - since < _PATIENCE:
            return True
        if info.checkpoint and not info.checkpoint.whole:
            self._warn_once(
                "%s lacks files on this host, and is not followed. If the run is on a disk for "
                "each node, follow a root that all its nodes save to",
                printable(locate(self.root, info.name)),
            )
        return False

    def _warn_once(self, text: str, *arguments: object) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text, *arguments)


def _save_in(info: FolderInfo) -> _Save:
    """What tells a committed save from any other, also once it has been shrunk or renamed."""
    assert info.summary is not None
    lineage = info.summary.lineage
    return (lineage.job, lineage.clock) if lineage else (info.summary.token, 0)
