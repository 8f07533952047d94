"""A model as its own saving and loading code expects to find it."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from anyshard.frameworks.torch import parallel, private, tensors
from anyshard.frameworks.torch.parallel.flat import ManagedParameter
from anyshard.frameworks.torch.protocol import detection, memory
from anyshard.frameworks.torch.protocol.detection import Code
from anyshard.state.declare import child_names
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful

_ABSENT = object()


@dataclass
class Model:
    """What the walk over a module has found.

    Attributes:
        outer: The module as the state has it, with any wrappers.
        coded: The modules that have code, children first.
        prepare: To call before the loading code.
    """

    name: str
    outer: nn.Module
    members: list[ModuleTensor]
    objects: Mapping[str, Stateful]
    coded: list[tuple[nn.Module, Code]]
    prepare: Callable[[], None]

    @cached_property
    def saves(self) -> bool:
        return any(code.saves for _, code in self.coded)

    @cached_property
    def reads_keys(self) -> bool:
        """Whether there is loading code that sees the state dict."""
        return any(code.pre_hooks or code.methods - detection.SAVING for _, code in self.coded)


@dataclass
class OpenModel:
    """A model while its code runs.

    Attributes:
        root: The module whose methods to call.
        modules: All modules, by the path that torch gives them.
        tensors: What the code sees of each member. For one that a parallelism has flattened, that
            is a hollow parameter of the original shape.
    """

    root: Any = None
    modules: dict[str, nn.Module] = field(default_factory=dict)
    tensors: dict[ModuleTensor, Tensor] = field(default_factory=dict)
    hollow: set[ModuleTensor] = field(default_factory=set)
    # Where torch's prefix and ours part, at a wrapper or at declared numbers. Both directions.
    _ours: dict[str, str] = field(default_factory=dict)
    _theirs: dict[str, str] = field(default_factory=dict)
    _wrappers: list[str] = field(default_factory=list)  # those of torch's that end in a wrapper

    def add_prefixes(self, theirs: str, ours: str, is_wrapper: bool) -> None:
        self._ours[theirs], self._theirs[ours] = ours, theirs
        if is_wrapper:
            self._wrappers.append(theirs)

    def spellings(self, path: str) -> list[str]:
        """A module's path with all its wrappers, without the outermost, and so on to ours."""
        prefix = f"{path}."
        around = [wrapper for wrapper in self._wrappers if prefix.startswith(wrapper)]
        found = [prefix] if around else []
        found += [self.ours(wrapper) + prefix.removeprefix(wrapper) for wrapper in around[:-1]]
        return [one.removesuffix(".") for one in (*found, self.ours(prefix))]

    def theirs_once(self, key: str) -> str:
        """Like `theirs`, for a file's key that is no member's and so may still name wrappers."""
        key = key if key.startswith(tuple(self._wrappers)) else self.theirs(key)
        for prefix in self._wrappers:
            if key.startswith(twice := f"{prefix}{prefix.split('.')[-2]}."):
                key = prefix + key.removeprefix(twice)
        return key

    def ours(self, key: str) -> str:
        """A key of torch's state dict as a checkpoint has it."""
        return _translate(key, self._ours)

    def theirs(self, key: str) -> str:
        return _translate(key, self._theirs)

    @property
    def is_wrapped(self) -> bool:
        return "" in self._theirs


def _translate(key: str, prefixes: Mapping[str, str]) -> str:
    end = len(key)
    while prefixes and end >= 0:
        end = key.rfind(".", 0, end)
        if (new := prefixes.get(key[: end + 1])) is not None:
            return new + key[end + 1 :]
    return key


@contextmanager
def opened(model: Model) -> Iterator[OpenModel]:
    """Take the parallelisms' own state dict code out of the way, since it would gather."""
    with ExitStack() as stack:
        view = OpenModel()
        root = model.outer
        while (inner := _inner(root)) is not None and detection.code_of(root) is None:
            root = inner
        view.root = _open(stack, view, root, "", "")
        _add_tensors(stack, view, model.members)
        yield view


def patch(stack: ExitStack, table: Any, key: Any, value: Any = _ABSENT) -> None:
    """Set or remove an item until the stack closes."""

    def assign(value: Any) -> None:
        if value is _ABSENT:
            table.pop(key, None)
        else:
            table[key] = value

    stack.callback(assign, table.get(key, _ABSENT))
    assign(value)


def refill(table: dict[Any, Any], contents: Mapping[Any, Any]) -> None:
    table.clear()
    table.update(contents)


def _inner(module: Any) -> Any:
    known = parallel.matches(type(module))
    return getattr(module, known[0].inner) if known and known[0].inner is not None else None


def _open(stack: ExitStack, view: OpenModel, module: Any, theirs: str, ours: str) -> Any:
    """Returns the module that is to take this one's place."""
    inner, hooks = _inner(module), private.state_hooks(module)
    replaced = detection.overridden(type(module))[1]
    if inner is not None and (replaced or _hides_its_name(module)):
        for table, target in zip(hooks, private.state_hooks(inner), strict=True):
            for key, hook in table.items():
                if not detection.is_wrappers(hook):
                    patch(stack, target, key, hook)
        return _open(stack, view, inner, theirs, ours)
    for method in replaced:
        patch(stack, vars(module), method, partial(getattr(nn.Module, method), module))
    if theirs and _takes_no_prefix(module):
        patch(stack, vars(module), "state_dict", partial(_add_state, module.state_dict))
    for table in hooks:
        own = {key: hook for key, hook in table.items() if not detection.is_wrappers(hook)}
        if len(own) < len(table):
            stack.callback(refill, table, dict(table))
            refill(table, own)
    view.modules[theirs.removesuffix(".")] = module
    children = private.children(module)
    for name, (attribute, child) in zip(
        child_names(module, list(children), ours), list(children.items()), strict=True
    ):
        if child is None:
            continue
        prefixes = f"{theirs}{attribute}.", ours if child is inner else f"{ours}{name}."
        if child is inner or name != attribute:
            view.add_prefixes(*prefixes, is_wrapper=child is inner)
        if (plain := _open(stack, view, child, *prefixes)) is not child:
            patch(stack, children, attribute, plain)
    return module


def _hides_its_name(wrapper: nn.Module) -> bool:
    """Whether a wrapper's own hook gives keys as if it were not there."""
    return any(map(detection.is_wrappers, private.state_hooks(wrapper)[1].values()))


def _takes_no_prefix(module: nn.Module) -> bool:
    """Whether it overrides `state_dict` in a way that a parent cannot call."""
    code = detection.code_of(module)
    if code is None or "state_dict" not in code.methods:
        return False
    try:
        inspect.signature(module.state_dict).bind(destination={}, prefix="", keep_vars=False)
    except TypeError:
        return True
    return False


def _add_state(state_dict: Any, *, destination: Any, prefix: str, keep_vars: bool) -> None:
    destination.update((prefix + key, value) for key, value in state_dict().items())


def _add_tensors(stack: ExitStack, view: OpenModel, members: list[ModuleTensor]) -> None:
    hollow: dict[Any, Tensor] = {}  # by identity
    tables: dict[nn.Module, dict[str, Any]] = {}
    for member in members:
        owner, attribute = member.owner, member.path.rpartition(".")[2]
        if not isinstance(member, ManagedParameter) or _holds_its_values(member, attribute):
            view.tensors[member] = member.tensor
            continue
        if member.identity not in hollow:
            shape, dtype = member.local.layout.shape, member.local.dtype
            empty = tensors.empty(dtype, shape, member.tensor.device)
            hollow[member.identity] = memory.release(nn.Parameter(empty, member.trainable))
        view.tensors[member] = hollow[member.identity]
        view.hollow.add(member)
        if owner not in tables:
            tables[owner] = OrderedDict(private.parameters(owner))
            patch(stack, vars(owner), private.PARAMETERS, tables[owner])
        tables[owner][attribute] = view.tensors[member]
        patch(stack, vars(owner), attribute)  # FSDP1 leaves a view there
    for module in view.modules.values():
        if private.FLAT_PARAMETER in private.parameters(module):
            patch(stack, private.parameters(module), private.FLAT_PARAMETER)


def _holds_its_values(member: ModuleTensor, attribute: str) -> bool:
    layout = member.local.layout
    return (
        tuple(member.tensor.shape) == layout.local_shape
        and private.parameters(member.owner).get(attribute) is member.tensor
        and bool(layout.parts)
        and all(part.run is None for part in layout.parts)
    )
