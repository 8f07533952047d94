"""A save of the weights alone over an old step is a way to shrink it, and no roll-back."""

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.folder import read_manifest
from anyshard.engine.commit.lineage import heads
from anyshard.engine.commit.root import Root
from anyshard.errors import CorruptCheckpointError, log, printable
from anyshard.format.names import top
from anyshard.format.weights_only import Entries, optimizers_in


def shrunk_by_save(
    root: Root, name: str, entries: Entries, older: list[CheckpointInfo]
) -> CheckpointInfo | None:
    """On rank 0: the checkpoint in `name`, if this save leaves only weights in its place.

    Such a save keeps that checkpoint's place. As the run's newest, it would have a restore fail,
    and `keep` prune those that the run can resume from.
    """
    old = next((info for info in older if info.name == name), None)
    if old is None or old in heads(older) or not _are_weights(entries):
        return None
    folder = root.store.child(name)

    def had_optimizer() -> bool:
        try:
            return bool(optimizers_in(read_manifest(folder).tensors))
        except (FileNotFoundError, CorruptCheckpointError):
            return False

    if not (old.weights_only or root.call(had_optimizer, "reading")):
        return None
    log.warning(
        "%s is an old step, and this save over it has only weights. So it becomes weights only, "
        "keeps its metrics and its place in the run, and is not resumed from. `anyshard shrink` "
        "does that without loading it",
        printable(folder.location),
    )
    return old


def _are_weights(entries: Entries) -> bool:
    """Whether each key of the state has a module or the `weights`, and none has an optimizer."""
    keys = {top(n) for n, e in entries.items() if e.role != "state" or e.key or e.mapped}
    return bool(keys) and keys == set(map(top, entries)) and not optimizers_in(entries)
