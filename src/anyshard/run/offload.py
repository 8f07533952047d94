"""Keeps an optimizer's state away from the device."""

import os
import re
from pathlib import Path
from typing import TypeVar

from anyshard.errors import printable
from anyshard.state.frontend import Framework
from anyshard.state.registry import classify

Optimizer = TypeVar("Optimizer")

# Far likelier a mistake than the name of a folder.
_NO_FOLDER = re.compile(r"|(cpu|cuda|gpu|xpu|npu|mps|meta)(:\d+)?|\w+://.*", re.IGNORECASE)


def _front_end(optimizer: object) -> Framework:
    front_end, sort = classify(type(optimizer))
    if front_end is None or sort != "optimizer":
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    return front_end


def _destination(to: object) -> str | Path:
    if not isinstance(to, os.PathLike) and str(to) == "cpu":  # also a framework's device object
        return "cpu"
    if not isinstance(to, str | os.PathLike):
        raise TypeError(f'`to` is "cpu" or a local folder, not {printable(repr(to))}')
    if isinstance(to, str) and _NO_FOLDER.fullmatch(to):
        raise ValueError(
            f'`to` is "cpu" or a local folder, not {printable(repr(to))}. '
            "anyshard.reload brings the state back to the device"
        )
    return Path(to)


def offload(
    optimizer: Optimizer, *, to: str | os.PathLike[str] = "cpu", master_weights: bool = False
) -> Optimizer:
    """Keep the optimizer's state in host memory, or in files under the folder `to`.

    Its step then streams the state through the device. `master_weights` adds fp32 masters and
    moments for 16-bit parameters, which the optimizer keeps from then on.
    """
    _front_end(optimizer).offload(optimizer, _destination(to), master_weights)
    return optimizer


def reload(optimizer: Optimizer) -> Optimizer:
    """Bring offloaded state, and any master weights, back to where the parameters are."""
    _front_end(optimizer).reload(optimizer)
    return optimizer
