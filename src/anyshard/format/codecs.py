"""Encodes one block at a time, so that compressed state reshards and verifies like any other.

A block that would not shrink is stored as it is, which its length shows.
"""

from typing import Any, Literal

import ml_dtypes
import numpy as np

from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, Array, as_bytes, convert
from anyshard.format.quantize import GROUP, dequantize, quantize

Compress = Literal["lossless", "int8", "int4"]

_QUANTIZERS = {f"int{b}-{m}": (b, m == "second") for b in (8, 4) for m in ("first", "second")}
_QUANTIZABLE = ("float32", "bfloat16", "float16")


def require_zstandard() -> Any:
    try:
        import zstandard
    except ModuleNotFoundError as error:
        raise CheckpointError(
            "lossless compression needs zstandard: pip install 'anyshard[compress]'"
        ) from error
    return zstandard


def check_compress(compress: object) -> None:
    if compress not in (None, "lossless", "int8", "int4"):
        raise ValueError(f"`compress` is None, 'lossless', 'int8' or 'int4', not {compress!r}")
    if compress == "lossless":
        require_zstandard()


def choose(compress: Compress | None, moment: str | None, dtype: str, count: int) -> str | None:
    """The codec for a shard of `count` elements. `moment` is "first" or "second" for Adam's."""
    if compress is None or count < GROUP:
        return None
    if compress == "lossless":
        return "zstd"
    return f"{compress}-{moment}" if moment and dtype in _QUANTIZABLE else None


def encode(codec: str, dtype: str, block: Array) -> Array:
    if codec == "zstd":
        # Group the bytes by their place in an element:
        # exponents compress well, and low mantissa bytes not at all.
        planes = np.ascontiguousarray(block.reshape(-1, DTYPES[dtype].size).T)
        zstandard = require_zstandard()
        stream = zstandard.ZstdCompressor(level=1).compressobj(size=len(block))
        parts = [
            stream.compress(plane.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            for plane in planes
        ]
        encoded: Array = np.frombuffer(b"".join([*parts, stream.flush()]), np.uint8)
    else:
        values = convert(block.view(DTYPES[dtype].raw), dtype, "float32").view(np.float32)
        encoded = quantize(values, *_QUANTIZERS[codec])
    return encoded if len(encoded) < len(block) else block


def decode(codec: str, dtype: str, data: Array, size: int) -> Array:
    """The `size` bytes of a block. Raises ValueError if `data` cannot be its encoding."""
    kind = DTYPES[dtype]
    if len(data) == size:
        return data
    if codec == "zstd":
        zstandard = require_zstandard()
        try:
            if zstandard.frame_content_size(data.data) != size:
                raise ValueError("a block has the wrong length")
            planes = zstandard.ZstdDecompressor().decompress(data.data)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        return as_bytes(np.stack(list(np.frombuffer(planes, np.uint8).reshape(kind.size, -1)), 1))
    if codec not in _QUANTIZERS or dtype not in _QUANTIZABLE:
        raise ValueError(f"there is no codec {codec} for {dtype}")
    try:
        values = dequantize(data, size // kind.size, *_QUANTIZERS[codec])
    except IndexError as error:
        raise ValueError(str(error)) from error
    if dtype != "float32":  # a rounded scale must not overflow a narrow type
        largest = float(ml_dtypes.finfo(kind.numpy).max)  # type: ignore[no-untyped-call]
        values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    return as_bytes(convert(values.view(np.uint32), "float32", dtype))
