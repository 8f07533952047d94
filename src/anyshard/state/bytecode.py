"""What a user's function refers to, for when that must be known without calling it."""

from collections.abc import Iterator
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

_PROTOCOL = {"state_dict", "load_state_dict"}
_FRAMEWORKS = ("torch", "paddle")


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def names_in(function: Any) -> set[str] | None:
    """Its attributes, outer variables and string constants. None if it is no Python function."""
    function = unwrap(function)
    if (outer := getattr(function, "__code__", None)) is None:
        return None
    names = set(outer.co_freevars)
    for code in _code_objects(outer):
        names.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
    return names - {function.__doc__, "__class__"}


def names_in_method(kind: type, method: str) -> set[str]:
    """The same for a method and the others that it names, but not for a framework's own code."""
    bases = [b for b in kind.__mro__ if b.__module__.partition(".")[0] not in _FRAMEWORKS]
    found: set[str] = set()
    pending = [method]
    while pending:
        name = pending.pop()
        for function in (vars(base)[name] for base in bases if name in vars(base)):
            new = (names_in(getattr(function, "fget", function)) or set()) - found
            found |= new
            pending += new - _PROTOCOL - {"step"}  # as a key, "step" names a counter
    return found


def patches_of(target: object, method: str) -> list[FunctionType]:
    """The user's functions that replace a method on this instance, and not on its class."""
    found = []
    function = getattr(target, "__dict__", {}).get(method)
    while isinstance(function := getattr(function, "__func__", function), FunctionType):
        # `functools.wraps` copies `__module__`, so only the globals tell whose code it is.
        package = function.__globals__.get("__name__", "").partition(".")[0]
        if package not in (*_FRAMEWORKS, "anyshard"):
            found.append(function)
        function = getattr(function, "__wrapped__", None)
    return found
