"""What a load has decided to read, where to, and what to do afterwards."""

from collections.abc import Hashable, MutableMapping
from typing import Any

from anyshard.engine.read.gate import wait_for_earlier_loads
from anyshard.engine.read.plan import LoadPlan, ReadRequest, targets_of
from anyshard.engine.read.source import Expect, ShardQuery
from anyshard.engine.shards import HOST, Device, LocalShard
from anyshard.errors import StateMismatchError, printable
from anyshard.format import values
from anyshard.format.dtypes import VALUE, convertible, widens
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.state import registry
from anyshard.state.categories import address_of, category_of, front_end_of, memory_of, shard_of
from anyshard.state.restore.classes import LiveClasses
from anyshard.state.restore.decoding import Decoder, parse
from anyshard.state.restore.decoding import Thunk as Thunk
from anyshard.state.restore.ties import Tie
from anyshard.state.restore.view import CheckpointView


class RestorePlan:
    """This rank's part of a load: read requests into live memory, and the calls that follow them.

    Planning writes to no live tensor. What does not fit is noted and not raised, so that one
    error can list it for all ranks. Then `read` and `install` change the state.

    Attributes:
        missing: The names that the state has and the checkpoint lacks.
        unexpected: Names within saved values, such as fields, that the state lacks.
        removed: Keys within live plain values that the saved ones lack, and so remove.
        misshapen: The entries among `problems` that have another shape here.
        problems: Why the load must be refused.
        warnings: Sentences to log, each with the names that it is true of.
        touched: The names whose live memory `read` writes to.
        ties: Live tensors that several entries would fill, which must therefore be equal.
    """

    def __init__(
        self, saved: CheckpointView, cast: bool, classes: LiveClasses, expect: Expect | None = None
    ) -> None:
        """`expect` hears of each request as it is made, so that the source can read ahead."""
        self.saved, self._cast, self.classes, self._expect = saved, cast, classes, expect
        self.requests: list[ReadRequest] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.removed: list[str] = []
        self.misshapen: list[str] = []
        self.problems: list[str] = []
        self.warnings: dict[str, list[str]] = {}
        self.touched: set[str] = set()
        self.ties: list[Tie] = []
        # What `install` does, in this order.
        self.after_read: list[Thunk] = []  # tell modules and tensors; give optimizers their state
        self.load_objects: list[Thunk] = []
        self.new_values: dict[Hashable, Thunk] = {}  # by top-level key
        self.set_generators: list[Thunk] = []  # last, since loading anything may draw from them
        self._padded: list[LocalShard] = []
        self._devices: set[Device] = set()
        self._claimed: dict[int, tuple[LocalShard, ReadRequest]] = {}  # by address

    def read(self, team: Team, load_plan: LoadPlan) -> None:
        """Collective: overwrite the live tensors. `load_plan` has the blocks for `requests`."""
        wait_for_earlier_loads(team)
        for device in self._devices:
            device.begin()
        for local in self._padded:
            local.device.zero(local.data)
        try:
            load_plan.run(team, self._devices - {HOST})
        except BaseException:
            if not load_plan.gate.is_stuck:  # else the device would not answer
                for device in self._devices:
                    device.wait()
            raise

    def install(self, state: MutableMapping[Any, Any]) -> None:
        """Hand what was read to its owners. This runs the user's `load_state_dict` methods."""
        for action in (*self.after_read, *self.load_objects):
            action()
        for key, thunk in self.new_values.items():
            if (value := thunk()) is not state[key]:
                state[key] = value
        for action in self.set_generators:
            action()

    def warn(self, sentence: str, name: str) -> None:
        self.warnings.setdefault(sentence, []).append(name)

    def fill(self, name: str, local: LocalShard, rank: int | None, lossless: bool = False) -> None:
        """Plan to read an entry into `local`. `lossless`: a wider copy keeps what a cast loses."""
        dtype, shape = self.saved.form(name, rank)
        stored, shown = self.saved.use(name), printable(name)
        if dtype == VALUE:
            self.problems.append(f"{shown} is a tensor here and a plain value in the checkpoint")
        elif shape != local.layout.shape:
            self.misshapen.append(name)
            self.problems.append(
                f"{shown} has shape {local.layout.shape} here and {shape} in the checkpoint"
            )
        elif not convertible(dtype, local.dtype):
            self.problems.append(f"{shown} was saved as {dtype}, which cannot become {local.dtype}")
        elif not (self._cast or lossless or widens(dtype, local.dtype)):
            self.problems.append(
                f"{shown} would lose precision from {dtype} to {local.dtype} (cast=True allows it)"
            )
        elif local.device is HOST and not local.data.flags.writeable:
            self.problems.append(f"{shown} is read-only")
        elif local.layout.parts or local.layout.padded:
            if local.layout.parts:
                request = ReadRequest(stored, targets_of(local), rank)
                other, first = self._claimed.setdefault(address_of(local), (local, request))
                if first is not request and memory_of(other) == memory_of(local):  # two names
                    self.ties.append((local, [first, request]))
                    return
                self.requests.append(request)
                if self._expect is not None and not self.problems:
                    self._expect(ShardQuery(stored, [t.box for t in request.targets], rank))
            self._devices.add(local.device)
            if local.layout.padded:
                self._padded.append(local)

    def let_last_tie_win(self) -> None:
        """Fill each live tensor from the last entry that would, and compare none of them."""
        last = {id(requests[0]): requests[-1] for _, requests in self.ties}
        if last:
            self.requests = [last.get(id(request), request) for request in self.requests]
        self.ties = []

    def rebuild(self, name: str, live: object = None, as_rank: int | None = None) -> Thunk:
        """Plan to build the saved value, in whatever form it had.

        Its tensors go into those at the same place in `live` if they fit, or else into new ones.
        Its dataclasses and enums take their classes from `live`, or else from `classes`.
        """
        rank = self.saved.whose_copy(name, as_rank)
        dtype, shape = self.saved.form(name, rank)
        if dtype != VALUE:
            return self._tensor(name, live, rank, dtype, shape)
        return self.rebuild_parsed(parse(self.saved.encoded(name, rank), name), name, live, as_rank)

    def rebuild_parsed(
        self, parsed: object, name: str, live: object = None, as_rank: int | None = None
    ) -> Thunk:
        """The same for a value that is already read, with `parse`."""

        def child(ref: values.Ref, known: object) -> Thunk:
            entry = f"{name}/{ref.segment}"
            if entry not in self.saved:
                raise StateMismatchError(
                    f"{printable(entry)} cannot be rebuilt from the checkpoint alone. Put the "
                    "module, optimizer or other object that was saved there in the state"
                )
            return self.rebuild(entry, known, as_rank)

        return Decoder(self, child).plan(parsed, live, name)

    def build_key(self, name: str, parsed: object) -> object:
        """A key of the saved dict of that name. It refers to no tensor, so it can be built now."""
        return parsed if type(parsed) in (str, int) else self.rebuild_parsed(parsed, name)()

    def decode(self, encoded: bytes, name: str, live: object = None) -> Any:
        """A value that refers to no entry, such as a group's settings, built now.

        If it does not fit `live`, that is noted like any other problem.
        """
        count, thunk = len(self.problems), self.rebuild_parsed(parse(encoded, name), name, live)
        return thunk() if len(self.problems) == count else values.decode(encoded, name)

    def _tensor(self, name: str, live: object, rank: int | None, dtype: str, shape: Shape) -> Thunk:
        category, origin = category_of(live), self.saved.entry(name).origin or "numpy"
        if category == "piece":
            self.fill(name, shard_of(live, name), rank)
            return lambda: live
        if category == "tensor":
            front_end = front_end_of(live)
            local = front_end.local(live, name)
            writable = local.device is not HOST or local.data.flags.writeable
            fits = (local.dtype, local.layout.shape) == (dtype, shape) and writable
            # In place, so that a large average needs no second copy; unless the memory is shared.
            if fits and address_of(local) not in self._claimed:
                self.fill(name, local, rank)
                return lambda: written(live)
        self.saved.require_stored(name)
        if category != "tensor":
            front_end, live = registry.framework(origin.partition(":")[0]), None
        tensor = front_end.empty(dtype, shape, origin, live)
        self.fill(name, front_end.local(tensor, name), rank)
        return lambda: tensor


def written(tensor: object) -> object:
    """Tell the framework that a tensor's memory has changed, and return the tensor."""
    front_end_of(tensor).written(tensor)
    return tensor
