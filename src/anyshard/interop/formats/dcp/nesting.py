"""Puts DCP's items back into the dicts and lists that it flattened.

Flattening loses things: keys become strings, every mapping becomes a dict, and empty ones vanish.
The live state says what they were. Where it does not, this guesses.
"""

import re
from ast import literal_eval
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from anyshard.engine.read.source import LiveKey
from anyshard.format.values import MAX_DEPTH
from anyshard.interop.files import MalformedError
from anyshard.interop.formats.dcp.index import Path

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_FLAT_OPTIMIZER = ("state.", "param_groups.")
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], dict[Any, Any]]] = {
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "defaultdict": lambda items: defaultdict(None, items),  # a load keeps the live one's factory
}
_MAX_EMPTY = 4096  # positions in a list that have no item

_Leaves = list[tuple[Path, Any]]


def nest(leaves: _Leaves, live: Iterable[LiveKey] = ()) -> Any:
    """The state that has these values at these paths."""
    return _Nester(live, len(leaves) + _MAX_EMPTY).build(leaves, ())


class _Nester:
    def __init__(self, live: Iterable[LiveKey], longest: int) -> None:
        self._longest = longest
        self._live: dict[tuple[str, ...], dict[str, LiveKey]] = defaultdict(dict)  # by container
        for key in live:
            self._live[key.path[:-1]][key.path[-1]] = key

    def build(self, leaves: _Leaves, path: tuple[str, ...], kind: str = "") -> Any:
        """What lies at `path`. `kind` is that of the live container there, if it is known."""
        depth, live = len(path), self._live.get(path, {})
        if depth > MAX_DEPTH:
            raise MalformedError(f"it is nested more than {MAX_DEPTH} deep")
        if len(leaves) == 1 and len(leaves[0][0]) == depth:
            return leaves[0][1]
        children = {}
        for step, found in _by_key(leaves, depth).items():
            known = live.get(str(step))
            children[step] = self.build(found, (*path, str(step)), known.kind if known else "")
        is_live_flat = any(text.startswith(_FLAT_OPTIMIZER) for text in live)
        if not is_live_flat and (optimizer := _regrouped(children)):
            return optimizer
        is_list = kind == "list"
        if children:  # at the top, numbers are the keys of a state that DCP did not flatten
            is_list = depth > 0 and all(type(step) is int for step in children)
        saved = set(map(str, children))
        for text, key in live.items():
            if key.is_empty and text not in saved and (text.isdecimal() or not is_list):
                children[int(text) if is_list else text] = self.build([], (*path, text), key.kind)
        if is_list:
            return self._list(children)
        are_numbers = all(_INTEGER.fullmatch(text) for text in saved)
        children = _with_keys(children, live, guess=depth > 0 and are_numbers)
        if path[-1:] == ("milestones",) and not kind and all(type(k) is int for k in children):
            kind = "Counter"  # `MultiStepLR`'s
        return _MAPPINGS.get(kind, dict)(children)

    def _list(self, children: Mapping[Any, Any]) -> list[Any]:
        length = max(children, default=-1) + 1
        if length > self._longest:
            raise MalformedError("a list is impossibly long")
        return [children.get(position, {}) for position in range(length)]


def _by_key(leaves: _Leaves, depth: int) -> dict[str | int, _Leaves]:
    below: dict[str | int, _Leaves] = defaultdict(list)
    for path, value in leaves:
        if len(path) == depth:
            raise MalformedError(f"{path} is the path of two items")
        below[path[depth]].append((path, value))
    for key, found in list(below.items()):
        values = [leaf for leaf in found if len(leaf[0]) == depth + 1]
        if values and len(values) < len(found):
            # One rank had a value where another had a container, whose items keep dotted keys.
            below[key] = values
            for path, value in found:
                if len(path) > depth + 1:
                    dotted = ".".join(map(str, path[depth:]))
                    below[dotted].append(((*path[:depth], dotted), value))
    return below


def _with_keys(
    children: dict[Any, Any], live: Mapping[str, LiveKey], guess: bool
) -> dict[Any, Any]:
    """Keys as the live dict has them. With `guess` the others are integers, if its numbers are."""
    known = {text: _literal(key.literal, text) for text, key in live.items() if text in children}
    numbered = guess and not any(_INTEGER.fullmatch(k) for k in known.values() if type(k) is str)
    return {
        known[key] if key in known else int(key) if numbered else key: child
        for key, child in children.items()
    }


def _literal(text: str, default: str) -> Any:
    try:
        return literal_eval(text)
    except (ValueError, SyntaxError):  # a key such as an enum's member stays a string
        return default


def _regrouped(flat: dict[Any, Any]) -> dict[str, Any] | None:
    """The optimizer that `flatten_optimizer_state_dict=True` made this of, if it did."""
    if not all(type(key) is str and key.startswith(_FLAT_OPTIMIZER) for key in flat):
        return None
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        if key.startswith("param_groups."):
            name, _, field = key.removeprefix("param_groups.").rpartition(".")
            settings[name][field] = value
    if not settings:
        return None
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        own.pop("param_names", None)
        groups.setdefault(repr(own), {**own, "params": []})["params"].append(name)
    fields: dict[str, _Leaves] = defaultdict(list)
    for key, value in flat.items():
        if key.startswith("state."):
            name, path = _split_state_key(key.removeprefix("state."), settings)
            fields[name].append((path, value))
    state = {name: nest(leaves) for name, leaves in fields.items()}
    return {"state": state, "param_groups": list(groups.values())}


def _split_state_key(key: str, parameters: Mapping[str, object]) -> tuple[str, Path]:
    """The parameter, and the path in its state. Nested state has dots of its own."""
    segments = key.split(".")
    ends = range(len(segments) - 1, 0, -1)
    end = next((n for n in ends if ".".join(segments[:n]) in parameters), len(segments) - 1)
    return ".".join(segments[:end]), tuple(segments[end:])
