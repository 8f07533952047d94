"""Safetensors headers. We write them ourselves because the library's writer cannot stream."""

from collections.abc import Mapping
from math import prod

import msgspec

from anyshard.format.dtypes import BY_TAG, DTYPES
from anyshard.format.schema import Count, Dims, check_size, damaged, parse, plausible
from anyshard.format.sidecar import ShardRecord

ALIGNMENT = 4096  # data starts on a page, as direct I/O needs


class HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: Dims
    data_offsets: tuple[Count, Count]


def slot_of(chunk: ShardRecord) -> HeaderEntry:
    """How a piece appears to a safetensors reader."""
    dtype, offsets = DTYPES[chunk.dtype], (chunk.start, chunk.start + chunk.nbytes)
    if chunk.codec is not None:
        return HeaderEntry("U8", (chunk.nbytes,), offsets)
    if dtype.tag is None and dtype.size > 1:
        return HeaderEntry("U8", (*chunk.shape, dtype.size), offsets)
    return HeaderEntry(dtype.tag or "U8", chunk.shape, offsets)


def encode_header(chunks: Mapping[str, ShardRecord], framework: str = "pt") -> bytes:
    slots = {key: slot_of(chunk) for key, chunk in chunks.items()}
    text = msgspec.json.encode({"__metadata__": {"format": framework}, **slots})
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
    slots = {key: parse(bytes(text), HeaderEntry, path) for key, text in raw.items()}
    end = 0
    for key, slot in sorted(slots.items(), key=lambda item: item[1].data_offsets):
        if slot.dtype not in BY_TAG:
            raise damaged(path, f"{key} has the unknown dtype {slot.dtype}")
        size = prod(slot.shape) * BY_TAG[slot.dtype].size
        if not plausible(slot.shape) or slot.data_offsets != (end, end + size):
            raise damaged(path, f"the offsets of {key} do not fit its shape or its neighbours")
        end += size
    if len(header) + end != file_size:
        raise damaged(path, f"it has {file_size} bytes, its header describes {len(header) + end}")
    return slots
