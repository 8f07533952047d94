"""Classifies PyTorch's objects, and hands each to the code that knows it."""

import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from anyshard.errors import CheckpointError, printable
from anyshard.format.values import Packed
from anyshard.frameworks.torch import devices, module_facts, offload, parallel, sparse, tensors
from anyshard.frameworks.torch.communicator import communicator_of
from anyshard.frameworks.torch.modules import TorchModule
from anyshard.frameworks.torch.pace import TorchPacing
from anyshard.layout import Shape
from anyshard.ranks.communicator import Communicator
from anyshard.state.frontend.fingerprint import Fingerprint
from anyshard.state.frontend.framework import Category, Framework
from anyshard.state.frontend.modules import ModuleView
from anyshard.state.frontend.objects import Generator, Stateful
from anyshard.state.frontend.optimizers import OptimizerView, SchedulerView

# The lists in a scheduler's state that have an item for each parameter group.
_PER_GROUP = frozenset(
    {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
)
_CATEGORIES: dict[type, Category] = {
    torch.Tensor: "tensor",
    torch.nn.Module: "module",
    torch.optim.Optimizer: "optimizer",
    torch.optim.lr_scheduler.LRScheduler: "scheduler",
    torch.Generator: "generator",
}


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


class Torch(Framework):
    """The PyTorch front end."""

    name = "torch"
    libraries = frozenset(name for kind in parallel.implementations() for name in kind.libraries)
    local = staticmethod(tensors.local_of)
    version = staticmethod(tensors.version)
    written = staticmethod(tensors.written)

    def category(self, kind: type) -> Category | None:
        for base, category in _CATEGORIES.items():
            if issubclass(kind, base):
                return category
        return next((known.category for known in parallel.matches(kind)), None)

    def origin(self, tensor: Any) -> str:
        if tensors.is_opaque(type(tensor)):
            tensor = tensors.local_tensors(tensor)[0]
        return "torch" if tensor.is_cpu else f"torch:{tensor.device.type}"

    def is_dense(self, tensor: Any) -> bool:
        if parallel.distributed(type(tensor)) is not None:
            return True
        return not (tensor.layout in sparse.LAYOUTS or tensors.is_composite(tensor))

    def empty(self, dtype: str, shape: Shape, origin: str, like: Any = None) -> Any:
        if like is not None:
            return tensors.empty_like(like, dtype, shape)
        return tensors.empty(dtype, shape, devices.place_of(origin))

    def pack(self, value: Any) -> Packed | None:
        if isinstance(value, torch.dtype | torch.device):
            return Packed("torch", type(value).__name__, str(value).removeprefix("torch."))
        if isinstance(value, torch.Size):
            return Packed("torch", "size", list(value))
        if not isinstance(value, torch.Tensor) or parallel.distributed(type(value)) is not None:
            return None
        if value.layout in sparse.LAYOUTS:
            return sparse.pack(value)
        if tensors.is_composite(value):
            return Packed("torch", "composite", tensors.take_apart(value))
        # Within an optimizer's settings or a scheduler's state, such as a learning rate.
        local = tensors.local_of(value.detach().cpu(), "a setting")
        return Packed("torch", "tensor", [local.dtype, list(value.shape), local.data.tobytes()])

    def packs(self, kind: type) -> bool:
        return kind is torch.Size

    def unpack(self, packed: Packed) -> Any:
        _, kind, content = packed
        if kind == "dtype":
            return tensors.torch_dtype(content)
        if kind == "device":
            return torch.device(content)
        if kind == "size":
            return torch.Size(content)
        if kind in ("sparse", "compressed"):
            return sparse.unpack(kind, content)
        if kind == "composite":
            return tensors.put_together(content)
        if kind == "tensor":
            dtype, shape, data = content
            if not data:
                return torch.empty(0, dtype=tensors.torch_dtype(dtype)).reshape(shape)
            raw = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
            return raw.view(tensors.torch_dtype(dtype)).reshape(shape)
        return super().unpack(packed)

    def generator(self, value: Any) -> Generator:
        def assign(state: bytes) -> None:
            value.set_state(torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8))

        return Generator(lambda: value.get_state().numpy().tobytes(), assign, value.manual_seed)

    def generators(self) -> dict[str, Generator]:
        found = {"torch": torch.default_generator, **devices.default_generators()}
        return {name: self.generator(generator) for name, generator in found.items()}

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

    def fingerprint(self, module: Any, name: str, is_exported: bool) -> Fingerprint | None:
        return module_facts.fingerprint(module, name, is_exported)

    def optimizer(self, value: Any) -> OptimizerView:
        """A `TorchOptimizer`, or offload's subclass of it, within any parallelisms' views."""
        return parallel.optimizer_view(value, plain=offload.view_of)

    def offload(self, optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
        offload.offload(parallel.stepper(optimizer), to, master_weights)

    def reload(self, optimizer: Any) -> None:
        offload.reload(parallel.stepper(optimizer))

    def scheduler(self, value: Any) -> SchedulerView:
        inner = parallel.unwrap(value)
        groups = self.optimizer(inner.optimizer).groups()
        stateful = Stateful(inner.state_dict, inner.load_state_dict)
        return SchedulerView(stateful, groups, _PER_GROUP, TorchPacing(value, inner))

    def communicator(self, group: Any) -> Communicator | None:
        return communicator_of(group) if _is_initialized() else None

    def all_gather(self, value: Any, group: Any) -> tuple[int, list[Any]]:
        if not _is_initialized():
            return 0, [value]
        group = group.get_group() if hasattr(group, "mesh") else group  # a one-dimensional mesh
        gathered = [None] * dist.get_world_size(group)
        with torch.device("cpu"):  # models are often built under the meta device
            dist.all_gather_object(gathered, value, group)
        return dist.get_rank(group), gathered
