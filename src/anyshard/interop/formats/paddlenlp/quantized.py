"""Adam's moments as `ckpt_quant_stage` stores them: m, and r = 1 / (sqrt(v) + 1e-8).

O1 has int8 m and uint8 r, scaled by column. O2 has m in the high half of a byte and r in the low
one, scaled by column for every 32 rows.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from anyshard.engine.read.source import StoredShard
from anyshard.format.dtypes import DTYPES, Array, as_bytes
from anyshard.format.sidecar import BLOCK_BYTES
from anyshard.interop.files import MalformedError, read_at, required
from anyshard.interop.tensors import decoded
from anyshard.storage import Store

Fields = dict[str, StoredShard]
Formula = Callable[..., Array]  # of the codes and their scales

_GROUP_ROWS = 32
_EPSILON = np.float32(1e-8)


def expand(store: Store, fields: Fields) -> tuple[Fields, int | None]:
    """One parameter's state with plain moments, and the bits that they were quantized to, if any.

    Quantized moments become float32 ones, which are decoded as they are read.
    """
    plain = {key: tensor for key, tensor in fields.items() if "@" not in key}
    if len(plain) == len(fields):
        if any("float" not in tensor.dtype for tensor in plain.values()):
            raise MalformedError("a quantized moment has no scales")
        return plain, None
    second, packed = required(fields, "moment2_0"), "moment1_0" not in fields
    low, high = required(fields, "moment2_0@min_scales"), required(fields, "moment2_0@max_scales")
    top = np.float32(7 if packed else 127)

    def first(codes: Array, scale: Array) -> Array:
        signed = codes.view(np.int8)
        return np.asarray((signed >> 4 if packed else signed).astype(np.float32) * scale / top)

    def variance(codes: Array, least: Array, most: Array) -> Array:
        fraction = (codes & 15 if packed else codes).astype(np.float32) / (2 * top + 1)
        return np.asarray(np.square(1 / (fraction * (most - least) + least) - _EPSILON))

    codes, scales = fields.get("moment1_0", second), [required(fields, "moment1_0@scales")]
    plain["moment1_0"] = _dequantized(store, codes, scales, packed, first)
    plain["moment2_0"] = _dequantized(store, second, [low, high], packed, variance)
    return plain, 4 if packed else 8


def _dequantized(
    store: Store, codes: StoredShard, scales: list[StoredShard], grouped: bool, formula: Formula
) -> StoredShard:
    shape, total = codes.box.shape, codes.box.size
    columns = shape[-1] if len(shape) > 1 else 1
    expected = (prod(shape[:1]) // _GROUP_ROWS, columns) if grouped else shape[1:][-1:]
    if DTYPES[codes.dtype].size != 1 or (grouped and prod(expected) * _GROUP_ROWS != total):
        raise MalformedError(f"a quantized moment is {codes.dtype} of {shape}")
    if any(scale.box.shape != expected or "float" not in scale.dtype for scale in scales):
        raise MalformedError(f"the scales of a moment of {shape} are not {expected} floats")
    group = _GROUP_ROWS * max(columns, 1)
    step = max(BLOCK_BYTES // 4 // group, 1) * group

    def read(scale: StoredShard, start: int, count: int) -> Array:
        kind = DTYPES[scale.dtype]
        data = read_at(store, scale.path, scale.offset + start * kind.size, count * kind.size)
        return np.frombuffer(data, kind.numpy).astype(np.float32).reshape(-1, 1, columns)

    def decode(data: Array, number: int) -> Array:
        start, count = (number * step // _GROUP_ROWS, len(data) // _GROUP_ROWS)
        factors = [read(s, start, count) if grouped else read(s, 0, columns) for s in scales]
        with np.errstate(all="ignore"):
            values = formula(data.reshape(len(factors[0]), -1, columns), *factors)
        return as_bytes(values)

    return decoded(codes, "float32", step, decode)
