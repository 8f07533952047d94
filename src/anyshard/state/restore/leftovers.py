"""What to say about the names that only the state, or only the checkpoint, has."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from anyshard.errors import some
from anyshard.format.names import is_under
from anyshard.state.restore.view import CheckpointView

# How quantizers name what they keep beside a weight.
_SCALE = re.compile(
    r"(?:^|[./_])(?:(?:weight|input|output|act|[kv])_scale|scale_inv|scales|absmax|quant_map"
    r"|quant_state|zero_points?|qzeros|SCB)(?:$|[./_])"
)
_QUANTIZED = ("int8", "uint8", "float8", "float4")  # how the names of such dtypes start


class Leftovers:
    """Words the error of a strict load, and the warning of one that is not.

    It advises strict=False only if that would drop neither an optimizer's state nor a scale.
    """

    def __init__(
        self,
        saved: CheckpointView,
        optimizers: Collection[str],
        missing: Sequence[str],
        unexpected: Sequence[str],
    ) -> None:
        """`optimizers` are the live ones. All names are those after `rename`."""
        self._saved, self._optimizers = saved, optimizers
        self._missing, self._unexpected = missing, unexpected

    def lacking(self, with_unexpected: bool) -> list[str]:
        """The problems of a strict load."""
        problems = []
        if self._missing:
            problems.append(f"the checkpoint lacks {some(self._missing)} ({self._cure})")
        if self._unexpected and with_unexpected:
            problems.append(f"the state lacks {some(self._unexpected)} ({self._cure})")
        return problems

    def cure_for_shapes(self, misshapen: Sequence[str]) -> str:
        """For entries that have another shape in the state."""
        saved = self._saved
        has_state = any(
            saved.names.children(f"{optimizer}/{saved.stored_as(name)}")
            for optimizer in self._optimizers
            for name in misshapen
        )
        if self._scales or any(map(self._is_scale, misshapen)):
            return "build and quantize the model as the saved one was"
        if has_state or self._optimizer_state or any(map(self._is_optimizers, misshapen)):
            return "build the model as the saved one was, or load it without its optimizer"
        return "to leave a tensor of another shape out, `rename` it to None and pass strict=False"

    def warning(self) -> str | None:
        """For a load that goes on all the same."""
        parts = []
        if self._missing:
            parts.append(f"{_count(self._missing)} of the state as it was ({some(self._missing)})")
        if self._unexpected:
            unread = self._unexpected
            parts.append(f"{_count(unread)} of the checkpoint unloaded ({some(unread)})")
        if not parts:
            return None
        text = f"left {', and '.join(parts)}"
        if self._scales:
            text += f". Quantized weights are wrong without their scales: {some(self._scales, 3)}"
        if self._optimizer_state:
            text += f". That includes optimizer state: {some(self._optimizer_state, 3)}"
        return text

    @cached_property
    def _cure(self) -> str:
        if self._scales:
            return (
                "quantized weights are wrong without their scales, so build and quantize the model "
                "as the saved one was; `rename` maps names"
            )
        if self._optimizer_state:
            return (
                "an optimizer's state is among them: build the optimizer as the saved one was, or "
                "leave it out of the state to start it afresh; `rename` maps names, and None drops "
                "a parameter with its state"
            )
        return "strict=False leaves them out; `rename` maps names"

    @cached_property
    def _scales(self) -> list[str]:
        return [name for name in (*self._unexpected, *self._missing) if self._is_scale(name)]

    @cached_property
    def _optimizer_state(self) -> list[str]:
        """A new parameter has no state to lose, so its state is not among these."""
        absent = set(self._missing)
        fresh = {f"{optimizer}/{name}" for optimizer in self._optimizers for name in absent}
        names = (*self._unexpected, *(name for name in self._missing if name not in fresh))
        return [name for name in names if self._is_optimizers(name)]

    def _is_optimizers(self, name: str) -> bool:
        if any(is_under(name, optimizer) for optimizer in self._optimizers):
            return True
        saved = self._saved
        if name in saved and saved.index.optimizer_of(saved.old[name]) is not None:
            return True
        return any(is_under(name, key) for key in saved.source.positional)

    def _is_scale(self, name: str) -> bool:
        """By its name, or else because it belongs to a module that has a quantized tensor."""
        if self._is_optimizers(name):
            return False
        return bool(_SCALE.search(name)) or _module_of(name) in self._quantized_modules

    @cached_property
    def _quantized_modules(self) -> set[str]:
        """Those with a matrix of so few bits that it can only be read with a scale."""
        saved = self._saved
        entries = ((name, saved.entry(name)) for name in saved.old)
        return {
            _module_of(name)
            for name, entry in entries
            if entry.dtype.startswith(_QUANTIZED) and len(entry.shape) > 1 and entry.role != "state"
        }


def _module_of(name: str) -> str:
    return name.rpartition("." if "." in name.rpartition("/")[2] else "/")[0]


def _count(names: Collection[str]) -> str:
    return "1 name" if len(names) == 1 else f"{len(names)} names"
