"""Other tools' checkpoints as a source for the engine."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.source import (
    Entry,
    ShardQuery,
    Source,
    StateOutline,
    StoredShard,
    check_cover,
)
from anyshard.errors import CheckpointError, printable
from anyshard.format import values
from anyshard.format.dtypes import BY_NUMPY, DTYPES, VALUE
from anyshard.format.manifest import Role
from anyshard.format.names import GROUP, MASTER, SCHEDULE, escape, join
from anyshard.format.schema import check_size, damaged
from anyshard.interop.contents import ForeignState, PerRank, Refused, is_container
from anyshard.interop.files import Folder, expecting, opened
from anyshard.interop.pickles.torchfile import Size
from anyshard.interop.tensors import LazyTensor, Slab
from anyshard.interop.translate.fitting import Fit, destinations
from anyshard.interop.translate.optimizers import schedule_record, with_names
from anyshard.interop.translate.weights import Weights, weights_of
from anyshard.layout import Box, BoxIndex
from anyshard.state.flatten import record_name
from anyshard.storage import read_range


class ForeignSource(Source):
    """Has the entries that a checkpoint of ours would have for the same state."""

    def __init__(
        self, folder: Folder, path: str, contents: ForeignState, live: Sequence[StateOutline] = ()
    ) -> None:
        self.path, self.files, self.format = (
            path,
            Fetcher(folder.team, folder.store),
            contents.format,
        )
        self.step, self.world_size = contents.step, contents.world_size
        self.layout = contents.layout
        self.entries: dict[str, Entry] = {}
        self.positional: list[str] = []  # optimizers left as plain values, for lack of names
        self._folder, self._contents = folder, contents
        self._slabs: dict[str, Sequence[Slab]] = {}
        self._values: dict[str, Any] = {}
        with expecting(self.format, path):
            self._arrange(Fit(contents, live))

    @property
    def assets(self) -> dict[str, bytes] | None:
        """What describes the weights, if it does not lie in the checkpoint's own folder."""
        return None if self._contents.assets is None else self._contents.assets()

    def fit(self, destination: Callable[[], StateOutline]) -> Source:
        """Collective."""
        live = destinations(self.files.team, destination())
        return ForeignSource(self._folder, self.path, self._contents, live)

    def _arrange(self, fit: Fit) -> None:
        parts = dict(fit.parts())
        models = {
            name: weights_of(name, value, fit)
            for name, (sort, value) in parts.items()
            if sort == "module"
        }
        self.weights = fit.main if fit.main in models else next(iter(models), None)
        for weights in models.values():
            self._add_weights(weights)
        groups = []
        for name, (sort, value) in parts.items():
            if sort == "optimizer":
                groups += self._add_optimizer(name, value, list(models.values()), fit)
        for name, (sort, value) in parts.items():
            record = schedule_record(name, value, groups) if sort == "scheduler" else None
            if record is not None:
                names = sorted(name for group in record["groups"] for name in group)
                self._add_value(record_name(name, SCHEDULE, names), record)
            elif sort == "branch":
                self._add_value(name, _skeleton(value))
            elif sort == "rng":
                for key, state in value.items():
                    self._add_value(join(name, key), state)
            elif sort not in ("module", "optimizer"):
                self._add(name, value)

    def _add_weights(self, weights: Weights) -> None:
        for name, value in weights.tensors.items():
            role: Role = "buffer" if name in weights.buffers else "parameter"
            if name in weights.ties:
                origin, first = self._contents.origin, weights.ties[name]
                self._enter(name, Entry(value.dtype, value.shape, role, origin, first))
            else:
                self._add(name, value, role)
        for name, master in weights.masters.items():
            self._add(f"{MASTER}/{name}", master, "parameter")

    def _add_optimizer(
        self, prefix: str, saved: dict[str, Any], models: list[Weights], fit: Fit
    ) -> list[list[list[str]]]:
        """Returns its groups, with all names of tied parameters, unless it has no names."""
        groups = with_names(prefix, saved, models, fit, self.path)
        if groups is None:
            self.positional.append(prefix)
            self._add(prefix, saved)
            return []
        empty = (f"{prefix}/{GROUP}/empty-{i:04d}" for i in range(len(groups)))
        for position, group in enumerate(groups):
            names = sorted(group.states)
            place = {name: i for i, name in enumerate(names)}
            record: dict[str, Any] = {"algorithm": group.algorithm} if group.algorithm else {}
            record |= {"params": names, "settings": group.settings, "position": position}
            record["order"] = [place[name] for name in group.states]
            self._add_value(record_name(prefix, GROUP, names) if names else next(empty), record)
            for name, state in group.states.items():
                for field, value in state.items():
                    self._add(join(f"{prefix}/{name}", field), value)
        ties = {name: first for weights in models for name, first in weights.ties.items()}
        tied = [[name for name, first in ties.items() if first in g.states] for g in groups]
        return [[sorted([*g.states, *more]) for g, more in zip(groups, tied, strict=True)]]

    def _enter(self, name: str, entry: Entry) -> None:
        if self.entries.setdefault(name, entry) is not entry:
            raise damaged(self.path, f"two things in it would both be named {name}")

    def _add(self, name: str, value: Any, role: Role = "state") -> None:
        """Tensors and plain values, nested in any way."""
        origin = self._contents.origin
        if _is_array(value):
            value, origin = LazyTensor.of_array(value, BY_NUMPY[value.dtype].name), "numpy"
        if isinstance(value, LazyTensor):
            self._enter(name, Entry(value.dtype, value.shape, role, origin))
            self._slabs[name] = value.slabs
        elif is_container(value) and _has_entries(value):
            self._add_value(name, _skeleton(value))
            for segment, child in _children(value).values():
                self._add(f"{name}/{segment}", child)
        else:
            self._add_value(name, value)

    def _add_value(self, name: str, value: Any) -> None:
        ranks = range(self.world_size) if isinstance(value, PerRank) else None
        self._enter(name, Entry(VALUE, (), ranks=ranks))
        self._values[name] = value

    def locate(self, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        jobs = [self._jobs(query) for query in queries]
        with expecting(self.format, self.path):
            found = iter(self._folder.each(lambda job: job(), [j for some in jobs for j in some]))
        return [[piece for _ in some for piece in next(found)] for some in jobs]

    def _jobs(self, query: ShardQuery) -> list[Callable[[], list[StoredShard]]]:
        if query.name in self._values:
            return [partial(self._encoded, query.name, query.rank)]
        slabs = self._slabs[query.name]
        index = BoxIndex([slab.box for slab in slabs])
        check_cover(index.boxes, self.entries[query.name].shape, query.name, self.path)
        if query.boxes is not None:
            slabs = [
                slabs[i] for i in sorted({i for b in query.boxes for i, _ in index.meeting(b)})
            ]
        return [slab.pieces for slab in slabs]

    def _encoded(self, name: str, rank: int | None) -> list[StoredShard]:
        value = self._values[name]
        if isinstance(value, Refused):
            raise type(value.error)(*value.error.args)
        if isinstance(value, PerRank):
            value = value.read(rank or 0)
        data = np.frombuffer(values.encode(value, name, self._pack), np.uint8)
        return [StoredShard(Box.whole(data.shape), VALUE, "", 0, data=data)]

    def _pack(self, value: Any) -> values.Packed | None:
        if isinstance(value, Size):
            return values.Packed("torch", "size", list(value))
        if isinstance(value, Refused):
            raise type(value.error)(*value.error.args)
        if isinstance(value, LazyTensor):  # within settings, such as a learning rate
            content = [value.dtype, list(value.shape), small_tensor(self._folder, value)]
            return values.Packed("torch", "tensor", content)
        return None


def small_tensor(folder: Folder, tensor: LazyTensor) -> bytes:
    """The bytes of a tensor that serves as a plain value."""
    pieces = [piece for slab in tensor.slabs for piece in slab.pieces()]
    if not pieces:
        return b""
    piece = pieces[0]
    if piece.decode is not None or piece.box.shape != tensor.shape:
        raise CheckpointError(f"{printable(folder.where())} has a setting that lies in pieces")
    size = piece.box.size * DTYPES[piece.dtype].size
    check_size(size, folder.where())
    with opened(folder.store, piece.path) as reader:
        return read_range(reader, piece.offset, size)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in BY_NUMPY


def _has_entries(value: Any) -> bool:
    if is_container(value):
        return any(map(_has_entries, value.values() if isinstance(value, dict) else value))
    return isinstance(value, LazyTensor | Refused) or _is_array(value)


def _children(container: Any) -> dict[Any, tuple[str, Any]]:
    if isinstance(container, dict):
        return {key: (escape(key), value) for key, value in container.items()}
    return {i: (str(i), value) for i, value in enumerate(container)}


def _skeleton(container: Any) -> Any:
    refs = {key: values.Ref(segment) for key, (segment, _) in _children(container).items()}
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, refs)
    if isinstance(container, deque):
        return deque(refs.values(), container.maxlen)
    return type(container)(refs if isinstance(container, dict) else refs.values())
