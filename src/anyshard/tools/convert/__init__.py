"""Writes any readable checkpoint in another format, in one process."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from anyshard.engine.read.removal import require_unchanged
from anyshard.engine.read.scan import QUIET, Progress
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.names import escape, is_under
from anyshard.interop.formats import FORMATS
from anyshard.interop.formats.base import FormatWriter
from anyshard.interop.translate.quantized import warn_of_codes
from anyshard.interop.writing.job import Job
from anyshard.ranks.team import Team
from anyshard.run.newest import read_newest
from anyshard.tools.convert import native
from anyshard.tools.convert.staging import Destination


def _write_trainer(job: Job, for_fsdp: bool = False) -> None:
    from anyshard.tools.convert import trainer

    trainer.write(job, for_fsdp)


def _write_lightning(job: Job) -> None:
    from anyshard.tools.convert import lightning

    lightning.write(job)


_WRITERS = (
    FormatWriter("anyshard", native.write, sharded=True),
    FormatWriter("trainer", _write_trainer, sharded=True, needs_torch=True),
    FormatWriter("trainer-fsdp", partial(_write_trainer, for_fsdp=True), needs_torch=True),
    FormatWriter("lightning", _write_lightning, is_file=True, needs_torch=True),
    *(format.writer for format in FORMATS if format.writer),
)
TARGETS = {writer.name: writer for writer in _WRITERS}


class Converted(NamedTuple):
    """What was read, and where the result is."""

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
    """What `anyshard convert` does, with its options. The result appears whole or not at all."""
    target = TARGETS[to]
    if max_shard_size is not None and not target.sharded:
        raise CheckpointError(f"--max-shard-size has no meaning for --to {to}. Leave it out")
    if not target.is_file and destination.endswith((".pt", ".pth", ".bin")):
        log.warning("%s will be a folder; --to torch writes one file", printable(destination))
    write = partial(
        _write,
        destination=destination,
        to=to,
        dtype=dtype,
        max_shard_size=max_shard_size,
        weights=weights,
        transpose=transpose,
        overwrite=overwrite,
        progress=progress,
    )
    return read_newest(source, write)


def _write(
    opened: Source,
    destination: str,
    to: str,
    dtype: str | None,
    max_shard_size: int | None,
    weights: str | None,
    transpose: Sequence[str] | None,
    overwrite: bool,
    progress: Progress,
) -> Converted:
    """One try. A source that is removed meanwhile leaves the destination as it was."""
    target = TARGETS[to]
    place = Destination(destination, target.is_file, overwrite)
    place.clear_leftovers()
    by_commit = to == "anyshard" and place.takes_commit()
    place.check(opened.path, by_commit)
    if target.needs_torch and find_spec("torch") is None:
        raise CheckpointError(
            f"--to {printable(to)} needs PyTorch; install it with: pip install 'anyshard[torch]'"
        )
    prefix = opened.weights or "model"
    if weights is not None:  # a key, or failing that the name of something nested
        known = any(is_under(name, escape(weights)) for name in opened.entries)
        prefix = escape(weights) if known else weights
    job = Job(opened, place.store, "", prefix, dtype, transpose=transpose, progress=progress)
    job.final_name = place.name
    job.max_shard_size = max_shard_size or job.max_shard_size
    if weights is not None or dtype is not None:
        job.require_weights()
    warn_of_codes(opened)
    with place.committed() if by_commit else place.staged(opened.path) as (job.folder, job.name):
        target.write(job)
        require_unchanged(Team(), opened)
    return Converted(opened.path, opened.format, place.location)
