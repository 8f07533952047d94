"""Describes the parameters and buffers that are not one dense tensor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.frameworks.torch import tensors
from anyshard.layout import Layout, Shape
from anyshard.state.frontend.modules import ModuleTensor, OpaqueMember
from anyshard.state.frontend.objects import Stateful


def is_dense(tensor: Tensor) -> bool:
    tensor = tensors.local_tensor(tensor)
    return tensor.layout is torch.strided and not (
        tensor.is_quantized or tensors.is_composite(tensor)
    )


def opaque_member(
    tensor: Tensor, path: str, name: str, is_parameter: bool, refusal: CheckpointError
) -> OpaqueMember:
    """For a tensor that `local_of` refuses. Nothing is raised, since `only` may leave it out."""
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    shape = () if is_lazy else tuple(tensor.shape)
    dtype = tensors.NAMES.get(tensor.dtype, "uint8")
    local = LocalShard(np.empty(0), dtype, Layout.whole(shape), owner=tensor)
    member = OpaqueMember(path, id(tensor), tensor, local, is_parameter)
    member.trainable, member.volatile = is_parameter and tensor.requires_grad, True
    is_local = tensors.local_tensor(tensor) is tensor
    try:
        if is_local and tensor.layout is not torch.strided and not tensor.is_meta:
            member.value = Stateful(lambda: None, partial(_load_sparse, tensor, name))
        elif is_local and tensors.is_composite(tensor):
            member.parts = list(_parts(member, tensor, "", name))
    except CheckpointError as error:
        refusal = error
    if member.value is None and not member.parts:
        member.refusal = refusal
    if is_lazy:
        member.materialize = partial(_materialize, tensor)
    return member


def _materialize(tensor: Any, shape: Shape) -> Callable[[], None]:
    kind, data = type(tensor), tensor.data

    def undo() -> None:
        tensor.data, tensor.__class__ = data, kind

    tensor.materialize(shape)
    return undo


def _parts(whole: ModuleTensor, tensor: Any, suffix: str, name: str) -> Iterator[ModuleTensor]:
    for attribute in tensor.__tensor_flatten__()[0]:
        inner, own = getattr(tensor, attribute), f"{suffix}.{attribute}"
        if tensors.is_composite(inner):
            yield from _parts(whole, inner, own, name)
            continue
        local = tensors.local_of(inner, name + own)
        part = ModuleTensor(
            whole.path + own, (whole.identity, own), inner, local, whole.is_parameter
        )
        part.trainable, part.volatile = whole.trainable, whole.trainable
        yield part


def _load_sparse(tensor: Tensor, name: str, saved: object) -> None:
    if not isinstance(saved, Tensor) or (saved.shape, saved.layout) != (
        tensor.shape,
        tensor.layout,
    ):
        raise StateMismatchError(
            f"{printable(name)} is a {tensor.layout} tensor of shape {tuple(tensor.shape)} here, "
            "and something else in the checkpoint. The rest of the state is loaded"
        )
    assign_sparse(tensor, saved)


@torch.no_grad()
def assign_sparse(tensor: Tensor, values: Tensor) -> None:
    """Unlike `copy_`, this lets a compressed layout take another number of elements."""
    values = values.to(tensor.device)
    if tensor.layout is not torch.sparse_coo:
        tensor.resize_as_sparse_(values)
    tensor.copy_(values)
