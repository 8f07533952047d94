"""Keeps an optimizer's state away from the device."""

import os
from typing import TypeVar

from anyshard.frameworks.base import Framework
from anyshard.frameworks.registry import classify

Optimizer = TypeVar("Optimizer")


def _front_end(optimizer: object) -> Framework:
    front_end, sort = classify(type(optimizer))
    if front_end is None or sort != "optimizer":
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    return front_end


def offload(
    optimizer: Optimizer, *, to: str | os.PathLike[str] = "cpu", master_weights: bool = False
) -> Optimizer:
    """Keep the optimizer's state in host memory, or in files under the folder `to`.

    Its step then streams the state through the device. `master_weights` adds fp32 masters and
    moments for 16-bit parameters.
    """
    _front_end(optimizer).offload(optimizer, to, master_weights)
    return optimizer


def reload(optimizer: Optimizer) -> Optimizer:
    """Bring offloaded state back to where the parameters are."""
    _front_end(optimizer).reload(optimizer)
    return optimizer
