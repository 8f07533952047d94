"""Checks every checkpoint of a run, which a job may still be writing to."""

from typing import NamedTuple

from anyshard.engine.read.scan import QUIET, Progress
from anyshard.errors import CheckpointError, printable
from anyshard.storage import Location
from anyshard.tools.ls import RunFolder, list_run
from anyshard.tools.verify import Verification, verify


class RunVerification(NamedTuple):
    """What `verify_run` found."""

    root: str
    checked: list[Verification]  # the newest last
    skipped: dict[str, str]  # the reason, by path


def verify_run(location: Location, progress: Progress = QUIET) -> RunVerification:
    """Damage is reported. A root with nothing to check is an error, so that it does not pass."""
    root, folders = list_run(location)
    run = RunVerification(root, [], {})
    for folder in folders:
        if folder.status == "unfinished":
            run.skipped[folder.path] = folder.problem
            continue
        try:
            run.checked.append(verify(folder.path, progress))
        except CheckpointError as error:
            if folder.status == "foreign":
                run.skipped[folder.path] = str(error)
            elif _has_gone(root, folder):
                run.skipped[folder.path] = "it was removed or replaced meanwhile"
            else:
                raise
    if not run.checked:
        raise CheckpointError(
            f"{printable(root)} holds no checkpoint that could be checked. `--all` takes the root "
            "of a run; `anyshard ls` shows what is in one"
        )
    return run


def _has_gone(root: str, folder: RunFolder) -> bool:
    return all(now.summary != folder.summary for now in list_run(root)[1])
