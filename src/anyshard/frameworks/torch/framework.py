"""Sorts PyTorch's objects, and hands each to the code that knows it."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError, printable
from anyshard.format.values import Packed
from anyshard.frameworks.torch import composite, private, tensors
from anyshard.frameworks.torch import offload as offloading
from anyshard.frameworks.torch.communicator import TorchCommunicator, process_group
from anyshard.frameworks.torch.modules import TorchModule, traits
from anyshard.frameworks.torch.optimizers import TorchOptimizer
from anyshard.frameworks.torch.parallel import deepspeed, fsdp1
from anyshard.frameworks.torch.parallel.flat import FlatOptimizer
from anyshard.frameworks.torch.parallel.zero1 import RedundancyOptimizer, local_optimizer
from anyshard.layout import Shape
from anyshard.ranks.communicator import Communicator
from anyshard.state.frontend import (
    Category,
    Framework,
    Generator,
    ModuleView,
    OptimizerView,
    SchedulerView,
    Stateful,
)

_PER_GROUP = frozenset(
    {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
)
# Each keeps what it wraps in the attribute that is the key here.
_WRAPPERS = {
    "optimizer": [
        ("accelerate.optimizer", "AcceleratedOptimizer"),
        ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
        ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
    ],
    "scheduler": [("accelerate.scheduler", "AcceleratedScheduler")],
}


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_composite(value: Any) -> bool:
    return not tensors.is_dtensor(type(value)) and tensors.is_composite(value)


def _wraps(kind: type, what: str) -> bool:
    return any(private.derives(kind, module, name) for module, name in _WRAPPERS[what])


def _bare(value: Any, what: str) -> Any:
    """The optimizer or scheduler within a trainer's wrappers."""
    while _wraps(type(value), what):
        value = getattr(value, what)
    return value


def _stepper(value: Any) -> Any:
    """The optimizer that computes this rank's steps."""
    optimizer = _bare(value, "optimizer")
    return deepspeed.wrapper_of(optimizer) or local_optimizer(optimizer) or optimizer


def _optimizer_view(optimizer: Any) -> OptimizerView:
    if (local := local_optimizer(optimizer)) is not None:
        return RedundancyOptimizer(optimizer, _optimizer_view(local))
    view = offloading.view(optimizer, TorchOptimizer(optimizer))
    contents = fsdp1.contents(optimizer)
    return view if contents is None else FlatOptimizer(view, contents)


def _generator(get: Any, assign: Any, seed: Any) -> Generator:
    return Generator(
        lambda: get().numpy().tobytes(),
        lambda state: assign(torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)),
        seed,
    )


class Torch(Framework):
    name = "torch"

    def category(self, kind: type) -> Category | None:
        if issubclass(kind, torch.Tensor):
            return "tensor"
        if issubclass(kind, torch.nn.Module) or traits(kind).wrapped:
            return "module"
        if issubclass(kind, torch.optim.Optimizer) or deepspeed.is_optimizer(kind):
            return "optimizer"
        if issubclass(kind, LRScheduler) or _wraps(kind, "scheduler"):
            return "scheduler"
        return "generator" if issubclass(kind, torch.Generator) else None

    def local(self, tensor: Any, name: str) -> LocalShard:
        return tensors.local_of(tensor, name)

    def origin(self, tensor: Any) -> str:
        return "torch" if tensor.is_cpu else f"torch:{tensor.device.type}"

    def is_dense(self, tensor: Any) -> bool:
        return not (tensor.is_sparse or _is_composite(tensor))

    def empty(self, dtype: str, shape: Shape, origin: str, like: Any = None) -> Any:
        if like is not None:
            return tensors.empty_like(like, dtype, shape)
        on_gpu = origin == "torch:cuda" and torch.cuda.is_available()
        return tensors.empty(dtype, shape, "cuda" if on_gpu else "cpu")

    def version(self, tensor: Any) -> Hashable:
        data = private.local_tensor(tensor) if tensors.is_dtensor(type(tensor)) else tensor
        return private.version(tensor), private.version(data)

    def written(self, tensor: Any) -> None:
        tensors.written(tensor)

    def pack(self, value: Any) -> Packed | None:
        if isinstance(value, torch.dtype | torch.device):
            return Packed("torch", type(value).__name__, str(value).removeprefix("torch."))
        if isinstance(value, torch.Size):
            return Packed("torch", "size", list(value))
        if isinstance(value, torch.Tensor) and value.is_sparse:
            parts = [*private.sparse_parts(value), list(value.shape), value.is_coalesced()]
            return Packed("torch", "sparse", parts)
        if isinstance(value, torch.Tensor) and _is_composite(value):
            return Packed("torch", "composite", composite.take_apart(value))
        if isinstance(value, torch.Tensor) and not tensors.is_dtensor(type(value)):
            # Within an optimizer's settings or a scheduler's state, such as a learning rate.
            local = tensors.local_of(value.detach().cpu(), "a setting")
            return Packed("torch", "tensor", [local.dtype, list(value.shape), local.data.tobytes()])
        return None

    def unpack(self, packed: Packed) -> Any:
        _, kind, content = packed
        if kind == "dtype":
            return tensors.torch_dtype(content)
        if kind == "device":
            return torch.device(content)
        if kind == "size":
            return torch.Size(content)
        if kind == "sparse":
            *parts, coalesced = content
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)
        if kind == "composite":
            return composite.put_together(content)
        if kind == "tensor":
            dtype, shape, data = content
            if not data:
                return torch.empty(0, dtype=tensors.torch_dtype(dtype)).reshape(shape)
            raw = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
            return raw.view(tensors.torch_dtype(dtype)).reshape(shape)
        return super().unpack(packed)

    def generator(self, value: Any) -> Generator:
        return _generator(value.get_state, value.set_state, value.manual_seed)

    def generators(self) -> dict[str, Generator]:
        found = {"torch": self.generator(torch.default_generator)}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            # Counted from the rank's own device, whose number may be another one after a restart.
            all_, own = torch.cuda.default_generators, torch.cuda.current_device()
            for i, generator in enumerate([*all_[own:], *all_[:own]]):
                found[f"cuda+{i}" if i else "cuda"] = self.generator(generator)
        return found

    def check_object(self, value: Any, name: str) -> None:
        prepared = type(value).__module__ == "accelerate.data_loader"
        if prepared and not getattr(value, "use_stateful_dataloader", True):
            raise CheckpointError(
                f"{printable(name)} is a prepared loader that does not know its position. Prepare "
                "it with anyshard.integrations.accelerate.Accelerator, which replaces Accelerate's "
                "own"
            )

    def module(self, value: Any, name: str) -> ModuleView:
        return TorchModule(value, name)

    def optimizer(self, value: Any, modules: Sequence[ModuleView] = ()) -> OptimizerView:
        optimizer = _bare(value, "optimizer")
        zero = deepspeed.wrapper_of(optimizer)
        view = _optimizer_view(optimizer) if zero is None else deepspeed.ZeroOptimizer(zero)
        view.engine = deepspeed.progress(zero or optimizer)
        return view

    def offload(self, optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
        offloading.offload(_stepper(optimizer), to, master_weights)

    def reload(self, optimizer: Any) -> None:
        offloading.reload(_stepper(optimizer))

    def scheduler(self, value: Any, modules: Sequence[ModuleView] = ()) -> SchedulerView:
        value = _bare(value, "scheduler")
        groups = self.optimizer(value.optimizer, modules).groups()
        return SchedulerView(Stateful(value.state_dict, value.load_state_dict), groups, _PER_GROUP)

    def communicator(self, group: Any) -> Communicator | None:
        return TorchCommunicator(group) if _distributed() else None

    def all_gather(self, value: Any, group: Any) -> tuple[int, list[Any]]:
        if not _distributed():
            return 0, [value]
        group = process_group(group)
        gathered = [None] * dist.get_world_size(group)
        with torch.device("cpu"):  # models are often built under the meta device
            dist.all_gather_object(gathered, value, group)
        return dist.get_rank(group), gathered
