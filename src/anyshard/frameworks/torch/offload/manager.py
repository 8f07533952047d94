"""Where one optimizer's state and master weights live."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch.offload import memory
from anyshard.frameworks.torch.offload.private import UNSCALES
from anyshard.frameworks.torch.tensors import local_tensor, version
from anyshard.offloading.backends import DiskBackend, OffloadBackend, PendingSaves

HALF = (torch.bfloat16, torch.float16)


def parameters(optimizer: Any) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def sync_master(master: Tensor, weight: Tensor) -> bool:
    """Where the weight is no longer its master's rounding, give the master the weight's value.

    That is how a write to a parameter from outside the step reaches its master. Returns whether the
    master may have changed.
    """
    rounded = master.to(weight.dtype)
    if master.is_cpu and _same_bits(rounded, weight):  # on a GPU, asking would stall the queue
        return False
    torch.where(rounded == weight, master, weight, out=master)
    return True


def _same_bits(a: Tensor, b: Tensor) -> bool:
    if a.is_contiguous() and b.is_contiguous() and not (a.numel() % 4 or b.storage_offset() % 4):
        a, b = a.view(-1).view(torch.int64), b.view(-1).view(torch.int64)  # four times as fast
    return torch.equal(a, b)


class OffloadManager:
    """Keeps one optimizer's state in its backend, and owns its fp32 master weights.

    The state stays in `optimizer.state`, as CPU tensors over the backend's memory, so `state_dict`
    and whatever else looks at it sees true values. The manager never refers to its optimizer, so
    that both are freed when the program drops the optimizer.

    Attributes:
        saves: The saves that are still reading the state.
        backend: Where the state belongs, or None if that is on the parameters' devices.
        wants_masters: Whether trainable 16-bit parameters get masters.
        masters: The master of each parameter that has one.
        partly_updated: Whether the disk failed in a step, and no checkpoint was loaded since.
        unscales: Whether our step unscales gradients for GradScaler, which refuses fp16 ones.
    """

    def __init__(self) -> None:
        self.saves = PendingSaves()
        self.backend: OffloadBackend | None = None
        self.masters: dict[Tensor, Tensor] = {}
        self.wants_masters = self.partly_updated = self.unscales = False
        self._versions: dict[Tensor, tuple[int, int]] = {}  # when the master last matched
        self._parameter_ids: set[int] = set()  # a cache, renewed when the count changes
        self._parameter_count = 0

    def check_intact(self) -> None:
        if self.partly_updated:
            raise CheckpointError(
                "the offload folder failed in the middle of a step, so the optimizer's state is "
                "partly updated. Restore a checkpoint"
            )

    def zeros(self, parameter: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor of the parameter's state, shaped as `like` is, where state belongs."""
        return memory.zeros_like(like, dtype, self.backend, local_tensor(parameter).device)

    def move_to(
        self, optimizer: Any, backend: OffloadBackend | None, master_weights: bool = False
    ) -> None:
        """Change the backend. If that fails, the next step moves back whatever has moved."""
        self.saves.wait()
        old_backend, wanted_masters = self.backend, self.wants_masters
        self.backend, self.wants_masters = backend, wanted_masters or master_weights
        try:
            self.migrate(optimizer)
        except BaseException:
            self.backend, self.wants_masters = old_backend, wanted_masters or bool(self.masters)
            raise

    @torch.no_grad()
    def migrate(self, optimizer: Any) -> None:
        """Move state to where it belongs, widen it, and make the masters that are missing.

        Space in files takes no memory, so all of it is claimed first, and a full disk moves
        nothing. Elsewhere each old tensor is dropped before the next new one is made.
        """
        moves = list(self._moves(optimizer))
        targets: Iterable[Tensor] = (
            self.zeros(parameter, table.get(key, parameter), dtype)
            for parameter, table, key, dtype in moves
        )
        if isinstance(self.backend, DiskBackend):
            targets = list(targets)
        for (parameter, table, key, _), target in zip(moves, targets, strict=True):
            if key not in table:  # a new master, which starts as a copy of its parameter
                self.mark_synced([parameter])
            table[key] = memory.copy(table.get(key, parameter), target)
        if not getattr(optimizer, UNSCALES, False):
            self.unscales = any(parameter.dtype is torch.float16 for parameter in self.masters)
            if self.unscales:
                setattr(optimizer, UNSCALES, True)

    def _moves(self, optimizer: Any) -> Iterator[tuple[Tensor, dict[Any, Any], Any, torch.dtype]]:
        """For each tensor to move or make: its parameter, its dict and key, and its new dtype."""
        for parameter in parameters(optimizer):
            missing = parameter not in self.masters and self._needs_master(parameter)
            if missing or self._misplaced(parameter, self.masters.get(parameter)):
                yield parameter, self.masters, parameter, torch.float32
            state = optimizer.state.get(parameter, {})
            for field, value in state.items():
                if isinstance(value, Tensor) and value.layout is torch.strided:
                    dtype = self.state_dtype(parameter, value.dtype)
                    if dtype != value.dtype or self._misplaced(parameter, value):
                        yield parameter, state, field, dtype

    def _misplaced(self, parameter: Tensor, value: Tensor | None) -> bool:
        if not memory.is_offloadable(value):
            return False
        if memory.backend_of(value) is not self.backend:
            return True
        return self.backend is None and local_tensor(value).device != local_tensor(parameter).device

    def _needs_master(self, parameter: Tensor) -> bool:
        wanted = self.wants_masters and parameter.requires_grad and parameter.dtype in HALF
        return wanted and not local_tensor(parameter).is_meta

    def state_dtype(self, parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which to keep state of `dtype`: beside a master, 16 bits become fp32."""
        wide = parameter in self.masters or self._needs_master(parameter)
        return torch.float32 if wide and dtype in HALF else dtype

    def lacks_master(self, optimizer: Any, parameter: Tensor) -> bool:
        """Whether it is the optimizer's, and has been added or unfrozen since the last step."""
        if parameter in self.masters or not self._needs_master(parameter):
            return False
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if count != self._parameter_count:
            self._parameter_count, self._parameter_ids = count, set(map(id, parameters(optimizer)))
        return id(parameter) in self._parameter_ids

    def mark_synced(self, synced: Iterable[Tensor]) -> None:
        """Note that these parameters' masters need no `sync_master` until they are written to."""
        self._versions.update((parameter, version(parameter)) for parameter in synced)

    def replace_masters(self, masters: dict[Tensor, Tensor]) -> None:
        """Take loaded masters, whose weights may be loaded later. `migrate` makes missing ones."""
        self.masters, self._versions = masters, {}
        self.mark_synced(masters)

    @torch.no_grad()
    def current_master(self, parameter: Tensor) -> Tensor:
        """The master, in line with whatever was written to the parameter since the last step."""
        master = self.masters[parameter]
        same_shape = local_tensor(master).shape == local_tensor(parameter).shape
        if same_shape and self._versions.get(parameter) != version(parameter):
            for weight, run in memory.windows(parameter, master):
                values = memory.read(run).to("cpu", copy=True)
                if sync_master(values, weight.cpu()):
                    self.saves.wait()
                    memory.write(values, run)
            self.mark_synced([parameter])
        return master
