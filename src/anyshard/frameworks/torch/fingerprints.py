"""The fingerprint of plain tensors, which those of modules and optimizers build on.

This runs for every tensor in every save, and mostly waits for the processor's cache. So it visits
each tensor once, and makes few calls.
"""

from collections.abc import Sequence
from operator import add
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from anyshard.format.dtypes import Array
from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.parallel import distributed
from anyshard.state.frontend.fingerprint import Fingerprint

_PLAIN = frozenset({Tensor, Parameter})


def fingerprint_of(owners: Sequence[Any], more_facts: object) -> Fingerprint | None:
    """That of some tensors. None unless all are dense and of known classes."""
    facts, addresses, local_tensors, memory = [more_facts], [], [], []
    for owner in owners:
        kind, local = type(owner), owner
        if kind not in _PLAIN:
            handler = distributed(kind)
            if handler is None or (placement := handler.layout_facts(owner)) is None:
                return None
            facts += placement
            if type(local := handler.local_tensor(owner)) not in _PLAIN:
                return None
        try:  # all that `local_of` looks at, in forms that make few objects
            facts += (
                kind,
                local.shape,
                local.is_contiguous() or local.stride(),
                local.dtype,
                "cpu" if local.is_cpu else local.get_device(),
                local.is_conj(),
                local.is_neg(),
            )
            addresses.append(local.data_ptr())
            memory.append(local.untyped_storage())
        except RuntimeError:  # such as a sparse tensor, which has no address
            return None
        local_tensors.append(local)
    return TorchFingerprint(facts, addresses, owners, local_tensors, memory)


class TorchFingerprint(Fingerprint):
    """A `Fingerprint` of dense tensors, and of distributed ones whose local tensors are dense."""

    def __init__(
        self,
        facts: object,
        addresses: Sequence[int],
        owners: Sequence[Tensor],
        local: Sequence[Tensor],
        memory: object,
    ) -> None:
        self.facts, self.addresses, self.tensors, self.memory = facts, addresses, owners, memory
        self._local = local

    def versions(self, positions: Sequence[int]) -> Sequence[int]:
        own = private.versions([self.tensors[i] for i in positions])
        return list(map(add, own, private.versions([self._local[i] for i in positions])))

    def device_view(self, position: int) -> Any:
        return tensors.raw_view(self._local[position])

    def host_view(self, position: int, name: str) -> Array:
        data: Array = tensors.local_of(self.tensors[position], name).data
        return data

    def disown(self, data: Array, holder: object) -> None:
        tensors.disown(data, holder)
