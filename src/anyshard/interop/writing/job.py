"""What a target is given: the source, where to write, and the options."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from anyshard.engine.read.scan import QUIET, WINDOW, Copy, Progress, Scanner
from anyshard.engine.read.source import Source
from anyshard.engine.save.plan import MODEL_FILE_BYTES
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.dtypes import DTYPES, VALUE, Array, convert, widens
from anyshard.format.names import MASTER, is_under, top, unescape
from anyshard.interop import log
from anyshard.interop.writing.assets import read_assets, with_dtype
from anyshard.layout import Box, Shape
from anyshard.storage import Store

# What --dtype casts from and to. Narrower floats come with scales that a cast would not apply.
CASTABLE = ("bfloat16", "float16", "float32", "float64")


class Output(NamedTuple):
    """The source's tensor `name`, or a box of it, cast to `dtype` and reshaped to `shape`."""

    name: str
    dtype: str
    shape: Shape
    box: Box | None = None
    rank: int | None = None  # whose copy, if ranks stored their own; by default the lowest's

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size


@dataclass
class Job:
    source: Source
    folder: Store  # staged: whoever made the job publishes or removes what is written there
    name: str = ""  # in the folder: the file, or the run's checkpoint, to write
    weights: str = "model"  # the name that the weights lie under, if there are any
    dtype: str | None = None
    max_shard_size: int = MODEL_FILE_BYTES
    transpose: Sequence[str] | None = None
    progress: Progress = QUIET
    replaced: Mapping[str, bytes] | None = None  # assets that a translation of the source made

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.source)

    def note(self, text: str) -> None:
        log.warning("%s", text)

    def require_weights(self) -> None:
        entries = self.source.entries.items()
        tensors = [name for name, entry in entries if entry.dtype != VALUE and "/" in name]
        if not any(name.startswith(f"{self.weights}/") for name in tensors):
            keys = some(sorted({unescape(top(name)) for name in tensors}), 10)
            raise CheckpointError(
                f"{printable(self.source.path)} has no weights under "
                f"{printable(unescape(self.weights))!r}"
                + (f". Choose a key with --weights: {keys}" if keys else "")
            )

    def note_positional(self) -> None:
        """For targets whose optimizers go by name."""
        if names := getattr(self.source, "positional", ()):
            self.note(
                f"{some(names)} knows its parameters only by position, so it is kept as plain data "
                "and will not load into an optimizer. To resume, give the source to anyshard.load"
            )

    def note_refused(self) -> None:
        """For targets that take the whole state."""
        if names := sorted(self.scanner.refused):
            self.note(f"left out, since only running a pickle would give them: {some(names)}")

    def assets(self) -> dict[str, bytes]:
        """The source's config, tokenizer and such. The config states the dtype asked for."""
        files = {**read_assets(self.source), **(self.replaced or {})}
        if self.dtype is not None and "config.json" in files:
            files["config.json"] = with_dtype(files["config.json"], self.dtype)
        return files

    def value(self, name: str) -> Any:
        return self.scanner.value(self.scanner.copies(name)[0])

    def output(self, name: str, rank: int | None = None) -> Output:
        """A whole tensor, with --dtype applied if it is a weight."""
        copy = self._copy(name, rank)
        if not (self.dtype and copy.dtype in CASTABLE and is_under(name, self.weights)):
            return Output(copy.name, copy.dtype, copy.shape, None, copy.rank)
        master = self.source.entries.get(f"{MASTER}/{copy.name}")
        if self.dtype != copy.dtype and master is not None and not master.ranks:
            if master.shape == copy.shape and widens(copy.dtype, master.dtype):
                # It has the digits that the weight lost.
                return Output(f"{MASTER}/{copy.name}", self.dtype, copy.shape)
        return Output(copy.name, self.dtype, copy.shape, None, copy.rank)

    def expect(self, outputs: Iterable[Output]) -> None:
        self.progress.expect(sum(output.nbytes for output in outputs))

    def read(self, output: Output, box: Box) -> Array:
        """A box of the source's tensor as a new raw array of the output's dtype."""
        copy = self._copy(output.name, output.rank)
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
        whole = output.box or Box.whole(self._copy(output.name, output.rank).shape)
        assert whole.size == prod(output.shape), f"{whole} does not fill {output}"
        for window in whole.chunks(WINDOW):
            yield self.read(output, window).reshape(-1)

    def _copy(self, name: str, rank: int | None) -> Copy:
        copies = self.scanner.copies(name)
        if rank is not None and rank < len(copies) and copies[rank].rank == rank:
            return copies[rank]
        return next((copy for copy in copies if copy.rank == rank), copies[0])
