"""Plain Python values as JSON that keeps their types. Decoding builds only the types named here."""

import base64
import binascii
import datetime
import math
import reprlib
import struct
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format import jsontext
from anyshard.format.dtypes import BY_NUMPY, DTYPES
from anyshard.format.names import escape

MAX_DEPTH = 64
PYTHON = "python"  # the `Packed.framework` of objects that need none

_SCALARS = {type(None), bool, int}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordereddict": OrderedDict, "counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES = {f.__name__: f for f in (int, float, str, list, dict, set)}
_TIMES: dict[str, Any] = {t.__name__: t for t in (datetime.datetime, datetime.date, datetime.time)}
_TENSORS = ("tensor", "sparse", "compressed", "composite")  # kinds of `Packed`; keys by identity
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS | _TIMES).items()}


class Ref(NamedTuple):
    """Stands for a child that is stored under a name of its own: `<parent>/<segment>`."""

    segment: str


class Packed(NamedTuple):
    """A framework's object, such as a dtype or a sparse tensor, as plain `content`."""

    framework: str
    kind: str
    content: Any

    def __hash__(self) -> int:
        """It may stand for a key, even if its content is a list."""
        return hash((self.framework, self.kind, repr(self.content)))

    def __repr__(self) -> str:
        """As the object itself would print, if it is one of Python's. The tools show this."""
        content = self.content if isinstance(self.content, dict) else {}
        fields = content.get("fields", {}), content.get("attributes", {})
        if self.framework != PYTHON or not all(isinstance(part, dict) for part in fields):
            return f"{self.framework}.{self.kind}({self.content!r})"
        name = str(content.get("class", "BytesIO")).rpartition(".")[2]
        if self.kind == "enum" and fields[0]:
            return f"{name}.{fields[0].get('name')}"
        shown = [repr(content["value"])] if "value" in content else []
        shown += [f"{key}={child!r}" for part in fields for key, child in part.items()]
        return f"{name}({', '.join(shown)})"


class UnstorableError(Exception):
    """Why `item` cannot be stored. `encode` puts its name before that, and raises it as ours."""

    def __init__(self, item: object, reason: str) -> None:
        super().__init__(reason)
        self.item = item
        self.segments: list[str] = []  # of the path to the culprit, innermost first

    def rise_to(self, container: Any) -> None:
        """Add to the path where `item` is in the container, which then takes its place."""
        if isinstance(container, Mapping):
            self.segments += [escape(k) for k, v in container.items() if v is self.item][:1]
        elif type(container) in (list, tuple, deque):
            self.segments += [str(i) for i, v in enumerate(container) if v is self.item][:1]
        elif type(container) is Namespace:
            self.rise_to(vars(container))
        self.item = container


def encode(
    value: object, name: str, pack: Callable[[Any], Packed | None] = lambda _: None
) -> bytes:
    """Equal values give equal bytes on every rank. `pack` is asked about unknown types.

    What `decode` would refuse is refused here, with the path to the nested value at fault.
    """
    encoder = _Encoder(pack)
    try:
        tree = encoder.walk(value, 0)
    except UnstorableError as error:
        where = "/".join([name, *error.segments[::-1][:12]])
        raise CheckpointError(f"{printable(where)} {error}") from None
    try:
        return jsontext.dumps(tree, encoder.long_strings)
    except ValueError:
        raise CheckpointError(
            f"{printable(name)} holds an integer of more than {sys.get_int_max_str_digits()} "
            "digits, which Python does not read back. Store it as bytes"
        ) from None


class _Encoder:
    """Turns a value into the lists, dicts and scalars of its JSON."""

    def __init__(self, pack: Callable[[Any], Packed | None]) -> None:
        self._pack, self._in_key = pack, False
        self.long_strings: list[jsontext.LongString] = []  # in the order of their placeholders

    def walk(self, item: Any, depth: int) -> Any:
        if type(item) in _SCALARS:
            return item
        if type(item) is str:
            return self._string(item)
        if type(item) is float:
            return item if math.isfinite(item) else {"float": struct.pack(">d", item).hex()}
        if depth >= MAX_DEPTH:
            reason = f"contains itself or is nested more than {MAX_DEPTH} deep; flatten it"
            raise UnstorableError(item, reason)
        try:
            return self._tagged(item, depth + 1)
        except UnstorableError as error:
            if error.item is not item:
                error.rise_to(item)
            raise

    def _each(self, items: Any, depth: int) -> list[Any]:
        long = jsontext.LONG
        return [
            x if type(x) in _SCALARS or (type(x) is str and len(x) < long) else self.walk(x, depth)
            for x in items
        ]

    def _string(self, item: jsontext.LongString) -> object:
        """Keys stay in the tree, since they are sorted, or walked out of their order."""
        if len(item) >= jsontext.LONG and not self._in_key:
            self.long_strings.append(item)
            return jsontext.PLACEHOLDER
        return item if isinstance(item, str) else base64.b64encode(item).decode()

    def _keys(self, keys: Any, depth: int) -> list[Any]:
        outer, self._in_key = self._in_key, True
        try:
            encoded = self._each(keys, depth)
        except UnstorableError as error:
            error.segments.clear()  # a key has no name, and neither has what is within it
            raise
        self._in_key = outer
        return encoded

    def _pairs(self, mapping: Any, depth: int) -> list[Any]:
        keys = self._keys(mapping, depth)
        return list(zip(keys, self._each(mapping.values(), depth), strict=True))

    def _tagged(self, item: Any, depth: int) -> Any:
        """`depth` is that of the item's children."""
        kind = type(item)
        tag = _TAGS.get(kind, "")
        if kind is list:
            return self._each(item, depth)
        if kind is tuple:
            return {tag: self._each(item, depth)}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._string(item)}
        if tag in _MAPPINGS:
            return {tag: self._pairs(item, depth)}
        if tag in _COLLECTIONS:
            return {tag: sorted(self._keys(item, depth), key=repr)}
        if tag in _TIMES:
            return {tag: item.isoformat()}
        if kind is defaultdict:
            factory = next((n for n, f in _FACTORIES.items() if f is item.default_factory), None)
            return {"defaultdict": [factory, self._pairs(item, depth)]}
        if kind is deque:
            return {"deque": [item.maxlen, self._each(item, depth)]}
        if kind is Namespace:
            if not all(type(key) is str for key in vars(item)):
                raise UnstorableError(item, "has an attribute whose name is not a string")
            return {"namespace": self._pairs(vars(item), depth)}
        if kind is Ref:
            return {"ref": item.segment}
        if (packed := item if kind is Packed else self._pack(item)) is not None:
            return {"packed": self._packed(item, packed, depth)}
        if (leaf := _encode_leaf(item, self._string)) is not None:
            return leaf
        if isinstance(item, type):
            reason = f"is the class {item.__qualname__}; call it, or leave it out"
            raise UnstorableError(item, reason)
        raise UnstorableError(
            item,
            f"holds a {kind.__module__}.{kind.__qualname__}, which cannot be stored without "
            "pickling. Convert it to plain values, or give it state_dict() and load_state_dict()",
        )

    def _packed(self, item: object, packed: Packed, depth: int) -> list[Any]:
        if self._in_key and packed.kind in _TENSORS:
            raise UnstorableError(
                item,
                "has a tensor as a key or in a set, and no loaded tensor would be that one. "
                "Use its name or its position in its place",
            )
        try:
            return self._each(packed, depth)
        except UnstorableError as error:
            if packed.framework == PYTHON:
                del error.segments[-1:]  # "fields" and the like are not the user's
            error.item = item
            raise


def _encode_leaf(item: Any, string: Callable[[bytes], object]) -> dict[str, Any] | None:
    kind = type(item)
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
        array = np.asarray(item)  # an empty string gains a character here
        dtype = array.dtype.name if array.dtype in BY_NUMPY else array.dtype.str
        shape = list(item.shape) if kind is np.ndarray else None
        return {"numpy": [dtype, shape, string(array.tobytes())]}
    return None


def _decode_numpy(dtype: str, shape: list[int] | None, data: str) -> Any:
    kind = DTYPES[dtype].numpy if dtype in DTYPES else np.dtype(dtype)
    array = np.frombuffer(base64.b64decode(data), kind)  # refuses dtypes that hold objects
    return array[0] if shape is None else array.reshape(shape).copy()


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "complex": lambda body: complex(*struct.unpack(">dd", bytes.fromhex(body))),
    "bytes": binascii.a2b_base64,
    "bytearray": jsontext.to_bytearray,
    "range": lambda body: range(*body),
    "timedelta": lambda body: datetime.timedelta(*body),
    "decimal": Decimal,
    "path": Path,
    "numpy": lambda body: _decode_numpy(*body),
    **{tag: kind.fromisoformat for tag, kind in _TIMES.items()},
}


def decode(
    data: jsontext.Encoded,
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

    return checked(name, lambda text: walk(jsontext.loads(text), 0), data)


class Brief(reprlib.Repr):
    """Shortens a value for people. `reprlib` alone would first spell out all of long bytes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.maxstring = self.maxother = width

    def repr_bytes(self, data: bytes | bytearray, level: int) -> str:
        if len(data) > 2 * self.maxother:
            data = data[: self.maxother] + data[-self.maxother :]
        return self.repr_instance(data, level)

    repr_bytearray = repr_bytes


def checked(name: str, build: Callable[[Any], Any], stored: object) -> Any:
    """`build(stored)`, whose failure means that the value of that name is damaged."""
    try:
        return build(stored)
    except CheckpointError:
        raise
    except Exception as error:  # whatever the constructors make of bad input
        raise CorruptCheckpointError(
            f"{printable(name)} is not a valid value: {printable(repr(error))[:200]}"
        ) from error
