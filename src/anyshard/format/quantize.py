"""Adam's moments in 8 or 4 bits, with a scale for every 64 elements.

Whatever would stretch a group's scale (an outlier, a tiny second moment, anything not finite) is
kept exactly, as an exception. So an element's error depends only on how far its ordinary
neighbours are from it, and is bounded: a first moment never more than doubles, and a second one is
never zeroed or off by a factor of two. Together they cannot blow up an update.
"""

import numpy as np

from anyshard.format.dtypes import Array

GROUP = 64

_TICKS = 128  # scales are base-2 logarithms, in this many steps an octave
_SPAN_TICKS = 8
_LIMIT = 120.0  # octaves from 1, beyond which float32 arithmetic on scales is not safe
_FIRST_REACH = 5.0  # octaves above its group's median at which a first moment is an outlier
_SECOND_REACH = 11.0  # likewise, above or below, for a second moment
_POWER = 1.5  # levels of a first moment are denser near zero


def _logs(groups: Array) -> tuple[Array, Array, Array]:
    """Each magnitude's logarithm, which of them are ordinary numbers, and their groups' medians."""
    logs = np.log2(np.abs(groups))
    usable = np.abs(logs) < _LIMIT
    ordered = np.sort(np.where(usable, logs, np.float32(np.inf)), axis=1)
    middle = np.maximum(usable.sum(axis=1, keepdims=True) - 1, 0) // 2
    return logs, usable, np.take_along_axis(ordered, middle, axis=1)


def _first_levels(bits: int) -> Array:
    top = (1 << bits - 1) - 1
    steps = np.arange(1 << bits) - top
    return (np.sign(steps) * (np.abs(steps) / top) ** _POWER).astype(np.float32)


def _encode_first(groups: Array, bits: int) -> tuple[Array, list[Array], Array]:
    logs, usable, median = _logs(groups)
    exact = ~(logs <= np.minimum(median + _FIRST_REACH, _LIMIT))
    kept = usable & ~exact
    scales = np.ceil(np.where(kept, logs, -_LIMIT).max(axis=1, keepdims=True) * _TICKS)
    ratio = np.where(kept, np.abs(groups), 0) / np.exp2(scales / _TICKS)
    top = (1 << bits - 1) - 1
    steps = np.rint(ratio ** np.float32(1 / _POWER) * top)
    steps[ratio < top**-_POWER / 2] = 0
    codes = (np.copysign(steps, groups) + top).astype(np.uint8)
    return codes, [scales.astype("<i2")], exact


def _encode_second(groups: Array, bits: int) -> tuple[Array, list[Array], Array]:
    logs, usable, median = _logs(groups)
    kept = usable & (groups > 0) & (np.abs(logs - median) <= _SECOND_REACH)
    some = kept.any(axis=1, keepdims=True)
    low = np.where(some, np.where(kept, logs, np.inf).min(axis=1, keepdims=True), 0)
    high = np.where(some, np.where(kept, logs, -np.inf).max(axis=1, keepdims=True), 0)
    lows = np.floor(low * _TICKS)
    spans = np.maximum(np.ceil((high - lows / _TICKS) * _SPAN_TICKS), 1)
    steps = np.rint((logs - lows / _TICKS) * (((1 << bits) - 2) * _SPAN_TICKS / spans))
    codes = np.where(kept, steps + 1, 0).astype(np.uint8)  # 0 is exactly zero
    return codes, [lows.astype("<i2"), spans.astype(np.uint8)], ~kept & (groups != 0)


def quantize(values: Array, bits: int, second: bool) -> Array:
    """Flat float32 values as bytes: codes, scales, then the exceptions' positions and values."""
    groups = np.zeros((-(-len(values) // GROUP), GROUP), np.float32)
    groups.reshape(-1)[: len(values)] = values
    with np.errstate(all="ignore"):
        codes, scales, exact = (_encode_second if second else _encode_first)(groups, bits)
    codes = codes.reshape(-1)
    if bits == 4:
        codes = codes[0::2] | codes[1::2] << 4
    positions = np.flatnonzero(exact).astype("<u4")
    parts = [codes, *scales, positions, values[positions]]
    return np.concatenate([part.reshape(-1).view(np.uint8) for part in parts])


def dequantize(data: Array, count: int, bits: int, second: bool) -> Array:
    """`count` float32 values. Raises ValueError or IndexError if the bytes cannot be theirs."""
    groups = -(-count // GROUP)
    sizes = [groups * GROUP * bits // 8, 2 * groups, groups if second else 0]
    exceptions, rest = divmod(len(data) - sum(sizes), 8)
    if exceptions < 0 or rest:
        raise ValueError("a block has the wrong length")
    codes, ticks, spans, positions, exact = np.split(data, np.cumsum([*sizes, 4 * exceptions]))
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=1)
    codes = codes.reshape(groups, GROUP)
    logs = ticks.view("<i2").astype(np.float32)[:, None] / _TICKS
    with np.errstate(all="ignore"):
        if second:
            step = spans.astype(np.float32)[:, None] / (_SPAN_TICKS * ((1 << bits) - 2))
            values = np.exp2(logs + (codes - np.float32(1)) * step) * (codes != 0)
        else:
            values = _first_levels(bits)[codes] * np.exp2(logs)
    flat: Array = values.reshape(-1)[:count]
    flat[positions.view("<u4")] = exact.view("<f4")
    return flat
