"""FullyShardedDataParallel: each unit's parameters are runs of one flat parameter."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.parallel import dtensor
from anyshard.frameworks.torch.parallel.flat import Buffer
from anyshard.layout import Layout


class Fragment(NamedTuple):
    """This rank's part of a parameter of the original module."""

    owner: nn.Module
    attribute: str
    identity: Hashable
    parameter: torch.Tensor  # what an optimizer is given for it
    buffer: Buffer
    described: private.Flattened
    sharded: bool

    def layout(self, name: str) -> Layout:
        _, _, shape, contiguous, spec, _, first, length = self.described
        if not contiguous:
            raise tensors.refuse(
                name, "FSDP1 flattened it in another order than row-major; make it contiguous first"
            )
        layout = Layout.flat(shape, first, length) if self.sharded else Layout.whole(shape)
        if spec is None:
            return layout
        try:
            return dtensor.layout_of(spec, shape).then(layout)
        except (AttributeError, ValueError) as error:
            raise tensors.refuse(name, f"FSDP1 holds it through an extension ({error})") from None


def fragments(unit: Any, name: str) -> Iterator[Fragment]:
    """Those of one wrapper, without the wrappers nested in it. Nothing is changed or gathered."""
    handle = private.fsdp1_handle(unit)
    if handle is None:
        return
    if unit.training_state.name == "SUMMON_FULL_PARAMS":
        raise tensors.refuse(name, "summon_full_params is in effect; leave that block first")
    flat = handle.flat_param
    buffer, sharded = Buffer(flat, private.flat_shard(flat)), handle.uses_sharded_strategy
    for index, described in enumerate(private.flattened(flat)):
        original = described.original
        identity, parameter = (
            ((id(flat), index), flat) if original is None else (id(original), original)
        )
        for owner, attribute in described.places:
            yield Fragment(owner, attribute, identity, parameter, buffer, described, sharded)


def contents(optimizer: Any) -> list[list[Hashable]] | None:
    """The identities of each group's real parameters, if there is a flat one among them."""
    groups = [group["params"] for group in optimizer.param_groups]
    if not any(private.is_flat(parameter) for group in groups for parameter in group):
        return None

    def identities(parameter: torch.Tensor) -> list[Hashable]:
        if not private.is_flat(parameter):
            return [id(parameter)]
        return [(id(parameter), index) for index in range(len(private.flattened(parameter)))]

    return [[i for parameter in group for i in identities(parameter)] for group in groups]
