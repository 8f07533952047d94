"""How one rank's error is put into words, and passed to the others."""

import errno

from anyshard import errors
from anyshard.errors import CheckpointError, printable
from anyshard.ranks.network import MORE_DESCRIPTORS, Unreachable

# A message gives an error's class as its position here. The first that matches is used.
_CLASSES = (
    errors.RemovedError,
    errors.CorruptCheckpointError,
    errors.StateMismatchError,
    CheckpointError,
)


def encode_error(error: Exception, failed: str) -> tuple[int, str]:
    """One of our own classes, and a text. That of any other error begins with `failed`."""
    if not isinstance(error, CheckpointError):
        error = CheckpointError(f"{failed}: {type(error).__name__}: {_with_cure(error)}")
    return next(i for i, kind in enumerate(_CLASSES) if isinstance(error, kind)), str(error)


def decode_error(position: int, text: str) -> CheckpointError:
    return _CLASSES[position](text)


def lost_touch(rank: int, error: Exception) -> str:
    """What an error in the key-value store or the transport means."""
    if isinstance(error, Unreachable):
        return f"rank {rank} {error}"
    return f"rank {rank} lost touch with its peers: {_with_cure(error)}"


def _with_cure(error: Exception) -> str:
    short = isinstance(error, OSError) and error.errno == errno.EMFILE
    return f"{printable(error)}. {MORE_DESCRIPTORS}" if short else printable(error)
