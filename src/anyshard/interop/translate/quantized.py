"""Quantized Hugging Face folders. Block-scaled FP8 is dequantized, and all others are refused.

Such a folder has, beside each FP8 matrix, a grid of scales. A weight is its code times the scale of
its block, computed in float32 as transformers' `Fp8Dequantize` does.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from anyshard.engine.read.source import Source, StoredShard
from anyshard.errors import CheckpointError, StateMismatchError, log, printable, some
from anyshard.format.dtypes import DTYPES, Array, as_bytes
from anyshard.format.manifest import COPIED
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import BLOCK_BYTES
from anyshard.interop.files import read_at
from anyshard.interop.tensors import LazyTensor, decoded
from anyshard.layout import Shape
from anyshard.storage import Store, locate

_SETTINGS = "quantization_config"
_METHODS = ("fp8", "mxfp8")
_CODES = ("float8_e4m3fn", "float8_e5m2")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_SCALES = (*_FLOATS, "float8_e8m0fnu", "uint8")
_PACKED = ("weight", "weight_packed", "_blocks")  # how the names of integer codes end
# A dequantized tensor's dtype until `set_dtypes` gives it the model's. Its shards are float32.
_UNROUNDED = _CODES[0]
_ELSEWHERE = "Load it with from_pretrained, or use the model's unquantized folder"

LiveDtype = Callable[[str], str | None]  # by a tensor's path; None if the model does not have it
_ReadBlock = Callable[[str, int, int, str | None], bytes]


class _UnreadableError(Exception):
    """Why a weight cannot be dequantized."""


def _settings(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """A multimodal model may have them in its text model's config."""
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and (settings := part.get(_SETTINGS)) is not None:
            return settings if isinstance(settings, dict) else {}
    return None


def _dtypes(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: t.dtype for name, t in tensors.items() if isinstance(t, LazyTensor)}


def is_quantized(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> bool:
    dtypes = _dtypes(tensors)
    return _settings(config) is not None or any(_scale_of(name, dtypes) for name in dtypes)


def is_kept(tensors: Mapping[str, Any], live_dtype: LiveDtype) -> bool:
    """Whether the live model is quantized as the folder is, so that it takes codes and scales."""
    dtypes = _dtypes(tensors)
    codes = {name: dtype for name, dtype in dtypes.items() if dtype not in _FLOATS}
    if not codes or any(live_dtype(name) != dtype for name, dtype in codes.items()):
        return False
    layers = tuple({name.removesuffix(name.rpartition(".")[2]) for name in codes})
    return all(live_dtype(name) or not name.startswith(layers) for name in dtypes)


def dequantized(
    tensors: dict[str, Any], config: Mapping[str, Any], store: Store, where: str
) -> dict[str, Any]:
    """The tensors with weights that are decoded as they are read, in place of codes and scales.

    Raises:
        CheckpointError: They are quantized in another way.
    """
    settings, dtypes = _settings(config), _dtypes(tensors)
    scales = {name: scale for name in dtypes if (scale := _scale_of(name, dtypes))}
    if settings is None:
        raise CheckpointError(
            f"{printable(where)} has quantized weights, such as {some(scales, 3)}, but no "
            f"config.json with the {_SETTINGS} that says how to scale them. Put the model's beside "
            "them. Nothing was loaded"
        )
    method = settings.get("quant_method") or "bitsandbytes"  # its early configs name none
    if method not in _METHODS:
        raise CheckpointError(
            f"{printable(where)} is quantized with {printable(method)}, as its {_SETTINGS} says, "
            f"and anyshard dequantizes only block-scaled fp8. {_ELSEWHERE}. Nothing was loaded"
        )
    read = lru_cache(8)(partial(_read_block, store))  # the scales that are in use
    result = {n: t for n, t in tensors.items() if not n.endswith("activation_scale")}
    for name, dtype in dtypes.items():
        try:
            if name in scales:
                scale, block = result.pop(scales[name]), settings.get("weight_block_size")
                result[name] = _scaled(tensors[name], scale, block, read)
            elif dtype in _CODES:
                raise _UnreadableError(f"it is {dtype} and has no scales")
        except _UnreadableError as error:
            raise CheckpointError(
                f"{printable(name)} in {printable(where)} cannot be dequantized from fp8: {error}. "
                f"{_ELSEWHERE}. Nothing was loaded"
            ) from None
    return result


def _scale_of(name: str, dtypes: Mapping[str, str]) -> str | None:
    candidates = [f"{name}_scale_inv"]
    if name.endswith(".weight") and dtypes[name] in (*_CODES, "int8"):
        candidates += [name.removesuffix("weight") + last for last in ("scale", "qscale_weight")]
    return next((candidate for candidate in candidates if candidate in dtypes), None)


def _block_shape(shape: Shape, grid: Shape, said: object) -> Shape:
    """The rows and columns that share a scale.

    transformers' dequantizer divides the matrix by the grid. Its kernels go by the config's
    `weight_block_size`, which also covers ragged edges. Where the two disagree, neither is chosen.
    """
    even = tuple(n // count for n, count in zip(shape, grid, strict=True))
    divides = all(n % count == 0 for n, count in zip(shape, grid, strict=True))
    if isinstance(said, list) and len(said) == 2 and all(type(n) is int and n > 0 for n in said):
        if grid == tuple(-(-n // size) for n, size in zip(shape, said, strict=True)):
            if divides and even != tuple(map(min, shape, said)):
                raise _UnreadableError(f"its blocks may be {even} or the config's {tuple(said)}")
            return tuple(said)
    if not divides:
        raise _UnreadableError(f"{grid} scales do not fit a matrix of {shape}")
    return even


def _read_block(store: Store, path: str, offset: int, size: int, checksum: str | None) -> bytes:
    data = read_at(store, path, offset, size)
    if checksum not in (None, digest(data)):
        raise damaged(locate(store, path), "a tensor's scales fail their checksum")
    return data


def _elements(stored: StoredShard, low: int, high: int, read: _ReadBlock) -> Array:
    """The elements `low:high` of a contiguous shard, from the blocks that they lie in."""
    kind = DTYPES[stored.dtype]
    step, size = BLOCK_BYTES // kind.size, stored.box.size
    parts = []
    for first in range(low - low % step, high, step):
        offset, length = stored.offset + first * kind.size, min(step, size - first) * kind.size
        block = read(stored.path, offset, length, stored.checksum(first // step))
        parts.append(np.frombuffer(block, kind.numpy)[max(low - first, 0) : high - first])
    return np.concatenate(parts)


def _scaled(codes: LazyTensor, scales: LazyTensor, said: object, read: _ReadBlock) -> LazyTensor:
    """A tensor that is decoded block by block. Its leading dimensions stack matrices."""
    if codes.dtype not in _CODES or scales.dtype not in _SCALES:
        raise _UnreadableError(f"it is {codes.dtype} with scales of {scales.dtype}")
    grid = scales.shape[-2:] if len(scales.shape) > 1 else (1, 1)
    count = prod(scales.shape)
    if len(codes.shape) < 2 or not prod(codes.shape) or not count:
        raise _UnreadableError(f"its shape is {codes.shape}, and that of its scales {scales.shape}")
    if count not in (prod(grid), prod(codes.shape[:-2]) * prod(grid)):
        raise _UnreadableError(f"scales of {scales.shape} do not fit its shape {codes.shape}")
    if any(t.view is not None and not t.view.contiguous for t in (codes, scales)):
        raise _UnreadableError("it or its scales are not contiguous in the file")
    rows, columns = codes.shape[-2:]
    height, width = _block_shape((rows, columns), grid, said)

    def decode(stored: StoredShard, data: Array, number: int) -> Array:
        first, skipped = divmod(number * BLOCK_BYTES, columns)
        touched = -(-(skipped + len(data)) // columns)
        matrix, row = np.divmod(first + np.arange(touched), rows)
        lines = (matrix * grid[0] + row // height) % (count // grid[1])  # of the grid
        low, high = int(lines.min()), int(lines.max()) + 1
        factors = _elements(stored, low * grid[1], high * grid[1], read)
        with np.errstate(all="ignore"):
            factors = factors.reshape(-1, grid[1])[lines - low].astype(np.float32)
            if stored.dtype == "uint8":  # an exponent
                factors = np.ldexp(np.float32(1), factors.astype(np.int32) - 127)
            spread = np.repeat(factors, min(width, columns), axis=1)[:, :columns].reshape(-1)
            values = _values(codes.dtype)[data]
            values *= spread[skipped : skipped + len(data)]
        return as_bytes(values)

    def find() -> list[StoredShard]:
        decoder = partial(decode, scales.stored()[0])
        return [decoded(codes.stored()[0], "float32", BLOCK_BYTES, decoder)]

    return LazyTensor.whole(_UNROUNDED, codes.shape, find, codes.doubt)


@cache
def _values(dtype: str) -> Array:
    """The value of each of the 256 codes."""
    return np.arange(256, dtype=np.uint8).view(DTYPES[dtype].numpy).astype(np.float32)


def set_dtypes(tensors: dict[str, Any], live_dtype: LiveDtype, where: str) -> None:
    """Gives the dequantized tensors the model's dtypes, since rounding to them is no `cast`."""
    for path, tensor in tensors.items():
        if isinstance(tensor, LazyTensor) and tensor.dtype == _UNROUNDED:
            tensor.dtype = live_dtype(path) or "float32"
            if tensor.dtype not in _FLOATS:
                raise CheckpointError(
                    f"{printable(where)} is quantized with fp8, and the model's {printable(path)} "
                    f"is quantized otherwise. {_ELSEWHERE}. Nothing was loaded"
                )


def check_scales(source: Source, unexpected: Collection[str]) -> None:
    """Refuses a load that would take FP8 codes for weights, and leave their scales behind."""
    if not unexpected:
        return
    left, dtypes = set(unexpected), {name: entry.dtype for name, entry in source.entries.items()}
    codes = (name for name, dtype in dtypes.items() if dtype in _CODES and name not in left)
    if bare := [name for name in codes if _scale_of(name, dtypes) in left]:
        raise StateMismatchError(
            f"{printable(source.path)} is quantized with fp8, and the state has no place for the "
            f"scales of {some(bare, 3)}. Only a Hugging Face folder with its config.json is "
            "dequantized, and only into a module. Nothing was loaded"
        )


def warn_of_codes(source: Source) -> None:
    """For `open` and `convert`, which pass on a quantized folder's tensors as they are."""
    if source.manifest is not None and source.model_files != COPIED:
        return
    codes = [
        name
        for name, entry in source.entries.items()
        if name.startswith(f"{source.weights}/")
        and (entry.dtype in _CODES or ("int" in entry.dtype and name.endswith(_PACKED)))
    ]
    if codes:
        log.warning(
            "%s is quantized, and %d of its tensors are codes that mean nothing without their "
            "scales: %s. They are not dequantized here; anyshard.load does that for fp8",
            printable(source.path),
            len(codes),
            some(codes, 3),
        )
