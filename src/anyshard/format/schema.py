"""What all metadata shares: limits, checksums and validated decoding."""

from functools import lru_cache
from math import prod
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash

from anyshard.errors import CorruptCheckpointError, printable

T = TypeVar("T")

MAX_METADATA_BYTES = 256 << 20  # a manifest, a sidecar or a safetensors header
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 1 << 48

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Dims = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]


def checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def digest(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def damaged(path: str, reason: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{printable(path)} is damaged: {printable(reason)[:400]}")


def check_size(size: int, path: str) -> None:
    if size > MAX_METADATA_BYTES:
        raise damaged(path, f"{size} bytes of metadata exceed the limit of {MAX_METADATA_BYTES}")


@lru_cache(maxsize=4096)  # a model's many tensors have few shapes
def plausible(shape: tuple[int, ...]) -> bool:
    return prod(n or 1 for n in shape) <= MAX_ELEMENTS


def parse(data: bytes, kind: type[T], path: str) -> T:
    """Decode JSON into `kind`, or say why the file is damaged."""
    check_size(len(data), path)
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise damaged(path, error) from error


def is_inside(path: str) -> bool:
    """Whether a path from a file can only mean something within the checkpoint's folder."""
    return (
        len(path) <= 1024
        and path.isprintable()
        and "\\" not in path
        and all(part not in ("", ".", "..") for part in path.split("/"))
    )
