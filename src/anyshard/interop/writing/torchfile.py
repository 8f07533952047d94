"""Writes what `torch.save` would, with one window of one tensor in memory at a time.

The file is an uncompressed zip archive. `data.pkl` is the pickled object, in which each storage is
a reference to the record `data/<number>`.
"""

import io
import os
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterable
from typing import IO, Any, cast

import torch

from anyshard.engine.read.removal import require_unchanged
from anyshard.format.dtypes import Array
from anyshard.frameworks.torch import private
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.unread import UnreadTensor

_ALIGNMENT = 64  # of each record, so that `torch.load(mmap=True)` gives aligned tensors
_PADDING = 0x4246  # the id of the zip header's extra field that PyTorch pads with
_LOCAL_HEADER = 30 + 20 + 4  # its fixed part, its zip64 field, and the padding's id and length


def save_file(job: Job, name: str, value: object) -> None:
    """Write a file of the job's result."""
    archive = TorchArchive(job, value)
    job.expect(tensor.output for tensor in archive.unread)
    with job.local_folder() as folder, open(os.path.join(folder, name), "wb") as file:
        archive.write(file)
        file.flush()
        os.fsync(file.fileno())
        require_unchanged(job.scanner.team, job.source)  # a file in a bucket counts once written


class TorchArchive:
    """A value that has been pickled, and whose `UnreadTensor`s are read as it is written."""

    def __init__(self, job: Job, value: object) -> None:
        self._job, self._pickled = job, io.BytesIO()
        pickler = _Pickler(self._pickled)
        pickler.dump(value)
        self._storages = pickler.storages
        self.unread = [one for one in self._storages if isinstance(one, UnreadTensor)]

    def write(self, file: IO[bytes]) -> None:
        """Append it to a file. Its offsets count from where it starts, as DCP's reader expects."""
        stream = _Stream(file)
        with zipfile.ZipFile(cast(IO[bytes], stream), "w") as archive:

            def add(name: str, pieces: Iterable[bytes | Array]) -> None:
                info = zipfile.ZipInfo(f"archive/{name}")
                gap = -(stream.tell() + _LOCAL_HEADER + len(info.filename)) % _ALIGNMENT
                info.extra = struct.pack("<HH", _PADDING, gap) + bytes(gap)
                with archive.open(info, "w", force_zip64=True) as record:
                    for piece in pieces:
                        record.write(cast(bytes, piece))

            add("data.pkl", [self._pickled.getvalue()])
            add("byteorder", [sys.byteorder.encode()])
            for number, storage in enumerate(self._storages):
                add(f"data/{number}", self._bytes_of(storage))
            add("version", [b"3\n"])

    def _bytes_of(self, storage: UnreadTensor | torch.UntypedStorage) -> Iterable[Array]:
        if isinstance(storage, UnreadTensor):
            return storage.windows(self._job)
        return [torch.empty(0, dtype=torch.uint8).set_(storage).numpy()]


class _Stream:
    """A file as `zipfile` is to see it: empty at first, and written from front to back."""

    def __init__(self, file: IO[bytes]) -> None:
        self.write, self.flush = file.write, file.flush
        self._file, self._start = file, file.tell()

    def tell(self) -> int:
        return self._file.tell() - self._start


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, and collects the storages in the order of their numbers."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self.storages: list[UnreadTensor | torch.UntypedStorage] = []
        self._numbers: dict[torch.UntypedStorage, int] = {}

    def reducer_override(self, value: Any) -> Any:
        """PyTorch says how to rebuild an empty tensor of this dtype, and we put in the rest."""
        if not isinstance(value, UnreadTensor):
            return NotImplemented
        empty: Any = torch.empty(0, dtype=value.dtype)
        rebuild, (storage, offset, _, _, *rest) = empty.__reduce_ex__(2)
        self._numbers[empty.untyped_storage()] = len(self.storages)
        self.storages.append(value)
        return rebuild, (storage, offset, tuple(value.shape), value.stride(), *rest)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            return None
        memory, kind, element_size = private.storage_parts(value)
        number = self._numbers.setdefault(memory, len(self.storages))
        if number == len(self.storages):
            self.storages.append(memory)
        stored = self.storages[number]
        nbytes = stored.output.nbytes if isinstance(stored, UnreadTensor) else stored.nbytes()
        return "storage", kind, str(number), "cpu", nbytes // element_size
