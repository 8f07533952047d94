"""Holds a save to the limits that readers enforce, so that what is committed can be loaded."""

from msgspec.structs import replace

from anyshard.errors import CheckpointError, CorruptCheckpointError, printable, size_text
from anyshard.format import schema
from anyshard.format.dtypes import DTYPES
from anyshard.format.manifest import (
    MANIFEST,
    Manifest,
    check_entries,
    decode_summary,
    encode_manifest,
)


def check_entry(name: str, dtype: str, shape: tuple[int, ...]) -> None:
    """Raise unless a manifest and a header can describe it."""
    try:
        name.encode()
    except UnicodeEncodeError:
        raise CheckpointError(
            f"the name {printable(name)} is not valid Unicode. Use another key"
        ) from None
    # A file's header gives the bytes of an element that safetensors lacks a dimension of their own.
    most = schema.MAX_DIMENSIONS - (DTYPES[dtype].tag is None and DTYPES[dtype].size > 1)
    if len(shape) > most:
        raise CheckpointError(
            f"{printable(name)} has {len(shape)} dimensions, and a checkpoint can hold {most}. "
            "Reshape it"
        )
    if not schema.plausible(shape):
        raise CheckpointError(
            f"{printable(name)} has the shape {shape}, whose sizes other than 0 multiply to more "
            "than the 2^48 that a checkpoint can hold. Reshape it, or leave it out"
        )


def checked_manifest(manifest: Manifest) -> bytes:
    """The manifest's bytes, once a reader's checks have passed. Call it before the commit.

    Of the entries, it looks only at the few that refer to other tensors. The rest have passed
    `check_entry`, and decoding them all would slow every save.
    """
    encoded, limit = encode_manifest(manifest), schema.MAX_METADATA_BYTES
    sizes = [size for file in manifest.files for size in (file.header.size, file.sidecar.size)]
    if (largest := max([len(encoded), *sizes])) > limit:
        raise CheckpointError(
            f"nothing was saved: describing the {len(manifest.tensors)} entries takes "
            f"{size_text(largest)}, and a checkpoint can hold {size_text(limit)}. Stack small "
            "tensors into larger ones, or shorten the keys"
        )
    indirect = {n: e for n, e in manifest.tensors.items() if e.cut is None and e.ranks is None}
    try:
        decode_summary(encode_manifest(replace(manifest, tensors={}, cuts=[])), MANIFEST)
        check_entries(manifest, indirect, MANIFEST)
    except CorruptCheckpointError as error:
        reason = str(error).removeprefix(f"{MANIFEST} is damaged: ")
        raise CheckpointError(
            f"nothing was saved, since no load would accept the manifest: {reason}"
        ) from None
    return encoded
