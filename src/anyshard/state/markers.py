"""State values that say what to save, where no framework has an object for it."""

from collections.abc import Sequence
from typing import Any

from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, printable
from anyshard.layout import Box, Layout
from anyshard.state.registry import classify


class RNG:
    """Stands in the state for Python's, NumPy's and the framework's global random generators.

    Each rank saves its own, and a load continues their streams. On another number of ranks,
    generators that differed between the ranks get new seeds, and the load warns of it.

    Example:
        >>> state = {"rng": anyshard.RNG()}
        >>> path = anyshard.save("generators", state)
        >>> first = torch.rand(3)
        >>> report = anyshard.load(path, state)
        >>> torch.equal(torch.rand(3), first)
        True
    """

    def __repr__(self) -> str:
        return "RNG()"


class Unlisted(dict[str, Any]):
    """A dict whose items are saved as a module's are: an entry each, and none for the dict.

    That suits one with other keys on each rank, of which each would else store its own list.
    """


class Piece:
    """A tensor outside any module that is this rank's shard of a larger tensor.

    Put it in the state. A save stores the larger tensor, which the ranks' pieces must cover with no
    gap or partial overlap, and a load fills `tensor` in place, however the saved one was cut. For
    a module's own tensors, use `declare`.

    Args:
        tensor: A tensor or a NumPy array.
        shape: The shape of the larger tensor.
        offset: Where `tensor` begins along each dimension, if it is a box of the larger one.
        start: The index of its first element, if it is a flat row-major run of the larger one.
            Whatever lies past the end is padding. Give either `offset` or `start`.

    Example:
        >>> table = torch.arange(12).reshape(4, 3)
        >>> whole = anyshard.Piece(table, shape=(4, 3), offset=(0, 0))
        >>> path = anyshard.save("table", {"table": whole})
        >>> run = torch.empty(5, dtype=torch.int64)
        >>> report = anyshard.load(path, {"table": anyshard.Piece(run, shape=(4, 3), start=2)})
        >>> run.tolist()
        [2, 3, 4, 5, 6]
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
        """The tensor's memory as a shard of the larger tensor. `name` is for errors."""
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
