"""`convert`."""

import re
from collections.abc import Sequence

from anyshard.cli.terminal import Terminal
from anyshard.errors import CheckpointError, printable
from anyshard.tools import convert as converter
from anyshard.tools.convert.job import CASTABLE

_DTYPES = dict(zip(("bf16", "fp16", "fp32", "fp64"), CASTABLE, strict=True))
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (dtype := _DTYPES.get(name, name)) not in CASTABLE:
        raise CheckpointError(f"--dtype takes {', '.join(_DTYPES)}; not {printable(text)}")
    return dtype


def parse_size(text: str) -> int:
    size = 0
    if found := _SIZE.fullmatch(text.strip()):
        power = " kmgt".index((found[2] or " ").lower())
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    if size < 1:
        raise CheckpointError(
            f"--max-shard-size takes a size such as 5GB, 500MB or 2GiB; not {printable(text)}"
        )
    return size


def convert(
    out: Terminal,
    source: str,
    destination: str,
    to: str,
    dtype: str | None,
    max_shard_size: str | None,
    weights: str | None,
    transpose: Sequence[str] | None,
    overwrite: bool,
) -> int:
    with out.progress("converting") as progress:
        done = converter.convert(
            source,
            destination,
            to,
            dtype=None if dtype is None else parse_dtype(dtype),
            max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
            weights=weights,
            transpose=transpose or None,
            overwrite=overwrite,
            progress=progress,
        )
    out.result(**done._asdict(), to=to, warnings=out.warnings)
    out.line(f"converted {done.source} ({done.format}) to {done.destination} ({to})")
    return 0
