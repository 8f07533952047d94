"""State dicts as PyTorch's tools save them, before they have our names."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshard.interop.files import MalformedError
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.torchfile import is_sparse
from anyshard.interop.tensors import LazyTensor

_STEPS = ("global_step", "global_steps", "step", "iteration")


class PerRank(NamedTuple):
    """A plain value of which each rank saved its own, read when it is asked for."""

    read: Callable[[int], Any]
    ranks: Sequence[int] | None = None  # those that saved one, if not all did


class PerRankTensor(LazyTensor):
    """A tensor of which each of some ranks saved its own. By itself it is the lowest rank's."""

    def __init__(self, copies: Mapping[int, LazyTensor]) -> None:
        lowest = copies[min(copies)]
        super().__init__(lowest.dtype, lowest.shape, lowest.shards)
        self.copies = copies


@dataclass
class ForeignState:
    """What a reader found in a checkpoint that holds state dicts.

    Attributes:
        format: The tool's name, for people.
        tree: Plain values and `LazyTensor`s, nested as the tool had them.
        keyed: False if the reader, and not the user, chose the keys "model", "optimizer" and
            "scheduler". They then fit whatever the live state calls those.
        numbered: Whether further ones are under "model_1", "optimizer_1" and so on.
        ordered: Whether the weights are listed in the model's own order.
        origin: The framework that saved it.
        assets: Reads the files that describe the weights, if those are not at the folder's top.
        flat: Only for DCP's folders: the leaves of `tree` by their FQNs, as DCP stored them.
        config, adapter, masters, buffers: These describe `tree["model"]`: its config.json,
            whether it is a PEFT adapter, its masters by path, and the paths of its buffers.
    """

    format: str
    tree: Any
    keyed: bool = True
    numbered: bool = False
    ordered: bool = True
    origin: str = "torch"
    assets: Callable[[], dict[str, bytes]] | None = None
    flat: Mapping[Any, Any] | None = None
    step: int = 0
    world_size: int = 1
    layout: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)
    adapter: bool = False
    masters: Mapping[str, LazyTensor] = field(default_factory=dict)
    buffers: Collection[str] = ()


def step_in(tree: object) -> int:
    """The training step, if the tree has one under a usual key, and else 0."""
    values = [tree.get(key) for key in _STEPS] if isinstance(tree, dict) else []
    return next((value for value in values if type(value) is int and 0 <= value < 1 << 63), 0)


def parameter_state(states: Mapping[Any, Any], id_: object) -> dict[Any, Any]:
    """A parameter's fields in an optimizer's "state". It has none before its first step."""
    fields = states.get(id_, {}) if isinstance(id_, Hashable) else None
    if not isinstance(fields, dict):
        raise MalformedError("a parameter's optimizer state is no dict")
    return fields


def is_optimizer(value: object) -> bool:
    """Whether it has the form of `Optimizer.state_dict()`."""
    if not isinstance(value, dict) or not isinstance(value.get("state", {}), dict):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    )


def is_flat(value: object) -> bool:
    """Whether it has the form of `Module.state_dict()`."""
    if not isinstance(value, dict):
        return False
    others = [key for key, item in value.items() if not isinstance(item, LazyTensor)]
    return len(others) < len(value) and all(is_member(key, value[key]) for key in others)


def is_member(key: object, value: object) -> bool:
    """Whether it has the form of an item of `Module.state_dict()`."""
    if isinstance(value, Refused) and "." in str(key):  # such as a quantized tensor
        return not str(key).startswith("<")  # which stands for a key that was refused itself
    return isinstance(value, LazyTensor) or is_sparse(value) or str(key).endswith("_extra_state")
