"""How anyshard speaks to its user: the errors, the one logger, and the wording of messages."""

import logging
from collections.abc import Iterable

log = logging.getLogger("anyshard")


class CheckpointError(Exception):
    """A checkpoint could not be saved or loaded."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint is damaged or incomplete."""


class StateMismatchError(CheckpointError):
    """The live state does not fit the checkpoint, or the ranks' states do not fit each other."""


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
