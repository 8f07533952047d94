"""How the tensors of an optimizer's state lie in memory, which `torch.save` keeps too.

A product with a column-major matrix rounds otherwise than with a row-major one, and a counter that
all parameters share must not become one for each.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from anyshard.layout import Shape
from anyshard.state.optimizer_dicts import SplitDict, leaves, replaced

# The keys of one parameter's metadata. The first two lead to dicts by the path to a tensor.
ORDER = "order"  # its dimensions from slowest to fastest, unless they are the expected ones
SHARED = "shared"  # a number that all the places of one tensor have
LABELS = "labels"  # `SplitDict.labels`
CAST = "cast"  # True if `state_dict` changed dtypes, and counts on the loader to change them back
NUMBER = "number"  # True if "step" is a tensor here, but was a Python number in its file

Metadata = dict[Hashable, dict[str, Any]]  # by parameter, and under None that of the rest


class Placement(NamedTuple):
    """Where a tensor lies."""

    identity: Hashable
    shape: Shape
    strides: Shape


def _order(tensor: Placement) -> list[int]:
    """Dimensions of length 1 come first, since their strides mean nothing."""
    shape, strides = tensor.shape, tensor.strides
    return sorted(range(len(shape)), key=lambda d: (shape[d] > 1, -strides[d] * (shape[d] > 1)))


def _expected_order(tensor: Placement, parameter: Placement | None) -> list[int]:
    """A load lays a tensor out as its parameter if it has that shape, and else row-major."""
    if parameter is not None and parameter.shape == tensor.shape:
        return _order(parameter)
    return sorted(range(len(tensor.shape)), key=lambda d: tensor.shape[d] > 1)


def metadata_of(
    parts: SplitDict, parameters: Mapping[Hashable, Any], place: Callable[[Any], Placement | None]
) -> Metadata:
    """Most parameters need none. `place` gives None for anything but a dense tensor."""
    metadata: Metadata = defaultdict(dict)
    found = [
        (key, path, tensor)
        for key, value in (*parts.fields.items(), (None, parts.rest))
        for path, leaf in leaves(value)
        if (tensor := place(leaf)) is not None and 0 not in tensor.shape
    ]
    counts = Counter(tensor.identity for _, _, tensor in found)
    numbers = {identity: i for i, identity in enumerate(k for k, n in counts.items() if n > 1)}
    for key, path, tensor in found:
        if tensor.identity in numbers:
            metadata[key].setdefault(SHARED, {})[path] = numbers[tensor.identity]
        if len(tensor.shape) > 1:
            if (order := _order(tensor)) != _expected_order(tensor, place(parameters.get(key))):
                metadata[key].setdefault(ORDER, {})[path] = order
    for key, labels in parts.labels.items():
        metadata[key][LABELS] = labels
    return dict(metadata)


def apply_placements(
    parts: SplitDict,
    metadata: Mapping[Hashable, dict[str, Any]],
    in_order: Callable[[list[int], Any], Any],
    shared: Callable[[int, Any], Any],
) -> None:
    """Replace each tensor that has an order or is shared, by what those functions make of it.

    The metadata may be about fields that this layout has otherwise, which are passed over.
    """
    for key, own in metadata.items():
        if own and (root := parts.rest if key is None else parts.fields.get(key)):
            for path, order in own.get(ORDER, {}).items():
                with suppress(LookupError):
                    replaced(root, path, partial(in_order, order))
            for path, number in own.get(SHARED, {}).items():
                with suppress(LookupError):
                    replaced(root, path, partial(shared, number))
