"""How anyshard speaks to its user: the errors, the one logger, and the wording of messages."""

import logging
from collections.abc import Iterable

log = logging.getLogger("anyshard")


class CheckpointError(Exception):
    """A checkpoint could not be saved or loaded. The base of anyshard's other errors.

    It is raised itself when storage fails, when a rank times out, and for a path, a step or a state
    that cannot be used. A failure on one rank raises it on all, and the message names the cure.
    The error of a background save is raised by its future, or else by the next `save`, `wait` or
    `close`. An option of the wrong type or range is a `TypeError` or a `ValueError` instead.

    Example:
        >>> try:
        ...     checkpoints.save(step, state).result()
        ... except anyshard.CheckpointError as error:
        ...     print(f"step {step} may not be saved, and training goes on: {error}")
    """


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is damaged or incomplete.

    It is raised on reading, when a file is missing, is cut short or fails its checksum.
    `Checkpointer.restore` passes over such checkpoints, and raises it only if none is whole. Damage
    may show only as tensors are read, so the state may be partly overwritten: do not train on it.
    A checkpoint that another job removes or replaces under its reader raises it too, and says so.

    Example:
        >>> try:
        ...     anyshard.load("runs/first/checkpoint-200", state)
        ... except anyshard.CorruptCheckpointError:
        ...     anyshard.load("backup/checkpoint-200", state)
    """


class RemovedError(CorruptCheckpointError):
    """A checkpoint was pruned or replaced while it was being read. Not a public name.

    Nothing is damaged, but whoever catches its base class has the right cure: another checkpoint.
    """


class StateMismatchError(CheckpointError):
    """The live state does not fit the checkpoint, or the ranks' states do not fit each other.

    A load raises it for missing or unexpected names, for other shapes, and for a cast that would
    lose precision. A save raises it when the ranks' shards leave a gap, or when replicas of a
    parameter differ. The message lists the names.

    Example:
        >>> try:
        ...     anyshard.load("pretrained", {"model": model})
        ... except anyshard.StateMismatchError:  # say, the model has a new head
        ...     print(anyshard.load("pretrained", {"model": model}, strict=False).missing)
    """


def printable(text: object) -> str:
    """Text from a user or a file, with control characters spelled out."""
    shown = str(text)
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    listed = list(items)
    shown = ", ".join(printable(item) for item in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def refuse(name: str, reason: object) -> StateMismatchError:
    """The error for something in the live state that a front end cannot describe."""
    return StateMismatchError(f"{printable(name)} cannot be saved or loaded: {reason}")
