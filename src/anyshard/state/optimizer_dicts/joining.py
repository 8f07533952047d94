"""Puts together the state dict of an optimizer that `split` has taken apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from anyshard.state.optimizer_dicts import (
    COLLECTIONS,
    NESTED,
    NOT_SETTINGS,
    REST,
    USUAL_COLLECTION,
    WHOLE_ITEM,
    Fields,
    SplitDict,
    replaced,
    settings_of,
)


def nested(fields: Fields) -> Any:
    """The item that these fields were made of."""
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


def join(
    parts: SplitDict, groups: Sequence[Mapping[str, Any]], key_of: Callable[[Any], Any]
) -> Any:
    """Undo `split`, for an optimizer with these groups, whose "params" `key_of` gives the keys of.

    This takes over the containers in `parts.rest`.
    """
    collections = parts.rest.get(COLLECTIONS, [USUAL_COLLECTION])
    result: Any = parts.rest[REST] if COLLECTIONS in parts.rest else {"state": {}, **parts.rest}
    joiner = _Joiner(parts, groups, key_of, {collection["field"] for collection in collections})
    for collection in reversed(collections):
        result = replaced(result, collection["path"], partial(joiner.filled, collection))
    return result


class _Joiner:
    """Puts the items back into their collections."""

    def __init__(
        self,
        parts: SplitDict,
        groups: Sequence[Mapping[str, Any]],
        key_of: Callable[[Any], Any],
        names: set[str],
    ) -> None:
        self.parts, self.groups, self.key_of = parts, groups, key_of
        self.items: dict[str, dict[Hashable, Any]] = defaultdict(dict)  # by the collection's field
        for key, fields in parts.fields.items():
            own = nested(fields)
            for name in own.keys() & names - {""}:
                self.items[name][key] = own.pop(name)
            if own:
                self.items[""][key] = own.get(WHOLE_ITEM, own)

    def _label(self, collection: Mapping[str, Any], parameter: object, default: object) -> Any:
        return self.parts.labels.get(self.key_of(parameter), {}).get(collection["field"], default)

    def filled(self, collection: Mapping[str, Any], rest: Any) -> Any:
        if collection["keys"] == "optimizer":
            return self._optimizer(collection, rest)
        items, found = self.items[collection["field"]], {}
        pairs = [
            ((g, i), p) for g, one in enumerate(self.groups) for i, p in enumerate(one["params"])
        ]
        if collection["keys"] == "list":
            return type(rest)(items.get(self.key_of(parameter)) for _, parameter in pairs)
        for position, (pair, parameter) in enumerate(pairs):
            if (key := self.key_of(parameter)) in items:
                ways = {"parameter": parameter, "id": key, "position": position, "pair": pair}
                found[
                    ways.get(collection["keys"], self._label(collection, parameter, position))
                ] = items[key]
        rest.update(found)
        return rest

    def _optimizer(self, collection: Mapping[str, Any], rest: dict[Any, Any]) -> dict[Any, Any]:
        chosen = slice(*collection["groups"] or [None])
        settings = collection.get("settings", self.parts.settings[chosen])
        state: dict[Any, Any] = {}
        items, groups, count = self.items[collection["field"]], [], 0
        for live, saved in zip(self.groups[chosen], settings, strict=True):
            ids = [self._label(collection, p, i) for i, p in enumerate(live["params"], count)]
            count += len(ids)
            keys = map(self.key_of, live["params"])
            state |= {id_: items[key] for id_, key in zip(ids, keys, strict=True) if key in items}
            kept = {key: live[key] for key in live if saved is None or key in NOT_SETTINGS}
            groups.append({**settings_of(saved or {}), **kept, "params": ids})
        return rest | {"state": state | rest["state"], "param_groups": groups}
