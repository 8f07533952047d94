"""Any module under FSDP1, ZeroRedundancyOptimizer or DeepSpeed, and its state as they gather it."""

import logging
import os
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from support import oracle

# Each layout, and a number of ranks that suits it. "-orig" is `use_orig_params`.
TORCH_LAYOUTS = {
    "fsdp1-full": 3,
    "fsdp1-full-orig": 4,
    "fsdp1-gradop": 2,
    "fsdp1-gradop-orig": 3,
    "fsdp1-hybrid": 4,
    "fsdp1-hybrid-orig": 4,
    "fsdp1-noshard": 2,
    "fsdp1-noshard-orig": 2,
    "zero-redundancy": 3,
}
# Any of them may end in "-bf16" or "-fp16". They need the mark `deepspeed`.
DEEPSPEED_LAYOUTS = {"deepspeed-0": 2, "deepspeed-1": 2, "deepspeed-2": 3, "deepspeed-3": 3}

_STRATEGIES = {
    "full": ShardingStrategy.FULL_SHARD,
    "gradop": ShardingStrategy.SHARD_GRAD_OP,
    "hybrid": ShardingStrategy.HYBRID_SHARD,
    "noshard": ShardingStrategy.NO_SHARD,
}


def wrap(model, layout, optimizer=torch.optim.AdamW, *, groups=None, units=(), options=None, **kw):
    """`{"model": ..., "optimizer": ...}`.

    `optimizer` is a class, built with `kw` on `groups(model)` or on all parameters. `units` are
    submodules that FSDP1 wraps on their own. `options` are for FSDP1, DDP, or `initialize`.
    """
    family, *variant = layout.split("-")
    groups, options = groups or (lambda m: m.parameters()), dict(options or {})
    if family == "fsdp1":
        if variant[0] == "hybrid":
            shape, names = (2, dist.get_world_size() // 2), ("replicate", "shard")
            options["device_mesh"] = init_device_mesh("cpu", shape, mesh_dim_names=names)
        with warnings.catch_warnings(action="ignore"):
            model = FullyShardedDataParallel(
                model,
                sharding_strategy=_STRATEGIES[variant[0]],
                auto_wrap_policy=CustomPolicy(lambda module: any(module is u for u in units)),
                use_orig_params="orig" in variant,
                device_id=torch.device("cpu"),
                **options,
            )
        return {"model": model, "optimizer": optimizer(groups(model), **kw)}
    if family == "zero":
        stepper = ZeroRedundancyOptimizer(list(groups(model)), optimizer, **kw)
        return {"model": DistributedDataParallel(model, **options), "optimizer": stepper}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        **{precision: {"enabled": True} for precision in variant[1:]},
        **options.pop("config", {}),
    }
    config["zero_optimization"] = {
        "stage": int(variant[0]),
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
        "stage3_param_persistence_threshold": 20,
        **config.get("zero_optimization", {}),
    }
    stepper = optimizer and optimizer(groups(model), **kw)
    engine = deepspeed().initialize(model=model, optimizer=stepper, config=config, **options)[0]
    return {"model": engine, "optimizer": engine.optimizer}


def deepspeed():
    """The package, quiet, and with nothing to compile."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def is_engine(model):
    return type(model).__name__ == "DeepSpeedEngine"


def step(state, loss):
    """The backward pass and the optimizer's step, under any layout."""
    if is_engine(state["model"]):
        state["model"].backward(loss)
        state["model"].step()
    else:
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def gathered(state):
    """Collective: weights, masters, moments and steps, under the names that a checkpoint gives."""
    model, optimizer = state["model"], state["optimizer"]
    if is_engine(model):
        return _from_deepspeed(model)
    if isinstance(model, FullyShardedDataParallel):
        # On a CPU, "offloading" would leave every moment a view of one reused buffer.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        full = model.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
        with warnings.catch_warnings(action="ignore"), full:
            weights = model.state_dict()
            moments = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
        return _named(weights, moments)
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        shares = [None] * optimizer.world_size
        names = {p: name for name, p in model.module.named_parameters()}
        mine = {names[p]: fields for p, fields in optimizer.optim.state.items()}
        dist.all_gather_object(shares, mine, optimizer.process_group)
        moments = {name: fields for share in shares for name, fields in share.items()}
        return _named(model.module.state_dict(), moments)
    return oracle.gathered(model, optimizer)


def _named(weights, moments):
    found = {f"model/{name}": tensor for name, tensor in weights.items()}
    for name, fields in moments.items():
        found |= {f"optimizer/model/{name}/{field}": value for field, value in fields.items()}
    return {k: oracle.whole(v) if isinstance(v, torch.Tensor) else v for k, v in found.items()}


def _from_deepspeed(engine):
    package, module, optimizer = deepspeed(), engine.module, engine.optimizer
    with package.zero.GatheredParameters(list(module.parameters())):
        weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if engine.zero_optimization_stage() == 0:
        stepped = {p: p for p in trained.values()}
        if hasattr(optimizer, "fp32_groups"):
            pairs = zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True)
            stepped = {p: m for pair in pairs for p, m in zip(*pair, strict=True)}
        masters = {name: stepped[p] for name, p in trained.items()}
        moments = {name: optimizer.state.get(m, {}) for name, m in masters.items()}
    else:
        if engine.zero_optimization_stage() < 3:  # it links them when only one group has stepped
            optimizer._hp_optimizer_states_linked = False
            optimizer._lazy_init_hp_params_optimizer_state()
        # A flat buffer has one step for all its parameters, and here all buffers step together.
        sample = next(iter(optimizer.optimizer.state.values()), {})
        masters = {name: package.utils.safe_get_full_fp32_param(p) for name, p in trained.items()}
        moments = {
            name: {
                key: value if key == "step" else package.utils.safe_get_full_optimizer_state(p, key)
                for key, value in sample.items()
            }
            for name, p in trained.items()
        }
    return _named(weights, moments) | {
        f"master/model/{name}": oracle.whole(master)
        for name, master in masters.items()
        if master.dtype != trained[name].dtype
    }
