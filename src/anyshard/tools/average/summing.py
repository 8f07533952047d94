"""Computes an average a window at a time.

Each element is summed over the checkpoints in their order, and by itself. So the result does not
depend on how they are cut into shards, blocks or windows, nor on which thread comes first.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial

import ml_dtypes
import numpy as np

from anyshard.engine.read.plan import ReadTarget
from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import DTYPES, Array, convert
from anyshard.interop.writing.job import Job, Output
from anyshard.layout import Box
from anyshard.tools.average.matching import Tensor, Term

WINDOW = 4 << 20  # elements
_WORKERS = 2  # windows that are summed at once


@dataclass
class AveragingJob(Job):
    """A job that has the names, ties and assets of its source, and the values of `tensors`."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @cached_property
    def workers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_WORKERS, "anyshard-average")

    def output(self, name: str, rank: int | None = None) -> Output:
        copy = self.copy_of(name, None)
        return Output(copy.name, self.tensors[copy.name].dtype, copy.shape)

    def read(self, output: Output, box: Box) -> Array:
        tensor = self.tensors[output.name]
        if tensor.is_summed:
            is_buffer = self.source.entries[output.name].role == "buffer"
            raw = _average(tensor, box, is_buffer)
        else:
            raw = tensor.terms[0].read(box)
        self.progress.advance(raw.nbytes)
        return raw

    def stream_all(self, outputs: Iterable[Output]) -> Iterator[Array]:
        """Works ahead of the writer, so that reading, summing and writing overlap."""
        pending: deque[Future[Array]] = deque()
        for output in outputs:
            for read in self.reads(output, WINDOW):
                pending.append(self.workers.submit(read))
                if len(pending) > _WORKERS:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _average(tensor: Tensor, box: Box, is_buffer: bool) -> Array:
    """A box of the result, as raw elements."""
    if "complex" in tensor.dtype:
        return _round(_mean(tensor, box, "complex128"), tensor.dtype)
    # float32 has 13 bits to spare for a plain sum of 16-bit floats.
    dtypes = (tensor.dtype, *(term.copy.dtype for term in tensor.terms))
    is_narrow = all(DTYPES[dtype].size == 2 for dtype in dtypes)
    is_plain = all(term.input.factor == 1 for term in tensor.terms)
    mean = _mean(tensor, box, "float32" if is_narrow and is_plain else "float64")
    largest = float(ml_dtypes.finfo(DTYPES[tensor.dtype].numpy).max)  # type: ignore[no-untyped-call]
    if mean.size and not -largest <= mean.min() <= mean.max() <= largest:  # or one is NaN
        return _with_extremes(tensor, box, mean, is_buffer)
    return _round(mean, tensor.dtype)


def _mean(tensor: Tensor, box: Box, dtype: str) -> Array:
    total = np.empty(box.shape, dtype)
    for number, term in enumerate(tensor.terms):
        # Each block is added as soon as it has been checked, while it is in the processor's cache.
        add = partial(_add, total, box, term, number == 0)
        with term.input.reading():
            term.input.job.scanner.fill(term.copy, ReadTarget(box, term.copy.dtype, add))
    with np.errstate(all="ignore"):
        total /= math.fsum(term.input.factor for term in tensor.terms)
    return total


def _add(total: Array, box: Box, term: Term, is_first: bool, part: Box, raw: Array) -> None:
    into, values = total[part.within(box).slices()], _values(raw, term.copy.dtype)
    if term.copy.dtype == "bfloat16":  # the upper half of a float32; this is faster than a cast
        values = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        if term.input.factor != 1:
            values = np.multiply(values, term.input.factor, dtype=total.dtype)
        if is_first:
            into[...] = values
        else:
            np.add(into, values, out=into)


def _values(raw: Array, dtype: str) -> Array:
    return raw.view(DTYPES[dtype].numpy)


def _round(mean: Array, dtype: str) -> Array:
    return convert(mean.view(DTYPES[mean.dtype.name].raw), mean.dtype.name, dtype)


def _with_extremes(tensor: Tensor, box: Box, mean: Array, is_buffer: bool) -> Array:
    """The result where some of `mean` is not finite, or may not fit the result's dtype.

    A mask holds infinities, or the largest floats, whose sum overflows. So such elements are summed
    again with each term scaled first. Only a buffer may have NaN, and only if all terms have it.
    """
    raw = _round(mean, tensor.dtype)
    extreme = np.flatnonzero(~np.isfinite(_values(raw, tensor.dtype)))
    total = math.fsum(term.input.factor for term in tensor.terms)

    def values_of(term: Term) -> Array:
        return _values(term.read(box), term.copy.dtype).reshape(-1)[extreme].astype(np.float64)

    name, first = printable(tensor.terms[-1].copy.name), values_of(tensor.terms[0])
    scaled, agree = np.zeros_like(first), np.ones(len(first), bool)
    with np.errstate(all="ignore"):
        for term in tensor.terms:
            values = values_of(term)
            same = (values == first) | (is_buffer & np.isnan(values) & np.isnan(first))
            for suspect, its_values in ((tensor.terms[0], first), (term, values)):
                if not (same | np.isfinite(its_values)).all():
                    raise CheckpointError(
                        f"{printable(suspect.copy.name)} has NaN or infinity in "
                        f"{suspect.input.where}. Leave that checkpoint out"
                    )
            agree &= same
            scaled += values * (term.input.factor / total)
    exact = np.where(agree, first, scaled)
    rounded = _round(exact, tensor.dtype)
    if (np.isfinite(first) & ~np.isfinite(_values(rounded, tensor.dtype))).any():
        raise CheckpointError(
            f"the average of {name} has values too large for {tensor.dtype}. Give a --dtype of "
            "wider range, such as bf16 or fp32"
        )
    raw.flat[extreme] = rounded
    return raw
