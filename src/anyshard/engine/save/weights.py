"""The tensors of the model files, and which boxes of which entries each is made of.

Most are one whole entry under another name. A library may also want an entry stored as several
tensors, as with stacked experts, or transposed, or joined with others. Such an entry is *mapped*.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from anyshard.engine.save.census import ShardingGroup
from anyshard.engine.shards import EntrySpec, MappedBox
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box, Shape, tiles
from anyshard.layout.strided import StridedBox


class PlannedTensor(NamedTuple):
    """An entry and its sharding."""

    spec: EntrySpec
    group: ShardingGroup
    per_rank: bool  # ranks differ, so a model file takes the lowest one's copy

    @property
    def nbytes(self) -> int:
        return prod(self.group.shape) * DTYPES[self.spec.dtype].size

    def sender(self, position: int, writer: int) -> int:
        """The rank that provides `group.boxes[position]` to the writer of the model file.

        That is the writer if it can be, or else a rank of the writer's replica: under HSDP those
        are near it, and each replica serves its own writers.
        """
        group = self.group
        if self.per_rank:
            return group.holders[position][0]
        if position in group.held_by(writer):
            return writer
        return int(group.writers[position, group.column_of(writer)])

    def senders(self, positions: Array, writer: int) -> Array:
        """The `sender` of each of these boxes."""
        group = self.group
        if self.per_rank or group.writers.shape[1] == 1:
            firsts: Array = group.writers[positions, 0]
            return firsts
        ranks: Array = group.writers[positions, group.column_of(writer)]
        for held in group.held_by(writer):
            ranks[positions == held] = writer
        return ranks


class ModelTensor(NamedTuple):
    """A tensor in a model file.

    Attributes:
        parts: The entries that it is made of, each with the box of it that lies here. The box is
            None if the tensor is just that entry.
        padded: Whether the parts leave gaps, which are filled with zeros.
    """

    key: str
    dtype: str
    shape: Shape
    nbytes: int
    frozen: bool
    parts: Sequence[tuple[PlannedTensor, StridedBox | None]]
    padded: bool = False

    def boxes_in(self, portion: Box) -> Iterator[tuple[PlannedTensor, StridedBox]]:
        """What fills a contiguous portion of this tensor, with positions from its start."""
        for entry, place in self.parts:
            if place is None:
                yield entry, StridedBox.contiguous(portion)
            else:
                for inside in place.between(*portion.extent(self.shape)):
                    yield entry, inside


def model_tensors(entries: Iterable[PlannedTensor]) -> list[ModelTensor]:
    """What the model files get of these entries, largest first.

    An entry is left out, and so goes to the state files, if one of its tensors cannot be made:

    - the save lacks another part, as when `only` selects the queries of a fused attention matrix;
    - the parts differ in dtype, or two tensors would have one key;
    - the entry's mapping was made for another shape.
    """
    weights = [entry for entry in entries if entry.spec.key is not None and _fits(entry)]
    while True:
        tensors, unfit = _group_by_key(weights)
        if len({tensor.key for tensor in tensors}) < len(tensors):
            uses = Counter(tensor.key for tensor in tensors)
            unfit += [tensor for tensor in tensors if uses[tensor.key] > 1]
        if not unfit:
            return sorted(tensors, key=lambda tensor: -tensor.nbytes)
        left_out = {entry.spec.name for tensor in unfit for entry, _ in tensor.parts}
        weights = [entry for entry in weights if entry.spec.name not in left_out]


def _fits(entry: PlannedTensor) -> bool:
    mapped = entry.spec.mapped
    return not mapped or tiles([box.place.box for box in mapped], entry.group.shape)


def _group_by_key(weights: list[PlannedTensor]) -> tuple[list[ModelTensor], list[ModelTensor]]:
    """The tensors that the weights make, and those of them that are incomplete."""
    tensors, unfit = [], []
    mapped: dict[tuple[str, Shape], list[tuple[PlannedTensor, MappedBox]]] = defaultdict(list)
    for entry in weights:
        spec = entry.spec
        if not spec.mapped:
            key, shape, parts = spec.key or "", entry.group.shape, ((entry, None),)
            tensors.append(ModelTensor(key, spec.dtype, shape, entry.nbytes, spec.frozen, parts))
        for box in spec.mapped:
            mapped[box.key, box.shape].append((entry, box))
    for (key, shape), boxes in mapped.items():
        dtype, zeros = boxes[0][0].spec.dtype, boxes[0][1].zeros
        tensor = ModelTensor(
            key,
            dtype,
            shape,
            nbytes=prod(shape) * DTYPES[dtype].size,
            frozen=all(entry.spec.frozen for entry, _ in boxes),
            parts=[(entry, box.place) for entry, box in boxes],
            padded=zeros > 0,
        )
        tensors.append(tensor)
        filled = sum(box.place.box.size for entry, box in boxes if entry.spec.dtype == dtype)
        if filled + zeros != prod(shape):
            unfit.append(tensor)
    return tensors, unfit


def pack(tensors: list[ModelTensor], limit: int) -> list[list[ModelTensor]]:
    """One writer's tensors, given largest first, in files of even size below the limit."""
    count = max(1, -(-sum(tensor.nbytes for tensor in tensors) // limit))
    files: list[list[ModelTensor]] = [[] for _ in range(count)]
    sizes = [0] * count
    for tensor in tensors:
        at = sizes.index(min(sizes))
        if files[at] and sizes[at] + tensor.nbytes > limit:
            at = len(files)
            files.append([])
            sizes.append(0)
        files[at].append(tensor)
        sizes[at] += tensor.nbytes
    return [file for file in files if file]
