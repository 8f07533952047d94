"""Puts a model back as it was before its loading code ran."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from anyshard.frameworks.torch import members, private, tensors
from anyshard.frameworks.torch.protocol.model import refill
from anyshard.state.frontend.modules import ModuleTensor

BUDGET = 64 << 20  # bytes of old values


class UndoLog:
    """Keeps the modules' attributes, and the old values of the members that the code uses.

    Attributes:
        is_complete: False once those values have exceeded `BUDGET`.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._steps: list[Callable[[], object]] = []
        self._kept: set[ModuleTensor] = set()
        self._left, self.is_complete = BUDGET, True
        for module in modules:
            self.keep_attributes(module)
            for table in (private.parameters(module), private.buffers(module)):
                if isinstance(table, dict):
                    self._steps.append(partial(refill, table, dict(table)))

    def keep_attributes(self, owner: object) -> None:
        self._steps.append(partial(refill, vars(owner), dict(vars(owner))))

    def keep(self, member: ModuleTensor) -> None:
        """Keep its values as they are now, unless earlier ones are kept."""
        if member in self._kept:
            return
        self._kept.add(member)
        tensor = tensors.local_tensor(member.tensor)
        size = tensor.numel() * tensor.element_size()
        if size > self._left or member.master is not None:
            self.is_complete = False
        else:
            self._left -= size
            self._steps.append(partial(_restore, tensor, tensor.data, tensor.data.clone()))

    def keep_sparse(self, tensor: Tensor) -> None:
        self._steps.append(partial(members.assign_sparse, tensor, tensor.detach().clone()))

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()


@torch.no_grad()
def _restore(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    tensor.data = memory.copy_(values)  # the code may have resized it, or given it other memory
