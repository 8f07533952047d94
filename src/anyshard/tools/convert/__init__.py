"""Writes any readable checkpoint in another format, in one process."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from anyshard.engine.read.scan import QUIET, Progress
from anyshard.errors import CheckpointError, printable
from anyshard.format.names import escape, is_under
from anyshard.interop import log
from anyshard.interop.writing.job import Job
from anyshard.run.sources import open_source
from anyshard.tools.convert.staging import Destination


class Target(NamedTuple):
    module: str  # in this package, imported when it is chosen
    function: str = "write"  # takes a `Job`
    is_file: bool = False
    sharded: bool = True  # it honours --max-shard-size


TARGETS = {
    "anyshard": Target("native"),
    "hf": Target("huggingface"),
    "dcp": Target("pytorch", "write_dcp", sharded=False),
    "torch": Target("pytorch", "write_torch", is_file=True, sharded=False),
    "paddlenlp": Target("paddlenlp", sharded=False),
}


class Converted(NamedTuple):
    source: str
    format: str  # the source's
    destination: str


def convert(
    source: str,
    destination: str,
    to: str = "anyshard",
    *,
    dtype: str | None = None,
    max_shard_size: int | None = None,
    weights: str | None = None,
    transpose: Sequence[str] | None = None,
    overwrite: bool = False,
    progress: Progress = QUIET,
) -> Converted:
    target = TARGETS[to]
    if max_shard_size is not None and not target.sharded:
        raise CheckpointError(f"--max-shard-size has no meaning for --to {to}. Leave it out")
    if not target.is_file and destination.endswith((".pt", ".pth", ".bin")):
        log.warning("%s will be a folder; --to torch writes one file", printable(destination))
    opened = open_source(source)
    place = Destination(destination, target.is_file, overwrite)
    by_commit = to == "anyshard" and place.takes_commit()
    place.check(opened.path, by_commit)
    write = _writer(to)
    prefix = opened.weights or "model"
    if weights is not None:  # a key, or failing that the name of something nested
        known = any(is_under(name, escape(weights)) for name in opened.entries)
        prefix = escape(weights) if known else weights
    job = Job(opened, place.store, "", prefix, dtype, transpose=transpose, progress=progress)
    job.max_shard_size = max_shard_size or job.max_shard_size
    if weights is not None or dtype is not None:
        job.require_weights()
    with place.committed() if by_commit else place.staged(opened.path) as (job.folder, job.name):
        write(job)
    return Converted(opened.path, opened.format, place.location)


def _writer(to: str) -> Callable[[Job], None]:
    try:
        module = import_module(f"{__name__}.{TARGETS[to].module}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise CheckpointError(
            f"--to {printable(to)} needs PyTorch; install it with: pip install 'anyshard[torch]'"
        ) from error
    write: Callable[[Job], None] = getattr(module, TARGETS[to].function)
    return write
