"""A checkpoint as one loading rank sees it: renamed, with its values at hand."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import Entry, ShardQuery, Source
from anyshard.errors import CorruptCheckpointError, StateMismatchError, printable
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import GROUP, SCHEDULE, is_under, top, unescape
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.state.restore.renaming import Rename, Renamer

_RECORDS: dict[str, dict[str, type]] = {
    GROUP: {"params": list, "settings": dict},
    SCHEDULE: {"groups": list, "state": dict},
}


class Saved:
    def __init__(
        self,
        team: Team,
        source: Source,
        keys: Collection[str],
        rename: Rename,
        from_all: Collection[str],
    ) -> None:
        """Collective. Reads the values under `keys`, and every rank's of those under `from_all`."""
        self.source = source
        self._team = team
        self.rank, self.same_world = team.rank, source.world_size == team.size
        self.used: set[str] = set()  # under their names in the source
        self._values: dict[tuple[str, int | None], bytes] = {}
        self._forms: dict[tuple[str, int | None], tuple[str, Shape]] = {}
        self._renamer = Renamer(rename)
        self.old = {name: name for name in source.entries}
        records = [name for name in source.entries if f"/{GROUP}/" in name]
        if team.any(rename is not None):
            self._prefetch([(name, self._nearest(name)) for name in records])
            parameters = {n: self._record(n, GROUP, self._nearest(n))["params"] for n in records}
            self.old = self._renamer.apply(source.entries, parameters)
        self.new = {old: new for new, old in self.old.items()}
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        wanted: list[tuple[str, int | None]] = []
        for name, old in self.old.items():
            if top(name) in keys:
                self._index(name)
                entry = source.entries[old]
                if entry.ranks is not None and any(is_under(name, p) for p in from_all):
                    wanted += [(old, rank) for rank in entry.ranks]
                elif entry.ranks is not None or entry.dtype == VALUE:
                    wanted.append((old, self._nearest(old)))
        self._prefetch(wanted)

    def _index(self, name: str) -> None:
        while "/" in name:
            parent = name.rpartition("/")[0]
            known = parent in self._children
            self._children[parent][name] = None
            if known:
                return
            name = parent

    def _nearest(self, old: str) -> int | None:
        ranks = self.source.entries[old].ranks
        if ranks is None:
            return None
        return self.rank if self.same_world and self.rank in ranks else ranks[0]

    def _prefetch(self, wanted: list[tuple[str, int | None]]) -> None:
        entries = self.source.entries
        queries = [
            ShardQuery(old, None, rank) for old, rank in wanted if entries[old].alias is None
        ]
        others = [query for query in queries if entries[query.name].dtype != VALUE]
        for query, (piece,) in zip(others, self.source.locate(self._team, others), strict=True):
            self._forms[query.name, query.rank] = piece.dtype, piece.box.shape
        queries = [query for query in queries if entries[query.name].dtype == VALUE]
        queries += [q for q in others if self._forms[q.name, q.rank][0] == VALUE]
        for query, (dtype, data) in zip(
            queries, read_whole(self._team, self.source, queries), strict=True
        ):
            self._forms[query.name, query.rank] = dtype, ()
            self._values[query.name, query.rank] = data.tobytes()

    def __contains__(self, name: str) -> bool:
        return name in self.old

    def children(self, name: str) -> list[str]:
        return list(self._children.get(name, ()))

    def below(self, name: str) -> Iterator[str]:
        """The entries at and under a name."""
        if name in self.old:
            yield name
        for child in self.children(name):
            yield from self.below(child)

    def use(self, name: str) -> str:
        """Mark an entry as loaded. Returns the source's name for what is stored for it."""
        old = self.old[name]
        stored = self.source.entries[old].alias or old
        self.used.update((old, stored))
        return stored

    def entry(self, name: str) -> Entry:
        entry = self.source.entries[self.old[name]]
        return entry if entry.alias is None else self.source.entries[entry.alias]

    def stored_as(self, name: str) -> str:
        """The name of the tensor that this one was tied to, if it was; else its own."""
        alias = self.source.entries[self.old[name]].alias if name in self.old else None
        return self.new.get(alias or "", name)

    def is_mine(self, name: str) -> bool:
        """Whether this rank has a copy to call its own."""
        ranks = self.entry(name).ranks
        return ranks is None or (self.same_world and self.rank in ranks)

    def copy(self, name: str, as_rank: int | None = None) -> int | None:
        """Whose copy this rank gets, if ranks stored their own."""
        ranks = self.entry(name).ranks
        if ranks is None:
            return None
        if as_rank is not None or self.is_mine(name):
            return self.rank if as_rank is None else as_rank
        raise StateMismatchError(
            f"{printable(name)} differed between the {self.source.world_size} ranks that saved it, "
            "so it can only return to those ranks. Resume on as many ranks; or leave "
            f"{printable(unescape(top(name)))!r} out of the state; or, if it is an object of "
            "yours, give it load_rank_state_dicts(states) to divide the saved states anew"
        )

    def form(self, name: str, rank: int | None) -> tuple[str, Shape]:
        """The dtype and shape of an entry, or of one rank's copy of it."""
        entry = self.entry(name)
        if entry.ranks is None:
            return entry.dtype, entry.shape
        return self._forms.get((self.old[self.stored_as(name)], rank), (entry.dtype, entry.shape))

    def raw_value(self, name: str, rank: int | None) -> bytes:
        try:
            return self._values[self.use(name), rank]
        except KeyError:
            raise StateMismatchError(f"{printable(name)} was not saved as a plain value") from None

    def _record(self, old: str, kind: str, rank: int | None) -> dict[str, Any]:
        record = values.decode(self._values.get((old, rank), b""), old)
        fields = _RECORDS[kind].items()
        if not isinstance(record, dict) or not all(isinstance(record.get(k), t) for k, t in fields):
            raise CorruptCheckpointError(f"{printable(old)} in {self.source.path} is not a record")
        return record

    def records(self, prefix: str, kind: str) -> list[dict[str, Any]]:
        """An optimizer's groups or a scheduler's states, from all stages, with names renamed."""

        def renamed(names: list[str]) -> list[str]:
            return [new for name in names if (new := self._renamer(name))]

        records = []
        for name in sorted(self.children(f"{prefix}/{kind}")):
            record = self._record(self.use(name), kind, self.copy(name))
            if kind == GROUP:
                record["empty"] = not record["params"]
                record["params"] = renamed(record["params"])
            else:
                record["groups"] = [renamed(group) for group in record["groups"]]
            records.append(record)
        return records
