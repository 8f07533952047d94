"""Sparse tensors as their dense indices and values."""

from typing import Any

import torch

from anyshard.format.values import Packed, UnstorableError
from anyshard.frameworks.torch import private

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED = {str(layout): layout for layout in (*_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)}
LAYOUTS = frozenset((torch.sparse_coo, *_COMPRESSED.values()))


def pack(tensor: torch.Tensor) -> Packed:
    """Refuses what `unpack` would, since PyTorch makes such tensors without a check."""
    data, shape = tensor.detach(), list(tensor.shape)
    content: list[Any]
    if data.is_sparse:
        kind, content = "sparse", [*private.sparse_parts(data), shape, data.is_coalesced()]
    elif data.layout in _BY_ROWS:
        kind, content = "compressed", [data.crow_indices(), data.col_indices()]
    else:
        kind, content = "compressed", [data.ccol_indices(), data.row_indices()]
    if kind == "compressed":
        content += [data.values(), shape, str(data.layout)]
    try:
        unpack(kind, content)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UnstorableError(
            tensor, f"is a sparse tensor with invalid indices ({reason}). Sort or correct them"
        ) from None
    return Packed("torch", kind, content)


def unpack(kind: str, content: list[Any]) -> torch.Tensor:
    """The indices are checked, because PyTorch's kernels trust them."""
    *parts, last = content
    if kind == "sparse":
        return torch.sparse_coo_tensor(*parts, is_coalesced=last, check_invariants=True)
    return torch.sparse_compressed_tensor(*parts, layout=_COMPRESSED[last], check_invariants=True)
