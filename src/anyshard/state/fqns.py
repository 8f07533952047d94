"""State dicts as `torch.distributed.checkpoint` (DCP) sees them: leaves with dotted names.

A leaf's *FQN* is its entry's name with dots for slashes, and without our escapes. So the entries
`model/0.weight`, `model.0/weight` and `model.0.weight` all have the FQN `model.0.weight`.
"""

from collections.abc import Collection, Iterable
from typing import Any

from anyshard.format.names import MASTER, escape, unescape


class OwnEntry:
    """Stands in a state for a value that gets its own entry, and so can be found by its FQN.

    Otherwise plain values share their container's entry, of which each rank stores a copy as soon
    as the ranks have different keys.
    """

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class _ReservedKey:
    """A top-level key that `escape` turns into `@<text>`, which no key of a user's becomes."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


_MASTER_KEY = _ReservedKey(MASTER)
_BY_RANK_KEY = _ReservedKey("by_rank")
BY_RANK = escape(_BY_RANK_KEY)  # an entry that says that per-rank copies are meant to differ


class StateDicts(dict[Any, Any]):
    """A state that is meant to hold the results of `state_dict`, and not their owners."""

    def __init__(self, state: dict[Any, Any], by_rank: bool) -> None:
        """`by_rank` has a load by FQN give each rank its own copy of what differed."""
        super().__init__((_MASTER_KEY if k == MASTER else k, v) for k, v in state.items())
        if by_rank:
            self[_BY_RANK_KEY] = True


def fqn_of(name: str) -> str:
    """The FQN of an entry."""
    if "%" not in name and "@" not in name:
        return name.replace("/", ".")
    return ".".join(unescape(segment.removeprefix("@")) for segment in name.split("/"))


def parents_of(names: Iterable[str]) -> set[str]:
    """The names that have an entry directly under them."""
    return {name.rpartition("/")[0] for name in names}


def names_by_fqn(names: Collection[str]) -> dict[str, str]:
    """The entry for each FQN. If a container and a leaf have the same, that is the leaf."""
    table = dict(zip(map(fqn_of, names), names, strict=True))
    if len(table) < len(names):
        parents = parents_of(names)
        table.update((fqn_of(name), name) for name in names if name not in parents)
    return table
