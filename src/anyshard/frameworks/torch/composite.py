"""Tensor subclasses that are made of inner tensors, as 8-bit optimizer state is."""

from collections.abc import Iterator
from typing import Any

import torch

from anyshard.errors import CheckpointError, printable


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def take_apart(tensor: Any) -> dict[str, Any]:
    """Its inner tensors, and the plain values that `put_together` needs besides."""
    attributes, context = tensor.__tensor_flatten__()
    return {
        "class": _name(type(tensor)),
        "context": context,
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "inner": {attribute: getattr(tensor, attribute) for attribute in attributes},
    }


def put_together(parts: dict[str, Any]) -> Any:
    """Undo `take_apart`. The class must be defined already: a checkpoint never causes an import."""
    for kind in _subclasses(torch.Tensor):
        if _name(kind) == parts["class"] and hasattr(kind, "__tensor_unflatten__"):
            shape, stride = torch.Size(parts["shape"]), tuple(parts["stride"])
            return kind.__tensor_unflatten__(parts["inner"], parts["context"], shape, stride)
    raise CheckpointError(
        f"the checkpoint holds a {printable(str(parts['class']))}; import that class before loading"
    )
