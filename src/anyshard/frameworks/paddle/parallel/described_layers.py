"""Layers that say how they are cut with a `sharded_state_dict` of their own.

That maps each key to a `ShardedWeight`: a local tensor, and its place in a global one. Every layer
inherits a method that says "whole", so only the classes that override it are asked.
"""

import inspect
import logging
import re
from math import prod
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from anyshard.errors import refuse
from anyshard.frameworks.paddle import private
from anyshard.layout import Box, Layout

_NUMBERS = re.compile(r"\d+")
_FLEET = "paddle.distributed.fleet."  # its layers mark their tensors with `split_axis` too

log = logging.getLogger("anyshard")


class Description(NamedTuple):
    """What a layer says of one of its tensors.

    Attributes:
        weight: Its `ShardedWeight`.
        renumbered: Its key in `state_dict` and the one in `sharded_state_dict`, if these differ
            in their numbers alone, as when a rank's experts get their global numbers.
    """

    weight: Any
    renumbered: tuple[str, str] | None

    def rename(self, path: str) -> str:
        if self.renumbered is None or not f".{path}".endswith(f".{self.renumbered[0]}"):
            return path
        return path.removesuffix(self.renumbered[0]) + self.renumbered[1]

    def layout(self, tensor: Any, name: str) -> Layout | None:
        """The tensor's global layout, or None if it is whole."""
        weight, shape = self.weight, tuple(tensor.shape)
        layout = layout_of(weight)
        has_all = layout.shape == shape and sum(box.size for box in layout.boxes) == prod(shape)
        if layout.is_whole or has_all:
            return None
        if weight.local_tensor is tensor and layout.local_shape == shape:
            return layout
        view = weight.local_tensor
        if view.is_contiguous() and private.starts_alike(view, tensor):
            if layout.local_shape == shape:
                return layout
            if rows := _as_rows(layout, shape):
                return rows
        raise refuse(
            name,
            "its layer's sharded_state_dict describes a copy of it, or another shape. Give its "
            "layout with anyshard.declare",
        )


def describes_itself(kind: type) -> bool:
    method = getattr(kind, "sharded_state_dict", None)
    if method is None or method is paddle.nn.Layer.sharded_state_dict:
        return False
    return not str(getattr(method, "__module__", "")).startswith(_FLEET)


def layout_of(weight: Any) -> Layout:
    """The layout of a `ShardedWeight`'s local tensor."""
    whole, offset, shape = (
        tuple(map(int, numbers))
        for numbers in (weight.global_shape, weight.global_offset, weight.local_shape)
    )
    layout = Layout.box(whole, Box(offset, shape))
    if not weight.is_flattened:
        return layout
    start, stop = int(weight.flattened_range.start), int(weight.flattened_range.stop)
    held = Layout.flat(shape, start, stop - start)
    return layout.then(held._replace(local_shape=tuple(weight.local_tensor.shape)))


def _as_rows(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """A reshaped tensor's layout in its own shape, if it is a run of whole rows in both."""
    if len(layout.parts) != 1 or layout.local_shape[1:] != layout.shape[1:] or not shape:
        return None
    (box,), row = layout.boxes, prod(shape[1:])
    start, total = box.offset[0] * prod(box.shape[1:]), prod(layout.shape)
    if box.size != prod(shape) or start % row or total % row:
        return None
    offset = (start // row, *(0 for _ in shape[1:]))
    return Layout.box((total // row, *shape[1:]), Box(offset, shape))


def _sharded_state_dict(layer: Any) -> Any:
    """Paddle always gives a sublayer its prefix, so a sublayer's method may have no default."""
    if "structured_name_prefix" in inspect.signature(layer.sharded_state_dict).parameters:
        return layer.sharded_state_dict(structured_name_prefix="")
    return layer.sharded_state_dict()


def descriptions(layer: Any) -> dict[int, Description]:
    """By the `id` of the layer's tensors.

    A method that cannot answer, such as one that needs fleet where that is not in use, counts as
    saying nothing. The replica check then refuses any tensor that differs between ranks.
    """
    try:
        weights = _sharded_state_dict(layer)
    except Exception as error:
        if dist.get_world_size() > 1:  # in one process, a method that needs fleet always fails
            log.warning("%s.sharded_state_dict failed, so it is not used: %r", type(layer), error)
        return {}
    own = layer.state_dict()
    keys: dict[int, list[str]] = {}
    for key, tensor in own.items():
        keys.setdefault(id(tensor), []).append(key)
    found: dict[int, Description] = {}
    for key, weight in weights.items():
        if not hasattr(weight, "global_shape"):
            continue
        identity, renumbered = id(weight.local_tensor), None
        if identity not in keys:  # a view or a copy of it
            if key not in own:
                continue
            identity = id(own[key])
        elif key not in keys[identity]:
            alike = (k for k in keys[identity] if _NUMBERS.sub("", k) == _NUMBERS.sub("", key))
            renumbered = next(((old, key) for old in alike), None)
        found.setdefault(identity, Description(weight, renumbered))
    return found
