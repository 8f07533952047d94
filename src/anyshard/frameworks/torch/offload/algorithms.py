"""Which optimizers can be stepped in parts, and how to run one on a part."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch.offload import private
from anyshard.frameworks.torch.parallel.dtensor import is_dtensor

# By the class that defines `step`: an element's (or a tensor's) update needs no other's.
_ELEMENTWISE = frozenset(
    {"ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
)
_TENSORWISE = frozenset({"Adafactor", "Muon", "SparseAdam"})
_WITHOUT_MOMENTUM = "anyshard: without momentum"  # a key that `settings` adds for `step`


def _step_of(optimizer: Any) -> Any:
    """The optimizer's `step` function, without the wrapper that runs hooks."""
    return inspect.unwrap(type(optimizer).step)


def _is_torch(kind: type) -> bool:
    return f"{kind.__module__}.".startswith("torch.optim.")


def _torch_name(optimizer: Any) -> str | None:
    """The name of the class that defines the optimizer's `step`, if it is one of torch's."""
    owner = next(
        kind
        for kind in reversed(type(optimizer).__mro__)
        if "step" in vars(kind) and inspect.unwrap(vars(kind)["step"]) is _step_of(optimizer)
    )
    return owner.__name__ if _is_torch(owner) else None


def check_supported(optimizer: Any) -> None:
    """Refuse a step that we do not know: cutting it up could change its result unnoticed."""
    name, step = _torch_name(optimizer), _step_of(optimizer)
    is_hf = (step.__module__, step.__qualname__) == ("transformers.optimization", "Adafactor.step")
    if name == "LBFGS":
        reason = "its step needs all parameters at once, so it cannot be stepped in parts"
    elif name not in _ELEMENTWISE | _TENSORWISE and not is_hf:
        reason = "it has a step of its own, which may not give the same result in parts"
    elif any(group.get("differentiable") for group in optimizer.param_groups):
        reason = "with differentiable=True its state is part of the autograd graph"
    else:
        return
    raise CheckpointError(
        f"{type(optimizer).__name__} cannot be offloaded: {reason}. Use Adam, AdamW, SGD, "
        "Adafactor, Muon or another first-order optimizer of torch.optim"
    )


def is_elementwise(optimizer: Any) -> bool:
    """Whether parameters may be cut. A subclass may look at its own, so it gets them whole."""
    return _is_torch(type(optimizer)) and _torch_name(optimizer) in _ELEMENTWISE


def settings(
    optimizer: Any, group: dict[str, Any], weights: list[Tensor], new: list[Tensor]
) -> dict[str, Any]:
    """The group's settings, with the choices fixed that torch makes by looking at all its weights.

    A bucket sees only some of the weights, and would choose otherwise. `new` are those without
    state. In SGD, one weight without momentum sends all weights of its dtype and device through
    kernels that round differently, so `step` adds such a weight to every bucket.
    """
    fixed = {key: value for key, value in group.items() if key != "param_names"}
    if (group.get("foreach", False), group.get("fused")) == (None, None):
        if not private.defaults_to_foreach(weights):
            fixed["foreach"] = False
    if _torch_name(optimizer) == "Adafactor" and group["eps"][0] is None:
        dtype = private.first_foreach_dtype(weights) if group["foreach"] else weights[0].dtype
        fixed["eps"] = torch.finfo(dtype).eps, group["eps"][1]
    if _torch_name(optimizer) == "SGD" and not group["fused"] and len(new) < len(weights):
        fixed[_WITHOUT_MOMENTUM] = {(weight.dtype, weight.device) for weight in new}
    return fixed


def _tiny(dim: int, dtype: torch.dtype, device: torch.device, sparse: bool = False) -> Tensor:
    """A throwaway weight with a gradient."""
    tiny = torch.ones((2,) * dim, dtype=dtype, device=device)
    tiny.grad = torch.ones_like(tiny).to_sparse() if sparse else torch.ones_like(tiny)
    return tiny


def step(optimizer: Any, group: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> None:
    """Run the optimizer's own code on these weights, which updates or fills their states.

    It runs on a shallow copy of the optimizer that has no other weights, and without hooks.
    """
    clone: Any = object.__new__(type(optimizer))
    vars(clone).update(vars(optimizer))
    if not optimizer.defaults.get("fused"):  # only fused kernels take GradScaler's values
        clone.grad_scale = clone.found_inf = None
    weights = list(states)
    if not any(is_dtensor(type(weight)) for weight in weights):
        weights += [_tiny(1, *kind) for kind in group.get(_WITHOUT_MOMENTUM, ())]
    clone.param_groups = [{**group, "params": weights}]
    clone.state = defaultdict(dict, states)
    _step_of(optimizer)(clone)


def first_state(
    optimizer: Any, group: dict[str, Any], weight: Tensor, sparse: bool
) -> dict[str, Tensor]:
    """Find out what state a first step makes, by stepping a tiny weight of the same kind.

    Returns the scalars, and the dense tensors that are shaped like that weight.
    """
    tiny = _tiny(weight.dim(), weight.dtype, weight.device, sparse)
    state: dict[str, Any] = {}
    step(optimizer, group, {tiny: state})
    return {
        field: value
        for field, value in state.items()
        if isinstance(value, Tensor) and value.shape in (tiny.shape, ()) and not value.is_sparse
    }
