"""`--to torch` and `--to dcp`. PyTorch writes these itself, from a state that is all in memory."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch

from anyshard.errors import CheckpointError, printable
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.model import for_pytorch
from anyshard.storage.local import LocalStore
from anyshard.tools.convert.objects import StateBuilder

_UPLOAD_BYTES = 16 << 20


@contextmanager
def _local_folder(job: Job) -> Iterator[str]:
    """PyTorch writes only to disks, so what is meant for an object store passes through one."""
    if isinstance(job.folder, LocalStore):
        yield job.folder.location
        return
    with tempfile.TemporaryDirectory(prefix="anyshard-") as folder:
        yield folder
        for name in sorted(os.listdir(folder), key=lambda name: name == ".metadata"):
            path = os.path.join(folder, name)
            with (
                open(path, "rb") as file,
                closing(job.folder.create(name, os.path.getsize(path))) as writer,
            ):
                while data := file.read(_UPLOAD_BYTES):
                    writer.write(np.frombuffer(data, np.uint8))
                writer.finish()


def write_torch(job: Job) -> None:
    state = StateBuilder(for_pytorch(job), by_name=False).build()
    with _local_folder(job) as folder, open(os.path.join(folder, job.name), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def write_dcp(job: Job) -> None:
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_saver import save

    job.note_positional()
    state = StateBuilder(for_pytorch(job), by_name=True).build()
    with _local_folder(job) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that this is one process
        try:
            save(state, checkpoint_id=folder, no_dist=True)
        except CheckpointException as error:  # which is no `Exception`
            cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):
                raise cause from None
            raise CheckpointError(f"DCP could not save this state: {printable(cause)}") from cause
