"""Errors that both DCP's users and ours can catch."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError


class DcpError(CheckpointException, CheckpointError):
    """All ranks raise the same error, so `failures` has just this rank's."""

    def __str__(self) -> str:
        return str(self.args[0])


class CorruptDcpError(DcpError, CorruptCheckpointError):
    """A checkpoint is damaged or incomplete."""


class MismatchDcpError(DcpError, StateMismatchError):
    """The state does not fit the checkpoint, or the ranks' states do not fit each other."""


def as_dcp_error(error: BaseException) -> BaseException:
    """One of our errors as a `CheckpointException` too. Any other is returned as it is."""
    if not isinstance(error, CheckpointError) or isinstance(error, DcpError):
        return error
    kind = DcpError
    if isinstance(error, CorruptCheckpointError):
        kind = CorruptDcpError
    elif isinstance(error, StateMismatchError):
        kind = MismatchDcpError
    rank = dist.get_rank() if dist.is_initialized() else 0
    converted = kind(str(error), {rank: (error, traceback.extract_tb(error.__traceback__))})
    converted.__cause__ = error.__cause__
    return converted


@contextmanager
def dcp_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise as_dcp_error(error).with_traceback(error.__traceback__) from error.__cause__
