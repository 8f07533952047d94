"""Files that `torch.save` wrote, read without torch. Only the pickle is read; tensors stay put."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping
from functools import cache, partial
from math import prod
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.schema import check_size, damaged
from anyshard.format.values import Packed
from anyshard.interop.files import Folder, MalformedError, expecting, read_at, required
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.unpickle import UnsupportedArrayError, unpickle
from anyshard.interop.tensors import LazyTensor, Storage, StorageView
from anyshard.layout import Shape
from anyshard.storage import Reader, read_range

_ZIP = b"PK\x03\x04"
_LEGACY = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the number in its first pickle
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, struct.error, ValueError, OverflowError)
_MAX_EXPANDED = 1 << 34  # elements of a tensor that repeats its storage
_MAX_SPARSE = 128 << 20  # bytes. It is read as one plain value.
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


class _TypedStorage(NamedTuple):
    """What the pickle refers to in place of a tensor's data."""

    storage: Storage
    dtype: str


def _dims(values: Any) -> Shape:
    shape = tuple(values)
    if len(shape) > 32 or not all(type(n) is int and 0 <= n < 1 << 48 for n in shape):
        raise ValueError("a shape or an offset is impossible")
    return shape


def dtype_name(value: Any) -> str:
    if not isinstance(value, Packed) or value.kind != "dtype":
        raise MalformedError("a tensor has no dtype")
    return str(value.content)


def _tensor(typed: _TypedStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> LazyTensor:
    if rest[2:] and any((rest[2] or {}).values()):
        raise UnsupportedArrayError("lazily conjugated or negated tensor")
    view = StorageView(typed.storage, typed.dtype, _dims([offset])[0], _dims(shape), _dims(strides))
    size, end = prod(view.shape), (view.offset + view.span) * DTYPES[view.dtype].size
    if size and (end > view.storage.size or size > max(view.span, _MAX_EXPANDED)):
        raise ValueError("a tensor reaches past its storage")
    return LazyTensor.of_view(view)


def _tensor_v3(typed: _TypedStorage, *args: Any) -> LazyTensor:
    return _tensor(typed._replace(dtype=dtype_name(args[5])), *args[:5], *args[6:])


def _sparse(layout: str, parts: tuple[Any, ...]) -> Packed:
    """As the torch front end packs one. That checks the indices when it unpacks them."""
    dense = [part for part in parts if isinstance(part, LazyTensor)]
    if sum(prod(part.shape) * DTYPES[part.dtype].size for part in dense) > _MAX_SPARSE:
        raise UnsupportedArrayError(f"sparse tensor of over {_MAX_SPARSE >> 20} MiB")
    if layout == "torch.sparse_coo":
        indices, values, shape, *coalesced = parts  # older files do not say the last
        return Packed("torch", "sparse", [indices, values, list(_dims(shape)), any(coalesced)])
    compressed, plain, values, shape = parts
    return Packed("torch", "compressed", [compressed, plain, values, list(_dims(shape)), layout])


def is_sparse(value: object) -> bool:
    return isinstance(value, Packed) and value.kind in ("sparse", "compressed")


TORCH_NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch.Tensor": "Tensor",
    "torch.nn.parameter.Parameter": "Parameter",
    "torch.Size": lambda values: Size(_dims(values)),
    "torch.device": lambda *parts: Packed("torch", "device", ":".join(map(str, parts))),
    "torch.serialization._get_layout": str,
    "torch.storage.UntypedStorage": "uint8",
    "torch.torch_version.TorchVersion": str,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{name}": Packed("torch", "dtype", name) for name in DTYPES if name != VALUE},
}


class _FileRange(io.RawIOBase):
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


def buffered(reader: Reader, start: int, size: int) -> IO[bytes]:
    """A range of a store's file, as a file that reads a little ahead."""
    return io.BufferedReader(_FileRange(reader, start, size), _SMALL)


def is_torch_file(head: bytes) -> bool:
    return head.startswith(_ZIP) or (head.startswith(b"\x80") and _LEGACY in head[:32])


def read_torch(
    folder: Folder,
    name: str,
    allowed: Mapping[str, Any] = TORCH_NAMES,
    span: tuple[int, int] | None = None,
    lenient: bool = False,
) -> Any:
    """What `torch.load` would give, with `LazyTensor`s in place of tensors.

    `allowed` says what the pickle's names stand for. `span` is the start and the size of what
    `torch.save` wrote, if that is not the whole file. `lenient` is as for `unpickle`.
    """
    with folder.open(name) as reader:
        file = _TorchFile(folder, name, reader, *(span or (0, reader.size)))
        if not is_torch_file(file.head):
            raise damaged(file.where, "it is not a file that torch.save wrote")
        with expecting("torch.save", file.where):
            read = file.read_zip if file.head.startswith(_ZIP) else file.read_legacy
            return read(allowed, lenient)


class _TorchFile:
    """One output of `torch.save`: a zip archive, or pickles and storages one after another."""

    def __init__(self, folder: Folder, name: str, reader: Reader, start: int, size: int) -> None:
        self.store, self.path, self.where = folder.store, folder.path(name), folder.where(name)
        self.start, self.size = start, size
        self.head = read_range(reader, start, min(size, _SMALL))
        self.file: IO[bytes] = io.BytesIO(self.head)
        if size > _SMALL:
            self.file = buffered(reader, start, size)

    def read_zip(self, allowed: Mapping[str, Any], lenient: bool) -> Any:
        try:
            listed = zipfile.ZipFile(self.file).infolist()
        except _ZIP_ERRORS as error:
            reason = f"it is cut short, or its archive is broken ({error})"
            raise damaged(self.where, reason) from None
        members = {info.filename.partition("/")[2]: info for info in listed}
        if "data.pkl" not in members or "constants.pkl" in members:
            raise CheckpointError(
                f"{printable(self.where)} is a zip archive that torch.save did not write. Unpack "
                "it; or, if it is TorchScript, save its state_dict()"
            )

        @cache
        def storage(key: str) -> Storage:
            info = self._checked(members[f"data/{key}"])
            return Storage(self.path, info.file_size, cache(partial(self._data_start, info)))

        def persistent(id_: Any) -> _TypedStorage:
            return _TypedStorage(storage(id_[2]), id_[1])

        if "byteorder" in members and self._read(members["byteorder"]) != b"little":
            raise self._big_endian()
        return unpickle(self._read(members["data.pkl"]), self.where, allowed, persistent, lenient)

    def _checked(self, info: zipfile.ZipInfo) -> zipfile.ZipInfo:
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            raise CheckpointError(
                f"{printable(self.where)} was compressed after torch.save wrote it, so it cannot "
                "be read in parts. Load it with torch and save it again"
            )
        if not 0 <= info.header_offset <= self.size - info.file_size - _LOCAL_HEADER.size:
            raise MalformedError(f"{info.filename} lies outside the file")
        return info

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        check_size(self._checked(info).file_size, self.where)
        self.file.seek(self._data_start(info) - self.start)
        data = self.file.read(info.file_size)
        if info.CRC not in (0, zlib.crc32(data)):  # torch can be told to leave it at 0
            raise damaged(self.where, f"its {info.filename.partition('/')[2]} fails its checksum")
        return data

    def _data_start(self, info: zipfile.ZipInfo) -> int:
        """For a storage, this is asked after the file was closed, and only if it is needed."""
        begin, end = info.header_offset, info.header_offset + _LOCAL_HEADER.size
        header = self.head[begin:end]
        if end > len(self.head):
            header = read_at(self.store, self.path, self.start + begin, end - begin)
        magic, name, extra = _LOCAL_HEADER.unpack(header)
        offset: int = end + name + extra
        if magic != _ZIP or offset + info.file_size > self.size:
            raise damaged(self.where, "a record is not where its directory says")
        return self.start + offset

    def read_legacy(self, allowed: Mapping[str, Any], lenient: bool) -> Any:
        """Five pickles, then each storage after its length."""
        storages: dict[str, Storage] = {}
        starts: dict[str, int] = {}

        def persistent(id_: Any) -> Any:
            if id_[0] == "module":  # a module's class, which is followed by its source code
                return id_[1]
            _, dtype, key, _, count, view = id_
            if isinstance(dtype, Refused):  # its size is unknown, so the next cannot be found
                raise dtype.error
            if view is not None:
                raise ValueError("it has views of storages, which torch stopped writing in 0.4")
            length = _dims([count])[0] * DTYPES[dtype].size
            storage = Storage(self.path, length, lambda: starts[key])
            return _TypedStorage(storages.setdefault(key, storage), dtype)

        _, _, machine = (unpickle(self.file, self.where) for _ in range(3))
        if not required(machine, "little_endian"):
            raise self._big_endian()
        value = unpickle(self.file, self.where, allowed, persistent, lenient)
        keys = msgspec.convert(unpickle(self.file, self.where), list[str])
        at = self.file.tell()
        for key in keys:
            starts[key] = self.start + at + 8
            at += 8 + required(storages, key).size
        if at != self.size or starts.keys() != storages.keys():
            raise damaged(self.where, f"it has {self.size} bytes, its pickle describes {at}")
        return value

    def _big_endian(self) -> CheckpointError:
        return CheckpointError(
            f"{printable(self.where)} is big-endian. Load it with torch here and save it again"
        )
