"""Files of tensors: safetensors, and what `torch.save` wrote.

One such file is a checkpoint by itself. Most other formats are made of them, often with an index
that says which file has which key.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.dtypes import BY_TAG, DTYPES, as_bytes
from anyshard.format.header import decode_header, encode_header, header_size
from anyshard.format.schema import damaged, parse
from anyshard.format.sidecar import ShardRecord
from anyshard.interop.contents import ForeignState, step_in
from anyshard.interop.files import BoundedShape, Folder, parse_json
from anyshard.interop.formats.base import Format, FormatWriter
from anyshard.interop.pickles.torchfile import is_torch_file, read_torch
from anyshard.interop.source import ForeignSource, source_of
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.converting import as_transformers
from anyshard.interop.writing.job import Job, Output
from anyshard.layout import Box, Shape
from anyshard.storage import Writer, read_range, write_file

_ORIGINS = {"np": "numpy", "pd": "paddle", "paddle": "paddle"}
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


class _Header(msgspec.Struct):
    """What a safetensors header has besides its tensors."""

    metadata: dict[str, Any] | None = msgspec.field(default=None, name="__metadata__")


class _Chunk(msgspec.Struct):
    """What DCP records of a tensor in a header. It does not record the whole tensor's shape."""

    saved_offsets: BoundedShape


class FileIndex(msgspec.Struct):
    """An index file, which says for each key which file has it."""

    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


class TensorFile(NamedTuple):
    """What a file holds, or all the files of an index, with lazy tensors in place of tensors."""

    value: Any
    metadata: dict[str, Any] | None = None  # only safetensors has it

    @property
    def ordered(self) -> bool:
        """Whether the keys are in the order in which they were given. Safetensors sorts them."""
        return self.metadata is None

    @property
    def origin(self) -> str:
        """The framework that wrote it, which decides how its matrices lie."""
        return _ORIGINS.get(str((self.metadata or {}).get("format")), "torch")


def read_header(
    folder: Folder, name: str, start: int = 0
) -> tuple[dict[str, StoredShard], dict[str, Any]]:
    """A safetensors file's tensors and metadata. `start` skips what a writer has put before it."""
    path, where = folder.path(name), folder.where(name)
    with folder.open(name) as reader:
        length = reader.size - start
        size = header_size(read_range(reader, start, min(8, length)), length, where)
        header = read_range(reader, start, size)
        entries = decode_header(header, length, where)
    data = start + size
    tensors = {
        key: StoredShard(Box.whole(e.shape), BY_TAG[e.dtype].name, path, data + e.data_offsets[0])
        for key, e in entries.items()
    }
    return tensors, parse(header[8:], _Header, where).metadata or {}


def chunk_offsets(metadata: Mapping[str, Any], where: str) -> dict[str, Shape]:
    """If DCP wrote the safetensors file: where each of its tensors lies in the whole one."""
    chunks = parse_json(str(metadata.get("DCP_SHARDING_INFO", "{}")), dict[str, _Chunk], where)
    return {key: chunk.saved_offsets for key, chunk in chunks.items()}


def _require_whole(metadata: Mapping[str, Any], where: str) -> None:
    if parts := [key for key, offset in chunk_offsets(metadata, where).items() if any(offset)]:
        raise CheckpointError(
            f"{printable(where)} is one rank's file, with only a part of {printable(parts[0])}. "
            "Give the folder with all ranks' files, under the names that DCP's "
            "HuggingFaceStorageWriter gives them with save_distributed=True"
        )


def _recognise(folder: Folder, name: str) -> TensorFile | None:
    """Goes by the first bytes, whatever the name says."""
    with folder.open(name) as reader:
        head = read_range(reader, 0, min(32, reader.size))
    if is_torch_file(head):
        return TensorFile(read_torch(folder, name, lenient=True))
    if head[6:9] == b"\0\0{":
        shards, metadata = read_header(folder, name)
        _require_whole(metadata, folder.where(name))
        return TensorFile({key: LazyTensor.of_stored(s) for key, s in shards.items()}, metadata)
    if head.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError(
            f"{printable(folder.where(name))} is a Git LFS pointer. Fetch it with: git lfs pull"
        )
    return None


def read_tensors(folder: Folder, name: str) -> TensorFile:
    """A file that must be of one of the two kinds."""
    if (file := _recognise(folder, name)) is None:
        raise damaged(folder.where(name), "it is neither safetensors nor a file from torch.save")
    return file


def read_listed(folder: Folder, tool: str, index: FileIndex) -> dict[str, TensorFile]:
    """The files that an index names. Each holds a dict."""
    names = list(dict.fromkeys(index.weight_map.values()))
    folder.require(tool, names)
    files = folder.each(lambda name: read_tensors(folder, name), names)
    msgspec.convert([file.value for file in files], list[dict[Any, Any]])
    return dict(zip(names, files, strict=True))


def read_indexed(folder: Folder, tool: str, index: FileIndex) -> TensorFile:
    """Every tensor that an index names."""
    files = read_listed(folder, tool, index)
    for key, name in index.weight_map.items():
        if key not in files[name].value:
            raise damaged(folder.where(name), f"it lacks {key}, which the index places there")
    # Indexes are often sorted, so the order comes from the files.
    tensors = {
        key: value
        for name in sorted(files)
        for key, value in files[name].value.items()
        if index.weight_map.get(key) == name
    }
    return TensorFile(tensors, next((f.metadata for f in files.values() if not f.ordered), None))


def read_file(folder: Folder, name: str) -> ForeignSource | None:
    """None for a file that neither is one of tensors nor claims to be by its name."""
    file = read_tensors(folder, name) if name.endswith(_SUFFIXES) else _recognise(folder, name)
    if file is None:
        return None
    tool, step = "torch.save" if file.metadata is None else "safetensors", step_in(file.value)
    state = ForeignState(tool, file.value, ordered=file.ordered, origin=file.origin, step=step)
    return source_of(folder, state, name)


def write_torch(job: Job) -> None:
    """One file, with a `state_dict` under each key."""
    from anyshard.interop.writing.torchfile import save_file
    from anyshard.interop.writing.torchstate import build_state

    job = job.translated(as_transformers)
    save_file(job, job.name, build_state(job, by_name=False))


def write_safetensors(job: Job, files: Mapping[str, Mapping[str, Output]], format_tag: str) -> None:
    """Stream tensors into files, given by path. All dtypes are checked before the first byte."""
    for output in (output for outputs in files.values() for output in outputs.values()):
        if DTYPES[output.dtype].tag is None:
            raise CheckpointError(
                f"{printable(output.name)} is {output.dtype}, which safetensors cannot hold. "
                "Convert to anyshard or torch instead"
            )
    for path, outputs in files.items():
        _write_file(job, path, outputs, format_tag)


def _write_file(job: Job, path: str, outputs: Mapping[str, Output], format_tag: str) -> None:
    # Widest first, so that every tensor is aligned.
    outputs = dict(sorted(outputs.items(), key=lambda item: -DTYPES[item[1].dtype].size))
    records, size = {}, 0
    for key, output in outputs.items():
        records[key] = ShardRecord(output.dtype, output.shape, size)
        size += output.nbytes
    header = encode_header(records, format_tag)

    def fill(writer: Writer) -> None:
        writer.write(np.frombuffer(header, np.uint8))
        for array in job.stream_all(outputs.values()):
            writer.write(as_bytes(array))

    write_file(job.folder, path, len(header) + size, fill)


_WRITER = FormatWriter("torch", write_torch, is_file=True, needs_torch=True)
FORMAT = Format("its tool", read_file=read_file, writer=_WRITER)
