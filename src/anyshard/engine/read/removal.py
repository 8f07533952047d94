"""Tells a checkpoint that was removed under its reader from one that is damaged.

Readers take no lock, so a job that saves to the same root may prune or replace what they read. To
a reader that looks like missing files. But a removal deletes the manifest first, and a replacement
overwrites it, so a second look at the manifest tells which it was.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anyshard.engine.commit.folder import SCRATCH, has_notice, list_files, read_summary
from anyshard.engine.read.source import Source
from anyshard.errors import CorruptCheckpointError, RemovedError, printable
from anyshard.format.manifest import Summary
from anyshard.ranks.team import Team
from anyshard.storage import Store

ATTEMPTS = 10  # of a root's checkpoints in turn, if each is removed before it has been read


def removed(path: str) -> RemovedError:
    return RemovedError(
        f"{printable(path)} was removed or replaced while it was being read. Read the run's root "
        "again, hold each checkpoint with anyshard.follow, or have the job keep more of them"
    )


def is_same(one: Summary, other: Summary) -> bool:
    """Whether two manifests are of one save, which has not been shrunk between them."""
    return (one.token, one.weights_only) == (other.token, other.weights_only)


def manifest_is_gone(folders: Sequence[Store], manifest: Summary) -> bool:
    """Whether any of these folders, which all had that manifest, has none or another."""
    for folder in folders:
        try:
            if not is_same(read_summary(folder), manifest):
                return True
        except FileNotFoundError:
            return True
        except CorruptCheckpointError:
            pass
    return False


def is_being_removed(folder: Store, files: dict[str, int]) -> bool:
    """Whether a folder that was listed with these files, and no manifest, is on its way out."""
    if has_notice(folder, files):
        return True
    kept = {path for path in files if not path.startswith(SCRATCH)}
    return not (now := list_files(folder)) or not kept <= now.keys()


def raise_if_removed(team: Team, path: str, is_gone: Callable[[], bool]) -> None:
    """Collective: `is_gone` looks at this rank's stores. Disks are not all pruned at once."""
    if team.any(team.call(is_gone, f"reading {printable(path)}")):
        raise removed(path) from None


def require_unchanged(team: Team, source: Source) -> None:
    """Collective, after a read. Without checksums, a file that was replaced reads like its own."""
    if source.manifest is None:
        raise_if_removed(team, source.path, source.is_gone)


@contextmanager
def noticing_removal(team: Team, path: str, is_gone: Callable[[], bool]) -> Iterator[None]:
    """Collective: damage that all ranks raise in this block may become a `RemovedError`."""
    try:
        yield
    except RemovedError:
        raise
    except CorruptCheckpointError:
        raise_if_removed(team, path, is_gone)
        raise
