"""Puts together the state dict of an optimizer that `optimizer_dicts` has taken apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from anyshard.state.optimizer_dicts import (
    NESTED,
    NOT_SETTINGS,
    REST,
    TABLES,
    USUAL_TABLE,
    WHOLE_ROW,
    Fields,
    Split,
    replaced,
    settings_of,
)


def nested(fields: Fields) -> Any:
    """The row that these fields were made of."""
    result: Fields = {}
    deeper: dict[str, Fields] = defaultdict(dict)
    for name, value in fields.items():
        first, is_deeper, rest = name.partition(NESTED)
        result[first] = value
        if is_deeper:
            deeper[first][rest] = value
    result |= {first: nested(inner) for first, inner in deeper.items()}
    for kind, brackets in ((list, "[{}]"), (tuple, "({})")):
        keys = [brackets.format(i) for i in range(len(result))]
        if result and result.keys() == set(keys):
            return kind(result[key] for key in keys)
    return result


def join(parts: Split, groups: Sequence[Mapping[str, Any]], key_of: Callable[[Any], Any]) -> Any:
    """Undo `split`, for an optimizer with these groups, whose "params" `key_of` gives the keys of.

    This takes over the containers in `parts.rest`.
    """
    tables = parts.rest.get(TABLES, [USUAL_TABLE])
    result: Any = parts.rest[REST] if TABLES in parts.rest else {"state": {}, **parts.rest}
    joiner = _Joiner(parts, groups, key_of, {table["field"] for table in tables})
    for table in reversed(tables):
        result = replaced(result, table["path"], partial(joiner.filled, table))
    return result


class _Joiner:
    """Puts the rows back into their tables."""

    def __init__(
        self,
        parts: Split,
        groups: Sequence[Mapping[str, Any]],
        key_of: Callable[[Any], Any],
        names: set[str],
    ) -> None:
        self.parts, self.groups, self.key_of = parts, groups, key_of
        self.rows: dict[str, dict[Hashable, Any]] = defaultdict(dict)  # by the table's field
        for key, fields in parts.fields.items():
            own = nested(fields)
            for name in own.keys() & names - {""}:
                self.rows[name][key] = own.pop(name)
            if own:
                self.rows[""][key] = own.get(WHOLE_ROW, own)

    def _label(self, table: Mapping[str, Any], parameter: object, default: object) -> Any:
        return self.parts.labels.get(self.key_of(parameter), {}).get(table["field"], default)

    def filled(self, table: Mapping[str, Any], rest: Any) -> Any:
        if table["keys"] == "optimizer":
            return self._optimizer(table, rest)
        rows, found = self.rows[table["field"]], {}
        pairs = [
            ((g, i), p) for g, one in enumerate(self.groups) for i, p in enumerate(one["params"])
        ]
        if table["keys"] == "list":
            return type(rest)(rows.get(self.key_of(parameter)) for _, parameter in pairs)
        for position, (pair, parameter) in enumerate(pairs):
            if (key := self.key_of(parameter)) in rows:
                ways = {"parameter": parameter, "id": key, "position": position, "pair": pair}
                found[ways.get(table["keys"], self._label(table, parameter, position))] = rows[key]
        rest.update(found)
        return rest

    def _optimizer(self, table: Mapping[str, Any], rest: dict[Any, Any]) -> dict[Any, Any]:
        chosen = slice(*table["groups"] or [None])
        settings = table.get("settings", self.parts.settings[chosen])
        state: dict[Any, Any] = {}
        rows, groups, count = self.rows[table["field"]], [], 0
        for live, saved in zip(self.groups[chosen], settings, strict=True):
            ids = [self._label(table, p, i) for i, p in enumerate(live["params"], count)]
            count += len(ids)
            keys = map(self.key_of, live["params"])
            state |= {id_: rows[key] for id_, key in zip(ids, keys, strict=True) if key in rows}
            kept = {key: live[key] for key in live if saved is None or key in NOT_SETTINGS}
            groups.append({**settings_of(saved or {}), **kept, "params": ids})
        return rest | {"state": state | rest["state"], "param_groups": groups}
