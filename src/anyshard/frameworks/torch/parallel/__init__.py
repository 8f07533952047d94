"""PyTorch's parallelisms and optimizer wrappers: their protocol, and the list of them.

Code outside this package names none of them, and reaches them through the functions here.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from anyshard.frameworks.torch import private
from anyshard.layout import Layout, Shape
from anyshard.state.frontend.framework import Category, per_class
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import OptimizerView

# Modules of this package, outermost first: each may wrap the optimizers of those that follow.
PARALLELISMS = ("wrappers", "colossalai", "deepspeed", "zero1", "fsdp1", "dtensor", "sharded")

Parameters = Mapping[str, Tensor | None]  # a module's own, by attribute
MakeView = Callable[[Any], OptimizerView]


class DistributedType(Protocol):
    """Handles a tensor subclass that has a global shape, and a local tensor on each rank."""

    def local_tensor(self, tensor: Any) -> Tensor:
        """The tensor that holds this rank's values. It must not be a copy."""

    def layout(self, tensor: Any, local_shape: Shape) -> Layout:
        """Which boxes the local tensor holds. Raises ValueError, with the reason, if no boxes."""

    def layout_facts(self, tensor: Any) -> Sequence[object] | None:
        """For a fingerprint: values that change whenever `layout` would. None if there are none."""

    def is_cut(self, tensor: Any) -> bool:
        """Whether it is sharded at all. The same on all ranks, even if one has all of it."""

    def placement(self, tensor: Any, parameter: Any) -> dict[str, Any] | None:
        """Plain values that say how optimizer state is placed, relative to its parameter.

        They are saved with state that cannot be resharded. None if they could not rebuild it.
        """

    def place(self, local: Tensor, placement: dict[str, Any], parameter: Any) -> Tensor:
        """Rebuild a parameter's state from its local tensor and its `placement`."""


class KnownClass(NamedTuple):
    """A class that a parallelism handles, with its subclasses. It is named, but never imported."""

    module: str
    name: str
    category: Category
    inner: str | None = None  # for a wrapper to look through: the attribute with what it wraps
    label: str | None = None  # for a module: what to call this parallelism to people
    distributed: DistributedType | None = None  # for a tensor
    accepts: Callable[[type], bool] | None = None  # which subclasses it handles, if not all


class Parallelism:
    """One library's way of wrapping or sharding modules, optimizers or tensors.

    Purpose: it turns the library's arrangement back into what plain PyTorch would have, which is
    named parameters with optimizer state for each, and says which boxes of them this rank holds.

    Scope: it describes memory that already exists, and refuses by name what it cannot describe.
    It gathers nothing, and knows nothing of files or of the layout that a checkpoint came from.

    Reason: all else in the front end knows only plain modules, optimizers and tensors. So any
    parallelism loads any other's checkpoints, and a new one takes one module, which sets
    `PARALLELISM` to its subclass, and one line in `PARALLELISMS`.

    Each view of a module makes an instance of every parallelism, and calls it as it walks the
    module. The instance keeps what it learns until that save or load ends. Optimizers are viewed
    afterwards, through class methods. Every default leaves things as they are.

    Attributes:
        classes: The library's classes. For a plain wrapper, this is all that is needed.
        libraries: Its packages, if any of those classes derives from none of torch's.
        is_passive: What it makes of a module follows from the module's classes and tensors alone,
            and `describe` gives no member. Only then may a later save skip the walk.
        name: The module's name in the state, for errors.
        labels: What to call the parallelism to people, where `KnownClass.label` cannot say.
    """

    classes: ClassVar[Sequence[KnownClass]] = ()
    libraries: ClassVar[Sequence[str]] = ()
    is_passive: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.labels: set[str] = set()

    @property
    def describes(self) -> bool:
        """Whether to ask it about each module and tensor, which slows every save."""
        return type(self).describe is not Parallelism.describe

    def enter(self, module: Any) -> None:
        """The walk has reached a module of one of `classes`, but nothing within it yet."""

    def parameters(self, module: nn.Module, prefix: str, found: Parameters) -> Parameters:
        """The parameters that a module had before it was wrapped, given those that it has now.

        Called only if it `describes`, and `describe` must then say where they are.
        """
        return found

    def describe(self, owner: nn.Module, tensor: Tensor, path: str) -> ModuleTensor | None:
        """The member for a parameter whose values or master lie elsewhere than in the tensor.

        Called for every parameter and buffer, so None must be quick. The caller sets `owner`,
        and applies what `declare` said.
        """
        return None

    def loaded(self) -> None:
        """May be collective: the members have been loaded, so update any other copy of them."""

    @classmethod
    def optimizer_view(cls, optimizer: Any, inner: MakeView) -> OptimizerView:
        """A view of the optimizer. Called for every optimizer, with plain wrappers taken off.

        Args:
            optimizer: Not necessarily one of this parallelism's.
            inner: Makes a view as the later parallelisms in the list would, or else a plain one.
        """
        return inner(optimizer)

    @classmethod
    def stepper(cls, optimizer: Any) -> Any:
        """The optimizer that computes this rank's steps, which is the one that gets offloaded."""
        return optimizer


@cache
def implementations() -> list[type[Parallelism]]:
    """Imported on first use, because they build on the code that consults them."""
    return [import_module(f"{__name__}.{name}").PARALLELISM for name in PARALLELISMS]


@per_class
def matches(kind: type) -> list[KnownClass]:
    """The parallelisms' classes that `kind` derives from. The first says what it is."""
    classes = (known for parallelism in implementations() for known in parallelism.classes)
    found = (known for known in classes if private.derives(kind, known.module, known.name))
    return [known for known in found if known.accepts is None or known.accepts(kind)]


@per_class
def distributed(kind: type) -> DistributedType | None:
    """What handles this class, if it is a distributed tensor's."""
    return next((known.distributed for known in matches(kind)), None)


def unwrap(value: Any) -> Any:
    """The module, optimizer or scheduler within any wrappers that can be looked through."""
    while (known := matches(type(value))) and known[0].inner is not None:
        value = getattr(value, known[0].inner)
    return value


def optimizer_view(optimizer: Any, plain: MakeView) -> OptimizerView:
    """Let each parallelism wrap or replace the `plain` view."""
    make = plain
    for parallelism in reversed(implementations()):
        make = partial(parallelism.optimizer_view, inner=make)
    return make(unwrap(optimizer))


def stepper(optimizer: Any) -> Any:
    """The optimizer that computes this rank's steps."""
    optimizer = unwrap(optimizer)
    for parallelism in implementations():
        optimizer = parallelism.stepper(optimizer)
    return optimizer
