"""A checkpoint as one loading rank sees it: under the names after `rename`, its values read."""

from collections.abc import Collection, Iterable, Mapping

from anyshard.engine.read.index import EntryIndex, NameTree
from anyshard.engine.read.plan import LoadPlan, array_target
from anyshard.engine.read.scan import R
from anyshard.engine.read.source import Entry, ShardQuery, Source
from anyshard.errors import StateMismatchError, printable
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import GROUP, is_under, master_name, top, unescape
from anyshard.format.records import GroupRecord
from anyshard.layout import Box, Shape
from anyshard.ranks.team import Team
from anyshard.state.restore.renaming import Rename, Renamer

_CopyKey = tuple[str, int | None]  # a name in the source, and whose copy if ranks stored their own


class CheckpointView:
    """Looks entries up by their new names, and notes which of them the load uses.

    `view_checkpoint` makes it. After that, nothing here reads or communicates.

    Attributes:
        old: The source's name for each new name.
        new: The reverse. It lacks the entries that `rename` dropped.
        used: The entries that are loaded, under the source's names.
        same_world: Whether as many ranks load as saved.
    """

    def __init__(self, source: Source, rank: int, same_world: bool, renamer: Renamer) -> None:
        self.source, self.rank, self.same_world, self._renamer = source, rank, same_world, renamer
        self.index = EntryIndex(source.entries)
        self.used: set[str] = set()
        self._values: dict[_CopyKey, memoryview] = {}
        self._forms: dict[_CopyKey, tuple[str, Shape]] = {}

    def _set_names(self, old: Mapping[str, str], wanted: Collection[str]) -> None:
        self.old, self.new = old, {before: after for after, before in old.items()}
        self.names = NameTree(wanted)

    def _nearest(self, old: str) -> _CopyKey:
        """This rank's own copy of an entry if it has one, or else the lowest rank's."""
        ranks = self.source.entries[old].ranks
        if ranks is None:
            return old, None
        return old, self.rank if self.same_world and self.rank in ranks else ranks[0]

    def _read(self, team: Team, copies: Iterable[_CopyKey]) -> None:
        """Collective: keep the bytes of those that are values, and the form of all."""
        queries = [ShardQuery(old, rank=r) for old, r in copies if not self.index.tied_to(old)]
        plan = LoadPlan(self.source)
        for query, shards in zip(queries, self.source.locate(team, queries), strict=True):
            # Ask the shard: one rank may have saved a value where another saved a tensor.
            dtype, shape, key = shards[0].dtype, shards[0].box.shape, (query.name, query.rank)
            self._forms[key] = dtype, () if dtype == VALUE else shape
            if dtype == VALUE:
                data, target = array_target(Box.whole(shape), VALUE)
                plan.add(query.name, shards, [target])
                self._values[key] = data.data
        plan.run(team)

    def _record(self, kind: type[R], old: str, rank: int | None) -> R:
        value = values.decode(self._values.get((old, rank), b""), old)
        return kind.from_value(value, old, self.source.path)

    def __contains__(self, name: str) -> bool:
        return name in self.old

    def use(self, name: str) -> str:
        """Mark an entry as loaded. Returns the source's name for what is stored for it."""
        stored = self.index.stored_name(self.old[name])
        self.used.update((self.old[name], stored))
        return stored

    def pass_over(self, name: str) -> None:
        """Do not report the entries at and under a name as unexpected."""
        self.used.update(self.old[entry] for entry in self.names.below(name))

    def entry(self, name: str) -> Entry:
        """For a tie, the entry that is stored."""
        return self.index.stored_entry(self.old[name])

    def stored_as(self, name: str) -> str:
        """The name of the tensor that this one was tied to, if it was; else its own."""
        if name not in self.old:
            return name
        return self.new.get(self.index.stored_name(self.old[name]), name)

    def master_of(self, name: str) -> str | None:
        """The master of a weight, if it has one that all ranks share."""
        master = master_name(self.stored_as(name))
        return master if master in self.old and not self.entry(master).ranks else None

    def is_mine(self, name: str) -> bool:
        """Whether there is one copy for all ranks, or else one that this rank saved."""
        ranks = self.entry(name).ranks
        return ranks is None or (self.same_world and self.rank in ranks)

    def whose_copy(self, name: str, as_rank: int | None = None) -> int | None:
        """The rank whose copy this rank gets, or None if there is one copy for all."""
        if self.entry(name).ranks is None:
            return None
        if as_rank is not None or self.is_mine(name):
            return self.rank if as_rank is None else as_rank
        raise StateMismatchError(
            f"{printable(name)} differed between the {self.source.world_size} ranks that saved it, "
            "so it can only return to those ranks. Resume on as many ranks; or leave "
            f"{printable(unescape(top(name)))!r} out of the state; or, if it is an object of "
            "yours, give it load_rank_state_dicts(states) to divide the saved states anew"
        )

    def nearest_copy(self, name: str) -> int | None:
        """Like `whose_copy`, but the lowest rank's if this rank saved none."""
        return self._nearest(self.index.stored_name(self.old[name]))[1]

    def form(self, name: str, rank: int | None) -> tuple[str, Shape]:
        """The dtype and shape of an entry, or of one rank's copy of it."""
        entry = self.entry(name)
        if entry.ranks is None:
            return entry.dtype, entry.shape
        return self._forms.get((self.old[self.stored_as(name)], rank), (entry.dtype, entry.shape))

    def require_stored(self, name: str) -> None:
        """Raise unless the files can hold an entry. Call it before allocating by its shape."""
        self.source.require_stored(self.index.stored_name(self.old[name]))

    def encoded(self, name: str, rank: int | None) -> memoryview:
        """A plain value as it is stored. It now counts as loaded."""
        try:
            return self._values[self.use(name), rank]
        except KeyError:
            raise StateMismatchError(f"{printable(name)} was not saved as a plain value") from None

    def records(self, kind: type[R], parent: str) -> list[R]:
        """The records of all stages. They still name parameters as the source does."""
        names = sorted(self.names.children(parent))
        return [self._record(kind, self.use(name), self.whose_copy(name)) for name in names]

    def renamed(self, parameters: Iterable[str]) -> list[str]:
        """The new names of a record's parameters, without those that are dropped."""
        return [new for name in parameters if (new := self._renamer(name))]


def view_checkpoint(
    team: Team, source: Source, keys: Collection[str], rename: Rename, from_all: Collection[str]
) -> CheckpointView:
    """Collective: apply `rename`, and read the plain values under the state's top-level `keys`.

    Of per-rank copies it reads one, but every rank's under the names in `from_all`. `rename` must
    be None on all ranks or on none.
    """
    renamer = Renamer(rename)
    view = CheckpointView(source, team.rank, source.world_size == team.size, renamer)
    old = {name: name for name in source.entries}
    if rename is not None:
        # Optimizer state follows its parameter, and only the records say what is a parameter.
        records = [view._nearest(name) for name in view.index.records(GROUP)]
        view._read(team, records)
        parameters = {name: view._record(GroupRecord, name, rank).params for name, rank in records}
        old = renamer.apply(source.entries, parameters)
    ours = {name: before for name, before in old.items() if top(name) in keys}
    view._set_names(old, ours)
    wanted: list[_CopyKey] = []
    for name, before in ours.items():
        entry = source.entries[before]
        if entry.ranks is not None and any(is_under(name, prefix) for prefix in from_all):
            wanted += [(before, rank) for rank in entry.ranks]
        elif entry.ranks is not None or entry.dtype == VALUE:
            wanted.append(view._nearest(before))
    view._read(team, wanted)
    return view


class _OneCopyView(CheckpointView):
    """Gives a rank the lowest rank's copy of an entry, where the base class would refuse."""

    def whose_copy(self, name: str, as_rank: int | None = None) -> int | None:
        return self.nearest_copy(name)


def view_entries(
    team: Team, source: Source, *, at: Iterable[str], under: Iterable[str], by_rank: bool
) -> CheckpointView:
    """Collective: read the plain values `at` some names, and those at or `under` others.

    Of per-rank copies, all ranks get the lowest rank's. With `by_rank`, each gets its own if as
    many ranks load as saved.
    """
    same_world = by_rank and source.world_size == team.size
    view = _OneCopyView(source, team.rank, same_world, Renamer(None))
    entries = source.entries
    view._set_names({name: name for name in entries}, entries)
    wanted = dict.fromkeys([*at, *(name for top in under for name in view.names.below(top))])
    stored = (name for name in wanted if entries[name].ranks or entries[name].dtype == VALUE)
    view._read(team, map(view._nearest, stored))
    return view
