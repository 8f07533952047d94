"""The checkpoints of a Lightning run that something still refers to, which `prune` leaves."""

import os
import re
from collections.abc import Sequence

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.named import RunCatalog, is_last
from anyshard.engine.read.scan import Scanner
from anyshard.engine.read.source import Source
from anyshard.errors import CorruptCheckpointError
from anyshard.run.best import find_best
from anyshard.run.newest import read_newest
from anyshard.storage import locate

_CALLBACKS = "lightning/callbacks"  # only a checkpoint that a run can resume from has it
_BEST_PATH = re.compile(rf"{_CALLBACKS}/.*/best_model_path")
_IS_BEST = "ModelCheckpoint's best_model_path"


def in_use(catalog: RunCatalog, checkpoints: Sequence[CheckpointInfo]) -> dict[str, str]:
    """The reason for each, by name. `checkpoints` are of one lineage, newest first."""
    if not catalog.is_named:
        return {}
    whole, reasons = [info for info in checkpoints if info.whole], {}
    for info in whole:
        try:
            paths = read_newest(locate(catalog.root, info.name), _best_paths)
        except CorruptCheckpointError:
            continue
        if paths is not None:
            reasons[info.name] = "the run resumes from it"
            # The paths are from where the run was then, and its folder may have moved.
            names = [other.name for other in checkpoints]
            reasons |= {n: _IS_BEST for n in names for p in paths if p.endswith(os.sep + n)}
            break
    if (best := find_best(None, whole)) is not None:  # one with weights alone records no paths
        reasons[best.name] = _IS_BEST
    reasons |= {info.name: "ModelCheckpoint's last" for info in checkpoints if is_last(info.name)}
    return reasons | {name: f"{link} links to it" for link, name in catalog.aliases.items()}


def _best_paths(source: Source) -> list[str] | None:
    """What each ModelCheckpoint had for its best. None if the callbacks' state was not saved."""
    if _CALLBACKS not in source.entries:
        return None
    scanner, names = Scanner(source), filter(_BEST_PATH.fullmatch, source.entries)
    return [str(scanner.value(scanner.copies(name)[0])) for name in names]
