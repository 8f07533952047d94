"""State dicts as `torch.distributed.checkpoint` (DCP) sees them: leaves with dotted names.

A leaf's *FQN* is its entry's name with dots for slashes, and without our escapes. So the entries
`model/0.weight`, `model.0/weight` and `model.0.weight` all have the FQN `model.0.weight`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from anyshard.format.names import MASTER, unescape
from anyshard.state.frontend.fingerprint import Fingerprint

BY_RANK = "@by_rank"  # an entry that says that per-rank copies are meant to differ


class OwnEntry:
    """Stands in a state for a value that gets its own entry, and so can be found by its FQN.

    Otherwise plain values share their container's entry, of which each rank stores a copy as soon
    as the ranks have different keys.
    """

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


@dataclass(frozen=True, kw_only=True)
class StateDicts:
    """The results of `state_dict` calls, already taken apart.

    As a value in a state they are saved under their own top-level keys, and not under the state's.

    Attributes:
        nested: Plain dicts and lists, whose leaves are tensors and `OwnEntry`s.
        values: What those `OwnEntry`s hold, in the order of `nested`.
        fingerprint: That of the tensors, which must cover the keys and the nesting too.
        by_rank: Whether a load by FQN is to give each rank its own copy of what differed.
    """

    nested: dict[str | int, Any]
    values: list[object]
    fingerprint: Fingerprint | None
    by_rank: bool


def top_name(name: str) -> str:
    """A top-level entry's name. Where master weights are kept, another name has the same FQN."""
    return f"@{name}" if name == MASTER else name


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
