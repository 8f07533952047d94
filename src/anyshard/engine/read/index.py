"""Says what each entry of a source is: a tie, a master, a per-rank copy, state or a record."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from anyshard.engine.read.source import Entry
from anyshard.format.dtypes import VALUE
from anyshard.format.names import ENGINE, EXTRA, GROUP, MASTER, lineage, master_name, top
from anyshard.format.records import RecordKind, record_kind


class StateField(NamedTuple):
    """The parts of the name `<optimizer>/<parameter>/<field>`, still escaped."""

    optimizer: str
    parameter: str
    field: str


class EntryIndex:
    """Answers questions about a source's entries, from their names and metadata alone.

    Making one costs nothing. The first question about records or optimizers goes through the
    names once, so make a new index after adding or removing a record.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    def tied_to(self, name: str) -> str | None:
        """For a tie, the name that its tensor is stored under."""
        return self.entries[name].alias

    def stored_name(self, name: str) -> str:
        """The name to read: that of the tensor it is tied to, or else its own."""
        return self.entries[name].alias or name

    def stored_entry(self, name: str) -> Entry:
        entry = self.entries[name]
        return self.entries[entry.alias] if entry.alias else entry

    def ranks(self, name: str) -> Sequence[int] | None:
        """The ranks that each stored their own copy. None if there is one copy for all."""
        return self.stored_entry(name).ranks

    def lowest_rank(self, name: str) -> int | None:
        """Whose copy to read when any will do. None if there is one copy for all."""
        ranks = self.ranks(name)
        return ranks[0] if ranks else None

    def master_of(self, weight: str) -> str | None:
        """The name of a weight's master, if it has one. Tied weights share theirs."""
        master = master_name(self.stored_name(weight))
        return master if master in self.entries else None

    def weight_of(self, master: str) -> str | None:
        """If this is the master of another entry, that entry's name."""
        key, slash, weight = master.partition("/")
        return weight if key == MASTER and slash and weight in self.entries else None

    @cached_property
    def _records(self) -> dict[str, RecordKind]:
        return {name: found for name in self.entries if (found := record_kind(name))}

    def records(self, kind: str, owner: str | None = None) -> dict[str, str]:
        """The names of the `GROUP` or `SCHEDULE` records, each with its optimizer or scheduler."""
        return {
            name: found.owner
            for name, found in self._records.items()
            if found.kind == kind and owner in (None, found.owner)
        }

    @cached_property
    def optimizers(self) -> Collection[str]:
        return dict.fromkeys(self.records(GROUP).values())

    def optimizer_of(self, name: str) -> str | None:
        """The optimizer that an entry belongs to: as state, as a record, or in any other way."""
        return next((above for above in lineage(name) if above in self.optimizers), None)

    def state_field(self, name: str) -> StateField | None:
        """If an entry is optimizer state of a parameter, such as a moment: whose, and which.

        The field has several segments if the state is nested. That can only be seen if the
        parameter itself is among the entries.
        """
        optimizer = self.optimizer_of(name)
        if optimizer is None:
            return None
        rest = name[len(optimizer) + 1 :]
        if top(rest) in (GROUP, EXTRA, ENGINE) or "/" not in rest:
            return None
        parent = rest.rpartition("/")[0]
        known = (above for above in lineage(parent) if above in self.entries)
        parameter = next((above for above in known if self.entries[above].dtype != VALUE), parent)
        return StateField(optimizer, parameter, rest[len(parameter) + 1 :])


class NameTree:
    """Entry names as the tree that their `/` separators make, in the order given."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._children: dict[str, list[str]] = defaultdict(list)
        seen: set[str] = set()
        for name in names:
            while "/" in name and name not in seen:
                seen.add(name)
                parent = name.rpartition("/")[0]
                self._children[parent].append(name)
                name = parent

    def children(self, name: str) -> Sequence[str]:
        """The names one level down, whether they are entries or only have entries under them."""
        return self._children.get(name, ())

    def below(self, name: str) -> Iterator[str]:
        """The entries at and under a name."""
        if name in self._names:
            yield name
        for child in self.children(name):
            yield from self.below(child)
