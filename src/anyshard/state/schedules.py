"""Makes a scheduler's lists with an item for each group follow the parameters' names."""

from collections.abc import Sequence
from typing import Any

from anyshard.errors import StateMismatchError, printable
from anyshard.format import values
from anyshard.state.frontend import SchedulerView
from anyshard.state.tree import StateTree

Place = tuple[dict[str, Any], int]  # a saved record, and a group's position in it


def group_names(live: StateTree, view: SchedulerView, prefix: str) -> list[list[list[str]]]:
    """For each group, each parameter's names. A lone group needs none."""
    try:
        return [[names for names, _ in live.parameters(group, prefix)] for group in view.groups]
    except StateMismatchError:
        if len(view.groups) == 1:
            return [[]]
        raise


def regroup(
    live: StateTree, view: SchedulerView, records: Sequence[dict[str, Any]], prefix: str
) -> dict[str, Any] | None:
    """The state for this scheduler's own groups, or None if no record knows its parameters."""
    groups = group_names(live, view, prefix)
    # Ranks with different experts share some parameters, but each has a record of its own.
    ours = [{name for names in group for name in names} for group in groups]
    records = [r for r in records if any(ours) and list(map(set, r["groups"])) == ours] or records
    everywhere = [(record, i) for record in records for i in range(len(record["groups"]))]
    by_name: dict[str, list[Place]] = {}
    for record, i in everywhere:
        for name in record["groups"][i]:
            by_name.setdefault(name, []).append((record, i))
    nameless = iter([(record, i) for record, i in everywhere if not record["groups"][i]])
    places: list[list[Place]] = []
    for group in groups:
        found = {
            (id(r), i): (r, i) for names in group for n in names for r, i in by_name.get(n, ())
        }
        if len(groups) == 1 and not (group and by_name):
            places.append(everywhere)
        else:
            places.append([*found.values()] if group else [*filter(None, [next(nameless, None)])])
    used = list({id(record): record for found in places for record, _ in found}.values())
    if not used:
        return None

    def only(candidates: list[Any], what: str) -> Any:
        if len({values.encode(candidate, prefix) for candidate in candidates}) > 1:
            raise StateMismatchError(
                f"{printable(prefix)} now covers parameters that were saved with different values "
                f"of {printable(what)}. Give them groups and schedulers of their own, as before"
            )
        return candidates[0]

    def merge(saved: dict[int, Any], current: Any, key: str) -> Any:
        first = next(iter(saved.values()))
        if key in view.per_group and all(
            isinstance(saved[id(r)], list) and len(saved[id(r)]) == len(r["groups"]) for r in used
        ):
            return [
                only([saved[id(r)][i] for r, i in found], key) if found else current[at]
                for at, found in enumerate(places)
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
        return only(list(saved.values()), key or "its state")

    state: dict[str, Any] = merge(
        {id(r): r["state"] for r in used}, view.scheduler.state_dict(), ""
    )
    return state
