"""Every use of PyTorch's private interface. `tests/test_private_api.py` fails when one moves."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

# Wrapper classes, and the attribute that holds the wrapped module.
WRAPPERS = {
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "module",
    ("torch.nn.parallel.data_parallel", "DataParallel"): "module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
    ): "_checkpoint_wrapped_module",
    ("torch.distributed.pipelining.stage", "_PipelineStageBase"): "submod",
}


def derives(kind: type, module: str, name: str) -> bool:
    """`issubclass` that imports nothing: a class that was never imported has no subclasses."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Unlike `to_local`, this records nothing for autograd."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def dtensor_spec(dtensor: Any) -> Any:
    """Hashable, with `mesh`, `placements` and `shape`."""
    return dtensor._spec


def shard_order(spec: Any) -> dict[int, tuple[int, ...]]:
    """The mesh dimensions that cut each tensor dimension, first cut first, where recorded."""
    return {e.tensor_dim: tuple(e.mesh_dims) for e in getattr(spec, "shard_order", None) or ()}


def split_factor(placement: Any) -> int:
    """Above 1 for a `_StridedShard`."""
    return int(getattr(placement, "split_factor", 1))


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def transient_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a module that is used twice under both names."""
    return module._modules


def overrides_saving(kind: type[nn.Module]) -> bool:
    return (
        kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or kind.state_dict is not nn.Module.state_dict
    )


def has_state_dict_hooks(module: nn.Module) -> bool:
    return bool(module._state_dict_hooks)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Without coalescing, which would change how later sums round."""
    return tensor._indices(), tensor._values()
