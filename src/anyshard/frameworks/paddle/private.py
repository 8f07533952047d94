"""Every use of Paddle's private API, so that a new release has one place to break."""

import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

import paddle
from paddle.base import core

from anyshard.format.dtypes import Array

# By class name: the attribute that holds the real layer or optimizer.
LAYER_WRAPPERS = {
    "DataParallel": "_layers",
    "MetaParallelBase": "_layers",
    "MixPrecisionLayer": "_layers",
    "LoRAModel": "model",
}
OPTIMIZER_WRAPPERS = {
    "HybridParallelOptimizer": "_inner_opt",
    "DygraphShardingOptimizer": "_inner_opt",
    "MixPrecisionOptimizer": "_inner_opt",
    "_ShardOptimizer": "_inner_opt",
}
_MULTI_TENSOR = (
    *("param", "moment1", "moment2", "moment2_max", "beta1_pow_acc", "beta2_pow_acc"),
    *("velocity", "master_weight", "regularization_method", "regularization_coeff"),
)
_DECAYS = "_apply_decay_param_fun"
_SETTINGS = ("beta1", "beta2", "epsilon", "momentum", "rho")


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


def tcp_store(host: str, port: int, serve: bool, timeout: int) -> Any:
    return core.TCPStore(host, port, serve, 0, timeout)  # 0: wait for no other rank


def shard_function(wrapper: Any) -> Callable[[str, Any, Any], Any] | None:
    """How `shard_optimizer` places a parameter's state, if not as the parameter."""
    function = wrapper._shard_fn
    return None if type(function).__name__ == "_ShardingStage0" else function


def all_parameters(wrapper: Any) -> list[Any]:
    """The parameters of all ranks, from fleet sharding's wrapper."""
    return wrapper._origin_parameter_list  # type: ignore[no-any-return]


def has_masters(optimizer: Any) -> bool:
    """Safe to ask of a wrapper, or of an optimizer whose construction failed."""
    return bool(vars(optimizer).get("_master_weights"))


class OptimizerInternals:
    """Reads, writes and hooks the private state of a plain, unwrapped optimizer.

    Paddle keeps a table for each field, such as `moment1`. Its keys are generated names, such as
    `linear_0.w_0`: that of the parameter, or of its master if it has one.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._prefix = "" if optimizer._name is None else f"{optimizer._name}_"

    def groups(self) -> list[dict[str, Any]] | None:
        """The parameter groups, or None if the optimizer was given one flat list."""
        groups: list[Any] = self.optimizer._param_groups
        return groups if groups and isinstance(groups[0], dict) else None

    def parameters(self) -> list[Any]:
        groups = self.groups()
        return [p for g in groups for p in g["params"]] if groups else self.optimizer._param_groups

    @property
    def rate(self) -> Any:
        """The learning rate: a float or a scheduler."""
        return self.optimizer._learning_rate

    def defaults(self) -> dict[str, Any]:
        """The settings that are numbers. Weight decay is not one if a function exempts from it."""
        found = {key: getattr(self.optimizer, f"_{key}", None) for key in _SETTINGS}
        if isinstance(self.optimizer, paddle.optimizer.AdamW) and not vars(self.optimizer)[_DECAYS]:
            found["weight_decay"] = self.optimizer._weight_decay
        return {key: value for key, value in found.items() if isinstance(value, int | float)}

    def set_default(self, key: str, value: float) -> None:
        setattr(self.optimizer, f"_{key}", value)

    @property
    def multi_precision(self) -> bool:
        return bool(getattr(self.optimizer, "_multi_precision", False))

    def enable_multi_precision(self) -> None:
        self.optimizer._multi_precision = True

    @property
    def low_precision_moments(self) -> bool:
        return bool(getattr(self.optimizer, "_use_lowprecision_moment", False))

    @property
    def multi_tensor(self) -> bool:
        return bool(getattr(self.optimizer, "_use_multi_tensor", False))

    def master(self, parameter: Any) -> Any:
        return getattr(self.optimizer, "_master_weights", {}).get(parameter.name)

    def set_master(self, parameter: Any, master: Any) -> None:
        old = self.master(parameter)
        master.name = f"{parameter.name}_fp32_master_0" if old is None else old.name
        self.optimizer._master_weights[parameter.name] = master

    def _state_key(self, parameter: Any) -> str:
        master = self.master(parameter)
        return str((parameter if master is None else master).name)

    def state(self, parameter: Any) -> dict[str, Any]:
        name, tables = self._state_key(parameter), self.optimizer._accumulators.items()
        return {key.removeprefix(self._prefix): t[name] for key, t in tables if name in t}

    def set_state(self, parameter: Any, state: Mapping[str, Any]) -> None:
        """Replace a parameter's state. The next step creates any field that is missing."""
        name, tables = self._state_key(parameter), self.optimizer._accumulators
        for key in list(tables):
            tables[key].pop(name, None)
            if not tables[key]:
                del tables[key]
        for field, tensor in state.items():
            tensor.name = f"{name}_{self._prefix}{field}_0"
            tables[self._prefix + field][name] = tensor
        self.optimizer._already_create_accumulator.discard(parameter.name)

    def forget_caches(self) -> None:
        """Drop the lists in which a multi-tensor step keeps the tensors that it first found."""
        if self.multi_tensor:
            for attribute in (f"_{name}_dict" for name in _MULTI_TENSOR):
                if hasattr(self.optimizer, attribute):
                    setattr(self.optimizer, attribute, self.optimizer._create_multi_tensor_dict())
            self.optimizer._master_weight_dict["FP32_DenseTensor"] = None

    def apply_pending_state(self) -> list[str]:
        """Apply now the state that `set_state_dict` has put aside until the next step.

        If that step would fail, nothing changes, and the keys that fit no parameter are returned.
        """
        optimizer = self.optimizer
        if not optimizer._accumulators_holder:
            return []
        names = {p.name for p in self.parameters()}
        owners = {
            key: names.intersection(key[:i] for i, letter in enumerate(key) if letter == "_")
            for key in optimizer._accumulators_holder
        }
        served = {name for found in owners.values() for name in found}
        waiting = [p for p in self.parameters() if p.name in served]
        unmatched = [key for key, found in owners.items() if not found]
        if unmatched and not all(p.stop_gradient or p.name in served for p in self.parameters()):
            return unmatched
        with paddle.no_grad():
            block = paddle.base.framework.default_main_program().global_block()
            optimizer._create_accumulators(block, waiting)
        optimizer._accumulators_holder = {}
        return []

    def before_update(self, wait: Callable[[], object]) -> None:
        """Call `wait` before state changes. Paddle has no hooks, but all steps pass these two."""

        def wait_first(original: Any, *args: Any, **kwargs: Any) -> Any:
            wait()
            return original(*args, **kwargs)

        self._wrap("_apply_optimize", wait_first)
        self._wrap("_create_accumulators", wait_first)

    def after_creation(self, created: Callable[[Any], None]) -> None:
        """Have state created for one parameter at a time, and call `created` after each."""

        def create(original: Any, block: Any, parameters: Any) -> None:
            if isinstance(parameters, dict):
                parameters = self.optimizer._update_param_group(parameters)
            for parameter in parameters:
                original(block, [parameter])
                created(parameter)

        self._wrap("_create_accumulators", create)

    def around_update(self, update: Callable[[Any, Callable[[bool], None]], None]) -> None:
        """Route each parameter's update through `update(parameter, run)`.

        `run(False)` is Paddle's own update. `run(True)` updates the master as if it were the
        parameter, in fp32, and leaves the parameter as it was.
        """

        def append(original: Any, block: Any, item: Any) -> None:
            optimizer = self.optimizer
            parameter, gradient = (
                optimizer._update_param_group(item) if isinstance(item, dict) else item
            )

            def run(on_master: bool) -> None:
                if not on_master:
                    original(block, (parameter, gradient))
                    return
                master, decays = self.master(parameter), vars(optimizer).get(_DECAYS)
                master.optimize_attr = getattr(parameter, "optimize_attr", None)
                setattr(optimizer, _DECAYS, decays and (lambda _: decays(parameter.name)))
                try:
                    original(block, (master, gradient.astype("float32")))
                finally:
                    setattr(optimizer, _DECAYS, decays)

            update(parameter, run)

        self._wrap("_append_optimize_op", append)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(self.optimizer, name)
        setattr(self.optimizer, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
