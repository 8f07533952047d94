"""Averages the weights of several checkpoints, in one process and in bounded memory.

`selection` finds the checkpoints, `matching` pairs their tensors, and `summing` computes the
result a window at a time, as the writer of `convert --to hf` asks for it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anyshard.engine.read.removal import noticing_removal, require_unchanged
from anyshard.engine.read.scan import QUIET, Progress
from anyshard.engine.read.source import FileSource, Source
from anyshard.errors import CheckpointError, log
from anyshard.format.names import escape, is_under
from anyshard.interop.formats import huggingface
from anyshard.interop.translate.converting import as_transformers
from anyshard.interop.writing.job import Job
from anyshard.ranks.team import Team
from anyshard.tools.average.matching import Input, match
from anyshard.tools.average.selection import open_sources
from anyshard.tools.average.summing import AveragingJob
from anyshard.tools.convert.staging import Destination


class Contribution(NamedTuple):
    """One checkpoint's part in an average."""

    path: str
    format: str
    step: int
    coefficient: float  # they sum to 1
    masters: bool  # whether master weights were read in place of some of its weights


class Averaged(NamedTuple):
    """What was read, and where the result is."""

    sources: list[Contribution]
    destination: str


def average(
    paths: Sequence[str],
    destination: str,
    *,
    last: int | None = None,
    coefficients: Sequence[float] | None = None,
    dtype: str | None = None,
    max_shard_size: int | None = None,
    weights: str | None = None,
    transpose: Sequence[str] | None = None,
    overwrite: bool = False,
    progress: Progress = QUIET,
) -> Averaged:
    """What `anyshard average` does, with its options. The result appears whole or not at all."""
    sources = open_sources(paths, last)
    factors = _checked(coefficients, len(sources))
    place = Destination(destination, is_file=False, overwrite=overwrite)
    place.clear_leftovers()
    inputs = []
    for source, factor in zip(sources, factors, strict=True):
        place.check(source.path, by_commit=False)
        if isinstance(source, FileSource):
            source.fetcher.read_in_windows()
        if factor:  # zero times infinity would be NaN
            job = Job(source, place.store, weights=_prefix(source, weights), transpose=transpose)
            with noticing_removal(Team(), source.path, source.is_gone):
                job = job.translated(as_transformers)
                job.require_weights()
            inputs.append(Input(job, source, factor))

    template, tensors = match(inputs, dtype)
    job = AveragingJob(
        template.source,
        place.store,
        weights=template.weights,
        dtype=dtype,
        max_shard_size=max_shard_size or template.max_shard_size,
        progress=progress,
        replaced=template.replaced,
        tensors=tensors,
    )
    with place.staged(sources[-1].path) as (job.folder, job.name), job.workers:
        huggingface.write(job)
        for source in sources:
            require_unchanged(Team(), source)

    terms = [term for tensor in tensors.values() for term in tensor.terms]
    with_masters = {term.input.opened.path for term in terms if term.is_master}
    total = math.fsum(factors)
    contributions = [
        Contribution(s.path, s.format, s.step, factor / total, s.path in with_masters)
        for s, factor in zip(sources, factors, strict=True)
    ]
    return Averaged(contributions, place.location)


def _prefix(source: Source, key: str | None) -> str:
    """The name that the weights lie under: a key, or failing that something nested."""
    if key is None:
        return source.weights or "model"
    return escape(key) if any(is_under(name, escape(key)) for name in source.entries) else key


def _checked(coefficients: Sequence[float] | None, count: int) -> list[float]:
    """The factors of the sum, which is then divided by their total. Equal ones become 1."""
    if coefficients is None:
        return [1.0] * count
    if len(coefficients) != count:
        raise CheckpointError(
            f"--coefficients needs one number for each of the {count} checkpoints, and has "
            f"{len(coefficients)}"
        )
    total, size = sum(coefficients), sum(map(abs, coefficients))
    if not (math.isfinite(size) and total > 1e-9 * size):  # 0.1 + 0.2 - 0.3 is not quite 0
        raise CheckpointError("--coefficients must be finite, and their sum must be above 0")
    if not math.isclose(total, 1):
        log.warning("the coefficients sum to %.10g, so each is divided by that", total)
    if len(set(coefficients) - {0}) == 1:
        return [1.0 if factor else 0.0 for factor in coefficients]
    return list(coefficients)
