"""Flattens a checkpoint's entries to the leaves that DCP would have made of the same state.

Live modules, optimizers and schedulers count as their state dicts from `get_state_dict`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.scan import Scanner
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError, printable
from anyshard.format.dtypes import VALUE
from anyshard.format.names import SCHEDULE, lineage, unescape, without_custom_state
from anyshard.format.values import Ref
from anyshard.interop.contents import is_optimizer
from anyshard.interop.writing.job import Job, Output
from anyshard.interop.writing.torchstate import StateBuilder
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.state.fqns import BY_RANK
from anyshard.state.instances import StoredInstance
from anyshard.state.optimizer_dicts import KERNEL_SETTINGS
from anyshard.state.restore.decoding import parse
from anyshard.state.restore.fqns import Derived

Path = tuple[str | int, ...]  # keys of dicts and positions in lists, from the top down

_LIVE_SETTINGS = (*KERNEL_SETTINGS, "param_names")


@dataclass(frozen=True)
class TensorLeaf:
    """A stored tensor. `rank` says whose copy, if ranks stored their own."""

    name: str
    rank: int | None
    dtype: str
    shape: Shape
    origin: str


@dataclass(frozen=True)
class ValueLeaf:
    """A value in the entry `name`, as `parse` leaves it.

    `is_default` marks a setting that the checkpoint does not have, so that the live one is better.
    """

    name: str
    rank: int | None
    parsed: Any
    is_default: bool = False


Leaf = TensorLeaf | ValueLeaf


class FqnLeaves:
    """One rank's view of a checkpoint. Making it reads the plain values, and no tensor.

    Attributes:
        paths: The FQNs that DCP's own save would have had, each with its path in the state.
        by_fqn: Those leaves, and what a state of another form may ask for: the settings of a
            flattened optimizer, and containers as a whole.
    """

    def __init__(self, team: Team, source: Source, rank: int | None) -> None:
        self.paths: dict[str, Path] = {}
        self.by_fqn: dict[str, Leaf] = {}
        self._errors: dict[str, CheckpointError] = {}  # by the FQN of what cannot be given
        self._ambiguous: set[str] = set()
        self._source, self._index, self._rank = source, EntryIndex(source.entries), rank
        schedulers = dict.fromkeys(self._index.records(SCHEDULE).values())
        owners = {**dict.fromkeys(self._index.optimizers), **schedulers}
        names = [n for n in source.entries if n != BY_RANK and owners.keys().isdisjoint(lineage(n))]
        self._contents = self._read(team, names)
        for name, content in self._contents.items():
            self._add(self._path(name), content, name, is_listed=self._is_flattened(name))
        if owners:
            self._add_state_dicts(owners)
        for fqn in self._ambiguous:
            del self.paths[fqn], self.by_fqn[fqn]
            self._errors[fqn] = CheckpointError(
                f"several things in {printable(source.path)} are named {printable(fqn)} once their "
                "keys are joined with dots. Load them with anyshard.load"
            )

    def content(self, name: str) -> Any:
        """The `TensorLeaf` or the parsed value of an entry that a value refers to."""
        if name not in self._contents:
            raise StateMismatchError(
                f"{printable(name)} cannot be loaded as a part of one value. Give the state the "
                "dicts and lists that it was saved with"
            )
        return self._contents[name]

    def explain_missing(self, fqn: str) -> None:
        """Raise if the checkpoint has it, but not in a form that DCP takes."""
        for above, error in self._errors.items():
            if fqn == above or fqn.startswith(f"{above}."):
                raise error

    def _whose(self, name: str) -> int | None:
        ranks = self._index.ranks(name)
        return self._rank if ranks and self._rank in ranks else self._index.lowest_rank(name)

    def _read(self, team: Team, names: Iterable[str]) -> dict[str, Any]:
        source, index, scanner = self._source, self._index, Scanner(self._source)
        contents: dict[str, Any] = {}
        values: dict[str, ShardQuery] = {}
        for name in names:
            stored, entry = index.stored_name(name), index.stored_entry(name)
            rank = self._whose(name)
            query, form = ShardQuery(stored, rank=rank), (entry.dtype, entry.shape)
            if rank is not None:  # only the stored shard knows its form
                shard = source.locate(team, [query])[0][0]
                form = shard.dtype, shard.box.shape
            if name in scanner.refused:
                self._note_refused(scanner, name)
            elif form[0] == VALUE:
                contents[name], values[name] = None, query
            else:
                contents[name] = TensorLeaf(stored, rank, *form, entry.origin)
        encoded = read_whole(team, source, list(values.values()))
        for name, (_, data) in zip(values, encoded, strict=True):
            contents[name] = parse(data.data, name)
        return contents

    def _note_refused(self, scanner: Scanner, name: str) -> None:
        try:
            scanner.value(scanner.copies(name)[0])
        except CheckpointError as error:
            self._errors[unescape(name.replace("/", "."))] = error

    def _path(self, name: str) -> Path:
        path: list[str | int] = []
        for part in reversed(list(lineage(without_custom_state(name)))):
            parent, _, segment = part.rpartition("/")
            is_position = type(self._contents.get(parent)) is list and segment.isdecimal()
            path.append(int(segment) if is_position else unescape(segment.removeprefix("@")))
        return tuple(path)

    def _is_flattened(self, name: str) -> bool:
        """Whether DCP would go into all that is above an entry. It does not go into a tuple."""
        above = (self._contents.get(parent, {}) for parent in lineage(name) if parent != name)
        return all(_as_mapping(content) is not None or type(content) is list for content in above)

    def _add(self, path: Path, content: Any, name: str, is_listed: bool) -> None:
        """`content` is all or a part of the entry `name`."""
        fqn, children = ".".join(map(str, path)), _children(content)
        leaf = content
        if not isinstance(content, TensorLeaf | ValueLeaf):
            leaf = ValueLeaf(name, self._whose(name) if name in self._contents else None, content)
        if children is None and is_listed:
            if fqn in self.paths:
                self._ambiguous.add(fqn)
            self.paths[fqn], self.by_fqn[fqn] = path, leaf
        else:
            self.by_fqn.setdefault(fqn, leaf)
        for key, child in (children or {}).items():
            if type(child) is not Ref:
                self._add((*path, key), child, name, is_listed)

    def _add_state_dicts(self, owners: Iterable[str]) -> None:
        """Optimizers and schedulers, which are stored by parameter and not as their state dicts."""
        assert self._source.folder is not None
        builder = _Outliner(Job(self._source, folder=self._source.folder), by_name=True)
        for name in owners:
            path = self._path(name)
            try:
                state = builder.state_at(name)
            except CorruptCheckpointError:
                raise
            except CheckpointError as error:
                self._errors[".".join(map(str, path))] = CheckpointError(
                    f"{printable(name)} has no state dict that DCP could load. Load the live "
                    f"object with anyshard.load ({error})"
                )
                continue
            if is_optimizer(state):
                for group in state["param_groups"]:
                    self._add_flat_group(path, group, name)
            for key, value in (_children(state) or {}).items():
                self._add((*path, key), value, name, is_listed=True)

    def _add_flat_group(self, path: Path, group: dict[str, Any], name: str) -> None:
        """With `flatten_optimizer_state_dict=True`, each parameter has its group's settings."""
        for key in group.keys() & _LIVE_SETTINGS:
            group[key] = ValueLeaf(name, None, group[key], is_default=True)
        settings = {key: value for key, value in group.items() if key != "params"}
        for parameter in group["params"]:
            for key, value in settings.items():
                self._add((*path, "param_groups", parameter, key), value, name, is_listed=False)


def derived_leaves(source: Source) -> dict[str, Derived]:
    """By FQN, the leaves of the live optimizers and schedulers that were saved, if any were."""
    index = EntryIndex(source.entries)
    owners = {*index.optimizers, *index.records(SCHEDULE).values()}
    if not owners:
        return {}
    found = {}
    for fqn, leaf in FqnLeaves(Team(), source, rank=None).by_fqn.items():
        if owners.isdisjoint(lineage(leaf.name)):
            continue
        if isinstance(leaf, TensorLeaf):
            found[fqn] = Derived(leaf.name, is_tensor=True)
        elif not _has_leaves(leaf.parsed):
            stored = not leaf.is_default
            found[fqn] = Derived(leaf.name, is_tensor=False, value=leaf.parsed, is_stored=stored)
    return found


def _has_leaves(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_leaves, value.values() if isinstance(value, dict) else value))
    return isinstance(value, TensorLeaf | ValueLeaf)


class _Outliner(StateBuilder):
    """Builds state dicts with a `TensorLeaf` in place of each tensor."""

    def _tensor(self, output: Output) -> TensorLeaf:
        origin = self.entries[output.name].origin
        return TensorLeaf(output.name, output.rank, output.dtype, output.shape, origin)


def _as_mapping(content: object) -> Mapping[Any, Any] | None:
    if isinstance(content, StoredInstance) and content.kind == "subclass":
        content = content.value
    return content if isinstance(content, dict) else None


def _children(content: object) -> dict[str | int, Any] | None:
    """As DCP flattens: every dict, and a list with a tensor or a dict in it. None for a leaf."""
    if (mapping := _as_mapping(content)) is not None:
        return {str(key): child for key, child in mapping.items()}
    if type(content) is list:
        for child in content:
            if isinstance(child, Ref | TensorLeaf) or _children(child) is not None:
                return dict(enumerate(content))
    return None
