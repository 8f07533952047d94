"""Reads pickles without running them.

A name in a pickle is never imported. It is looked up in a table of constructors for plain data,
and any other name is refused: either with the whole pickle, or as a `Refused` in its place.
"""

import datetime
import io
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np

from anyshard.errors import CheckpointError, printable
from anyshard.format.schema import damaged
from anyshard.format.values import MAX_DEPTH
from anyshard.interop.pickles.refused import Refused, confined, contents, first_refused

METADATA = "_metadata"  # the one attribute of a state dict that is kept
_MAX_ITEMS = 1 << 26  # after shared references are written out


@dataclass(eq=False)
class Instance:
    """Stands in for an instance of another tool's class: its arguments and its state."""

    kind: str
    args: tuple[Any, ...]
    state: Any = None


@dataclass(frozen=True)
class Skipped:
    """Stands in for bytes that were not read: where in the file they are."""

    start: int
    size: int


def stand_ins(*names: str) -> dict[str, Callable[..., Instance]]:
    """Entries for `allowed` that turn instances of these classes into `Instance`s."""

    def maker(name: str) -> Callable[..., Instance]:
        return lambda *args: Instance(name.rpartition(".")[2], args)

    return {name: maker(name) for name in names}


class UnsupportedArrayError(ValueError):
    """An intact array or tensor of a kind that is not read, such as one of Python objects."""


def numpy_dtype(pickled: Instance) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype("" + pickled.args[0])
    if dtype.kind not in "biufcSU" or not dtype.itemsize or pickled.state[1] == ">":
        raise UnsupportedArrayError(f"NumPy array of the unsupported type {dtype}")
    return dtype


def _fill_array(array: Any, state: tuple[Any, ...]) -> None:
    if array.size:  # it would free memory that views of it still use
        raise ValueError("it fills a NumPy array twice")
    _, shape, pickled, fortran, data = state
    dtype = numpy_dtype(pickled)
    if type(data) is not bytes or len(data) != prod(shape) * dtype.itemsize:
        raise ValueError("a NumPy array does not fit its shape")
    array.__setstate__((1, shape, dtype, bool(fortran), data))


def numpy_scalar(dtype: Instance, data: bytes) -> Any:
    return np.frombuffer(data, numpy_dtype(dtype))[0]


def _from_buffer(data: bytes, dtype: Instance, shape: Any, order: Any) -> Any:
    return np.frombuffer(data, numpy_dtype(dtype)).reshape(shape, order=order).copy()


_NUMPY = {
    "multiarray._reconstruct": lambda *_: np.empty(0),
    "multiarray.scalar": numpy_scalar,
    "numeric._frombuffer": _from_buffer,
}
_TYPES = (
    *(bool, int, float, complex, str, list, tuple, dict, set, frozenset),
    *(OrderedDict, Counter, defaultdict, deque),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
)
_PLAIN: dict[str, Any] = {
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in _TYPES},
    "builtins.long": int,
    "builtins.unicode": str,
    # Given a number, the real ones would allocate that many bytes.
    "builtins.bytes": lambda data=b"": b"" + data,
    "builtins.bytearray": lambda data=b"": bytearray(b"" + data),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "argparse.Namespace": lambda: Namespace(),
    "_io.BytesIO": lambda: io.BytesIO(),
    "pathlib.PosixPath": PurePosixPath,
    "pathlib._local.PosixPath": PurePosixPath,
    "numpy.ndarray": "ndarray",
    **stand_ins("numpy.dtype"),
    **{f"numpy.{core}.{n}": make for core in ("core", "_core") for n, make in _NUMPY.items()},
}


def _build(self: Any) -> None:
    state, target = self.stack.pop(), self.stack[-1]
    if type(target) is Instance:
        target.state = state
    elif type(target) is Namespace:
        vars(target).update(state)
    elif type(target) is io.BytesIO:
        target.seek(0)
        target.truncate(target.write(state[0]))
        target.seek(state[1])
    elif type(target) is np.ndarray:
        try:
            _fill_array(target, state)
        except UnsupportedArrayError as error:
            self.replaced[id(target)] = self.unsupported(error)
            self.kept.append(target)
    elif type(target) is OrderedDict and isinstance(state, dict) and METADATA in state:
        setattr(target, METADATA, state[METADATA])
    elif type(target) not in (dict, OrderedDict, Refused):
        raise ValueError(f"it sets attributes of a {type(target).__name__}")


def _call(self: Any) -> None:
    """Whatever is made of something refused is refused too."""
    args, function = self.stack.pop(), self.stack.pop()
    if self.has_refused and (refused := first_refused([args, function])):
        self.append(refused)
        return
    try:
        self.append(function(*args))
    except UnsupportedArrayError as error:
        self.append(self.unsupported(error))


def _call_with_keywords(self: Any) -> None:
    del self.stack[-2:]
    if not isinstance(self.stack[-1], Refused):
        raise ValueError("it passes keywords to a plain type")


def _bytearray(self: Any) -> None:
    self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))


# The C unpickler cannot be kept from setting attributes, on the table's entries too, and it
# allocates whatever a damaged index asks for.
class _Unpickler(pickle._Unpickler):
    """Python's own unpickler, less the opcodes that would import, construct or alter anything."""

    dispatch = {
        code: step
        for code, step in pickle._Unpickler.dispatch.items()
        if bytes([code]) not in (pickle.EXT1, pickle.EXT2, pickle.EXT4)
    } | {
        pickle.BUILD[0]: _build,
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BYTEARRAY8[0]: _bytearray,
    }

    def __init__(
        self, file: IO[bytes], where: str, allowed: Mapping[str, Any], lenient: bool
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self.file, self.where, self.allowed, self.lenient = file, where, allowed, lenient
        self.has_refused = False
        self.replaced: dict[int, Refused] = {}
        self.kept: list[object] = []  # so that nothing else gets an identity that is in `replaced`

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        for table in (self.allowed, _PLAIN):
            if full in table:
                return table[full]
        return self._refuse(full)

    def unsupported(self, error: UnsupportedArrayError) -> Refused:
        if not self.lenient:
            raise error
        return self._refuse(str(error))

    def _refuse(self, name: str) -> Refused:
        error = CheckpointError(
            f"{printable(self.where)} holds a pickled {printable(name)[:200]}, and anyshard does "
            "not run code to read a checkpoint. If you trust the file, load it with the tool that "
            "wrote it, and save it again as whole tensors and plain values"
        )
        if not self.lenient:
            raise error
        self.has_refused = True
        return Refused(error, name[:200])


def _skip_bytes(width: int) -> Callable[[Any], None]:
    def step(self: Any) -> None:
        size = int.from_bytes(self.read(width), "little")
        self.append(Skipped(self.file.tell(), size))
        self.file.seek(size, io.SEEK_CUR)

    return step


class _SkippingUnpickler(_Unpickler):
    """Leaves all bytes objects in the file. It ignores frames, which only tell how to buffer."""

    dispatch = _Unpickler.dispatch | {
        pickle.FRAME[0]: lambda self: self.read(8),
        pickle.SHORT_BINBYTES[0]: _skip_bytes(1),
        pickle.BINBYTES[0]: _skip_bytes(4),
        pickle.BINBYTES8[0]: _skip_bytes(8),
    }


def _count(value: Any, known: dict[int, int], depth: int = 0) -> int:
    """How many items a walk would visit. A small pickle can describe very many, or a cycle."""
    if id(value) not in known:
        if (items := contents(value)) is None:
            return 1
        if isinstance(value, OrderedDict):
            items = (*items, *vars(value).values())
        if depth >= MAX_DEPTH:
            raise ValueError(f"it contains itself or is nested more than {MAX_DEPTH} deep")
        known[id(value)] = 1 + sum(_count(item, known, depth + 1) for item in items)
    return known[id(value)]


def unpickle(
    data: bytes | IO[bytes],
    where: str,
    allowed: Mapping[str, Any] = {},
    persistent: Callable[[Any], Any] | None = None,
    lenient: bool = False,
    skip_bytes: bool = False,
) -> Any:
    """The next pickle's value. `allowed` says what further dotted names stand for.

    If `lenient`, any other class leaves a `Refused` in its place, and is an error only if it is
    that of the whole value. With `skip_bytes`, each bytes object becomes a `Skipped`.
    """
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    unpickler = (_SkippingUnpickler if skip_bytes else _Unpickler)(file, where, allowed, lenient)
    if persistent is not None:
        unpickler.persistent_load = persistent  # type: ignore[method-assign,assignment]
    try:
        value = unpickler.load()
        if _count(value, {}) > _MAX_ITEMS:
            raise ValueError(f"it describes more than {_MAX_ITEMS} values")
    except (CheckpointError, OSError):
        raise
    except EOFError:
        raise damaged(where, "its pickle is cut short") from None
    except Exception as error:  # whatever the constructors make of bad input
        raise damaged(where, f"its pickle cannot be read ({error!r})") from error
    if unpickler.has_refused:
        value = confined(value, unpickler.replaced)
    if isinstance(value, Refused):
        raise value.error
    return value
