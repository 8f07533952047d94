"""A checkpoint as DCP's own `load` asks for it: tensors and values by their dotted names, the FQNs.

Nothing here is collective. Each rank opens the checkpoint and reads by itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.read.plan import ReadRequest, array_target, plan_load, targets_of
from anyshard.engine.read.removal import noticing_removal, require_unchanged
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, StateMismatchError, log, printable, some
from anyshard.format.dtypes import DTYPES, Array, as_bytes
from anyshard.format.values import Ref
from anyshard.interop.translate.quantized import warn_of_codes
from anyshard.layout import Box
from anyshard.ranks.team import Team
from anyshard.run.fqn_leaves import FqnLeaves as FqnLeaves
from anyshard.run.fqn_leaves import TensorLeaf as TensorLeaf
from anyshard.run.fqn_leaves import ValueLeaf as ValueLeaf
from anyshard.run.newest import read_newest
from anyshard.state import registry
from anyshard.state.restore.classes import LiveClasses
from anyshard.state.restore.decoding import Decoder, Mismatches, Thunk
from anyshard.storage import Location, open_store

WINDOW_BYTES = 32 << 20


class Window(NamedTuple):
    """Verified bytes for a part of a requested box. `box` counts from that box's corner."""

    request: int
    box: Box
    data: Array


class FqnReader:
    """An opened checkpoint. For a run's root, that is the newest one."""

    def __init__(self, path: Location) -> None:
        self._team = Team()
        self.source: Source = read_newest(
            open_store(path).location, lambda found: found.as_stored()
        )
        self._leaves: dict[int | None, FqnLeaves] = {}
        entries = self.source.entries.values()
        self._has_copies = any(entry.ranks for entry in entries)
        if any(entry.origin.startswith("paddle") for entry in entries):
            raise CheckpointError(
                f"Paddle saved {printable(self.source.path)}, whose matrices lie otherwise than "
                "PyTorch's. Load it with anyshard.load, or use: anyshard convert --to dcp"
            )
        warn_of_codes(self.source)

    @property
    def identity(self) -> str:
        """Equal on two ranks only if they have opened the same save."""
        manifest = self.source.manifest
        return f"step {self.source.step}" + (f" (save {manifest.token})" if manifest else "")

    def leaves(self, rank: int | None = None) -> FqnLeaves:
        """With that rank's copies of what differed between ranks, or else the lowest rank's."""
        rank = rank if self._has_copies and rank else None
        if rank not in self._leaves:
            with self._reading():
                self._leaves[rank] = FqnLeaves(self._team, self.source, rank)
        return self._leaves[rank]

    def warn_of_copies(self, fqns: Sequence[str]) -> None:
        log.warning(
            "the number of ranks changed, so as in DCP, every rank gets one rank's value of what "
            "differed between the ranks that saved: %s",
            some(fqns),
        )

    def read_boxes(
        self, requests: Iterable[tuple[TensorLeaf, Sequence[int], Sequence[int]]]
    ) -> Iterator[Window]:
        """Reads boxes, given by offset and shape, in order and with few windows in memory."""
        batch: list[tuple[Window, ReadRequest]] = []
        size = 0
        for number, (leaf, offset, shape) in enumerate(requests):
            wanted = Box(tuple(offset), tuple(shape))
            for box in wanted.chunks(WINDOW_BYTES // DTYPES[leaf.dtype].size):
                array, target = array_target(box, leaf.dtype)
                if batch and size + array.nbytes > WINDOW_BYTES:
                    yield from self._fetch(batch)
                    batch, size = [], 0
                window = Window(number, box.within(wanted), as_bytes(array))
                batch.append((window, ReadRequest(leaf.name, [target], leaf.rank)))
                size += array.nbytes
        yield from self._fetch(batch)

    def _fetch(self, batch: Sequence[tuple[Window, ReadRequest]]) -> list[Window]:
        with self._reading():
            plan_load(self._team, self.source, [request for _, request in batch]).run(self._team)
            require_unchanged(self._team, self.source)
        return [window for window, _ in batch]

    def read_value(self, leaves: FqnLeaves, leaf: ValueLeaf) -> Any:
        """Build a value, with the tensors in it."""
        mismatches = _Mismatches()
        decoder = _LeafDecoder(mismatches, leaves, leaf.name, self._read_tensor)
        build = decoder.plan(leaf.parsed, None, leaf.name)
        if mismatches.problems:
            raise StateMismatchError(
                f"{printable(leaf.name)} holds a dataclass, an enum or the like. Only the live "
                "state can give its class, and DCP shows that to no reader. Load this key with "
                "anyshard.integrations.dcp.load"
            )
        return build()

    def _read_tensor(self, leaf: TensorLeaf) -> object:
        """One that is part of a value, such as a tuple."""
        front_end = registry.framework(leaf.origin.partition(":")[0] or "numpy")
        with self._reading():
            self.source.require_stored(leaf.name)
            tensor = front_end.empty(leaf.dtype, leaf.shape, leaf.origin, None)
            request = ReadRequest(
                leaf.name, targets_of(front_end.local(tensor, leaf.name)), leaf.rank
            )
            plan_load(self._team, self.source, [request]).run(self._team)
        return tensor

    @contextmanager
    def _reading(self) -> Iterator[None]:
        team, source = self._team, self.source
        with noticing_removal(team, source.path, source.is_gone), team.together("load"):
            yield


class _LeafDecoder(Decoder):
    """Builds a value of the entry `name`, with new tensors in place of those that it refers to."""

    def __init__(
        self,
        mismatches: Mismatches,
        leaves: FqnLeaves,
        name: str,
        read: Callable[[TensorLeaf], object],
    ) -> None:
        def child(ref: Ref, live: object) -> Thunk:
            entry = f"{name}/{ref.segment}"
            decoder = _LeafDecoder(mismatches, leaves, entry, read)
            return decoder.plan(leaves.content(entry), live, entry)

        super().__init__(mismatches, child)
        self._read = read

    def plan(self, saved: Any, live: object, name: str) -> Thunk:
        if isinstance(saved, TensorLeaf):
            return partial(self._read, saved)
        return super().plan(saved.parsed if isinstance(saved, ValueLeaf) else saved, live, name)


class _Mismatches:
    """What a `Decoder` notes. It knows no class, since DCP has put None in place of instances."""

    def __init__(self) -> None:
        self.classes = LiveClasses({})
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.problems: list[str] = []

    def warn(self, sentence: str, name: str) -> None:
        log.warning("%s: %s", sentence, printable(name))
