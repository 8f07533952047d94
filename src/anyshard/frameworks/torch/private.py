"""The private interface of PyTorch and its models. `tests/test_private_api.py` watches it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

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
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
}
FLAT_PARAMETER = "_flat_param"  # the name under which FSDP1 registers one
FLATTENED = "_fsdp_flattened"  # set on every parameter that FSDP1 manages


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
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor counts none
        return 0


def parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def transient_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


@contextmanager
def state_hidden(module: nn.Module) -> Iterator[None]:
    """Meanwhile, all below it but the transient buffers are stand-ins on the meta device."""
    hidden: list[tuple[Any, str, torch.Tensor]] = [
        (table, name, tensor)
        for inner in module.modules()
        for table in (inner._parameters, inner._buffers)
        for name, tensor in table.items()
        if tensor is not None and name not in inner._non_persistent_buffers_set
    ]
    try:
        for table, name, tensor in hidden:
            table[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a module that is used twice under both names."""
    return module._modules


def overrides_saving(kind: type[nn.Module]) -> bool:
    return (
        kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or kind.state_dict is not nn.Module.state_dict
    )


def resizes_on_load(kind: type[nn.Module]) -> bool:
    """Quantization's observers take their buffers' shapes from what they load."""
    loader = kind._load_from_state_dict
    return loader.__module__.startswith("torch.ao.quantization.")


def load_hooks(module: nn.Module) -> list[Any]:
    """The user's hooks that follow `load_state_dict`. FSDP's own are for tensors it replaced."""
    hooks = module._load_state_dict_post_hooks
    return (
        [h for h in hooks.values() if not str(getattr(h, "__module__", "")).startswith("torch.")]
        if hooks
        else []
    )


def run_load_hook(hook: Any, module: nn.Module) -> None:
    hook(module, nn.modules.module._IncompatibleKeys([], []))


def has_state_dict_hooks(module: nn.Module) -> bool:
    return bool(module._state_dict_hooks)


def initialiser(pretrained: Any) -> Any:
    """A transformers model's function that fills one of its modules."""
    return pretrained._init_weights


def is_initialised(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_hf_initialized"))


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Without coalescing, which would change how later sums round."""
    return tensor._indices(), tensor._values()


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return bool(zero_redundancy_optimizer._overlap_with_ddp)


class Flattened(NamedTuple):
    """One of the parameters in an FSDP1 flat parameter."""

    places: list[tuple[nn.Module, str]]  # the modules and attributes that had it
    original: torch.Tensor | None  # with `use_orig_params`
    shape: tuple[int, ...]
    contiguous: bool
    spec: Any  # if it was a DTensor
    start: int  # this rank's part begins here in its shard of the flat parameter,
    first: int  # and here in the parameter
    length: int


def fsdp1_handle(unit: Any) -> Any:
    """None for a wrapper without parameters of its own."""
    return unit._handle


def is_flat(parameter: torch.Tensor) -> bool:
    return "_param_infos" in vars(parameter)


def is_flat_view(value: Any) -> bool:
    """Without `use_orig_params`, a module is left with such views in place of its parameters."""
    return isinstance(value, torch.Tensor) and value._base is not None and is_flat(value._base)


def flat_shard(flat: torch.Tensor) -> torch.Tensor:
    """The flat parameter itself may point at a gathered or a narrower copy."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard


def flattened(flat: Any) -> list[Flattened]:
    found = []
    places = {(id(i.module), i.param_name): [(i.module, i.param_name)] for i in flat._param_infos}
    for tied in flat._shared_param_infos:
        places[id(tied.prim_module), tied.prim_param_name].append((tied.module, tied.param_name))
    for i, (where, part) in enumerate(zip(places.values(), flat._shard_param_infos, strict=True)):
        original = None if flat._params is None else flat._params[i]
        form = tuple(flat._shapes[i]), flat._contiguities[i], flat._param_extensions[i]
        run = part.offset_in_shard, part.intra_param_start_idx, part.numel_in_shard
        found.append(Flattened(where, original, *form, *(run if part.in_shard else (0, 0, 0))))
    return found


def drop_gathered(unit: Any) -> None:
    """After a forward pass FSDP1 may keep a gathered copy, and would use it again."""
    handle = unit._handle
    if handle is not None and hasattr(handle.flat_param, "_local_shard"):  # else it has never run
        handle.reshard(handle.uses_sharded_strategy)
        handle._prefetched = False
