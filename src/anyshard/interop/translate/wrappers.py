"""Removes from a saved state dict's keys what wrappers around its modules have added.

Most wrappers hold their module under a name that nothing else has. DDP, `DataParallel` and
`AveragedModel` call it `module`, as a model may call a child of its own. There the live model's
names decide.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

# Those of torch.compile, activation checkpointing, FSDP and Fabric.
_INNER = "_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_(forward|original)_module"
_WRAPPER = re.compile(rf"(?<![^.])({_INNER})\.")
MODULE = "module"
_COUNT = "n_averaged"  # what `AveragedModel` keeps beside its module

# Paths by their first segment, without it. The path that ends at a segment is empty.
_Children = dict[str, list[str]]


class _Match(NamedTuple):
    """A live path for each saved path below a module, and how many names fit that way."""

    paths: dict[str, str]
    fitting: int


def unwrapped(path: Any) -> str:
    """Without the wrappers that need no live model to be recognised."""
    return _WRAPPER.sub("", str(path))


def plain_paths(keys: Collection[Any], live: Collection[str] | None) -> dict[Any, str]:
    """The path that each key has in a model with the paths `live`, if there is one.

    The count of an `AveragedModel` is left out if the live model is no average.
    """
    paths = {key: unwrapped(key) for key in keys}
    old = list(dict.fromkeys(paths.values()))
    if any(f"{MODULE}." in path for path in old) or any(p.endswith(_COUNT) for p in live or ()):
        new = _best_match(old, list(live or ()), at_top=True).paths
        return {key: new[path] for key, path in paths.items() if path in new}
    return paths


def _children(paths: Iterable[str]) -> _Children:
    children: _Children = defaultdict(list)
    for path in paths:
        first, _, rest = path.partition(".")
        children[first].append(rest)
    return dict(children)


def _best_match(saved: list[str], live: list[str], at_top: bool = False) -> _Match:
    """Try a module's saved paths with and without a wrapper. A tie leaves them as they are."""
    if not any(saved) or not (live or at_top):
        return _Match({path: path for path in saved}, 0)
    theirs, ours = _children(saved), _children(live)
    best = _as_children(saved, theirs, ours)
    if theirs.keys() - {_COUNT} == {MODULE} and all(theirs[MODULE]):
        inner = _best_match(theirs[MODULE], live, at_top)
        # With nothing to go by, a prefix that all names have is taken for DDP's.
        by_default = at_top and not best.fitting and _COUNT not in theirs
        both_average = _COUNT in theirs and _COUNT in ours
        if by_default or (inner.fitting > best.fitting and not both_average):
            best = _Match({f"{MODULE}.{k}": v for k, v in inner.paths.items()}, inner.fitting)
    if ours.keys() == {MODULE, _COUNT} and _COUNT not in theirs:
        inner = _best_match(saved, ours[MODULE])
        if inner.fitting > best.fitting:
            best = _Match({k: f"{MODULE}.{v}" for k, v in inner.paths.items()}, inner.fitting)
    return best


def _as_children(saved: list[str], theirs: _Children, ours: _Children) -> _Match:
    """The match if this module itself has no wrapper."""
    below = {name: _best_match(rest, ours.get(name, [])) for name, rest in theirs.items()}
    paths = {}
    for path in saved:
        name, dot, rest = path.partition(".")
        if rest in below[name].paths:
            paths[path] = name + dot + below[name].paths[rest]
    shared = len(theirs.keys() & ours.keys() - {MODULE})
    return _Match(paths, shared + sum(match.fitting for match in below.values()))
