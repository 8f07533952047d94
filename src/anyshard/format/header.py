"""Safetensors headers. We write them ourselves because the library's writer cannot stream."""

from collections.abc import Mapping
from math import prod

import msgspec

from anyshard.format.dtypes import BY_TAG, DTYPES
from anyshard.format.schema import Count, Dims, check_size, damaged, parse, plausible
from anyshard.format.sidecar import ShardRecord

ALIGNMENT = 4096  # data starts on a page, as direct I/O needs


class HeaderEntry(msgspec.Struct, gc=False):
    """One tensor in a safetensors header. Its offsets count from the header's end."""

    dtype: str
    shape: Dims
    data_offsets: tuple[Count, Count]


def header_entry(record: ShardRecord) -> HeaderEntry:
    """How a stored shard appears to a safetensors reader."""
    dtype, offsets = DTYPES[record.dtype], (record.start, record.start + record.nbytes)
    if record.codec is not None:
        return HeaderEntry("U8", (record.nbytes,), offsets)
    if dtype.tag is None and dtype.size > 1:
        return HeaderEntry("U8", (*record.shape, dtype.size), offsets)
    return HeaderEntry(dtype.tag or "U8", record.shape, offsets)


def encode_header(records: Mapping[str, ShardRecord], framework: str = "pt") -> bytes:
    entries = {key: header_entry(record) for key, record in records.items()}
    text = msgspec.json.encode({"__metadata__": {"format": framework}, **entries})
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def header_size(prefix: bytes, file_size: int, path: str) -> int:
    """Where the data starts, given a file's first eight bytes."""
    size = 8 + int.from_bytes(prefix[:8], "little")
    if size > file_size:
        raise damaged(path, "it is cut short, or is not a safetensors file")
    check_size(size, path)
    return size


def decode_header(header: bytes, file_size: int, path: str) -> dict[str, HeaderEntry]:
    """The tensors of a file, checked to fill it exactly."""
    raw = parse(header[8:], dict[str, msgspec.Raw], path)
    raw.pop("__metadata__", None)
    entries = {key: parse(bytes(text), HeaderEntry, path) for key, text in raw.items()}
    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in BY_TAG:
            raise damaged(path, f"{key} has the unknown dtype {entry.dtype}")
        size = prod(entry.shape) * BY_TAG[entry.dtype].size
        if not plausible(entry.shape) or entry.data_offsets != (end, end + size):
            raise damaged(path, f"the offsets of {key} do not fit its shape or its neighbours")
        end += size
    if len(header) + end != file_size:
        raise damaged(path, f"it has {file_size} bytes, its header describes {len(header) + end}")
    return entries
