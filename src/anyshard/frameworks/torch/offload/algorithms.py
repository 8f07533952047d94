"""Which optimizers can be stepped in parts, and how to run one on a part."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.offload import private

# By the class that defines `step`. An element's update depends on no other element:
_BY_ELEMENT = frozenset(
    {"ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
)
# and here a tensor's update depends on no other tensor:
_BY_TENSOR = frozenset({"Adafactor", "Muon", "SparseAdam"})
_NEWCOMERS = "anyshard newcomers"


def _step_of(optimizer: Any) -> Any:
    """Without the hooks."""
    return inspect.unwrap(type(optimizer).step)


def _is_torch(kind: type) -> bool:
    return f"{kind.__module__}.".startswith("torch.optim.")


def _torch_name(optimizer: Any) -> str | None:
    owner = next(
        kind
        for kind in reversed(type(optimizer).__mro__)
        if "step" in vars(kind) and inspect.unwrap(vars(kind)["step"]) is _step_of(optimizer)
    )
    return owner.__name__ if _is_torch(owner) else None


def check_supported(optimizer: Any) -> None:
    """Refuse a step that we do not know: cutting it up could change its result unnoticed."""
    name, step = _torch_name(optimizer), _step_of(optimizer)
    known = name in _BY_ELEMENT | _BY_TENSOR
    known |= (step.__module__, step.__qualname__) == ("transformers.optimization", "Adafactor.step")
    if name == "LBFGS":
        reason = "its step needs all parameters at once, so it cannot be stepped in parts"
    elif not known:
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
    """A subclass may look at its parameters, so it gets them whole."""
    return _is_torch(type(optimizer)) and _torch_name(optimizer) in _BY_ELEMENT


def settings(
    optimizer: Any, group: dict[str, Any], weights: list[Tensor], new: list[Tensor]
) -> dict[str, Any]:
    """The group's settings, and what torch derives from all its weights. `new` have no state."""
    fixed = {key: value for key, value in group.items() if key != "param_names"}
    if (group.get("foreach", False), group.get("fused")) == (None, None):
        if not private.defaults_to_foreach(weights):
            fixed["foreach"] = False
    if _torch_name(optimizer) == "Adafactor" and group["eps"][0] is None:
        dtype = private.first_foreach_dtype(weights) if group["foreach"] else weights[0].dtype
        fixed["eps"] = torch.finfo(dtype).eps, group["eps"][1]
    if _torch_name(optimizer) == "SGD" and not group["fused"] and len(new) < len(weights):
        # One weight without momentum sends all of its dtype through kernels that round otherwise.
        fixed[_NEWCOMERS] = {(weight.dtype, weight.device) for weight in new}
    return fixed


def _tiny(dim: int, dtype: torch.dtype, device: torch.device, sparse: bool = False) -> Tensor:
    tiny = torch.ones((2,) * dim, dtype=dtype, device=device)
    tiny.grad = torch.ones_like(tiny).to_sparse() if sparse else torch.ones_like(tiny)
    return tiny


def step(optimizer: Any, group: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> None:
    """Run the optimizer's own code on these weights, which updates or fills their states."""
    double: Any = object.__new__(type(optimizer))
    vars(double).update(vars(optimizer))
    if not optimizer.defaults.get("fused"):  # only fused kernels take GradScaler's values
        double.grad_scale = double.found_inf = None
    weights = list(states)
    if not any(tensors.is_dtensor(type(weight)) for weight in weights):
        weights += [_tiny(1, *kind) for kind in group.get(_NEWCOMERS, ())]
    double.param_groups = [{**group, "params": weights}]
    double.state = defaultdict(dict, states)
    _step_of(optimizer)(double)


def first_state(
    optimizer: Any, group: dict[str, Any], weight: Tensor, sparse: bool
) -> dict[str, Tensor]:
    """The scalars and the tensors shaped like the weight that a first step makes for a tiny one."""
    tiny = _tiny(weight.dim(), weight.dtype, weight.device, sparse)
    state: dict[str, Any] = {}
    step(optimizer, group, {tiny: state})
    return {
        field: value
        for field, value in state.items()
        if isinstance(value, Tensor) and value.shape in (tiny.shape, ()) and not value.is_sparse
    }
