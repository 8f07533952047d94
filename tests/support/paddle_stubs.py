"""Lets Paddle's real sharding classes train on CPU ranks over gloo. Runs in Paddle's environment.

These classes insist on an accelerator. The stubs answer their questions about the device, and
supply the collective and the kernels that a CPU build lacks. None decides where a shard lies.
They last until the process ends, so call them only on a rank.
"""

from functools import cache
from types import SimpleNamespace

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
    group_sharded_utils,
)
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.sharding import group_sharded
from paddle.optimizer import adamw

GPU_ALIGNMENT = 256  # bytes


class Overlay:
    """A module with some of its names replaced, to hand to one importer."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


@cache
def allow_sharding():
    """For `group_sharded_parallel` at any level, and fleet sharding with any of its options."""
    _pass_device_checks()
    _keep_storage_on_the_host()
    dist.reduce_scatter = _reduce_scatter
    dygraph_sharding_optimizer.DygraphShardingOptimizerV2.clear_grad = _zero_gradient_buffers


def _pass_device_checks():
    devices = Overlay(paddle.device, get_all_custom_device_type=lambda: ["cpu"])
    group_sharded.paddle = Overlay(paddle, device=devices)
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        module.core = Overlay(module.core, is_compiled_with_cuda=lambda: True)
        module.alignment["cpu"] = GPU_ALIGNMENT
    group_sharded_optimizer_stage2.paddle = Overlay(paddle, get_device=lambda: "cpu:0")
    clip = group_sharded_utils.GroupShardedClipGrad
    group_sharded_stage3.GroupShardedClipGrad = lambda inner, _, group: clip(inner, "cpu:0", group)
    numbered = Overlay(paddle.device, get_device=lambda: "cpu:0")
    group_sharded_utils.paddle = Overlay(paddle, device=numbered, set_device=lambda _: None)
    tensor_fusion_helper.get_current_device_type = lambda: "cpu"
    tensor_fusion_helper.alignment["cpu"] = GPU_ALIGNMENT


def _keep_storage_on_the_host():
    """Paddle fills a fused buffer from `parameter.cpu()`, which it takes to be a copy."""
    paddle.base.framework.EagerParamBase.cpu = lambda self: self.detach().clone()
    group_sharded_storage.cvt_to_device = lambda tensor, *_, **__: tensor
    group_sharded_stage3._device2cpu = lambda tensor, *_, **__: tensor.clone()


def _reduce_scatter(own_slice, whole, op=dist.ReduceOp.SUM, group=None, sync_op=True):
    """Gloo has none. `own_slice` is a view of `whole`, so reducing all of that fills it."""
    assert own_slice._is_shared_buffer_with(whole)
    dist.all_reduce(whole, op=op, group=group)
    return SimpleNamespace(wait=lambda: None)


def _zero_gradient_buffers(optimizer, set_to_zero=True):
    """On a CPU, Paddle's own way moves each gradient out of the buffer that is reduced."""
    for bucket in optimizer._comm_buffer_list:
        bucket.grad_storage.zero_()


@cache
def allow_bfloat16():
    """`Linear` and `Embedding` compute in fp32, and AdamW runs its fp32 kernel on the master."""
    functional, kernel = paddle.nn.functional, adamw._C_ops.adamw_

    def linear(layer, x):
        return functional.linear(_wide(x), _wide(layer.weight), _wide(layer.bias))

    def update(weight, gradient, rate, m1, m2, m2_max, power1, power2, master, *options):
        state = (rate, m1, m2, m2_max, power1, power2)
        if master is None:
            return kernel(weight, gradient, *state, None, *options)
        *before, _multi_precision, global_powers, amsgrad = options
        kernel(master, _wide(gradient), *state, None, *before, False, global_powers, amsgrad)
        paddle.assign(master.astype(weight.dtype), weight)
        return (None,) * 7

    paddle.nn.Linear.forward = linear
    paddle.nn.Embedding.forward = lambda layer, x: functional.embedding(x, _wide(layer.weight))
    adamw._C_ops = Overlay(adamw._C_ops, adamw_=update)


def _wide(tensor):
    return None if tensor is None else tensor.astype("float32")
