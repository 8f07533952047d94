"""Computes an average a window at a time.

Each element is summed over the checkpoints in their order, and by itself. So the result does not
depend on how they are cut into shards, blocks or windows, nor on which thread comes first.
"""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial

import ml_dtypes
import numpy as np

from anyshard.engine.read.plan import ReadTarget
from anyshard.errors import CheckpointError, printable
from anyshard.format.dtypes import DTYPES, Array
from anyshard.interop.writing.job import Job, Output
from anyshard.layout import Box, Shape
from anyshard.storage.pages import allocate
from anyshard.tools.average.matching import Tensor, Term

WINDOW_BYTES = 8 << 20  # of a window's sum
_WORKERS = 3  # windows that are summed at once
_EXTREMES = 1 << 18  # elements that `_mend_extremes` takes at once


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
            width = DTYPES[_sum_dtype(self.tensors[output.name])].size
            for read in self.reads(output, WINDOW_BYTES // width):
                pending.append(self.workers.submit(read))
                if len(pending) > _WORKERS:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _sum_dtype(tensor: Tensor) -> str:
    """float32 has 13 bits to spare for a plain sum of 16-bit floats. All else needs float64."""
    if "complex" in tensor.dtype:
        return "complex128"
    dtypes = (tensor.dtype, *(term.copy.dtype for term in tensor.terms))
    is_narrow = all(DTYPES[dtype].size == 2 for dtype in dtypes)
    is_plain = all(term.input.factor == 1 for term in tensor.terms)
    return "float32" if is_narrow and is_plain else "float64"


def _average(tensor: Tensor, box: Box, is_buffer: bool) -> Array:
    """A box of the result, as raw elements."""
    mean = _mean(tensor, box, _sum_dtype(tensor))
    raw = _round(mean, tensor.dtype)
    if "complex" not in tensor.dtype and not _fits(mean, tensor.dtype):
        for part in box.chunks(_EXTREMES):
            _mend_extremes(tensor, part, raw[part.within(box).slices()], is_buffer)
    return raw


def _fits(mean: Array, dtype: str) -> bool:
    """Whether it is all within the dtype's finite range. NaN is not."""
    largest = float(ml_dtypes.finfo(DTYPES[dtype].numpy).max)  # type: ignore[no-untyped-call]
    return bool(-largest <= mean.min() and mean.max() <= largest)


def _mean(tensor: Tensor, box: Box, dtype: str) -> Array:
    total = _empty(box.shape, dtype)
    scratch, lock = _empty((total.size + 1,), "float32"), threading.Lock()

    def add(term: Term, is_first: bool, part: Box, raw: Array) -> None:
        with lock:  # several threads read from an object store
            stored = term.copy.dtype
            values = _widened(raw, scratch) if stored == "bfloat16" else _values(raw, stored)
            _add(total[part.within(box).slices()], values, term.input.factor, is_first)

    for number, term in enumerate(tensor.terms):
        # Each block is added as soon as it has been checked, while it is in the processor's cache.
        target = ReadTarget(box, term.copy.dtype, partial(add, term, number == 0))
        with term.input.reading():
            term.input.job.scanner.fill(term.copy, target)
    with np.errstate(all="ignore"):
        total /= math.fsum(term.input.factor for term in tensor.terms)
    return total


def _add(into: Array, values: Array, factor: float, is_first: bool) -> None:
    with np.errstate(all="ignore"):
        if factor != 1:
            values = np.multiply(values, factor, dtype=into.dtype)
        if is_first:
            into[...] = values
        else:
            np.add(into, values, out=into)


def _widened(raw: Array, scratch: Array) -> Array:
    """Raw bfloat16 as float32, in half the time of a cast, which would dominate an average.

    A bfloat16 is the upper half of a float32. So each is written as a 32-bit integer two bytes
    further on, where its own upper half, which is zero, becomes the lower half of the next.
    """
    scratch[0] = 0
    np.ndarray(raw.shape, np.uint32, scratch, offset=2)[...] = raw
    return scratch[: raw.size].reshape(raw.shape)


def _values(raw: Array, dtype: str) -> Array:
    return raw.view(DTYPES[dtype].numpy)


def _round(mean: Array, dtype: str) -> Array:
    rounded = _empty(mean.shape, dtype)
    with np.errstate(all="ignore"):
        rounded[...] = mean
    return rounded.view(DTYPES[dtype].raw)


def _empty(shape: Shape, dtype: str) -> Array:
    """Not from malloc, which would keep freed windows for each thread, and so grow with time."""
    kind = DTYPES[dtype]
    return allocate(math.prod(shape) * kind.size).view(kind.numpy).reshape(shape)


def _mend_extremes(tensor: Tensor, box: Box, raw: Array, is_buffer: bool) -> None:
    """Correct the elements of a box of the result that are not finite, or raise.

    A mask holds infinities, or the largest floats, whose sum overflows. So such elements are summed
    again with each term scaled first. Only a buffer may have NaN, and only if all terms have it.
    """
    extreme = np.flatnonzero(~np.isfinite(_values(raw, tensor.dtype)))
    if not extreme.size:
        return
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
