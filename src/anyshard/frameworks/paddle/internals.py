"""The private state of Paddle's optimizers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle

from anyshard.frameworks.paddle.private import base_names, has_memory, is_plain

_MULTI_TENSOR = (
    *("param", "moment1", "moment2", "moment2_max", "beta1_pow_acc", "beta2_pow_acc"),
    *("velocity", "master_weight", "regularization_method", "regularization_coeff"),
)
_CHECK = "_anyshard_check"  # an attribute of the optimizer
_DECAYS = "_apply_decay_param_fun"
_SETTINGS = ("beta1", "beta2", "epsilon", "momentum", "rho")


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

    def fingerprint(self) -> object:
        """A value that changes when a wrapper replaces the parameters or moves their memory."""
        trained = next((p for p in self.parameters() if not p.stop_gradient), None)
        address = trained.data_ptr() if trained is not None and is_plain(trained) else 0
        kept_whole = hasattr(trained, "unslice")  # by stage 3, which moves only large parameters
        return id(self.optimizer._param_groups), address, kept_whole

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
        if getattr(self.optimizer, "_use_lowprecision_moment", False):
            return True
        return "AdamW_16Bit" in base_names(type(self.optimizer))  # PaddleNLP's

    @property
    def multi_tensor(self) -> bool:
        return bool(getattr(self.optimizer, "_use_multi_tensor", False))

    def master(self, parameter: Any) -> Any:
        return getattr(self.optimizer, "_master_weights", {}).get(parameter.name)

    def set_master(self, parameter: Any, master: Any) -> None:
        old = self.master(parameter)
        master.name = f"{parameter.name}_fp32_master_0" if old is None else old.name
        self.optimizer._master_weights[parameter.name] = master

    def state_key(self, parameter: Any) -> str:
        master = self.master(parameter)
        return str((master if master is not None and self.multi_precision else parameter).name)

    def state(self, parameter: Any) -> dict[str, Any]:
        name, tables = self.state_key(parameter), self.optimizer._accumulators.items()
        return {key.removeprefix(self._prefix): t[name] for key, t in tables if name in t}

    def field(self, parameter: Any, field: str) -> Any:
        """One tensor of a parameter's state, or None."""
        table = self.optimizer._accumulators.get(self._prefix + field)
        return table.get(self.state_key(parameter)) if table else None

    def set_state(self, parameter: Any, state: Mapping[str, Any]) -> None:
        """Replace a parameter's state. The next step creates any field that is missing."""
        name, tables = self.state_key(parameter), self.optimizer._accumulators
        for key in list(tables):
            tables[key].pop(name, None)
            if not tables[key]:
                del tables[key]
        for field, tensor in state.items():
            tensor.name = f"{name}_{self._prefix}{field}_0"
            tables[self._prefix + field][name] = tensor
        self.optimizer._already_create_accumulator.discard(parameter.name)

    def keys_of_none_of(self, stepped: list[Any]) -> list[str]:
        """The keys of the state that belongs to none of these tensors."""
        known = set(map(self.state_key, stepped))
        tables = self.optimizer._accumulators.values()
        return sorted({key for table in tables for key in table} - known)

    @property
    def has_state(self) -> bool:
        return bool(self.optimizer._accumulators)

    def has_state_for_any(self, stepped: list[Any]) -> bool:
        tables = self.optimizer._accumulators.values()
        return any(self.state_key(p) in table for table in tables for p in stepped)

    def has_tables_apart_from(self, other: "OptimizerInternals") -> bool:
        tables = vars(self.optimizer).get("_accumulators")
        return bool(tables) and tables is not other.optimizer._accumulators

    @contextmanager
    def state_for_a_moment(self) -> Iterator[None]:
        """Within the block, tensors that were never stepped have the state of a first step."""
        trained = (p for p in self.parameters() if has_memory(p) and not p.stop_gradient)
        fresh = [(p, self.master(p)) for p in trained if not self.state(p)]
        try:
            if fresh:
                with paddle.utils.unique_name.guard():  # so that no generated name is used up
                    self._create_state([parameter for parameter, _ in fresh])
            yield
        finally:
            for parameter, master in fresh:
                self.set_state(parameter, {})
                if master is None and self.master(parameter) is not None:
                    del self.optimizer._master_weights[parameter.name]

    def _create_state(self, parameters: list[Any]) -> None:
        with paddle.no_grad():
            block = paddle.base.framework.default_main_program().global_block()
            self.optimizer._create_accumulators(block, parameters)

    def forget_caches(self) -> None:
        """Drop the lists in which a multi-tensor step keeps the tensors that it first found."""
        if self.multi_tensor:
            for attribute in (f"_{name}_dict" for name in _MULTI_TENSOR):
                if hasattr(self.optimizer, attribute):
                    setattr(self.optimizer, attribute, self.optimizer._create_multi_tensor_dict())
            self.optimizer._master_weight_dict["FP32_DenseTensor"] = None

    @property
    def has_pending_state(self) -> bool:
        return bool(self.optimizer._accumulators_holder)

    def apply_pending_state(self, stepped: list[Any]) -> list[str]:
        """Apply now the state that `set_state_dict` has put aside until the next step.

        If that step would fail, nothing changes, and the keys that fit no parameter are returned.
        """
        optimizer = self.optimizer
        keys = [{p.name, self.state_key(p)} for p in stepped]
        names = set().union(*keys)
        owners = {
            key: names.intersection(key[:i] for i, letter in enumerate(key) if letter == "_")
            for key in optimizer._accumulators_holder
        }
        served = {name for found in owners.values() for name in found}
        waiting = [p for p, own in zip(stepped, keys, strict=True) if own & served]
        unmatched = [key for key, found in owners.items() if not found]
        unserved = (p for p, own in zip(stepped, keys, strict=True) if not own & served)
        if unmatched and not all(p.stop_gradient for p in unserved):
            return unmatched
        self._create_state(waiting)
        self.drop_pending_state()
        return []

    def drop_pending_state(self) -> None:
        self.optimizer._accumulators_holder = {}

    def before_update(self, wait: Callable[[], object]) -> None:
        """Call `wait` before state changes. Paddle has no hooks, but all steps pass these two."""

        def wait_first(original: Any, *args: Any, **kwargs: Any) -> Any:
            wait()
            return original(*args, **kwargs)

        self._wrap("_apply_optimize", wait_first)
        self._wrap("_create_accumulators", wait_first)

    def check_before_next_update(self, check: Callable[[], None] | None) -> None:
        """Call `check` before each update until it has passed once. It replaces any earlier one."""
        attributes = vars(self.optimizer)

        def check_first(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.run_check()
            attributes[_CHECK] = None
            return original(*args, **kwargs)

        if check is not None and _CHECK not in attributes:
            self._wrap("_apply_optimize", check_first)
        if check is not None or _CHECK in attributes:
            attributes[_CHECK] = check

    def run_check(self) -> None:
        """Call now what `check_before_next_update` was given, if that is still to pass."""
        if (check := vars(self.optimizer).get(_CHECK)) is not None:
            check()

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
        """With `partial`, so that a deep copy of the optimizer calls its own method."""
        setattr(self.optimizer, name, partial(wrapper, getattr(self.optimizer, name)))
