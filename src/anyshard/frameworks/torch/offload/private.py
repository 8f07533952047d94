"""Offload's uses of PyTorch's private interface. Tests check that they still exist."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import _default_to_fused_or_foreach

# An optimizer with this attribute gets GradScaler's scale, and unscales gradients itself.
UNSCALES = "_step_supports_amp_scaling"


def dtensor_like(like: Any, local: torch.Tensor) -> Any:
    """A DTensor placed as `like` is. Unlike `from_local`, this leaves `local` on its device."""
    spec = copy.copy(like._spec)
    spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    return type(like)(local, spec, requires_grad=False)


def defaults_to_foreach(parameters: Sequence[torch.Tensor]) -> bool:
    return _default_to_fused_or_foreach(list(parameters), differentiable=False)[1]


def first_foreach_dtype(parameters: Sequence[torch.Tensor]) -> torch.dtype:
    """The dtype of the tensors that a foreach step takes first."""
    grouped: Any = torch.optim.Optimizer._group_tensors_by_device_and_dtype([list(parameters)])
    dtype: torch.dtype = next(iter(grouped))[1]
    return dtype
