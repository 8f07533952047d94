"""The fingerprint of plain tensors, which those of modules and optimizers build on.

This runs for every tensor in every save. So it reads one property of all tensors at a time, with
`map`, which makes no Python call for each.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from anyshard.format.dtypes import Array
from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.parallel import distributed
from anyshard.state.frontend.fingerprint import Fingerprint

_PLAIN = frozenset({Tensor, Parameter})
# All that `local_of` looks at in a local tensor. One that is not dense has no address.
_PROPERTIES = (
    Tensor.data_ptr,
    Tensor.stride,
    Tensor.is_conj,
    Tensor.is_neg,
    attrgetter("shape"),
    attrgetter("dtype"),
    attrgetter("device"),
)


def fingerprint_of(owners: Sequence[Any], facts: object) -> Fingerprint | None:
    """That of some tensors, with more `facts`. None unless all are dense and of known classes."""
    kinds, local = list(map(type, owners)), owners
    placements = {}
    for kind in set(kinds) - _PLAIN:
        handler = distributed(kind)
        if handler is None or tensors.is_opaque(kind):
            return None
        placements[kind] = handler.layout_facts([one for one in owners if type(one) is kind])
        local = [handler.local_tensor(one) if type(one) is kind else one for one in local]
    if placements and not _PLAIN.issuperset(map(type, local)):
        return None
    try:
        properties = [list(map(read, local)) for read in _PROPERTIES]
        memory = list(map(Tensor.untyped_storage, local))
    except RuntimeError:  # such as a sparse tensor
        return None
    return TorchFingerprint((facts, kinds, placements, properties), owners, local, memory)


class TorchFingerprint(Fingerprint):
    """A `Fingerprint` of dense tensors, and of distributed ones whose local tensors are dense."""

    def __init__(
        self, facts: object, owners: Sequence[Tensor], local: Sequence[Tensor], memory: object
    ) -> None:
        self.facts, self.tensors, self.memory = facts, owners, memory
        self._local = local

    def versions(self) -> Sequence[object]:
        own = private.versions(self.tensors)
        if self._local is self.tensors:
            return own
        return list(zip(own, private.versions(self._local), strict=True))

    def device_view(self, position: int) -> Any:
        return tensors.raw_view(self._local[position])

    def disown(self, data: Array, holder: object) -> None:
        tensors.disown(data, holder)
