"""A scheduler keeps lists with an item for each group. Here they follow the parameters' names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from inspect import isroutine
from itertools import chain, islice
from typing import Any

from anyshard.errors import StateMismatchError, printable
from anyshard.format import values
from anyshard.format.records import ScheduleRecord
from anyshard.state.categories import category_of
from anyshard.state.frontend.optimizers import SchedulerView
from anyshard.state.optimizer_dicts import children
from anyshard.state.tree import StateTree

_SavedGroup = tuple[int, int]  # a record's number, and the group's position in that record
# Keys that stand for an object within a scheduler's state. The live object stays in its place.
_INNER, _LIVE = "state of a scheduler", "live object"
_OBSOLETE = {"verbose", "anneal_func", "scale_fn"}  # in the states of older PyTorch versions


def group_names(tree: StateTree, view: SchedulerView, prefix: str) -> list[list[str]]:
    """For each group, all names of all its parameters, sorted. A lone group can do without."""
    try:
        found = [tree.parameter_names(group, prefix) for group in view.groups]
    except StateMismatchError:
        if len(view.groups) == 1:
            return [[]]
        raise
    return [sorted(chain.from_iterable(group)) for group in found]


def numbered(tree: StateTree, prefix: str) -> Iterator[tuple[SchedulerView, list[list[str]], int]]:
    """Each scheduler, its `group_names`, and how many before it have the same parameters."""
    seen: list[list[str]] = []
    for view in tree.schedulers[prefix]:
        groups = group_names(tree, view, prefix)
        names = sorted(name for group in groups for name in group)
        yield view, groups, seen.count(names)
        seen.append(names)


def _with_children(container: Any, new: list[Any]) -> Any:
    if not isinstance(container, dict):
        return type(container)(new)
    changed = copy(container)
    for key, value in zip(container, new, strict=True):
        changed[key] = value
    return changed


def plain_state(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A scheduler's state has all its attributes. Those of a warm-up include the next scheduler."""
    if found := children(value):
        return _with_children(value, [plain_state(child, within) for _, child in found])
    category = category_of(value)
    if category in ("scheduler", "stateful") and id(value) not in within:
        return {_INNER: plain_state(value.state_dict(), (*within, id(value)))}
    if id(value) in within or category == "optimizer" or isroutine(value) or type(value) is partial:
        return {_LIVE: None}
    return value


def has_objects(state: Any) -> bool:
    """Whether anything in a `plain_state` stands for an object."""
    return any(key in (_INNER, _LIVE) or has_objects(child) for key, child in children(state))


def with_live_objects(saved: Any, live: Any) -> Any:
    """Undo `plain_state`, given the live scheduler's state. This loads the inner schedulers."""
    if type(saved) is dict and saved.keys() == {_INNER}:
        live.load_state_dict(with_live_objects(saved[_INNER], live.state_dict()))
        return live
    if type(saved) is dict and saved.keys() == {_LIVE}:
        return live
    if found := children(saved):
        known = dict(children(live))
        return _with_children(saved, [with_live_objects(v, known.get(key)) for key, v in found])
    return saved


def _match(groups: list[list[str]], records: Sequence[ScheduleRecord]) -> list[list[_SavedGroup]]:
    """For each live group, the saved groups that had its parameters."""
    saved = {(r, i): names for r, one in enumerate(records) for i, names in enumerate(one.groups)}
    by_name: dict[str, list[_SavedGroup]] = defaultdict(list)
    for place, names in saved.items():
        for name in names:
            by_name[name].append(place)
    if len(groups) == 1 and not (groups[0] and by_name):
        return [list(saved)]
    nameless = (place for place, names in saved.items() if not names)  # matched in their order
    return [
        list(dict.fromkeys(place for name in group for place in by_name[name]))
        if group
        else list(islice(nameless, 1))
        for group in groups
    ]


def regroup(
    view: SchedulerView, groups: list[list[str]], records: Sequence[ScheduleRecord], prefix: str
) -> dict[str, Any] | None:
    """The state for this scheduler's own groups, or None if no record knows its parameters."""
    if any(groups):
        # Ranks with different experts share some parameters, but each has a record of its own.
        ours = list(map(set, groups))
        records = [record for record in records if list(map(set, record.groups)) == ours] or records
    matches = _match(groups, records)
    states = {r: records[r].state for found in matches for r, _ in found}
    if not states:
        return None

    def agreed(candidates: list[object], what: str) -> object:
        if len({values.encode(candidate, prefix) for candidate in candidates}) > 1:
            raise StateMismatchError(
                f"{printable(prefix)} now covers parameters that were saved with different values "
                f"of {printable(what)}. Give them groups and schedulers of their own, as before"
            )
        return candidates[0]

    def merge(saved: dict[int, Any], current: Any, key: str) -> Any:
        """One value for `key`, from what each record has for it and what the scheduler has now."""
        first = next(iter(saved.values()))
        if key in view.per_group and all(
            isinstance(s, list) and len(s) == len(records[r].groups) for r, s in saved.items()
        ):
            return [
                agreed([saved[r][i] for r, i in found], key) if found else current[at]
                for at, found in enumerate(matches)
            ]
        if type(first) is dict and all(
            type(s) is dict and s.keys() == first.keys() for s in saved.values()
        ):
            current = current if isinstance(current, dict) else {}
            return {k: merge({r: s[k] for r, s in saved.items()}, current.get(k), k) for k in first}
        if key == "_schedulers" and all(len(s) == len(current or ()) for s in saved.values()):
            return [
                merge({r: s[i] for r, s in saved.items()}, c, "") for i, c in enumerate(current)
            ]
        return agreed(list(saved.values()), key or "its state")

    state: dict[str, Any] = merge(states, plain_state(view.scheduler.state_dict()), "")
    return state


def unknown_settings(saved: dict[str, Any], live: dict[str, Any]) -> list[str] | None:
    """The saved settings of a scheduler of another kind. Versions of one kind only gain some."""
    theirs, ours = (
        {str(key) for key in state if str(key)[:1] != "_"} - _OBSOLETE for state in (saved, live)
    )
    inner = _inner_states(saved), _inner_states(live)
    if (theirs - ours and ours - theirs) or len(inner[0]) != len(inner[1]):
        return sorted(theirs - ours) or [f"{len(inner[0])} inner schedulers"]
    return next(filter(None, map(unknown_settings, *inner)), None)


def _inner_states(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of the schedulers within a `plain_state`."""
    listed = (item for _, value in children(state) for _, item in children(value))
    found = (v for v in (*state.values(), *listed) if type(v) is dict and _INNER in v)
    built_in = state.get("_schedulers", ())
    if not isinstance(built_in, list):  # a reference to a value with tensors in it
        built_in = ()
    states = (one for one in built_in if isinstance(one, dict) and _INNER not in one)
    return [*states, *(value[_INNER] for value in found if isinstance(value[_INNER], dict))]
