"""What a Trainer's other classes add to the stock save and resume, as TRL's GRPO does."""

from dataclasses import dataclass
from typing import Any

_SAVE, _LOAD = "_save_checkpoint", "_load_optimizer_and_scheduler"
_PARTS_OF_A_SAVE = ("_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler")


@dataclass(frozen=True)
class Overrides:
    """The methods of the stock Trainer that classes other than ours replace.

    Attributes:
        writes_files: One that surrounds our save may put files of its own in the checkpoint.
        reads_files: Another may read them at a resume.
        bypassed: The names of those that may save state, but that our save never calls.
    """

    writes_files: bool
    reads_files: bool
    bypassed: list[str]


def overrides_of(trainer: Any) -> Overrides:
    classes = type(trainer).__mro__
    savers = [kind for kind in classes if _SAVE in vars(kind)]
    ours = next(kind for kind in savers if kind.__module__.startswith("anyshard."))
    before = classes[: classes.index(ours)]
    after = classes[classes.index(ours) + 1 : classes.index(savers[-1])]
    writes = any(_may_write(kind, trainer) for kind in before)
    bypassed = [f"{kind.__name__}.{_SAVE}" for kind in after if _may_write(kind, trainer)]
    for kind in (*before, *after):
        bypassed += [f"{kind.__name__}.{name}" for name in _PARTS_OF_A_SAVE if name in vars(kind)]
    return Overrides(writes, writes and any(_LOAD in vars(kind) for kind in before), bypassed)


def _may_write(kind: type, trainer: Any) -> bool:
    if _SAVE not in vars(kind):
        return False
    if not kind.__module__.startswith("trl."):
        return True
    # Otherwise TRL's classes write nothing there after our save, so training need not wait.
    return bool(getattr(trainer, "use_adaptive_entropy", False))
