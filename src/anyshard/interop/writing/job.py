"""What a writer is given: the source, where to write, and the options."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.scan import QUIET, WINDOW, Copy, Progress, R, Scanner
from anyshard.engine.read.source import Source
from anyshard.engine.save.plan import MODEL_FILE_BYTES
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.dtypes import DTYPES, VALUE, Array, convert, widens
from anyshard.format.foreign import CONFIG, DCP_METADATA
from anyshard.format.names import is_under, top, unescape, without_custom_state
from anyshard.interop.translate.converting import Translated
from anyshard.interop.writing.assets import read_assets, with_dtype
from anyshard.layout import Box, Shape
from anyshard.layout.strided import StridedBox
from anyshard.storage import Store, Writer, write_file
from anyshard.storage.local import LocalStore
from anyshard.storage.local.scratch import scratch_folder

# What --dtype casts from and to. Narrower floats come with scales that a cast would not apply.
CASTABLE = ("bfloat16", "float16", "float32", "float64")
_QUANTIZED = re.compile(
    r"(?P<layer>.*[./])(?:(?P<mark>SCB|weight\.quant_state\..*)|weight(?:\.\w+)?)"
)
_UPLOAD_BYTES = 16 << 20


class Output(NamedTuple):
    """The source's tensor `name`, or a box of it, cast to `dtype` and reshaped to `shape`.

    With `parts` it is put together from boxes of whole outputs instead, with zeros in any gaps.
    """

    name: str
    dtype: str
    shape: Shape
    box: Box | None = None
    rank: int | None = None  # whose copy, if ranks stored their own; by default the lowest's
    parts: Sequence[tuple["Output", StridedBox]] = ()

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size


@dataclass
class Job:
    """One conversion: what to read, where to write, and the user's options.

    Attributes:
        folder: Where to write. Whoever made the job publishes or removes what is there.
        name: In the folder: the file, or the run's checkpoint, to write.
        weights: The name that the weights lie under, if there are any.
        dtype: What to cast the weights to.
        replaced: Assets that take the place of the source's own, after a translation.
        final_name: The last part of the destination, which `folder` may get only at the end.
    """

    source: Source
    folder: Store
    name: str = ""
    weights: str = "model"
    dtype: str | None = None
    max_shard_size: int = MODEL_FILE_BYTES
    transpose: Sequence[str] | None = None
    progress: Progress = QUIET
    replaced: Mapping[str, bytes] | None = None
    final_name: str = ""

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.source)

    def translated(self, translate: Callable[..., Translated | None]) -> "Job":
        """The job with its source as another framework would have saved it, if that differs."""
        result = translate(self.scanner.team, self.source, self.weights, self.transpose)
        if result is None:
            return self
        return replace(self, source=result.source, replaced=self.assets() | result.files)

    def note(self, text: str) -> None:
        log.warning("%s", text)

    def require_weights(self) -> None:
        self._require_readable_weights()
        entries = self.source.entries.items()
        tensors = [name for name, entry in entries if entry.dtype != VALUE and "/" in name]
        if not any(name.startswith(f"{self.weights}/") for name in tensors):
            keys = some(sorted({unescape(top(name)) for name in tensors}), 10)
            raise CheckpointError(
                f"{printable(self.source.path)} has no weights under "
                f"{printable(unescape(self.weights))!r}"
                + (f". Choose a key with --weights: {keys}" if keys else "")
            )

    def _require_readable_weights(self) -> None:
        """A model that lacks a quantized tensor, say, must not be written as if it were whole."""
        for name in sorted(self.scanner.refused):
            if name.startswith(f"{self.weights}/") and "_extra_state" not in name:
                self.scanner.value(self.scanner.copies(name)[0])  # raises, and names the class

    def note_positional(self) -> None:
        """For formats whose optimizers go by name."""
        if names := self.source.positional:
            self.note(
                f"{some(names)} knows its parameters only by position, so it is kept as plain data "
                "and will not load into an optimizer. To resume, give the source to anyshard.load"
            )

    def note_refused(self) -> None:
        """For formats that take the whole state."""
        self._require_readable_weights()
        if names := sorted(self.scanner.refused):
            self.note(f"left out, since only running a pickle would give them: {some(names)}")

    def assets(self) -> dict[str, bytes]:
        """The source's config, tokenizer and such. The config states the dtype asked for."""
        files = {**read_assets(self.scanner.team, self.source), **(self.replaced or {})}
        if self.dtype is not None and CONFIG in files:
            files[CONFIG] = with_dtype(files[CONFIG], self.dtype)
        return files

    def record(self, name: str, kind: type[R]) -> R:
        return self.scanner.read_record(self.scanner.copies(name)[0], kind)

    def output(self, name: str, rank: int | None = None) -> Output:
        """A whole tensor, with --dtype applied if it is a weight."""
        copy = self.copy_of(name, rank)
        is_weight = copy.dtype in CASTABLE and is_under(name, self.weights)
        if not (self.dtype and is_weight) or self.is_quantized(name):
            return Output(copy.name, copy.dtype, copy.shape, None, copy.rank)
        if self.dtype != copy.dtype and (master := self.scanner.index.master_of(name)):
            wide = self.source.entries[master]
            if not wide.ranks and wide.shape == copy.shape and widens(copy.dtype, wide.dtype):
                return Output(master, self.dtype, copy.shape)  # it has the digits that were lost
        return Output(copy.name, self.dtype, copy.shape, None, copy.rank)

    def is_quantized(self, name: str) -> bool:
        """Whether it holds bitsandbytes' codes or scales, which a cast would spoil."""
        found = _QUANTIZED.fullmatch(without_custom_state(name))
        return found is not None and found["layer"] in self._quantized_layers

    @cached_property
    def _quantized_layers(self) -> set[str]:
        matches = (_QUANTIZED.fullmatch(without_custom_state(n)) for n in self.source.entries)
        return {found["layer"] for found in matches if found and found["mark"]}

    def expect(self, outputs: Iterable[Output]) -> None:
        self.progress.expect(sum(output.nbytes for output in outputs))

    def read(self, output: Output, box: Box) -> Array:
        """A box of the source's tensor as a new raw array of the output's dtype."""
        copy = self.copy_of(output.name, output.rank)
        raw = self.scanner.read(copy, box)
        cast = convert(raw, copy.dtype, output.dtype)
        if not widens(copy.dtype, output.dtype) and output.dtype in CASTABLE:
            infinite = np.isinf(cast.view(DTYPES[output.dtype].numpy))
            if np.isfinite(raw.view(DTYPES[copy.dtype].numpy)[infinite]).any():
                raise CheckpointError(
                    f"{printable(copy.name)} has values too large for {output.dtype}. Choose a "
                    "dtype of wider range, such as bf16 or fp32"
                )
        self.progress.advance(cast.nbytes)
        return cast

    def stream(self, output: Output) -> Iterator[Array]:
        """An output's raw elements in row-major order, in flat arrays of bounded size."""
        return (read().reshape(-1) for read in self.reads(output, WINDOW))

    def stream_all(self, outputs: Iterable[Output]) -> Iterator[Array]:
        """The streams of several outputs, one after the other."""
        return (array for output in outputs for array in self.stream(output))

    def reads(self, output: Output, limit: int) -> Iterator[Callable[[], Array]]:
        """Calls that give an output's elements in row-major order, at most `limit` each."""
        if output.parts:
            windows = Box.whole(output.shape).chunks(limit)
            return (partial(self._assemble, output, window) for window in windows)
        whole = output.box or Box.whole(self.copy_of(output.name, output.rank).shape)
        assert whole.size == prod(output.shape), f"{whole} does not fill {output}"
        return (partial(self.read, output, window) for window in whole.chunks(limit))

    def _assemble(self, output: Output, window: Box) -> Array:
        raw = DTYPES[output.dtype].raw
        data = np.zeros(window.size, raw)
        for whole, place in output.parts:
            for part in place.between(*window.extent(output.shape)):
                part.view(data, raw)[...] = self.read(whole, part.box)
        return data

    @contextmanager
    def local_folder(self) -> Iterator[str]:
        """For PyTorch, which writes only to disks. Files for a bucket pass through one."""
        if isinstance(self.folder, LocalStore):
            yield self.folder.location
            return
        with scratch_folder() as folder:
            yield folder
            for name in sorted(os.listdir(folder), key=lambda name: name == DCP_METADATA):
                path = os.path.join(folder, name)
                write_file(self.folder, name, os.path.getsize(path), partial(_upload, path))

    def copy_of(self, name: str, rank: int | None) -> Copy:
        """That rank's copy if it has one, and else the lowest rank's or the only one."""
        copies = self.scanner.copies(name)
        if rank is not None and rank < len(copies) and copies[rank].rank == rank:
            return copies[rank]
        return next((copy for copy in copies if copy.rank == rank), copies[0])


def _upload(path: str, writer: Writer) -> None:
    with open(path, "rb") as file:
        while data := file.read(_UPLOAD_BYTES):
            writer.write(np.frombuffer(data, np.uint8))
