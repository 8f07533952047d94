"""The one source through which every other tool's checkpoint is read."""

import io
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.source import (
    Entry,
    FileSource,
    ShardQuery,
    StateOutline,
    StoredShard,
    check_cover,
)
from anyshard.errors import CheckpointError, printable
from anyshard.format import values
from anyshard.format.dtypes import BY_NUMPY, DTYPES, VALUE
from anyshard.format.manifest import COPIED, Role
from anyshard.format.names import EXTRA, GROUP, SCHEDULE, escape, join, master_name
from anyshard.format.records import METADATA, GroupRecord, empty_group_name, record_name
from anyshard.format.schema import check_size, damaged
from anyshard.interop.contents import ForeignState, PerRank, PerRankTensor
from anyshard.interop.files import Folder, expecting, read_at
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.torchfile import Size
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.metadata import module_metadata
from anyshard.interop.translate.optimizers import NamedOptimizer, schedule_record, with_names
from anyshard.interop.translate.outlines import gather_outlines
from anyshard.interop.translate.pretrained import PretrainedFolder
from anyshard.interop.translate.weights import NamedWeights, weights_of
from anyshard.layout import Box, BoxIndex
from anyshard.ranks.team import Team
from anyshard.state import registry
from anyshard.state.categories import is_long, items_of, skeleton


class ForeignSource(FileSource):
    """Another tool's checkpoint, with the entries that ours of the same state would have.

    A reader makes an empty one, and adds lazy tensors and plain values under our names. For files
    that hold state dicts, `source_of` does that.

    Attributes:
        refit: Set if the files leave something open that the live state can settle. It makes the
            source again, given the distinct outlines of all ranks' states.
        assets: Reads the files that describe the weights, if those are not at the folder's top.
        flat: Set for DCP's folders: each item by its FQN, for `as_stored`.
    """

    refit: Callable[[Sequence[StateOutline]], "ForeignSource"] | None = None
    assets: Callable[[], dict[str, bytes]] | None = None
    flat: Mapping[Any, Any] | None = None

    def __init__(self, format: str, folder: Folder, file: str | None = None) -> None:
        super().__init__(folder.where(file), Fetcher(folder.store))
        self.format, self._folder = format, folder
        self.entries: dict[str, Entry] = {}
        self._tensors: dict[str, LazyTensor] = {}
        self._values: dict[str, Any] = {}

    def provided_assets(self) -> dict[str, bytes] | None:
        return None if self.assets is None else self.assets()

    def require_stored(self, name: str) -> None:
        """Each reader has checked its shards against their files, and noted any `doubt`."""
        if (tensor := self._tensors.get(name)) is None or not self.entries[name].is_large:
            return
        check_cover([shard.box for shard in tensor.shards], tensor.shape, name, self.path)
        if tensor.doubt:
            raise damaged(f"{name} in {self.path}", tensor.doubt)

    def is_gone(self) -> bool:
        return self._folder.has_changed()

    def fit(self, team: Team, outline: Callable[[], StateOutline]) -> "ForeignSource":
        return self if self.refit is None else self.refit(gather_outlines(team, outline()))

    def as_stored(self) -> "ForeignSource":
        if self.flat is None:
            return self
        source = ForeignSource(self.format, self._folder)
        source.step, source.world_size = self.step, self.world_size
        with expecting(self.format, self.path):
            for fqn, item in self.flat.items():
                source.add(escape(fqn), item, "torch")
        return source

    def add_entry(self, name: str, entry: Entry) -> None:
        """By itself, only for a tie, which has nothing stored."""
        if self.entries.setdefault(name, entry) is not entry:
            raise damaged(self.path, f"two things in it would both be named {name}")

    def add(self, name: str, value: Any, origin: str, role: Role = "state") -> None:
        """Tensors and plain values, nested in any way."""
        if _is_array(value):
            value, origin = LazyTensor.of_array(value), "numpy"
        if isinstance(value, LazyTensor):
            ranks = sorted(value.copies) if isinstance(value, PerRankTensor) else None
            self.add_entry(name, Entry(value.dtype, value.shape, role, origin, ranks=ranks))
            self._tensors[name] = value
        elif _has_entries(value) and not isinstance(value, Refused):
            inline = _inline_keys(value)
            self.add_value(name, skeleton(value, inline))
            for key, segment, child in items_of(value):
                if key not in inline:
                    self.add(f"{name}/{segment}", child, origin)
        else:
            self.add_value(name, value)

    def add_value(self, name: str, value: Any) -> None:
        """One entry, whatever is nested in it. It is encoded when it is asked for."""
        ranks = (value.ranks or range(self.world_size)) if isinstance(value, PerRank) else None
        self.add_entry(name, Entry(VALUE, (), ranks=ranks))
        self._values[name] = value

    def locate(self, team: Team, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        tasks = [self._tasks(query) for query in queries]
        with expecting(self.format, self.path):
            found = iter(self._folder.each(lambda task: task(), [t for own in tasks for t in own]))
        return [[shard for _ in own for shard in next(found)] for own in tasks]

    def _tasks(self, query: ShardQuery) -> list[Callable[[], list[StoredShard]]]:
        """Each finds some of the query's stored shards, and may read a header for that."""
        if query.name in self._values:
            return [partial(self._encoded, query.name, query.rank)]
        tensor = self._tensors[query.name]
        if isinstance(tensor, PerRankTensor) and query.rank is not None:
            tensor = tensor.copies[query.rank]
            if not tensor.shards:  # a copy's dtype and shape are learnt from its shard
                empty = np.empty(tensor.shape, DTYPES[tensor.dtype].raw)
                return [lambda: [StoredShard.of_array(empty, tensor.dtype)]]
        index = BoxIndex([shard.box for shard in tensor.shards])
        check_cover(index.boxes, tensor.shape, query.name, self.path)
        boxes = [Box.whole(tensor.shape)] if query.boxes is None else query.boxes
        wanted = {i for box in boxes for i, _ in index.meeting(box)}
        return [tensor.shards[i].stored for i in sorted(wanted)]

    def _encoded(self, name: str, rank: int | None) -> list[StoredShard]:
        value = self._values[name]
        if isinstance(value, PerRank):
            value = value.read(rank or 0)
        return [StoredShard.of_value(values.encode(value, name, partial(self._pack, name)))]

    def _pack(self, name: str, value: Any) -> values.Packed | None:
        if isinstance(value, Size):
            return values.Packed("torch", "size", list(value))
        if isinstance(value, Refused):
            raise type(value.error)(f"{printable(name)} cannot be loaded: {value.error}")
        if isinstance(value, LazyTensor):  # within settings, such as a learning rate
            content = [value.dtype, list(value.shape), small_tensor(self._folder, value)]
            return values.Packed("torch", "tensor", content)
        return registry.pack(value) if type(value) is io.BytesIO else None


def source_of(
    folder: Folder, state: ForeignState, file: str | None = None, live: Sequence[StateOutline] = ()
) -> ForeignSource:
    """The source for what a reader found in a folder, or in one file of it."""
    source = ForeignSource(state.format, folder, file)
    source.refit = partial(source_of, folder, state, file)
    add_state(source, state, live)
    return source


def add_state(
    source: ForeignSource, state: ForeignState, live: Sequence[StateOutline] = ()
) -> None:
    """Fill an empty source."""
    source.step, source.world_size, source.layout = state.step, state.world_size, state.layout
    source.assets, source.flat = state.assets, state.flat
    if isinstance(state, PretrainedFolder) and state.is_saved_form:
        source.model_files = COPIED
    with expecting(source.format, source.path):
        _add_parts(source, Fit(state, live, source.path))


def _add_parts(source: ForeignSource, fit: Fit) -> None:
    """Modules come first, since optimizers need their names, and schedulers need the groups'."""
    parts, origin = list(fit.parts()), fit.contents.origin
    models = {name: weights_of(name, value, fit) for name, kind, value in parts if kind == "module"}
    source.weights = fit.main if fit.main in models else next(iter(models), None)
    for weights in models.values():
        _add_weights(source, weights, origin)
    found = (module_metadata(value, models[name]) for name, _, value in parts if name in models)
    source.modules = {name: text for texts in found for name, text in texts.items()} or None
    parts = [(n, "optimizer" if _is_wanted_as_optimizer(n, v, fit) else k, v) for n, k, v in parts]
    optimizers = []
    for name, kind, value in parts:
        if kind != "optimizer":
            continue
        named = with_names(name, value, list(models.values()), fit)
        if named is None:
            source.positional = [*source.positional, name]
            source.add(name, value, origin)
        else:
            _add_optimizers(source, name, named, origin)
            optimizers += named
    for name, kind, value in parts:
        if kind == "scheduler" and (record := schedule_record(name, value, optimizers)):
            source.add_value(record_name(name, SCHEDULE, record.params), record.to_value())
        elif kind == "branch":
            source.add_value(name, skeleton(value))
        elif kind == "rng":
            for key, generator in value.items():
                source.add_value(join(name, key), generator)
        elif kind not in ("module", "optimizer"):
            source.add(name, value, origin)


def _add_weights(source: ForeignSource, weights: NamedWeights, origin: str) -> None:
    for name, value in weights.tensors.items():
        role: Role = "buffer" if name in weights.buffers else "parameter"
        if first := weights.ties.get(name):
            source.add_entry(name, Entry(value.dtype, value.shape, role, origin, alias=first))
        else:
            source.add(name, value, origin, role)
    for name, master in weights.masters.items():
        source.add(master_name(name), master, origin, "parameter")


def _is_wanted_as_optimizer(name: str, value: object, fit: Fit) -> bool:
    """The live optimizer's own loader may take a state dict of any structure."""
    is_container = isinstance(value, dict | list | tuple) and bool(value)
    return is_container and fit.live is not None and fit.live_name(name) in fit.live.groups


def _add_optimizers(
    source: ForeignSource, owner: str, optimizers: list[NamedOptimizer], origin: str
) -> None:
    empty_names = (empty_group_name(owner, number) for number in count())
    for groups, rest, metadata in optimizers:
        for position, (algorithm, settings, states, _) in enumerate(groups):
            record = GroupRecord.of(
                list(states),
                settings,
                algorithm=algorithm,
                position=position,
                saved_from="imported",
            )
            name = record_name(owner, GROUP, states) if states else next(empty_names)
            source.add_value(name, record.to_value())
            for parameter, fields in states.items():
                for field, value in fields.items():
                    source.add(join(f"{owner}/{parameter}", field), value, origin)
                if metadata.get(parameter):
                    source.add_value(f"{owner}/{parameter}/{METADATA}", metadata[parameter])
        if rest:
            name = record_name(owner, EXTRA, [name for group in groups for name in group.states])
            source.add(name, rest, origin)
            if metadata.get(None):
                source.add_value(f"{name}/{METADATA}", metadata[None])


def small_tensor(folder: Folder, tensor: LazyTensor) -> bytes:
    """The bytes of a tensor that serves as a plain value."""
    shard = next(iter(tensor.stored()), None)
    if shard is None:
        return b""
    if shard.decode is not None or shard.box.shape != tensor.shape:
        raise CheckpointError(f"{printable(folder.where())} has a setting that lies in pieces")
    if shard.data is not None:
        return shard.data.tobytes()
    size = shard.box.size * DTYPES[shard.dtype].size
    check_size(size, folder.where())
    return read_at(folder.store, shard.path, shard.offset, size)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in BY_NUMPY


def _inline_keys(container: Any) -> set[Hashable]:
    """As in a save, the plain children of a long container get no entries of their own.

    A dict gets one, since it may be the state dict of an object, which is looked up by name.
    """
    if not is_long(container):
        return set()
    children = items_of(container)
    return {k for k, _, v in children if not (isinstance(v, dict | PerRank) or _has_entries(v))}


def _has_entries(value: Any) -> bool:
    """Whether it is, or holds, something that needs an entry of its own."""
    if isinstance(value, dict) or type(value) in (list, tuple, deque):
        children = value.values() if isinstance(value, dict) else value
        return any(isinstance(child, PerRank) or _has_entries(child) for child in children)
    return isinstance(value, LazyTensor | Refused) or _is_array(value)
