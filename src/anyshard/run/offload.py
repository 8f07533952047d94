"""`offload` and `reload`: check the arguments, and hand the optimizer to its front end."""

import os
import re
from pathlib import Path
from typing import TypeVar

from anyshard.errors import printable
from anyshard.state.frontend.framework import Framework
from anyshard.state.registry import classify

Optimizer = TypeVar("Optimizer")

# An empty string, a device or a URL: far likelier a mistake than the name of a folder.
_NO_FOLDER = re.compile(r"|(cpu|cuda|gpu|xpu|npu|mps|meta)(:\d+)?|\w+://.*", re.IGNORECASE)


def _front_end(optimizer: object) -> Framework:
    front_end, category = classify(type(optimizer))
    if front_end is None or category != "optimizer":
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
    """Keep an optimizer's state in host memory or in files, and off the device.

    Each step then streams the state through the device, and gives the same bits as without offload.
    A checkpoint is the same wherever the state lives. The call needs no other rank, and can be made
    at any time between steps. Make it before `restore`, so that the state is loaded straight to
    where it lives.

    Args:
        optimizer: A first-order optimizer of `torch.optim`, or Paddle's Adam or AdamW. PyTorch's
            may be under DDP, FSDP or `ZeroRedundancyOptimizer`, and Paddle's under fleet sharding.
        to: "cpu" for host memory, or a local folder, which is made if needed. Its files have no
            names and vanish with the process, so ranks and jobs can share a folder.
        master_weights: Give each trainable bf16 or fp16 parameter an fp32 master weight and fp32
            state. The optimizer keeps them for the rest of its life.

    Returns:
        The same optimizer, which is changed in place.

    Raises:
        CheckpointError: The optimizer cannot be stepped in parts, or the folder is full or cannot
            be written.
        ValueError: `to` names another device or a URL.

    Example:
        >>> model = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> optimizer = anyshard.offload(optimizer, to="scratch", master_weights=True)
        >>> model(torch.ones(2, 8, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
    """
    _front_end(optimizer).offload(optimizer, _destination(to), master_weights)
    return optimizer


def reload(optimizer: Optimizer) -> Optimizer:
    """Bring offloaded state, and any master weights, back to where the parameters are.

    It needs no other rank, and does nothing to an optimizer that is not offloaded. It first waits
    for any save that is still reading the state.

    Args:
        optimizer: The optimizer that was given to `offload`.

    Returns:
        The same optimizer.

    Example:
        >>> model = torch.nn.Linear(8, 8)
        >>> optimizer = anyshard.offload(torch.optim.AdamW(model.parameters()))
        >>> optimizer = anyshard.reload(optimizer)
    """
    _front_end(optimizer).reload(optimizer)
    return optimizer
