"""State dicts that `paddle.save` wrote, read without Paddle.

Such a file is one pickle of NumPy arrays. Their data is skipped, and only its place is noted.
"""

from math import prod
from typing import Any, NamedTuple

import msgspec

from anyshard.format.dtypes import BY_NUMPY, DTYPES
from anyshard.interop.files import BoundedShape, Folder, MalformedError, expecting
from anyshard.interop.pickles.torchfile import buffered
from anyshard.interop.pickles.unpickle import Instance, Skipped, numpy_dtype, stand_ins, unpickle
from anyshard.interop.tensors import Storage, StorageView, row_major

_ARRAYS = stand_ins(*(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")))
_NAMES = "StructuredToParameterName@@"


class PaddleFile(NamedTuple):
    """Both by key: where each array lies, and Paddle's own name for it, such as linear_0.w_0."""

    arrays: dict[str, StorageView]
    names: dict[str, str]


def read_paddle(folder: Folder, name: str) -> PaddleFile:
    path, where = folder.path(name), folder.where(name)
    with folder.open(name) as reader, expecting("paddle.save", where):
        pickled = unpickle(buffered(reader, 0, reader.size), where, _ARRAYS, skip_bytes=True)
        saved = dict(msgspec.convert(pickled, dict[str, Any]))
        names = msgspec.convert(saved.pop(_NAMES, {}), dict[str, str])
        return PaddleFile({key: _view(key, array, path) for key, array in saved.items()}, names)


def _view(key: str, array: object, path: str) -> StorageView:
    match array:
        case Instance(state=(_, sizes, Instance() as pickled, fortran, Skipped() as data)):
            shape = msgspec.convert(sizes, BoundedShape)
        case _:
            raise MalformedError(f"{key} is no array")
    try:
        dtype = BY_NUMPY[numpy_dtype(pickled)].name
    except (ValueError, TypeError, LookupError):
        raise MalformedError(f"{key} has no dtype of Paddle's") from None
    if data.size != prod(shape) * DTYPES[dtype].size:
        raise MalformedError(f"{key} does not fit its shape")
    strides = row_major(shape[::-1])[::-1] if fortran else row_major(shape)
    return StorageView(Storage(path, data.size, lambda: data.start), dtype, 0, shape, strides)
