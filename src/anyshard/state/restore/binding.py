"""What a load has decided to read and where to, before any of it is done."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anyshard.engine.device import HOST, Device
from anyshard.engine.read.plan import ReadRequest, targets_of
from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, printable
from anyshard.format import values
from anyshard.format.dtypes import VALUE, convertible, widens
from anyshard.state import registry
from anyshard.state.restore.saved import Saved
from anyshard.state.restore.ties import Tie
from anyshard.state.tree import front_end_of, items_of, sort_of
from anyshard.storage.pages import address

Thunk = Callable[[], Any]  # gives a value once the tensors have been read


class Binding:
    def __init__(self, saved: Saved, cast: bool) -> None:
        self.saved, self.cast = saved, cast
        self.wants: list[ReadRequest] = []
        self.padded: list[LocalShard] = []
        self.missing: list[str] = []
        self.problems: list[str] = []
        self.warnings: dict[str, list[str]] = {}  # a sentence, and the names it is true of
        self.touched: set[str] = set()  # live memory that is written to, by what it belongs to
        self.devices: set[Device] = set()
        self.ties: list[Tie] = []
        self._claimed: dict[int, tuple[LocalShard, ReadRequest]] = {}

    def warn(self, sentence: str, name: str) -> None:
        self.warnings.setdefault(sentence, []).append(name)

    def fill(self, name: str, local: LocalShard, rank: int | None, lossless: bool = False) -> None:
        """Read an entry into live memory. `lossless` says that a wider copy keeps what is lost."""
        dtype, shape = self.saved.form(name, rank)
        stored, shown = self.saved.use(name), printable(name)
        if dtype == VALUE:
            self.problems.append(f"{shown} is a tensor here and a plain value in the checkpoint")
        elif shape != local.layout.shape:
            self.problems.append(
                f"{shown} has shape {local.layout.shape} here and {shape} in the checkpoint (to "
                "leave it out, `rename` it to None and pass strict=False)"
            )
        elif not convertible(dtype, local.dtype):
            self.problems.append(f"{shown} was saved as {dtype}, which cannot become {local.dtype}")
        elif not (self.cast or lossless or widens(dtype, local.dtype)):
            self.problems.append(
                f"{shown} would lose precision from {dtype} to {local.dtype} (cast=True allows it)"
            )
        elif local.device is HOST and not local.data.flags.writeable:
            self.problems.append(f"{shown} is read-only")
        elif local.layout.parts:
            want = ReadRequest(stored, targets_of(local), rank)
            other, first = self._claimed.setdefault(_address(local), (local, want))
            if first is not want and _form(other) == _form(local):  # one memory, two names
                self.ties.append((local, [first, want]))
                return
            self.wants.append(want)
            self.devices.add(local.device)
            if local.layout.padded:
                self.padded.append(local)
        elif local.layout.padded:
            self.devices.add(local.device)
            self.padded.append(local)

    def rebuild(self, name: str, live: Any = None, as_rank: int | None = None) -> Thunk:
        """The saved value, in whatever form it had. Tensors in `live` say where they belong."""
        rank = self.saved.copy(name, as_rank)
        dtype, shape = self.saved.form(name, rank)
        if dtype != VALUE:
            return self._tensor(name, live, rank, dtype, shape)
        data, parts = self.saved.raw_value(name, rank), {}
        known = {s: child for _, s, child in items_of(live)} if sort_of(live) == "branch" else {}

        def plan(ref: values.Ref) -> None:
            child = f"{name}/{ref.segment}"
            if child not in self.saved:
                raise StateMismatchError(
                    f"{printable(child)} cannot be rebuilt from the checkpoint alone. Put the "
                    "module, optimizer or other object that was saved there in the state"
                )
            parts[ref] = self.rebuild(child, known.get(ref.segment), as_rank)

        values.decode(data, name, plan)
        return lambda: values.decode(data, name, lambda ref: parts[ref](), registry.unpack)

    def _tensor(self, name: str, live: Any, rank: int | None, dtype: str, shape: Any) -> Thunk:
        sort, origin = sort_of(live), self.saved.entry(name).origin or "numpy"
        if sort == "piece":
            self.fill(name, live._local(name), rank)
            return lambda: live
        if sort == "tensor":
            front_end = front_end_of(live)
            local = front_end.local(live, name)
            writable = local.device is not HOST or local.data.flags.writeable
            fits = (local.dtype, local.layout.shape) == (dtype, shape) and writable
            # In place, so that a large average needs no second copy; unless the memory is shared.
            if fits and _address(local) not in self._claimed:
                self.fill(name, local, rank)
                return lambda: written(live)
        else:
            front_end, live = registry.framework(origin.partition(":")[0]), None
        tensor = front_end.empty(dtype, shape, origin, live)
        self.fill(name, front_end.local(tensor, name), rank)
        return lambda: tensor


def _form(local: LocalShard) -> object:
    data = local.data
    return local.dtype, local.layout, data.stride() if hasattr(data, "stride") else data.strides


def _address(local: LocalShard) -> int:
    data = local.data
    return address(data) if isinstance(data, np.ndarray) else int(data.data_ptr())


def written(tensor: Any) -> Any:
    front_end_of(tensor).written(tensor)
    return tensor
