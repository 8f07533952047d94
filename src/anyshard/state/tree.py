"""One walk over a state dict, which sorts its values and names its parameters."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from anyshard.engine.read.source import StateOutline
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format.names import MASTER, escape, join
from anyshard.format.values import MAX_DEPTH
from anyshard.state.frontend import (
    Framework,
    ModuleTensor,
    ModuleView,
    OptimizerView,
    ParamGroup,
    SchedulerView,
)
from anyshard.state.markers import RNG, Piece
from anyshard.state.registry import classify

MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
SEQUENCES = (list, tuple, deque)
_PLAIN = {type(None), bool, int, float, str, bytes}
_STAGED = ("module", "optimizer", "scheduler")


class Node(NamedTuple):
    name: str
    sort: str  # a framework's sort, or: piece, rng, stateful, branch, plain
    value: Any  # for modules, optimizers and schedulers, a list of their views
    children: Mapping[Any, "Node"] = {}


def sort_of(value: Any) -> str:
    """A container is a branch if there is more than plain values in it."""
    return _sort_of(value, 0)


def _sort_of(value: Any, depth: int) -> str:
    kind = type(value)
    if kind in MAPPINGS or kind in SEQUENCES:
        items = value.values() if kind in MAPPINGS else value
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"the state contains itself or is nested more than {MAX_DEPTH} deep; flatten it"
            )
        found = (_sort_of(item, depth + 1) for item in items if type(item) not in _PLAIN)
        return "branch" if any(sort != "plain" for sort in found) else "plain"
    front_end, sort = classify(kind)
    if front_end is not None and sort == "tensor" and not front_end.is_dense(value):
        return "plain"
    if sort is not None:
        return sort
    if kind in (RNG, Piece):
        return kind.__name__.lower()
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return "stateful" if stateful else "plain"


def items_of(container: Any) -> Iterable[tuple[Any, str, Any]]:
    """Each child's key, the segment of its name, and its value."""
    if isinstance(container, Mapping):
        return ((key, escape(key), value) for key, value in container.items())
    return ((i, str(i), value) for i, value in enumerate(container))


def front_end_of(value: Any) -> Framework:
    front_end, _ = classify(type(value))
    assert front_end is not None
    return front_end


class StateTree:
    def __init__(self, state: Mapping[Any, Any], first: str | None = None) -> None:
        """Tensors that are tied across keys are named after the key `first`."""
        if not isinstance(state, Mapping):
            raise CheckpointError(
                f"the state must be a dict such as {{'model': model}}, not {type(state).__name__}"
            )
        if MASTER in state:
            raise CheckpointError(
                f"the key {MASTER!r} is where a checkpoint keeps master weights. Use another one"
            )
        self.members: dict[str, ModuleTensor] = {}
        self.names: dict[Hashable, list[str]] = defaultdict(list)  # the first is the stored one
        self.modules: dict[str, list[ModuleView]] = {}
        self.optimizers: dict[str, list[OptimizerView]] = {}
        self.schedulers: dict[str, list[SchedulerView]] = {}
        self._bare: dict[Hashable, tuple[str, Any]] = {}
        self._deferred: list[Callable[[], None]] = []
        keys = sorted(state, key=lambda key: key != first)
        self.nodes = {key: self._scan(escape(key), state[key]) for key in keys}
        for make_views in self._deferred:
            make_views()
        firsts = {identity: self.members[names[0]] for identity, names in self.names.items()}
        for view in (view for views in self.optimizers.values() for view in views):
            view.adopt(firsts)

    def _scan(self, name: str, value: Any) -> Node:
        sort, stages = sort_of(value), [value]
        if sort == "branch" and type(value) in (list, tuple):
            sorts = set(map(sort_of, value))
            if len(sorts) == 1 and sorts <= set(_STAGED):
                sort, stages = sorts.pop(), list(value)
        if sort == "module":
            self.modules[name] = [front_end_of(s).module(s, name) for s in stages]
            for view in self.modules[name]:
                for member in view.members:
                    self._add(join(name, member.path), member)
            return Node(name, sort, self.modules[name])
        if sort in ("optimizer", "scheduler"):
            # After all modules, since an engine tells what has become of its optimizer's groups.
            views: list[Any] = []
            made = (getattr(front_end_of(s), sort)(s) for s in stages)
            self._deferred.append(lambda: views.extend(made))
            if sort == "optimizer":
                self.optimizers[name] = views
            else:
                self.schedulers[name] = views
            return Node(name, sort, views)
        if sort == "branch":
            children = {k: self._scan(f"{name}/{s}", child) for k, s, child in items_of(value)}
            return Node(name, sort, value, children)
        if sort == "stateful" and (front_end := classify(type(value))[0]) is not None:
            front_end.check_object(value, name)
        if sort in ("tensor", "piece"):
            tensor = value.tensor if sort == "piece" else value
            self._bare.setdefault(front_end_of(tensor).identity(tensor), (name, value))
        return Node(name, sort, value)

    def _add(self, name: str, member: ModuleTensor) -> None:
        other = self.members.setdefault(name, member)
        if other is member:
            tied = self.names[member.identity]
            if tied and self.members[tied[0]].declared != member.declared:
                raise StateMismatchError(
                    f"{printable(tied[0])} and {printable(name)} are tied but declared "
                    "differently. Declare the same layout on both modules"
                )
            tied.append(name)
        elif other.identity != member.identity:
            raise StateMismatchError(
                f"two stages have different tensors named {printable(name)}. Keep each layer's "
                "global name, or put unrelated modules under keys of their own"
            )

    def parameters(self, group: ParamGroup, owner: str) -> list[tuple[list[str], ModuleTensor]]:
        """The names and the member of each parameter in an optimizer's group."""
        found = []
        for identity in group.parameters:
            if identity in self.names:
                names = self.names[identity]
                found.append((names, self.members[names[0]]))
            elif identity in self._bare:
                found.append(self._bare_parameter(identity))
            else:
                raise StateMismatchError(
                    f"{printable(owner)} works on a parameter that is nowhere in the state, so it "
                    "has no name. Put its module in the state too, and build the optimizer after "
                    "wrapping or sharding the module"
                )
        return found

    def _bare_parameter(self, identity: Hashable) -> tuple[list[str], ModuleTensor]:
        name, value = self._bare[identity]
        if isinstance(value, Piece):
            local, tensor, declared = value._local(name), value.tensor, value._layout
        else:
            local, tensor, declared = front_end_of(value).local(value, name), value, None
        return [name], ModuleTensor(
            name, identity, tensor, local, True, True, declared, volatile=True
        )

    @property
    def keys(self) -> list[str]:
        """The top-level keys, as they appear in names."""
        return [node.name for node in self.nodes.values()]

    def destination(self) -> StateOutline:
        return StateOutline(
            keys=self.keys,
            modules=list(self.modules),
            schedulers=list(self.schedulers),
            shapes={name: member.local.layout.shape for name, member in self.members.items()},
            groups={
                key: [
                    [(names[0], member.trainable) for names, member in self.parameters(group, key)]
                    for view in views
                    for group in view.groups()
                ]
                for key, views in self.optimizers.items()
            },
        )


def build_tree(state: Mapping[Any, Any], weights: str | None = None) -> StateTree:
    return StateTree(state, weights)
