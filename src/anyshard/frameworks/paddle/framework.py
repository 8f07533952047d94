"""Classifies Paddle's objects, and hands each to the code that knows it."""

import os
from collections.abc import Hashable
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight
from paddle.optimizer.lr import LRScheduler

from anyshard.frameworks.paddle import offload, parallel, private, tensors
from anyshard.frameworks.paddle.communicator import communicator_of
from anyshard.frameworks.paddle.layers import PaddleLayer
from anyshard.frameworks.paddle.optimizers import PaddleOptimizer
from anyshard.frameworks.paddle.parallel import group_sharded
from anyshard.frameworks.paddle.settings import load_schedule
from anyshard.layout import Shape
from anyshard.ranks.communicator import Communicator
from anyshard.state.frontend.framework import Category, Framework
from anyshard.state.frontend.modules import ModuleView
from anyshard.state.frontend.objects import Generator, Stateful
from anyshard.state.frontend.optimizers import OptimizerView, ParamGroup, SchedulerView

_OPTIMIZERS = {"Optimizer", *private.OPTIMIZER_WRAPPERS, *parallel.UNSUPPORTED_OPTIMIZERS}


def _distributed() -> bool:
    return bool(dist.is_initialized() and dist.get_world_size() > 1)


def _tracked(tracker: Any, name: str) -> Generator:
    """One of the named generators that fleet's tracker swaps in, as for tensor-parallel dropout."""

    def seed(number: int) -> None:
        with tracker.rng_state(name):
            *_, generator = private.default_generators().values()
            generator.manual_seed(number)

    return Generator(
        lambda: [private.generator_state(s) for s in tracker.get_states_tracker()[name]],
        lambda states: tracker.set_states_tracker(
            {name: [private.as_generator_state(state) for state in states]}
        ),
        seed,
    )


class Paddle(Framework):
    """The front end for Paddle's tensors, layers, optimizers, schedulers and generators."""

    name = "paddle"
    local = staticmethod(parallel.local_of)

    def category(self, kind: type) -> Category | None:
        if issubclass(kind, paddle.Tensor | ShardedWeight):  # `local` refuses the second
            return "tensor"
        if issubclass(kind, paddle.nn.Layer):
            return "module"
        if issubclass(kind, LRScheduler):
            return "scheduler"
        if private.first_base_in(kind, _OPTIMIZERS) or self.recognises(kind):
            return "optimizer"
        return "generator" if "Generator" in private.base_names(kind) else None

    def recognises(self, kind: type) -> bool:
        """A wrapper that describes its optimizer's state, as Paddle's do, needs no base class."""
        wanted = ("step", "set_state_dict", "sharded_state_dict")
        return all(hasattr(kind, name) for name in wanted) and not hasattr(kind, "load_state_dict")

    def empty(self, dtype: str, shape: Shape, origin: str, like: Any = None) -> Any:
        if like is None:
            return tensors.empty(dtype, shape)
        return tensors.empty_like(like, dtype, shape)

    def version(self, tensor: Any) -> Hashable:
        return None if tensor.is_dist() else int(tensor.inplace_version)

    def written(self, tensor: Any) -> None:
        if group_sharded.is_sliced(tensor):
            group_sharded.drop_copies(tensor)

    def generator(self, value: Any) -> Generator:
        return Generator(
            lambda: private.generator_state(value.get_state()),
            lambda state: value.set_state(private.as_generator_state(state)),
            value.manual_seed,
        )

    def generators(self) -> dict[str, Generator]:
        found = {name: self.generator(g) for name, g in private.default_generators().items()}
        if tracker := private.rng_tracker():
            found |= {f"fleet-{name}": _tracked(tracker, name) for name in tracker.states_}
        return found

    def module(self, value: Any, name: str) -> ModuleView:
        return PaddleLayer(value, name)

    def optimizer(self, value: Any) -> OptimizerView:
        return PaddleOptimizer(value)

    def scheduler(self, value: Any) -> SchedulerView:
        """Paddle's scheduler gives one rate, and knows nothing of parameters."""
        stateful = Stateful(value.state_dict, partial(load_schedule, value))
        return SchedulerView(stateful, [ParamGroup({}, [])], frozenset())

    def offload(self, optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
        unwrapped = parallel.unwrap(optimizer)
        offload.attach(unwrapped.internals).offload(unwrapped.stepped(), to, master_weights)

    def reload(self, optimizer: Any) -> None:
        unwrapped = parallel.unwrap(optimizer)
        if offloaded := offload.OffloadedAdam.of(unwrapped.internals):
            offloaded.reload(unwrapped.stepped())

    def communicator(self, group: Any) -> Communicator | None:
        return communicator_of(group) if _distributed() else None

    def all_gather(self, value: Any, group: Any) -> tuple[int, list[Any]]:
        if not _distributed() or (group is not None and group.nranks == 1):
            return 0, [value]
        gathered: list[Any] = []
        dist.all_gather_object(gathered, value, group)
        return dist.get_rank(group), gathered
