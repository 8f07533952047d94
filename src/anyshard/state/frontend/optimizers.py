"""The views of an optimizer and of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.format.records import SavedFrom
from anyshard.layout import Shape
from anyshard.state.frontend.fingerprint import Fingerprint
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful


class ParamGroup(NamedTuple):
    """One of an optimizer's parameter groups. A tensor in no module has its `id` as identity."""

    settings: dict[str, Any]  # such as the learning rate
    parameters: list[Hashable]  # identities, also of those whose state another rank keeps
    kernel: dict[str, Any] | None = None  # such as `fused`; it serves only for exporting


class Allocation(NamedTuple):
    """Memory for one tensor of optimizer state. A load fills `local`, and installs `value`."""

    value: Any
    local: LocalShard


LoadedStates = Mapping[ModuleTensor, dict[str, Any]]  # each parameter's state, by field
LoadedSettings = Sequence[dict[str, Any] | None]  # for each group; None leaves it as it is


class Extras(NamedTuple):
    """What is saved of an optimizer besides its groups and its parameters' fields."""

    saved_from: SavedFrom
    rest: dict[str, Any]  # the part of its state dict that belongs to no parameter
    metadata: Mapping[Hashable, dict[str, Any]]  # by identity, and under None that of `rest`


class OptimizerCode(ABC):
    """Runs an optimizer's own code for saving and loading, on behalf of its view.

    A view that wraps another hands this on unchanged.
    """

    @abstractmethod
    def save(self, check: Callable[[object, object], None]) -> Extras:
        """Call `state_dict`, if that may differ from the live state. The view then shows it.

        `check` is given the optimizer and that state dict, and may raise.
        """

    @abstractmethod
    def has_loader(self) -> bool:
        """Whether the optimizer has code of its own for loading."""

    @abstractmethod
    def template(self, saved_from: SavedFrom, has_tensors: bool) -> object:
        """A live value like `Extras.rest`, if the saved one's tensors must be placed like its."""

    @abstractmethod
    def load(self, extras: Extras) -> None:
        """Keep these for the view's `install`, which follows."""


class _ExtraState(OptimizerCode):
    """For an optimizer that only has some more state, besides that of its parameters."""

    def __init__(self, state: Stateful) -> None:
        self._state = state

    def save(self, check: Callable[[object, object], None]) -> Extras:
        return Extras("attributes", self._state.state_dict(), {})

    def has_loader(self) -> bool:
        return False

    def template(self, saved_from: SavedFrom, has_tensors: bool) -> object:
        return self._state.state_dict()

    def load(self, extras: Extras) -> None:
        if extras.rest:
            self._state.load_state_dict(extras.rest)


class OptimizerView(ABC):
    """An optimizer's state by parameter, however the optimizer itself arranges it.

    A parameter's state has *fields*, such as `step` and `exp_avg`. A save calls `state` for each
    parameter, and then `wait_for_save`. A load calls `allocate` for each saved tensor, and fills
    the memory only when everything has been checked. It then hands the result to `install`.
    """

    algorithm: str  # optimizers with the same one can take each other's state
    label: str = ""  # its kind of parallelism; only ever shown to people
    extra: OptimizerCode | Stateful | None = None  # has the state that belongs to no parameter
    # Takes a checkpoint that has it as an ordinary object. One with no groups is saved so.
    as_object: Stateful | None = None
    cannot_import: str = ""  # why state from another tool's files would be misread, if it would
    parts: Sequence["OptimizerView"] = ()  # for a container of optimizers: their views
    has_own_state: bool = False  # for a container: whether its parts are not all there is to save
    # Whether state that had the dtype of its weight is rounded with it. Any such state is widened.
    narrows_state: bool = False
    engine: Stateful | None = None  # plain values, such as a loss scale, that other layouts lack

    @property
    def is_plain(self) -> bool:
        """Whether it steps the modules' own parameters, and so has nothing to `adopt`."""
        return False

    def fingerprint(self) -> Fingerprint | None:
        """All that `state` depends on besides the members, or None. Call it after its own code."""
        return None

    def own_code(self) -> OptimizerCode | None:
        """`extra`, whichever way it is given."""
        return _ExtraState(self.extra) if isinstance(self.extra, Stateful) else self.extra

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:  # noqa: B027
        """Set `master` on the members, given by identity, that this optimizer has masters of."""

    def keeps(self, member: ModuleTensor) -> bool:
        """Whether this rank saves and loads any of the parameter's state."""
        return True

    def shard(self, member: ModuleTensor) -> object:
        """A plain value that tells this rank's shard of the parameter from others. None if whole.

        It is saved with state that cannot be resharded, which then loads only into a rank that
        gives the same answer.
        """
        layout = member.local.layout
        if layout.is_whole:
            return None
        return [list(layout.local_shape), *([list(b.offset), list(b.shape)] for b in layout.boxes)]

    @abstractmethod
    def groups(self) -> list[ParamGroup]:
        """The groups as the user made them, with the model's parameters and not flat buffers."""

    @abstractmethod
    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        """A parameter's fields on this rank: a `LocalShard` for each tensor of known layout."""

    @abstractmethod
    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        """Memory for a saved tensor, changing nothing yet. None if this layout cannot take it.

        `shape` is global, unless `own` says that this rank saved the tensor for this very shard.
        """

    @abstractmethod
    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        """Replace these parameters' whole state, and update each group's settings."""

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        """Call back after each step. Returns the function that stops it, or None if it cannot."""
        return None

    @abstractmethod
    def wait_for_save(self, events: StagingEvents) -> bool:
        """A save still needs the state: make whatever would change it wait for the events.

        Returns False if the next step may not wait. The state is then copied before `save` returns.
        """


class Retiming(NamedTuple):
    """What to do with a saved scheduler's state so that its schedule continues."""

    convert: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    warning: str | None = None  # the scheduler's name follows it
    problem: str | None = None  # why it must not be loaded; this follows the name


class Pacing(Protocol):
    """A scheduler's pace: how many steps it takes for each of its optimizer's.

    Under Accelerate that depends on the number of ranks, so its counts do too.
    """

    pace: int | None  # None if the program steps the scheduler itself

    def arguments(self) -> list[int]:
        """The integers that are bound to its functions, and so are not in its state."""

    def retime(
        self, saved: dict[str, Any], pace: int | None, arguments: Sequence[int], ranks: int
    ) -> Retiming:
        """For a state that `ranks` ranks saved, with whatever they recorded of their pacing."""


class SchedulerView(NamedTuple):
    """A learning rate scheduler, with what it takes to match its lists to groups by name."""

    scheduler: Stateful
    groups: list[ParamGroup]  # its optimizer's
    per_group: frozenset[str]  # keys of the lists, at any depth, that have an item for each group
    pacing: Pacing | None = None
