"""State values that say what to save, where no framework has an object for it."""

from collections.abc import Sequence
from typing import Any

from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, printable
from anyshard.layout import Box, Layout
from anyshard.state.registry import classify


class RNG:
    """Stands for Python's, NumPy's and the framework's global random generators."""

    def __repr__(self) -> str:
        return "RNG()"


class Piece:
    """A bare tensor that is a part of a larger one, of the given `shape`.

    Give `offset` if it is a box, or `start` if it is a flat row-major run. Whatever a run has past
    the end of the larger tensor is padding.
    """

    def __init__(
        self,
        tensor: Any,
        *,
        shape: Sequence[int],
        offset: Sequence[int] | None = None,
        start: int | None = None,
    ) -> None:
        if classify(type(tensor))[1] != "tensor":
            raise TypeError(f"a Piece takes a tensor or an array, not {type(tensor).__name__}")
        self.tensor, self._flat = tensor, start is not None
        whole, local = tuple(map(int, shape)), tuple(tensor.shape)
        if min(whole, default=0) < 0:
            raise ValueError(f"a Piece's `shape` cannot be {whole}")
        if offset is not None and start is None:
            box = Box(tuple(map(int, offset)), local)
            fits = len(box.offset) == len(local) == len(whole)
            if not fits or (box.size and box.intersect(Box.whole(whole)) != box):
                raise ValueError(f"a piece of {local} at {box.offset} does not lie within {whole}")
            self._layout = Layout.box(whole, box)
        elif start is not None and offset is None:
            if len(local) != 1 or start < 0:
                raise ValueError(f"`start` must be 0 or more and the tensor flat, not {local}")
            self._layout = Layout.flat(whole, int(start), local[0])
        else:
            raise ValueError("give a Piece either `offset` or `start`")

    def _local(self, name: str) -> LocalShard:
        front_end, _ = classify(type(self.tensor))
        assert front_end is not None
        local = front_end.local(self.tensor, name)
        if local.layout.is_whole and local.layout.shape == self._layout.local_shape:
            return local._replace(layout=self._layout)
        if local.layout.shape != self._layout.local_shape or self._flat:
            raise StateMismatchError(
                f"the tensor in {printable(name)} was resized, or is a flat run that is sharded "
                "again. Make the Piece from the tensor as this rank now holds it"
            )
        return local._replace(layout=self._layout.then(local.layout))
