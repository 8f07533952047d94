"""The `Metadata` that a save returns."""

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from anyshard.frameworks.torch.tensors import torch_dtype
from anyshard.integrations.dcp.leaves import Walk
from anyshard.run.fqns import Saved, SavedLeaf


def metadata_of(saved: Saved, walk: Walk) -> Metadata:
    """Tensors that are sharded alike share their item, so that this is quick to make."""
    found = saved.leaves()
    for fqn in walk.empty:  # which have entries, but no keys in DCP
        if fqn not in walk.paths:
            found.pop(fqn, None)
    for fqn in walk.paths.keys() - found.keys():  # one value to DCP, such as a tuple of tensors
        found = {other: leaf for other, leaf in found.items() if not other.startswith(f"{fqn}.")}
        found[fqn] = SavedLeaf(dtype=None, shape=(), boxes=())
    items = {leaf: _item(leaf) for leaf in set(found.values())}
    return Metadata(
        {fqn: items[leaf] for fqn, leaf in found.items()},
        planner_data=walk.paths,
        storage_meta=StorageMeta(checkpoint_id=saved.path),
    )


def _item(leaf: SavedLeaf) -> TensorStorageMetadata | BytesStorageMetadata:
    if leaf.dtype is None:
        return BytesStorageMetadata()
    chunks = [ChunkStorageMetadata(torch.Size(b.offset), torch.Size(b.shape)) for b in leaf.boxes]
    properties = TensorProperties(dtype=torch_dtype(leaf.dtype))
    return TensorStorageMetadata(properties, torch.Size(leaf.shape), chunks)
