"""Safetensors files that DCP wrote. Their metadata says where each chunk lies in its tensor."""

from typing import NamedTuple

from anyshard.engine.read.source import StoredShard
from anyshard.format.schema import damaged
from anyshard.interop.files import Folder
from anyshard.interop.formats.tensorfiles import chunk_offsets, read_header
from anyshard.layout import Box


class Chunk(NamedTuple):
    """A box of a tensor, and its elements in a file."""

    box: Box
    stored: StoredShard


def read_chunks(folder: Folder, name: str, start: int = 0) -> dict[str, Chunk]:
    """By FQN, the chunks of the safetensors file that begins `start` bytes into a file."""
    shards, metadata = read_header(folder, name, start)
    offsets, chunks = chunk_offsets(metadata, folder.where(name)), {}
    for fqn, shard in shards.items():
        if fqn not in offsets or len(offsets[fqn]) != len(shard.box.shape):
            raise damaged(folder.where(name), f"it does not say which part of {fqn} it holds")
        chunks[fqn] = Chunk(Box(offsets[fqn], shard.box.shape), shard)
    return chunks
