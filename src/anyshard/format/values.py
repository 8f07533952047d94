"""Plain Python values as JSON that keeps their types. Decoding builds only the types named here."""

import base64
import datetime
import json
import math
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.dtypes import BY_NUMPY, DTYPES

MAX_DEPTH = 64

_SCALARS = {type(None), bool, int, str}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordereddict": OrderedDict, "counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES = {f.__name__: f for f in (int, float, str, list, dict, set)}
_TIMES: dict[str, Any] = {t.__name__: t for t in (datetime.datetime, datetime.date, datetime.time)}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS | _TIMES).items()}


class Ref(NamedTuple):
    """Stands for a child that is stored under a name of its own: `<parent>/<segment>`."""

    segment: str


class Packed(NamedTuple):
    """A framework's object, such as a dtype or a sparse tensor, as plain `content`."""

    framework: str
    kind: str
    content: Any


def encode(
    value: object, name: str, pack: Callable[[Any], Packed | None] = lambda _: None
) -> bytes:
    """Equal values give equal bytes on every rank. `pack` is asked about unknown types."""

    def walk(item: Any, depth: int) -> Any:
        kind = type(item)
        if kind in _SCALARS:
            return item
        if kind is float:
            return item if math.isfinite(item) else {"float": struct.pack(">d", item).hex()}
        if depth >= MAX_DEPTH:
            raise CheckpointError(
                f"{printable(name)} contains itself or is nested more than {MAX_DEPTH} deep; "
                "flatten it"
            )

        def each(items: Any) -> list[Any]:
            return [x if type(x) in _SCALARS else walk(x, depth + 1) for x in items]

        def pairs(mapping: Any) -> list[Any]:
            return [each(pair) for pair in mapping.items()]

        tag = _TAGS.get(kind, "")
        if kind is list:
            return each(item)
        if tag in _MAPPINGS:
            return {tag: pairs(item)}
        if tag in _COLLECTIONS:
            return {tag: each(item) if kind is tuple else sorted(each(item), key=repr)}
        if tag in _TIMES:
            return {tag: item.isoformat()}
        if kind is defaultdict:
            factory = next((n for n, f in _FACTORIES.items() if f is item.default_factory), None)
            return {"defaultdict": [factory, pairs(item)]}
        if kind is deque:
            return {"deque": [item.maxlen, each(item)]}
        if kind is Namespace:
            return {"namespace": pairs(vars(item))}
        if kind is Ref:
            return {"ref": item.segment}
        packed = item if kind is Packed else pack(item)
        if packed is not None:
            return {"packed": each(packed)}
        if (leaf := _encode_leaf(item)) is not None:
            return leaf
        if kind is type:
            raise CheckpointError(
                f"{printable(name)} is the class {item.__qualname__}; call it, or leave it out"
            )
        raise CheckpointError(
            f"{printable(name)} holds a {kind.__module__}.{kind.__qualname__}, which cannot be "
            "stored without pickling. Convert it to plain values, or give it state_dict() and "
            "load_state_dict()"
        )

    return json.dumps(walk(value, 0), separators=(",", ":")).encode()


def _encode_leaf(item: Any) -> dict[str, Any] | None:
    kind = type(item)
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(item).decode()}
    if kind is complex:
        return {"complex": struct.pack(">dd", item.real, item.imag).hex()}
    if kind is range:
        return {"range": [item.start, item.stop, item.step]}
    if kind is datetime.timedelta:
        return {"timedelta": [item.days, item.seconds, item.microseconds]}
    if kind is Decimal:
        return {"decimal": str(item)}
    if isinstance(item, PurePath):
        return {"path": str(item)}
    if (kind is np.ndarray or isinstance(item, np.generic)) and (
        item.dtype in BY_NUMPY or item.dtype.kind in "biufcSUMm"
    ):
        dtype = item.dtype.name if item.dtype in BY_NUMPY else item.dtype.str
        shape = list(item.shape) if kind is np.ndarray else None
        return {"numpy": [dtype, shape, base64.b64encode(np.asarray(item).tobytes()).decode()]}
    return None


def _decode_numpy(dtype: str, shape: list[int] | None, data: str) -> Any:
    kind = DTYPES[dtype].numpy if dtype in DTYPES else np.dtype(dtype)
    array = np.frombuffer(base64.b64decode(data), kind)  # refuses dtypes that hold objects
    return array[0] if shape is None else array.reshape(shape).copy()


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "complex": lambda body: complex(*struct.unpack(">dd", bytes.fromhex(body))),
    "bytes": base64.b64decode,
    "bytearray": lambda body: bytearray(base64.b64decode(body)),
    "range": lambda body: range(*body),
    "timedelta": lambda body: datetime.timedelta(*body),
    "decimal": Decimal,
    "path": Path,
    "numpy": lambda body: _decode_numpy(*body),
    **{tag: kind.fromisoformat for tag, kind in _TIMES.items()},
}


def decode(
    data: bytes,
    name: str,
    child: Callable[[Ref], Any] = lambda ref: ref,
    unpack: Callable[[Packed], Any] = lambda packed: packed,
) -> Any:
    """The value that `encode` was given, with `child` and `unpack` filling in the placeholders."""

    def walk(item: Any, depth: int) -> Any:
        if not isinstance(item, list | dict):
            return item
        if depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")

        def each(items: Any) -> list[Any]:
            return [walk(x, depth + 1) for x in items]

        if isinstance(item, list):
            return each(item)
        ((tag, body),) = item.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(map(each, body)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](each(body))
        if tag == "defaultdict":
            return defaultdict(_FACTORIES.get(body[0]), dict(map(each, body[1])))
        if tag == "deque":
            return deque(each(body[1]), body[0])
        if tag == "namespace":
            return Namespace(**dict(map(each, body)))
        if tag == "ref":
            if not isinstance(body, str):
                raise TypeError("a reference must be a string")
            return child(Ref(body))
        if tag == "packed":
            return unpack(Packed(*each(body)))
        return _LEAVES[tag](body)

    try:
        return walk(json.loads(data), 0)
    except CheckpointError:
        raise
    except Exception as error:  # whatever the constructors make of bad input
        raise CorruptCheckpointError(
            f"{printable(name)} is not a valid value: {printable(repr(error))[:200]}"
        ) from error
