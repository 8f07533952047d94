"""Paddle's private API, so that a new release has few places to break.

The rest of it is in `internals.py`, for optimizers, and in the module of each parallelism.
"""

import gc
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
)

from anyshard.format.dtypes import Array

# By class name: the attribute that holds the real layer or optimizer.
LAYER_WRAPPERS = {
    "DataParallel": "_layers",
    "MetaParallelBase": "_layers",
    "MixPrecisionLayer": "_layers",
    "GroupShardedStage2": "_layer",
    "GroupShardedStage3": "_layer",
    "LoRAModel": "model",
}
OPTIMIZER_WRAPPERS = {
    "HybridParallelOptimizer": "_inner_opt",
    "DygraphShardingOptimizer": "_inner_opt",
    "DygraphShardingOptimizerV2": "_inner_opt",
    "GroupShardedOptimizerStage2": "_optim",
    "MixPrecisionOptimizer": "_inner_opt",
    "_ShardOptimizer": "_inner_opt",
}


def base_names(kind: type) -> list[str]:
    """The names of Paddle's and PaddleNLP's classes among a class and its bases."""
    return [k.__name__ for k in kind.__mro__ if str(k.__module__).startswith("paddle")]


def first_base_in(kind: type, names: Container[str]) -> str | None:
    """The first of `base_names` that is among `names`."""
    return next((name for name in base_names(kind) if name in names), None)


def parameters(layer: Any) -> Mapping[str, Any]:
    return layer._parameters  # type: ignore[no-any-return]


def persistent_buffers(layer: Any) -> dict[str, Any]:
    transient = layer._non_persistable_buffer_names_set
    return {name: tensor for name, tensor in layer._buffers.items() if name not in transient}


def children(layer: Any) -> Mapping[str, Any]:
    return layer._sub_layers  # type: ignore[no-any-return]


def renormalises(layer: Any) -> bool:
    """Whether it is an embedding that changes its weight in the forward pass."""
    return vars(layer).get("_max_norm") is not None


def single_card_names(layer: Any) -> Mapping[str, str]:
    """The names that PaddleNLP gives to the tensors of its own pipeline models."""
    if not hasattr(type(layer), "_set_pipeline_name_mapping"):
        return {}
    if layer._pp_to_single_mapping is None:
        layer._set_pipeline_name_mapping()
    return layer._pp_to_single_mapping  # type: ignore[no-any-return]


def local_tensor(tensor: Any) -> Any:
    return tensor._local_value()


def has_memory(tensor: Any) -> bool:
    return bool(tensor._is_initialized())


def is_plain(tensor: Any) -> bool:
    """Whether it has memory, and is not on a mesh."""
    return not tensor.is_dist() and has_memory(tensor)


def run_of(flat: Any, start: int, end: int) -> Any:
    """A range of a flat tensor, over the same memory."""
    return flat._slice(start, end)


def shares_memory(tensor: Any, other: Any) -> bool:
    """Whether both are views into one allocation."""
    return has_memory(tensor) and has_memory(other) and bool(tensor._is_shared_buffer_with(other))


def starts_alike(view: Any, tensor: Any) -> bool:
    return shares_memory(view, tensor) and view.data_ptr() == tensor.data_ptr()


def keep_memory(tensor: Any) -> Any:
    """An object that keeps the tensor's present memory alive, even if the tensor gets other."""
    alias = core.DenseTensor()
    alias._share_data_with(tensor.get_tensor())
    return alias


def borrow(array: Array) -> Any:
    """A tensor over an array's memory. Paddle takes uint16 for bfloat16."""
    return core.eager.Tensor(value=array, place=core.CPUPlace(), zero_copy=True)


def generator_state(state: Any) -> tuple[Any, ...]:
    *numbers, engine = state.__getstate__()
    return (*numbers, bytes(engine))


def as_generator_state(plain: tuple[Any, ...]) -> Any:
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__((*plain[:-1], list(plain[-1])))
    return state


def default_generators() -> dict[str, Any]:
    found = {"paddle": core.default_cpu_generator()}
    kind, _, index = paddle.get_device().partition(":")
    if kind in ("gpu", "xpu"):
        get = core.default_cuda_generator if kind == "gpu" else core.default_xpu_generator
        found[f"paddle-{kind}"] = get(int(index))
    elif kind != "cpu":
        place = paddle.CustomPlace(kind, int(index))
        found[f"paddle-{kind}"] = core.default_custom_device_generator(place)
    return found


def rng_tracker() -> Any:
    """Fleet's named generators, as for dropout under tensor parallelism."""
    module = sys.modules.get("paddle.distributed.fleet.layers.mpu.random")
    return module and module.get_rng_state_tracker()


def step_method(optimizer: Any) -> str:
    """The name of the method that ends each step. Trainers skip the hybrid optimizer's `step`."""
    is_hybrid = any(kind.__name__ == "HybridParallelOptimizer" for kind in type(optimizer).__mro__)
    return "_step" if is_hybrid else "step"


def tcp_store(host: str, port: int, serve: bool, timeout: int) -> Any:
    return core.TCPStore(host, port, serve, 0, timeout)  # 0: wait for no other rank


def shard_function(wrapper: Any) -> Callable[[str, Any, Any], Any] | None:
    """How `shard_optimizer` places a parameter's state, if not as the parameter."""
    function = wrapper._shard_fn
    return None if type(function).__name__ == "_ShardingStage0" else function


def fused_fully_shard() -> bool:
    """Whether `fully_shard` has made every optimizer step its buffers, and not the parameters."""
    module = sys.modules.get("paddle.distributed.auto_parallel.fully_shard_fusion")
    return module is not None and module.get_fsdp_context() is not None


def sharding_classes() -> list[type]:
    """The classes that take an optimizer over."""
    return [
        dygraph_sharding_optimizer.DygraphShardingOptimizer,
        dygraph_sharding_optimizer.DygraphShardingOptimizerV2,
        group_sharded_optimizer_stage2.GroupShardedOptimizerStage2,
        group_sharded_stage3.GroupShardedStage3,
    ]


def optimizer_of(owner: Any) -> Any:
    """What an instance of `sharding_classes` was given. None if its construction failed."""
    return vars(owner).get("_optim") or vars(owner).get("_inner_opt")


def live_instances(*bases: type) -> list[Any]:
    """All instances of these classes in the process. This walks the heap, so it is slow."""
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # the collector does not list frozen objects
    try:
        return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
    finally:
        if frozen:
            gc.freeze()
