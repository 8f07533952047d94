"""Writes a folder of `torch.distributed.checkpoint`. DCP plans and indexes it, and we stream it."""

import os
import warnings
from typing import Any, cast

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from anyshard.engine.read.removal import require_unchanged
from anyshard.errors import CheckpointError, printable
from anyshard.frameworks.torch import private
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.torchfile import TorchArchive

_DATA_FILE = "__0_0.distcp"


def save_folder(job: Job, state: dict[str, Any]) -> None:
    """Write a state, whose tensors may be unread, into the job's folder."""
    with job.local_folder() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that this is one process
        try:
            save(state, storage_writer=_StreamingWriter(job, folder), no_dist=True)
        except CheckpointException as error:  # which is no `Exception`
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, CheckpointError | OSError) or not isinstance(cause, Exception):
                raise cause from None
            raise CheckpointError(f"DCP could not save this state: {printable(cause)}") from cause
        require_unchanged(job.scanner.team, job.source)


class _StreamingWriter(FileSystemWriter):
    """DCP's own writer keeps all of a file's tensors in memory until the file is complete."""

    def __init__(self, job: Job, folder: str) -> None:
        super().__init__(folder)
        self._job = job

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        lookup = cast(DefaultSavePlanner, planner).lookup_object
        archives = {item.index: TorchArchive(self._job, lookup(item.index)) for item in plan.items}
        self._job.expect(tensor.output for one in archives.values() for tensor in one.unread)
        results = []
        with open(os.path.join(self.path, _DATA_FILE), "wb") as file:
            for index, archive in archives.items():
                offset = file.tell()
                archive.write(file)
                length = file.tell() - offset
                location = private.dcp_location(_DATA_FILE, offset, length)
                results.append(WriteResult(index, length, location))
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done
