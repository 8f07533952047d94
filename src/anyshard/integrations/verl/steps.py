"""A verl run's folders: `global_step_N`, and the tracker file that names the step to resume.

The trainer writes the tracker as soon as `save_checkpoint` returns, so after a kill it may name a
step whose save never finished. A step has a checkpoint for each *role*, which is a subfolder. The
SFT trainer has one model, whose checkpoint is the step's folder itself: its role is "".
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from anyshard.run.trainer_files import is_committed, is_foreign, is_weights_only, put_file

TRACKER = "latest_checkpointed_iteration.txt"
MODEL_FOLDER = "huggingface"

_STEP = re.compile(r"global_step_(\d+)")
_ROLES = ("actor", "critic")
# What an unfinished save of ours may have in its folder before its marker is there.
_BESIDE = re.compile(rf"{MODEL_FOLDER}|data_\d+\.pt|lora_train_meta\.json|\..*")


class Place(NamedTuple):
    """Where a checkpoint lies in a run."""

    root: Path
    step: int
    role: str


def place_of(path: str) -> Place | None:
    """None for a path that none of verl's trainers would choose."""
    folder = Path(path).absolute()
    for step_folder, role in ((folder, ""), (folder.parent, folder.name)):
        if found := _STEP.fullmatch(step_folder.name):
            return Place(step_folder.parent, int(found[1]), role)
    return None


def step_folder(root: Path, step: int) -> Path:
    return root / f"global_step_{step}"


def roles_in(root: Path, step: int) -> set[str]:
    return {role for role in _ROLES if (step_folder(root, step) / role).is_dir()}


def is_finished(folder: Path) -> bool:
    """Whether it holds a save of ours that can be resumed, or another manager's files."""
    if is_foreign(str(folder)):
        return not all(_BESIDE.fullmatch(item.name) for item in folder.iterdir())
    return is_committed(str(folder)) and not is_weights_only(str(folder))


def newest_finished(root: Path, up_to: int, roles: Collection[str]) -> int | None:
    """The newest step whose checkpoints are all finished, and which has one for each of `roles`."""
    found = (_STEP.fullmatch(item.name) for item in root.iterdir())
    for step in sorted((int(one[1]) for one in found if one), reverse=True):
        wanted = roles_in(root, step).union(roles) or {""}
        if step <= up_to and all(is_finished(step_folder(root, step) / role) for role in wanted):
            return step
    return None


def is_superseded(old: Place, newest: int) -> bool:
    """Whether a restart would resume a later step than this checkpoint's."""
    tracked = read_tracker(old.root)
    up_to = newest if tracked is None else tracked
    roles = {old.role} | roles_in(old.root, old.step) | roles_in(old.root, up_to)
    resumed = newest_finished(old.root, up_to, roles)
    return resumed is not None and resumed > old.step


def read_tracker(root: Path) -> int | None:
    """None if there is no tracker, and -1 while the trainer is rewriting it."""
    try:
        return int((root / TRACKER).read_text())
    except FileNotFoundError:
        return None
    except ValueError:
        return -1


def write_tracker(root: Path, step: int) -> None:
    put_file(str(root), TRACKER, str(step).encode())
