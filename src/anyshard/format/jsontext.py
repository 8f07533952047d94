"""JSON with long strings in it, written and read without extra copies of them.

`json` holds a whole text several times over, as strings and as bytes. So long strings are cut out
of what it is given, and are converted a piece at a time. The result is the same, byte for byte.
"""

import binascii
import io
import json
import re
from collections.abc import Iterator
from typing import Any

LONG = 512  # characters or bytes
PLACEHOLDER = {"": 0}  # stands for a long string. No value's JSON has it, even within a string.

Encoded = bytes | memoryview
LongString = str | bytes | bytearray  # bytes become Base64

_PIECE = 3 << 18  # whole groups of Base64, in both directions
_LARGE = 1 << 20  # a smaller text is not worth the search for long strings
_STRING = re.compile(
    rb'(?P<binary>"bytes":|"bytearray":)?'
    rb'(?P<string>"[^"\\]*+(?:(?P<plain>")|(?:\\.[^"\\]*+)*+"?))',  # plain: it has no escapes
    re.DOTALL,
)


def dumps(tree: object, long_strings: list[LongString]) -> bytes:
    """Compact JSON, with the long strings in place of the tree's placeholders, in order."""
    text = json.dumps(tree, separators=(",", ":"))
    if not long_strings:
        return text.encode()
    first, *rest = text.split('{"":0}')
    out = io.BytesIO()
    out.write(first.encode())
    for string, following in zip(long_strings, rest, strict=True):
        out.write(b'"')
        out.writelines(_pieces(string))
        out.write(b'"' + following.encode())
    return out.getvalue()  # shares the buffer


def _pieces(string: LongString) -> Iterator[bytes]:
    for at in range(0, len(string), _PIECE):
        piece = string[at : at + _PIECE]
        if isinstance(piece, str):
            yield json.dumps(piece)[1:-1].encode()
        else:
            yield binascii.b2a_base64(piece, newline=False)


def loads(data: Encoded) -> Any:
    """Like `json.loads`, but long Base64 under "bytes" or "bytearray" stays a view of `data`."""
    if len(data) < _LARGE:
        return json.loads(bytes(data))
    view, rest, at = memoryview(data), io.BytesIO(), 0
    long_strings: list[str | memoryview] = []
    for found in _STRING.finditer(view):
        start, end = found.span("string")
        if end - start < LONG:
            continue
        if found["plain"] is None:
            long_strings.append(json.loads(str(view[start:end], "utf-8")))
        else:
            inside = view[start + 1 : end - 1]
            long_strings.append(inside if found["binary"] else str(inside, "utf-8"))
        rest.writelines([view[at:start], b"NaN"])  # which no value's JSON has
        at = end
    rest.write(view[at:])
    remaining = iter(long_strings)
    return json.loads(rest.getvalue(), parse_constant=lambda _: next(remaining))


def to_bytearray(base64: str | memoryview) -> bytearray:
    if isinstance(base64, str):
        return bytearray(binascii.a2b_base64(base64))
    result = bytearray()
    for at in range(0, len(base64), _PIECE):
        result += binascii.a2b_base64(base64[at : at + _PIECE])
    return result
