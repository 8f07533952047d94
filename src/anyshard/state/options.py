"""The options that say what of the live state goes into a checkpoint, and how."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from anyshard.format.codecs import Compress, check_compress
from anyshard.state.frontend.modules import ModuleTensor

Only = str | Sequence[str] | Callable[[str], bool] | None
Omit = Literal["masters", "weights"] | None


@dataclass(frozen=True)
class SaveOptions:
    """What of the state is saved, and how. The fields are `Checkpointer`'s arguments, checked.

    An integration may also give `weights` as a path of keys into nested dicts.
    """

    weights: str | tuple[str, ...] | None = "model"
    only: Only = None
    omit: Omit = None
    compress: Compress | None = None
    overlap: bool = False

    def __post_init__(self) -> None:
        if self.weights is not None and not isinstance(self.weights, str | tuple):
            kind = type(self.weights).__name__
            raise TypeError(f"`weights` is a key of the state or None, not a {kind}")
        if self.omit not in (None, "masters", "weights"):
            raise ValueError(f"`omit` is None, 'masters' or 'weights', not {self.omit!r}")
        check_compress(self.compress)
        selector(self.only)

    @property
    def weights_path(self) -> tuple[str, ...]:
        return (self.weights,) if isinstance(self.weights, str) else self.weights or ()

    @property
    def weights_key(self) -> str | None:
        """The top-level key that the weights are under."""
        return next(iter(self.weights_path), None)


def selector(only: Only) -> Callable[[str, ModuleTensor], bool]:
    """Which of the modules' tensors take part."""
    if only is None:
        return lambda name, member: True
    if only == "trainable":  # buffers change in training too
        return lambda name, member: member.trainable or not member.is_parameter
    if callable(only):
        return lambda name, member: bool(only(name))
    try:
        patterns = [re.compile(pattern) for pattern in ([only] if isinstance(only, str) else only)]
    except re.error as error:
        raise ValueError(f"`only` has a bad regular expression: {error}") from None
    return lambda name, member: any(pattern.search(name) for pattern in patterns)
