"""Carries copies between pageable host arrays and an accelerator, through two pinned buffers.

The bus is fast only for large, flat copies of pinned memory. So the pieces of any number of tensors
are packed into a buffer, which crosses in one asynchronous copy while the other is filled or
emptied. On the device, the pieces are then copied between that flat memory and the live tensors.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.format.dtypes import Array
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.devices.stream import SideStream
from anyshard.layout import Box

BUFFER_BYTES = 16 << 20
_ALIGNMENT = 16  # bytes: the widest element


class _Piece(NamedTuple):
    """A view of a live tensor, its bytes in a buffer, and the host array that a download fills."""

    view: Tensor
    span: slice
    into: Array | None


class _Batch:
    """The pieces that cross the bus together, and their pinned buffer."""

    def __init__(self, pinned: Tensor) -> None:
        self.pinned, self.size = pinned, 0
        self.pieces: list[_Piece] = []
        self._bytes = pinned.numpy()

    def part(self, span: slice, like: Array) -> Array:
        """Bytes of the buffer, with the dtype and the shape of a host array."""
        return self._bytes[span].view(like.dtype).reshape(like.shape)

    def deliver(self) -> None:
        """Fill the host arrays of downloads, once the buffer has arrived."""
        for _, span, into in self.pieces:
            if into is not None:
                np.copyto(into, self.part(span, into))


class PinnedRing:
    """Copies in one direction, for any number of threads. They have all ended after `finish`."""

    def __init__(self, stream: SideStream, uploads: bool) -> None:
        self._stream, self._uploads = stream, uploads
        self._lock = threading.Lock()
        self._filling: _Batch | None = None
        self._crossing: _Batch | None = None
        self._failure: str | None = None  # why copies were dropped
        # The same for each thread that has yet to `finish`. Other threads cannot clear that.
        self._unfinished: WeakKeyDictionary[threading.Thread, str | None] = WeakKeyDictionary()

    def forget_failure(self) -> None:
        """Before a new operation, on the thread that begins it."""
        with self._lock:
            self._failure = None
            self._unfinished.pop(threading.current_thread(), None)

    def add(self, array: Array, view: Tensor) -> None:
        """Start a copy. An upload's array may be reused on return."""
        limit = BUFFER_BYTES // 4  # so that a buffer is at least three quarters full
        with self._locked():
            self._unfinished.setdefault(threading.current_thread(), None)
            if array.nbytes > limit:
                for box in Box.whole(array.shape).chunks(limit // array.itemsize):
                    self._add_piece(array[box.slices()], view[box.slices()])
            elif array.nbytes:
                self._add_piece(array, view)

    def finish(self) -> None:
        """Wait for all copies, and give the buffers back to torch's cache."""
        with self._locked():
            failure = self._unfinished.pop(threading.current_thread(), None) or self._failure
            if self._filling is not None:
                self._send(self._filling)
                self._filling = None
            if self._crossing is not None:
                self._stream.synchronize()
                self._crossing.deliver()
                self._crossing = None
        if failure is not None:
            raise CheckpointError(f"a copy to or from {self._stream.device} failed: {failure}")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A failure drops other threads' copies too, so they must learn of it."""
        with self._lock:
            try:
                yield
            except BaseException as error:
                self._filling = self._crossing = None
                self._failure = repr(error)
                self._unfinished.pop(threading.current_thread(), None)  # it gets the error itself
                self._unfinished.update(dict.fromkeys(self._unfinished, self._failure))
                raise

    def _add_piece(self, array: Array, view: Tensor) -> None:
        batch = self._filling
        if batch is None:
            batch = self._filling = _Batch(self._stream.pinned(BUFFER_BYTES))
        elif batch.size + array.nbytes > BUFFER_BYTES:
            free = self._send(batch)
            batch = _Batch(self._stream.pinned(BUFFER_BYTES) if free is None else free)
            self._filling = batch
        span = slice(batch.size, batch.size + array.nbytes)
        if self._uploads:
            np.copyto(batch.part(span, array), array)
        batch.pieces.append(_Piece(view, span, None if self._uploads else array))
        batch.size = span.stop + -span.stop % _ALIGNMENT

    def _send(self, batch: _Batch) -> Tensor | None:
        """Queue a batch. Returns the buffer of the one before, which is free again."""
        before, self._crossing = self._crossing, batch
        if before is not None:
            self._stream.synchronize()
        pinned = batch.pinned[: batch.size]
        with self._stream.queueing(*(piece.view for piece in batch.pieces)):
            flat = torch.empty(batch.size, dtype=torch.uint8, device=self._stream.device)
            if self._uploads:
                flat.copy_(pinned, non_blocking=True)
                self._copy_on_device(batch.pieces, flat)
            else:
                self._copy_on_device(batch.pieces, flat)
                pinned.copy_(flat, non_blocking=True)
        if before is None:
            return None
        before.deliver()
        return before.pinned

    def _copy_on_device(self, pieces: list[_Piece], flat: Tensor) -> None:
        """All contiguous views take one call together, as bytes. Each other one takes its own."""
        runs, parts = [], []
        for view, span, _ in pieces:
            if view.is_contiguous():
                runs.append(view.as_strided((view.numel(),), (1,)).view(torch.uint8))
                parts.append(flat[span])
                continue
            part = flat[span].view(view.dtype).view(view.shape)
            if self._uploads:
                view.copy_(part)
            else:
                part.copy_(view)
        if runs and self._uploads:
            private.copy_each(targets=runs, sources=parts)
        elif runs:
            private.copy_each(targets=parts, sources=runs)
