"""Tensors whose data stays in the source until a file is ready to take it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from anyshard.engine.read.scan import WINDOW
from anyshard.format.dtypes import Array, as_bytes
from anyshard.frameworks.torch.tensors import torch_dtype
from anyshard.interop.writing.job import Job, Output
from anyshard.layout import Box
from anyshard.state.optimizer_dicts import SplitDict
from anyshard.state.optimizer_dicts.metadata import apply_placements


class UnreadTensor(torch.Tensor):
    """A meta tensor that stands for an output. It is a tensor so that DCP's planner sees one."""

    output: Output
    order: Sequence[int]  # the dimensions from slowest to fastest in memory

    @staticmethod
    def of(output: Output, order: Sequence[int] | None = None) -> "UnreadTensor":
        order = range(len(output.shape)) if order is None else order
        strides, step = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim] = step
            step *= max(output.shape[dim], 1)
        meta = torch.empty_strided(
            output.shape, strides, dtype=torch_dtype(output.dtype), device="meta"
        )
        tensor = meta.as_subclass(UnreadTensor)
        tensor.output, tensor.order = output, list(order)
        return tensor

    def windows(self, job: Job) -> Iterator[Array]:
        """The bytes of its storage, in arrays of bounded size."""
        output, order = self.output, self.order
        if order == sorted(order):
            yield from map(as_bytes, job.stream(output))
            return
        back = np.argsort(order)
        for window in Box.whole(tuple(output.shape[dim] for dim in order)).chunks(WINDOW):
            box = Box(tuple(window.offset[i] for i in back), tuple(window.shape[i] for i in back))
            yield as_bytes(np.ascontiguousarray(job.read(output, box).transpose(order)))

    def read(self, job: Job) -> torch.Tensor:
        """All of it, in memory."""
        tensor = torch.empty(self.output.shape, dtype=torch_dtype(self.output.dtype))
        at = 0
        for array in map(as_bytes, job.stream(self.output)):
            tensor.view(-1).view(torch.uint8).numpy()[at : at + array.size] = array
            at += array.size
        return tensor


def read_within(job: Job, value: Any) -> Any:
    """A copy of plain data, with real tensors in place of the unread ones."""
    if isinstance(value, UnreadTensor):
        return value.read(job)
    if type(value) is dict:
        return {key: read_within(job, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(read_within(job, item) for item in value)
    return value


def restore_placement(
    job: Job, parts: SplitDict, metadata: Mapping[Hashable, dict[str, Any]]
) -> None:
    """Give an optimizer's unread tensors the strides and the sharing that they were saved with."""
    apply_placements(parts, metadata, _in_order, partial(_shared, job, {}))


def _in_order(order: list[int], value: Any) -> Any:
    if isinstance(value, UnreadTensor) and sorted(order) == sorted(value.order):
        return UnreadTensor.of(value.output, order)
    return value


def _shared(job: Job, known: dict[int, UnreadTensor], number: int, value: Any) -> Any:
    if not isinstance(value, UnreadTensor):
        return value
    # Two pipeline stages that are now one have each numbered their own.
    first = known.setdefault(number, value)
    return first if first is value or _equal(job, first.output, value.output) else value


def _equal(job: Job, one: Output, other: Output) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    job.expect([one, other])
    pairs = zip(job.stream(one), job.stream(other), strict=True)
    return all(np.array_equal(as_bytes(a), as_bytes(b)) for a, b in pairs)
