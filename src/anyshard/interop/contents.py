"""What a reader finds in another tool's checkpoint, before it has our names."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshard.errors import CheckpointError
from anyshard.interop.tensors import LazyTensor

_STEPS = ("global_step", "global_steps", "step", "iteration")


class Refused(NamedTuple):
    """A value that cannot be read, which matters only to those who ask for it."""

    error: CheckpointError


class PerRank(NamedTuple):
    """A plain value of which each rank saved its own, read when it is asked for."""

    read: Callable[[int], Any]


@dataclass
class ForeignState:
    format: str
    tree: Any  # plain values and `LazyTensor`s, nested as the tool had them
    keyed: bool = True  # False: we chose the keys "model", "optimizer" and "scheduler"
    ordered: bool = True  # the weights are listed in the model's own order
    origin: str = "torch"
    assets: Callable[[], dict[str, bytes]] | None = None  # if they are not at the top
    step: int = 0
    world_size: int = 1
    layout: str = ""
    # These describe tree["model"].
    config: Mapping[str, Any] = field(default_factory=dict)
    adapter: bool = False
    masters: Mapping[str, LazyTensor] = field(default_factory=dict)
    buffers: Collection[str] = ()


def step_in(tree: Any) -> int:
    values = (tree.get(key) for key in _STEPS) if isinstance(tree, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 1 << 63), 0)


def is_container(value: Any) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple, deque)


def is_optimizer(value: Any) -> bool:
    """Whether it has the form of `Optimizer.state_dict()`."""
    if not isinstance(value, dict) or not isinstance(value.get("state", {}), dict):
        return False
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    )


def is_flat(value: Any) -> bool:
    """Whether it has the form of `Module.state_dict()`."""
    return (
        isinstance(value, dict)
        and any(isinstance(item, LazyTensor) for item in value.values())
        and all(
            isinstance(v, LazyTensor) or str(k).endswith("_extra_state") for k, v in value.items()
        )
    )
