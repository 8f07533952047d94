"""Element types: their names, safetensors tags, and which conversions lose nothing.

Data moves as unsigned integers of the element's width ("raw"), so no copy can alter a bit.
"""

from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

VALUE = "value"  # the dtype of an encoded plain value


class DType(NamedTuple):
    """An element type. `numpy` is for computing with it, and `raw` for moving it."""

    name: str
    size: int
    tag: str | None  # None: safetensors has no such type, so the file holds its bytes as U8
    numpy: np.dtype[Any]
    raw: np.dtype[Any]


def _dtype(name: str, size: int, tag: str | None) -> DType:
    raw = np.dtype("complex128" if size == 16 else f"uint{8 * size}")
    numpy = np.dtype(name if name in np.sctypeDict else getattr(ml_dtypes, name, raw))
    return DType(name, size, tag, numpy, raw)


DTYPES = {
    row[0]: _dtype(*row)
    for row in (
        ("bool", 1, "BOOL"),
        *((f"uint{8 * n}", n, f"U{8 * n}") for n in (1, 2, 4, 8)),
        *((f"int{8 * n}", n, f"I{8 * n}") for n in (1, 2, 4, 8)),
        *((f"float{8 * n}", n, f"F{8 * n}") for n in (2, 4, 8)),
        ("bfloat16", 2, "BF16"),
        ("float8_e4m3fn", 1, "F8_E4M3"),
        ("float8_e5m2", 1, "F8_E5M2"),
        ("float8_e8m0fnu", 1, "F8_E8M0"),
        ("float8_e4m3fnuz", 1, None),
        ("float8_e5m2fnuz", 1, None),
        ("float4_e2m1fn_x2", 1, None),
        ("complex32", 4, None),
        ("complex64", 8, "C64"),
        ("complex128", 16, None),
        (VALUE, 1, None),
    )
}
BY_TAG = {dtype.tag: dtype for dtype in DTYPES.values() if dtype.tag}
BY_NUMPY = {d.numpy: d for d in DTYPES.values() if d.numpy.name == d.name}


def as_bytes(array: Array) -> Array:
    """A contiguous array's memory, flat."""
    return array.reshape(-1).view(np.uint8)


@cache
def convertible(source: str, target: str) -> bool:
    """Whether a cast, lossy or not, exists."""
    known = all(DTYPES[name].numpy.name == name for name in (source, target))
    return source == target or (known and ("complex" in target or "complex" not in source))


@cache
def widens(source: str, target: str) -> bool:
    """Whether every value of `source` is exactly a value of `target`."""
    if source == target:
        return True
    if not convertible(source, target):
        return False
    old, new = DTYPES[source], DTYPES[target]
    if old.size <= 2:  # few enough values to try them all
        values = np.arange(2 if source == "bool" else 256**old.size).astype(old.raw)
        with np.errstate(all="ignore"):
            before = values.view(old.numpy).astype(np.complex128)
            after = convert(values, source, target).view(new.numpy).astype(np.complex128)
        return np.array_equal(before, after, equal_nan=True)
    if old.numpy.kind in "iu" and new.numpy.kind in "fc" and old.size == 8:
        return False  # NumPy calls this cast safe, but it rounds
    return new.size > old.size and np.can_cast(old.numpy, new.numpy, "safe")


def convert(raw: Array, source: str, target: str) -> Array:
    """Raw elements of one dtype as raw elements of another, rounded to nearest even."""
    if source == target:
        return raw
    old, new = DTYPES[source], DTYPES[target]
    values = raw.view(old.numpy)
    with np.errstate(all="ignore"):
        if old.size <= 2 and new.size <= 2:  # not every pair of small types has a direct cast
            values = values.astype(np.complex64 if "complex" in source else np.float32)
        return values.astype(new.numpy).view(new.raw)
