"""Holds the shapes in a manifest to what its files can contain, before anything is allocated."""

from collections import Counter
from math import prod

from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.manifest import Manifest
from anyshard.format.schema import damaged
from anyshard.format.sidecar import BLOCK_BYTES

_CHECKSUM_DIGITS = 16


def check_shapes(manifest: Manifest, where: str) -> None:
    """A file's own size bounds nothing, since it may be compressed. Its sidecar's does.

    That has a checksum for each block. Mapped entries are never compressed, and were checked as the
    manifest was decoded. The shapes of per-rank copies come from the sidecars themselves.
    """
    forms = Counter(
        (entry.cut, entry.shape, DTYPES[entry.dtype].size)
        for entry in manifest.tensors.values()
        if entry.cut is not None and entry.dtype != VALUE
    )
    room = [file.sidecar.size // _CHECKSUM_DIGITS for file in manifest.files]
    for (cut, shape, width), count in forms.items():
        stored = 0
        for shard in manifest.cuts[cut]:
            stored += (size := prod(shard.shape))
            room[shard.file] -= count * -(-size * width // BLOCK_BYTES)
            if room[shard.file] < 0:
                raise damaged(where, f"its files are too small for a tensor of shape {shape}")
        if stored < prod(shape):
            raise damaged(where, f"the pieces of a tensor of shape {shape} leave a gap")
