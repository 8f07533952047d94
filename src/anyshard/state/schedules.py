"""A scheduler keeps lists with an item for each group. Here they follow the parameters' names."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from anyshard.errors import StateMismatchError, printable
from anyshard.format import values
from anyshard.format.records import ScheduleRecord
from anyshard.state.frontend.optimizers import SchedulerView
from anyshard.state.tree import StateTree

_SavedGroup = tuple[int, int]  # a record's number, and the group's position in that record


def group_names(tree: StateTree, view: SchedulerView, prefix: str) -> list[list[str]]:
    """For each group, all names of all its parameters, sorted. A lone group can do without."""
    try:
        found = [tree.parameters(group, prefix) for group in view.groups]
    except StateMismatchError:
        if len(view.groups) == 1:
            return [[]]
        raise
    return [sorted(name for names, _ in group for name in names) for group in found]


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
    tree: StateTree, view: SchedulerView, records: Sequence[ScheduleRecord], prefix: str
) -> dict[str, Any] | None:
    """The state for this scheduler's own groups, or None if no record knows its parameters."""
    groups = group_names(tree, view, prefix)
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

    state: dict[str, Any] = merge(states, view.scheduler.state_dict(), "")
    return state


def unknown_settings(saved: dict[str, Any], live: dict[str, Any]) -> list[str] | None:
    """The saved settings of a scheduler of another kind. Versions of one kind only gain some."""
    theirs, ours = ({str(key) for key in state if str(key)[:1] != "_"} for state in (saved, live))
    inner = saved.get("_schedulers", ()), live.get("_schedulers", ())
    if (theirs - ours and ours - theirs) or len(inner[0]) != len(inner[1]):
        return sorted(theirs - ours) or [f"{len(inner[0])} inner schedulers"]
    return next(filter(None, map(unknown_settings, *inner)), None)
