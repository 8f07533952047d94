"""A Paddle optimizer's state, by parameter."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.errors import StateMismatchError, some
from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.offload import OffloadedAdam, offloaded_shard
from anyshard.layout import Layout, Shape
from anyshard.state.frontend import Allocation, ModuleTensor, OptimizerView, ParamGroup

# Adam's moments have one name in checkpoints, whichever framework or tool wrote them.
_ADAM = {"moment1": "exp_avg", "moment2": "exp_avg_sq", "moment2_max": "max_exp_avg_sq"}
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")  # one number, even if the parameter's shard is too
UNSUPPORTED = {
    "DygraphShardingOptimizerV2": "fleet sharding with split_param",
    "GroupShardedOptimizerStage2": "group_sharded_parallel",
    "_OptimizerWrapper": "group_sharded_parallel",
    "LBFGS": "LBFGS",
    "LookAhead": "LookAhead",
    "ModelAverage": "ModelAverage",
    "DistributedFusedLamb": "DistributedFusedLamb",
}
_GATES = "_anyshard_gates"


def _unsupported(what: str) -> StateMismatchError:
    return StateMismatchError(
        f"the state of {what} cannot be saved or loaded. Use plain fleet sharding or "
        "shard_optimizer around one of paddle.optimizer's, or leave the optimizer out of the state"
    )


def load_schedule(scheduler: Any, state: Any) -> None:
    scheduler.set_state_dict(state)
    if isinstance(scheduler, CosineAnnealingWarmRestarts):  # its state lacks its place in a cycle
        place, length = scheduler.last_epoch, scheduler.T_0
        while place >= length and scheduler.T_mult > 1:
            place, length = place - length, length * scheduler.T_mult
        scheduler.T_cur, scheduler.T_i = place % length, length


class PaddleOptimizer(OptimizerView):
    def __init__(self, optimizer: Any) -> None:
        self._outer, self._place_state, everyones = optimizer, None, None
        while True:
            names = private.lineage(type(optimizer))
            if what := next((UNSUPPORTED[name] for name in names if name in UNSUPPORTED), None):
                raise _unsupported(what)
            wrapper = next((name for name in names if name in private.OPTIMIZER_WRAPPERS), None)
            if wrapper is None:
                break
            if wrapper == "DygraphShardingOptimizer":
                everyones, fused = private.sharding_of(optimizer)
                self.label = "fleet sharding"
                if fused:
                    raise _unsupported("fleet sharding with tensor_fusion or comm_overlap")
            elif wrapper == "_ShardOptimizer":
                self._place_state = private.shard_function(optimizer)
                if optimizer.enable_tensor_fusion:
                    raise _unsupported("shard_optimizer with tensor fusion")
            optimizer = getattr(optimizer, private.OPTIMIZER_WRAPPERS[wrapper])
        self.internals = internals = private.OptimizerInternals(optimizer)
        if unmatched := internals.apply_pending_state():
            raise StateMismatchError(
                f"`set_state_dict` gave the optimizer {some(unmatched, 3)}, which belong to none "
                "of its parameters, and left some of these without state. Build the model so that "
                "it gets the same generated names, or start from a fresh optimizer"
            )
        own = (k for k in type(optimizer).__mro__ if k.__module__.startswith("paddle.optimizer."))
        kind = next((k for k in own if k is not paddle.optimizer.Optimizer), type(optimizer))
        self.algorithm = "Adam" if kind.__name__ == "AdamW" else kind.__name__
        self._names = _ADAM if self.algorithm == "Adam" else {}
        self._fields = {saved: field for field, saved in self._names.items()}
        self._kept = set(map(id, internals.parameters()))
        self._groups = internals.groups() or [{"params": everyones or internals.parameters()}]
        self._masters: dict[ModuleTensor, Any] = {}
        self._offload = OffloadedAdam.of(internals)

    def groups(self) -> list[ParamGroup]:
        return [ParamGroup(self._settings(g), [id(p) for p in g["params"]]) for g in self._groups]

    def _settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        rate, scale = self.internals.rate, float(group.get("learning_rate", 1.0))
        settings = {key: group.get(key, value) for key, value in self.internals.defaults().items()}
        if "beta1" in settings and "beta2" in settings:
            settings["betas"] = settings.pop("beta1"), settings.pop("beta2")
        if "epsilon" in settings:
            settings["eps"] = settings.pop("epsilon")
        scheduled = isinstance(rate, LRScheduler)
        settings |= {"schedule": rate.state_dict()} if scheduled else {"base_lr": rate}
        return settings | {"lr": float(rate() if scheduled else rate) * scale, "lr_scale": scale}

    def _update(self, group: dict[str, Any], saved: Mapping[str, Any]) -> None:
        internals, grouped = self.internals, self.internals.groups() is not None
        given = dict(zip(("beta1", "beta2"), saved.get("betas", ()), strict=False))
        given |= {"epsilon" if key == "eps" else key: value for key, value in saved.items()}
        for key in internals.defaults().keys() & given.keys():
            if grouped:
                group[key] = given[key]
            else:
                internals.set_default(key, given[key])
        scale = saved.get("lr_scale")
        if isinstance(internals.rate, LRScheduler):
            if "schedule" in saved:
                load_schedule(internals.rate, saved["schedule"])
        elif "lr" in saved and not grouped:
            internals.optimizer.set_lr(saved["lr"])
        elif "base_lr" in saved:
            internals.optimizer.set_lr(saved["base_lr"])
        elif "lr" in saved and internals.rate:
            scale = saved["lr"] / internals.rate
        # A parameter's own multiplier stays, unless its group's has changed.
        if grouped and scale is not None and scale != group.get("learning_rate", 1.0):
            group["learning_rate"] = scale
            for parameter in group["params"]:
                parameter.optimize_attr["learning_rate"] = scale

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:
        if not self.internals.multi_precision:
            return
        for parameter in (p for group in self._groups for p in group["params"]):
            member = members.get(id(parameter))
            if member is None or parameter.dtype not in tensors.HALF:
                continue
            master = self.internals.master(parameter)
            if master is None and not member.trainable:
                continue
            if id(parameter) not in self._kept:
                nothing = Layout(member.local.layout.shape, (0,), ())
                member.master = LocalShard(np.empty(0, np.uint32), "float32", nothing)
                continue
            if master is None:  # as the first step would make it; kept only if a load succeeds
                master = parameter.detach().astype("float32")
                if self._offload is not None:
                    master = self._offload.move_out(master)
                self._masters[member] = master
            member.master = self._local(member, "master", master)

    def _local(self, member: ModuleTensor, field: str, tensor: Any) -> LocalShard | None:
        """The tensor with its global layout, if that is known."""
        local = offloaded_shard(tensor) or tensors.local_of(tensor, f"{field} of {member.path}")
        shape, layout = local.layout.shape, member.local.layout
        if field in _POWERS or (member.tensor.is_dist() and shape == layout.shape):
            return local
        if shape == layout.local_shape:
            return local._replace(layout=layout)
        return local if shape == (1,) else None

    def keeps(self, member: ModuleTensor) -> bool:
        return id(member.tensor) in self._kept

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        return {
            self._names.get(field, field): self._local(member, field, tensor) or tensor
            for field, tensor in self.internals.state(member.tensor).items()
        }

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        parameter, layout = member.tensor, member.local.layout
        field = self._fields.get(field, field)
        like_parameter = shape == layout.shape and not own and field not in _POWERS
        if not (like_parameter or own or layout.is_whole or shape == (1,)):
            return None
        wanted = tuple(parameter.shape) if like_parameter else shape
        if self.algorithm == "Adam" and not self.internals.low_precision_moments:
            # Paddle's kernels take no 16-bit moments, which PyTorch keeps for 16-bit weights.
            dtype = "float32" if dtype in ("float16", "bfloat16") else dtype
            dtype = "float64" if parameter.dtype == paddle.float64 else dtype
        tensor = self.internals.state(parameter).get(field)
        if tensor is None or (tensors.NAMES[tensor.dtype], tuple(tensor.shape)) != (dtype, wanted):
            tensor = self._empty(parameter, field, dtype, wanted)
        local = self._local(member, field, tensor) if like_parameter else None
        return Allocation(tensor, local or tensors.local_of(tensor, f"{field} of {member.path}"))

    def _empty(self, parameter: Any, field: str, dtype: str, shape: Shape) -> Any:
        if field in _POWERS and not parameter.is_dist():
            return tensors.empty(dtype, shape, "cpu")
        if self._offload is not None:
            return self._offload.empty(dtype, shape)
        if self._place_state is not None:
            return self._place_state(field, parameter, tensors.empty(dtype, shape))
        if field in _POWERS:
            return tensors.replicated(parameter, dtype, shape)
        return tensors.empty_like(parameter, dtype, shape)

    def install(
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        for member, state in states.items():
            if id(member.tensor) in self._kept:
                if member in self._masters:
                    self.internals.set_master(member.tensor, self._masters[member])
                fields = {self._fields.get(key, key): tensor for key, tensor in state.items()}
                self.internals.set_state(member.tensor, fields)
        self.internals.forget_caches()
        for group, saved in zip(self._groups, settings, strict=True):
            self._update(group, saved or {})

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        # Through `vars`, since a wrapper may pass new attributes on to what it wraps.
        attributes, original, pending = vars(self._outer), self._outer.step, [callback]
        before = {"step": original} if "step" in attributes else {}

        def step(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            for call in pending:
                call()
            return result

        def stop() -> None:
            pending.clear()
            if attributes.get("step") is step:
                del attributes["step"]
                attributes.update(before)

        attributes["step"] = step
        return stop

    def wait_for_save(self, events: StagingEvents) -> None:
        if self._offload is not None:
            self._offload.readers.add(events)
        attributes = vars(self.internals.optimizer)
        if _GATES not in attributes:
            self.internals.before_update(lambda: [g.copied.wait() for g in attributes[_GATES]])
        attributes[_GATES] = [g for g in attributes.get(_GATES, ()) if not g.copied.is_set()]
        attributes[_GATES].append(events)


def refresh_masters(optimizer: Any, parameters: Collection[int]) -> None:
    """Make the masters of these parameters, given by identity, equal to them."""
    if not private.has_masters(optimizer):
        return
    internals = private.OptimizerInternals(optimizer)
    offload = OffloadedAdam.of(internals)
    for parameter in internals.parameters():
        if id(parameter) in parameters and internals.master(parameter) is not None:
            master = parameter.detach().astype("float32")
            internals.set_master(parameter, master if offload is None else offload.move_out(master))
            internals.forget_caches()
