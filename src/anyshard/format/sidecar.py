"""A data file's sidecar: where each shard lies in the file, and the checksum of each block."""

from collections.abc import Mapping
from math import prod

import msgspec

from anyshard.format.dtypes import DTYPES
from anyshard.format.schema import Count, Dims, damaged, parse, plausible

BLOCK_BYTES = 1 << 20


class ShardRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """One stored shard. Each of its blocks but the last holds `BLOCK_BYTES`, before any codec."""

    dtype: str
    shape: Dims
    start: Count  # from the end of the header
    checksums: str = ""  # 16 hex digits a block
    codec: str | None = None
    lengths: list[Count] | None = None  # with a codec: each block's size in the file

    @property
    def plain_bytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size

    @property
    def nbytes(self) -> int:
        return self.plain_bytes if self.lengths is None else sum(self.lengths)

    def block_sizes(self) -> list[int]:
        if self.lengths is not None:
            return self.lengths
        full, rest = divmod(self.plain_bytes, BLOCK_BYTES)
        return [BLOCK_BYTES] * full + ([rest] if rest else [])


def encode_sidecar(records: Mapping[str, ShardRecord]) -> bytes:
    return msgspec.json.encode(records)


def decode_sidecar(data: bytes, data_bytes: int, path: str) -> dict[str, ShardRecord]:
    """The shards of a file that has `data_bytes` after its header, checked to fill it exactly."""
    records = parse(data, dict[str, ShardRecord], path)
    end = 0
    for key, record in records.items():
        if record.dtype not in DTYPES or not plausible(record.shape) or record.start != end:
            raise damaged(path, f"{key} has an impossible dtype, shape or position")
        blocks = -(-record.plain_bytes // BLOCK_BYTES)
        lengths = record.lengths
        if (
            len(record.checksums) != 16 * blocks
            or record.checksums.strip("0123456789abcdef")
            or (record.codec is None) != (lengths is None)
            or (lengths is not None and len(lengths) != blocks)
            or (lengths and not 0 < min(lengths) <= max(lengths) <= 2 * BLOCK_BYTES)
        ):
            raise damaged(path, f"the blocks of {key} do not fit its shape")
        end += record.nbytes
    if end != data_bytes:
        raise damaged(path, f"it describes {end} bytes of data, the manifest {data_bytes}")
    return records
