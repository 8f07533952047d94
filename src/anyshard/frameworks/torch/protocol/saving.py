"""Calls a model's `state_dict`, and works out what each value has to do with the members."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from anyshard.errors import refuse, some
from anyshard.frameworks.torch import members, private, tensors
from anyshard.frameworks.torch.protocol import bitsandbytes, memory
from anyshard.frameworks.torch.protocol.model import Model, OpenModel, opened
from anyshard.state.frontend.modules import ModuleTensor, OpaqueMember
from anyshard.state.frontend.protocol import Metadata, StateDict

FLATTENED = (
    "its module's own code needs its values, and FSDP1, ZeRO-3 or Gemini has flattened it. Shard "
    "with fully_shard, or have that code only rename it"
)


class Item(NamedTuple):
    """A value in a state dict."""

    key: str  # torch's
    value: Any
    member: ModuleTensor | None  # set if the value is that member as it is
    sources: tuple[ModuleTensor, ...]  # the members that it was computed from, or belongs to


def _by_tensor() -> Any:
    return WeakTensorKeyDictionary()


class _Tracer(TorchFunctionMode):
    """Follows the members through the saving code."""

    def __init__(self, name: str, model: OpenModel, readable: Collection[ModuleTensor]) -> None:
        super().__init__()
        self._name = name
        self.sources = _by_tensor()  # the members that a tensor comes from
        self.aliases = _by_tensor()  # the member that a tensor is
        for member, tensor in model.tensors.items():
            self.sources[tensor] = (*self.sources.get(tensor, ()), member)
            self.aliases.setdefault(tensor, member)
        self._hollow = model.hollow.difference(readable)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = list(memory.tensors_in((args, kwargs)))
        if memory.needs_values(func):
            for member in map(self.aliases.get, inputs):
                if member in self._hollow:
                    raise refuse(f"{self._name}/{member.path}", FLATTENED)
        result = func(*args, **(kwargs or {}))
        if memory.is_alias(func) and inputs[0] in self.aliases:
            self.aliases[result] = self.aliases[inputs[0]]
        if found := dict.fromkeys(m for tensor in inputs for m in self.sources.get(tensor, ())):
            outputs = inputs[:1] if result is None else list(memory.tensors_in(result))
            if outputs and outputs[0] is inputs[0]:  # in place, maybe through a view
                outputs += memory.tensors_in(private.base_of(inputs[0]))
            for tensor in outputs:
                if tensor not in self.aliases:
                    self.sources[tensor] = tuple(found)
                elif tensor not in self.sources:
                    self.sources[tensor] = self.sources[inputs[0]]
        return result


def trace(
    model: Model, view: OpenModel, readable: Collection[ModuleTensor] = ()
) -> tuple[dict[str, Item], Mapping[str, Metadata]]:
    """Run the saving code. Returns its values by our keys, and its metadata by torch's paths.

    `readable` has the hollow members that get their values when the code needs them.
    """
    by_path = {member.path: member for member in model.members}
    with private.unobserved():
        known = {m: memory.signature(tensor) for m, tensor in view.tensors.items()}
    by_memory = {signature: m for m, signature in reversed(known.items()) if signature is not None}
    with _Tracer(model.name, view, readable) as tracer:
        state = view.root.state_dict()
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise refuse(model.name, "its state_dict() must return a dict whose keys are strings")
    items = {}
    for theirs, value in state.items():
        key, member = view.ours(theirs), None
        with private.unobserved():
            found = (m for t in memory.tensors_in(value) for m in tracer.sources.get(t, ()))
            sources = tuple(dict.fromkeys(found))
            if isinstance(value, Tensor) and (signature := memory.signature(value)) is not None:
                own = by_path.get(key)
                member = own if own and known[own] == signature else by_memory.get(signature)
            elif isinstance(value, Tensor):
                member, own = tracer.aliases.get(value), by_path.get(key)
                member = own if member and own and own.identity == member.identity else member
        sources = sources or ((member,) if member else _belongs_to(key, by_path))
        if key in items:
            raise refuse(f"{model.name}/{key}", "two keys differ only in their wrappers")
        items[key] = Item(theirs, value, member, sources)
    return items, private.metadata_of(state)


def _belongs_to(key: str, by_path: Mapping[str, ModuleTensor]) -> tuple[ModuleTensor, ...]:
    """A key such as `weight.scales` goes with the member `weight`."""
    if (weight := bitsandbytes.weight_of(key, by_path)) is not None:
        return (weight,)
    while key:
        if key in by_path:
            return (by_path[key],)
        key = key.rpartition(".")[0]
    return ()


def state_dict(model: Model, select: Callable[[ModuleTensor], bool]) -> StateDict:
    with opened(model) as view:
        items, metadata = trace(model, view)
    own = {item.member: key for key, item in items.items() if item.member}
    unchanged = {member.identity for member in own}
    dropped = _check_loadable(model, items, select)
    kept = [m for m in model.members if (m in dropped or _stays(m, items, own)) and select(m)]
    named = {member.identity for member in kept}
    result = StateDict(
        tensors=kept,
        values={},
        metadata={
            view.ours(f"{path}.").removesuffix("."): dict(found)
            for path, found in metadata.items()
            if found != {"version": 1}
        },
        transformed=any(m.path in items and items[m.path].member is not m for m in model.members),
    )
    for key, item in items.items():
        if item.member is not None and (item.member.path == key or _has_parts(item.member)):
            continue
        new = _describe(model.name, key, item, unchanged, named)
        by_name = new is not None and new.is_parameter and select(new)
        if item.sources and not by_name and not any(map(select, item.sources)):
            continue
        if new is None:
            result.values[key] = item.value
        else:
            _check_layout(model.name, key, item, unchanged)
            result.tensors.append(new)
    return result


def _has_parts(member: ModuleTensor) -> bool:
    """Such a member is stored under its own name, whatever key it has."""
    return type(member) is OpaqueMember and bool(member.parts)


def _stays(member: ModuleTensor, items: Mapping[str, Item], own: Iterable[ModuleTensor]) -> bool:
    """Whether it is stored as a model without code would store it."""
    if member.path in items and items[member.path].member is member:
        return True
    return _has_parts(member) and member in own


def _describe(
    name: str, key: str, item: Item, unchanged: set[Hashable], named: set[Hashable]
) -> ModuleTensor | None:
    """A member for a dense tensor that the code has renamed, computed or added."""
    member, value = item.member, item.value
    if type(member) is OpaqueMember and member.refusal is not None:
        refused = OpaqueMember(key, member.identity, value, member.local, member.is_parameter)
        refused.refusal, refused.trainable = member.refusal, member.trainable
        return refused
    if member is not None and type(member) is not OpaqueMember:
        # An optimizer's state goes by the member's own name, so only a tie shares its identity.
        identity = member.identity if member.identity in named else ("renamed", member.identity)
        new = ModuleTensor(key, identity, member.tensor, member.local, member.is_parameter)
    elif isinstance(value, Tensor) and members.is_dense(value):
        if type(value) is Tensor:
            value = value.resolve_conj().resolve_neg()
        local = tensors.local_of(value, f"{name}/{key}")
        replaces = any(m.is_parameter and m.identity not in unchanged for m in item.sources)
        new = ModuleTensor(key, memory.signature(value) or id(value), value, local, replaces)
    else:
        return None
    new.trainable, new.volatile = any(source.trainable for source in item.sources), True
    return new


def _check_layout(name: str, key: str, item: Item, unchanged: set[Hashable]) -> None:
    for source in item.sources:
        placed = tensors.local_tensor(source.tensor) is not source.tensor and not source.declared
        if source.identity not in unchanged and not placed and not source.local.layout.is_whole:
            raise refuse(
                f"{name}/{key}",
                f"it is computed from this rank's part of {source.path}, and nothing says where it "
                "lies in the whole. Make that a DTensor, or have the saving code only rename it",
            )


def _check_loadable(
    model: Model, items: Mapping[str, Item], select: Callable[[ModuleTensor], bool]
) -> set[ModuleTensor]:
    """Without loading code, a member must be found under its key, or as it is under another.

    Returns the trainable ones that the state dict lacks. They are stored all the same, since
    nothing else would let their training resume.
    """
    if model.reads_keys or any(code.post_hooks for _, code in model.coded):
        return set()
    back = {item.member.identity for item in items.values() if item.member}
    for member in model.members:
        if member.path in items:
            value = items[member.path].value
            if isinstance(value, Tensor) and value.shape == member.tensor.shape:
                back.add(member.identity)
    used = {source.identity for item in items.values() for source in item.sources}
    lost = [member for member in model.members if member.identity not in back and select(member)]
    if changed := [f"{model.name}/{member.path}" for member in lost if member.identity in used]:
        raise refuse(
            some(changed),
            "its module's state_dict() has it only in another form, and no loading code undoes "
            "that. Add a load_state_dict pre-hook that does, or leave it out with `only`",
        )
    return {member for member in lost if member.trainable and member.path not in items}
