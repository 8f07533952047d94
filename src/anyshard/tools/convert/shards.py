"""Streams tensors into plain safetensors files of bounded size."""

from collections.abc import Callable, Mapping
from contextlib import closing

import numpy as np

from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import DTYPES, as_bytes
from anyshard.format.header import encode_header
from anyshard.format.sidecar import ShardRecord
from anyshard.interop.writing.job import Job, Output


def write_shards(
    job: Job,
    outputs: Mapping[str, Output],
    file_name: Callable[[int, int], str],
    framework: str = "pt",
) -> dict[str, str]:
    """Fill files in the order given. `file_name` gets a number from 1, and the count of files.

    Returns each key's file. A tensor larger than the limit has a file of its own.
    """
    shards: list[list[str]] = [[]]
    size = 0
    for key, output in outputs.items():
        if DTYPES[output.dtype].tag is None:
            raise CheckpointError(
                f"{printable(output.name)} is {output.dtype}, which safetensors cannot hold. "
                "Convert to anyshard or torch instead"
            )
        if shards[-1] and size + output.nbytes > job.max_shard_size:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += output.nbytes
    weight_map = {}
    for number, keys in enumerate(shards, 1):
        path = file_name(number, len(shards))
        # Widest first, so that every tensor is aligned.
        keys.sort(key=lambda key: -DTYPES[outputs[key].dtype].size)
        _write(job, path, {key: outputs[key] for key in keys}, framework)
        weight_map.update(dict.fromkeys(keys, path))
    return dict(sorted(weight_map.items()))


def _write(job: Job, path: str, outputs: Mapping[str, Output], framework: str) -> None:
    chunks, size = {}, 0
    for key, output in outputs.items():
        chunks[key] = ShardRecord(output.dtype, output.shape, size)
        size += output.nbytes
    header = encode_header(chunks, framework)
    with closing(job.folder.create(path, len(header) + size)) as writer:
        writer.write(np.frombuffer(header, np.uint8))
        for output in outputs.values():
            for array in job.stream(output):
                writer.write(as_bytes(array))
        writer.finish()
