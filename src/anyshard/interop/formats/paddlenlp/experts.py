"""Gives global numbers to experts that each rank saved under its own.

With `use_expert_parallel`, every rank may call its first expert "experts.0". No file says which of
all experts that is, so the live model has to.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyshard.engine.read.source import StateOutline, StoredShard
from anyshard.format.names import join
from anyshard.interop.formats.paddlenlp.files import ByRank, Tensors


class _Siblings(NamedTuple):
    """The paths that differ only in one number: what stands before it, and what after."""

    before: str
    after: str

    def path(self, number: int) -> str:
        return f"{self.before}{number}{self.after}"


def _numbers_in(path: str) -> Iterator[tuple[_Siblings, int]]:
    start = 0
    for segment in path.split("."):
        if segment.isdecimal() and len(segment) < 7:
            yield _Siblings(path[:start], path[start + len(segment) :]), int(segment)
        start += len(segment) + 1


class Experts:
    """The parameters that several ranks saved under one path, and their paths in the live model.

    The first of the `families` is the weights.

    Attributes:
        unplaced: The paths for which the live model gives no others, or there is no live model.
    """

    def __init__(self, families: Sequence[ByRank], live: Sequence[StateOutline]) -> None:
        holders: dict[str, set[int]] = defaultdict(set)
        for family in families:
            for key, ranks in family.items():
                holders[key.partition("/")[0]].update(ranks)
        self._paths = {path for path, ranks in holders.items() if len(ranks) > 1}
        self._ranks = 1 + max((max(holders[path]) for path in self._paths), default=0)
        self._counts: dict[_Siblings, int] = defaultdict(int)  # how many each rank has
        for path in self._paths:
            for siblings, number in _numbers_in(path):
                self._counts[siblings] = max(self._counts[siblings], number + 1)
        self._live = live
        self._orders = [{name: i for i, name in enumerate(stage.shapes)} for stage in live]
        self._numbers = {s: self._live_numbers(s, count) for s, count in self._counts.items()}
        weights = families[0].items()
        self._stacked = {
            p for p, ranks in weights if p in self._paths and self._is_stacked(p, ranks)
        }
        self.unplaced: set[str] = set()

    def merged(self, family: ByRank) -> Tensors:
        """A family's tensors under their global keys."""
        tensors: Tensors = {}
        for key, ranks in family.items():
            path, slash, field = key.partition("/")
            if path not in self._paths:
                tensors[key] = ranks[min(ranks)]
            elif paths := self._global_paths(path):
                tensors |= {paths[rank] + slash + field: ranks[rank] for rank in ranks}
            elif path in self._stacked:
                tensors[key] = [shard for rank in sorted(ranks) for shard in ranks[rank]]
            else:
                self.unplaced.add(path)
                tensors[key] = ranks[min(ranks)]
        return tensors

    def _live_name(self, path: str) -> str:
        rename = self._live[0].rename if self._live else None
        return (rename(join("model", path)) or "") if rename else join("model", path)

    def _global_paths(self, path: str) -> list[str]:
        """One for each rank. Exactly one of the path's numbers must be able to be the expert's."""
        found = [(s, n, ranks) for s, n in _numbers_in(path) if (ranks := self._numbers[s])]
        if len(found) != 1:
            return []
        ((siblings, number, ranks),) = found
        return [siblings.path(numbers[number]) for numbers in ranks]

    def _live_numbers(self, siblings: _Siblings, count: int) -> list[tuple[int, ...]]:
        """The global numbers of each saving rank's `count` experts. Empty if they are unknown.

        If the live ranks hold as many, each has those of the rank in its place. Otherwise the
        experts were dealt in blocks, as in PaddleNLP's layers, unless the live ones are not.
        """
        total = count * self._ranks
        if not any(total <= len(order) * len(self._orders) for order in self._orders):
            return []
        names = [self._live_name(siblings.path(number)) for number in range(total + 1)]
        held: dict[tuple[int, ...], None] = {}
        for order in self._orders:
            places = sorted((order[name], n) for n, name in enumerate(names) if name in order)
            if places:
                held[tuple(number for _, number in places)] = None
        if {number for numbers in held for number in numbers} != set(range(total)):
            return []
        if [len(numbers) for numbers in held] == [count] * self._ranks:
            return list(held)
        if [number for numbers in held for number in numbers] != list(range(total)):
            return []
        return [tuple(range(start, start + count)) for start in range(0, total, count)]

    def _is_stacked(self, path: str, ranks: dict[int, list[StoredShard]]) -> bool:
        """Whether the live weight is the ranks' saved ones, one after another."""
        name, (first, *slices) = self._live_name(path), ranks[min(ranks)]
        if slices or len(ranks) != self._ranks or not first.box.shape:
            return False
        whole = (first.box.shape[0] * self._ranks, *first.box.shape[1:])
        return any(stage.shapes.get(name) == whole for stage in self._live)
