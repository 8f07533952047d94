"""Files that `torch.save` wrote, read without torch. Only the pickle is read; tensors stay put."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.schema import check_size, damaged
from anyshard.format.values import Packed
from anyshard.interop.files import expecting, opened
from anyshard.interop.pickles.unpickle import unpickle
from anyshard.interop.tensors import LazyTensor, Storage, View
from anyshard.layout import Shape
from anyshard.storage import Reader, Store, locate, read_range

_ZIP = b"PK\x03\x04"
_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the number in its first pickle
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_EXPANDED = 1 << 34  # elements of a tensor that repeats its storage
_SMALL = 16 << 10  # a range of this size is read in one request

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Size(tuple[int, ...]):
    """A `torch.Size`."""


class _Typed(NamedTuple):
    storage: Storage
    dtype: str


def dims(values: Any) -> Shape:
    shape = tuple(values)
    if len(shape) > 32 or not all(type(n) is int and 0 <= n < 1 << 48 for n in shape):
        raise ValueError("a shape or an offset is impossible")
    return shape


def dtype_name(value: Any) -> str:
    if not isinstance(value, Packed) or value.kind != "dtype":
        raise ValueError("a tensor has no dtype")
    return str(value.content)


def _tensor(typed: _Typed, offset: int, shape: Any, strides: Any, *rest: Any) -> LazyTensor:
    if rest[2:] and any((rest[2] or {}).values()):
        raise ValueError("it holds a lazily conjugated or negated tensor")
    view = View(typed.storage, typed.dtype, dims([offset])[0], dims(shape), dims(strides))
    size, end = prod(view.shape), (view.offset + view.span) * DTYPES[view.dtype].size
    if size and (end > view.storage.size or size > max(view.span, _MAX_EXPANDED)):
        raise ValueError("a tensor reaches past its storage")
    return LazyTensor.of(view)


def _tensor_v3(typed: _Typed, *args: Any) -> LazyTensor:
    return _tensor(typed._replace(dtype=dtype_name(args[5])), *args[:5], *args[6:])


TORCH_NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch.Tensor": "LazyTensor",
    "torch.nn.parameter.Parameter": "Parameter",
    "torch.Size": lambda values: Size(dims(values)),
    "torch.device": lambda *parts: Packed("torch", "device", ":".join(map(str, parts))),
    "torch.serialization._get_layout": str,
    "torch.storage.UntypedStorage": "uint8",
    "lightning.fabric.utilities.data.AttributeDict": dict,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{name}": Packed("torch", "dtype", name) for name in DTYPES if name != VALUE},
}


class _Window(io.RawIOBase):
    """A range of a store's file, as a file."""

    def __init__(self, reader: Reader, start: int, size: int) -> None:
        self._reader, self._start, self._size, self._at = reader, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._at))
        if count:
            self._reader.read_into(self._start + self._at, [np.frombuffer(buffer, np.uint8, count)])
        self._at += count
        return count


def is_torch_file(head: bytes) -> bool:
    return head.startswith(_ZIP) or (head.startswith(b"\x80") and _LEGACY in head[:32])


def read_torch(store: Store, path: str, allowed: Mapping[str, Any] | None = None) -> Any:
    """What `torch.load` would give, with `LazyTensor`s in place of tensors."""
    with opened(store, path) as reader:
        return read_torch_range(store, path, reader, 0, reader.size, allowed)


def read_torch_range(
    store: Store,
    path: str,
    reader: Reader,
    start: int,
    size: int,
    allowed: Mapping[str, Any] | None = None,
) -> Any:
    where, names = locate(store, path), {**TORCH_NAMES, **allowed} if allowed else TORCH_NAMES
    head = read_range(reader, start, min(size, _SMALL))
    file: IO[bytes] = io.BytesIO(head)
    if size > _SMALL:
        file = io.BufferedReader(_Window(reader, start, size), _SMALL)
    if not is_torch_file(head):
        raise damaged(where, "it is not a file that torch.save wrote")
    with expecting("torch.save", where):
        if not head.startswith(_ZIP):
            return _read_legacy(file, path, where, start, size, names)

        def fetch(offset: int, count: int) -> bytes:
            if offset + count <= len(head):
                return head[offset : offset + count]
            with opened(store, path) as again:
                return read_range(again, start + offset, count)

        def data_start(header: int, length: int) -> int:
            magic, name, extra = _LOCAL_HEADER.unpack(fetch(header, _LOCAL_HEADER.size))
            offset: int = header + _LOCAL_HEADER.size + name + extra
            if magic != _ZIP or offset + length > size:
                raise damaged(where, "a record is not where its directory says")
            return start + offset

        try:
            return _read_zip(file, path, where, start, size, names, data_start)
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            raise damaged(where, f"it is cut short, or its archive is broken ({error})") from None


def _read_zip(
    file: IO[bytes],
    path: str,
    where: str,
    start: int,
    size: int,
    names: Mapping[str, Any],
    data_start: Callable[[int, int], int],
) -> Any:
    records = {info.filename.partition("/")[2]: info for info in zipfile.ZipFile(file).infolist()}
    if "data.pkl" not in records or "constants.pkl" in records:
        raise CheckpointError(
            f"{printable(where)} is a zip archive that torch.save did not write. Unpack it; or, "
            "if it is TorchScript, save its state_dict()"
        )

    def record(name: str) -> zipfile.ZipInfo:
        info = records[name]
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            raise CheckpointError(
                f"{printable(where)} was compressed after torch.save wrote it, so it cannot be "
                "read in parts. Load it with torch and save it again"
            )
        if not 0 <= info.header_offset <= size - info.file_size - _LOCAL_HEADER.size:
            raise ValueError(f"{name} lies outside the file")
        return info

    def read(name: str) -> bytes:
        info = record(name)
        check_size(info.file_size, where)
        file.seek(data_start(info.header_offset, info.file_size) - start)
        data = file.read(info.file_size)
        if info.CRC not in (0, zlib.crc32(data)):  # torch can be told to leave it at 0
            raise damaged(where, f"its {name} fails its checksum")
        return data

    @cache
    def storage(key: str) -> Storage:
        info = record(f"data/{key}")
        find = cache(partial(data_start, info.header_offset, info.file_size))
        return Storage(path, info.file_size, find)

    if "byteorder" in records and read("byteorder") != b"little":
        raise _big_endian(where)
    return unpickle(read("data.pkl"), where, names, lambda id_: _Typed(storage(id_[2]), id_[1]))


def _read_legacy(
    file: IO[bytes], path: str, where: str, start: int, size: int, names: Mapping[str, Any]
) -> Any:
    """Five pickles, then each storage after its length."""
    storages: dict[str, Storage] = {}
    starts: dict[str, int] = {}

    def persistent(id_: Any) -> _Typed:
        _, dtype, key, _, count, view = id_
        if view is not None:
            raise ValueError("it has views of storages, which torch stopped writing in 0.4")
        length = dims([count])[0] * DTYPES[dtype].size
        return _Typed(storages.setdefault(key, Storage(path, length, lambda: starts[key])), dtype)

    _, _, machine = (unpickle(file, where) for _ in range(3))
    if not machine["little_endian"]:
        raise _big_endian(where)
    value, keys = unpickle(file, where, names, persistent), unpickle(file, where)
    at = file.tell()
    for key in keys:
        starts[key] = start + at + 8
        at += 8 + storages[key].size
    if at != size or starts.keys() != storages.keys():
        raise damaged(where, f"it has {size} bytes, its pickle describes {at}")
    return value


def _big_endian(where: str) -> CheckpointError:
    return CheckpointError(
        f"{printable(where)} is big-endian. Load it with torch here and save it again"
    )
