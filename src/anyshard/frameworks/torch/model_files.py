"""The tensors that `save_pretrained` would write for a transformers model.

transformers' own code works that out, on stand-ins without data. This module holds what we use of
its private interface for saving, and `tests/frameworks/torch/test_model_files.py` watches that.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import torch

from anyshard.engine.shards import MappedBox
from anyshard.errors import some
from anyshard.frameworks.torch.tracing import UntraceableError, trace
from anyshard.layout import Assembly, Box, Shape, tiles
from anyshard.layout.strided import StridedBox, coalesce


class SavedForm(NamedTuple):
    """Where a model's tensors, given by path, lie in its files."""

    keys: dict[str, str]  # of those that are stored as they are, though perhaps renamed
    mapped: dict[str, tuple[MappedBox, ...]]  # of the others

    def file_keys(self) -> set[str]:
        return {*self.keys.values(), *(box.key for one in self.mapped.values() for box in one)}


def history(model: Any) -> object:
    """What decides a model's saved form besides its class and its config."""
    conversions = getattr(model, "_weight_conversions", None)
    return None if conversions is None else list(conversions), ignored_on_save(model)


def share_history(model: Any, blueprint: Any) -> None:
    """A model from `from_pretrained` is saved in the form of the files that it came from."""
    blueprint._weight_conversions = getattr(model, "_weight_conversions", None)


def ignored_on_save(model: Any) -> set[str]:
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


def declared_ties(model: Any) -> dict[str, str]:
    """The ties that `from_pretrained` restores, each with the path that it is tied to."""
    return dict(getattr(model, "all_tied_weights_keys", {}))


def omitted_ties(blueprint: Any, ignored: Collection[str]) -> dict[str, str]:
    """The ties that `save_pretrained` leaves out, each with the path that it keeps."""
    state = {k: t for k, t in blueprint.state_dict(keep_vars=True).items() if k not in ignored}
    remove = import_module("transformers.modeling_utils").remove_tied_weights_from_state_dict
    try:
        kept = remove(dict(state), blueprint)
    except (RuntimeError, AttributeError):  # it could not save this model at all
        return declared_ties(blueprint)
    paths = {id(state[path]): path for path in kept}
    return {path: paths[id(tensor)] for path, tensor in state.items() if path not in kept}


def saved_form(model: Any, shapes: Mapping[str, Shape]) -> SavedForm:
    """What `save_pretrained` makes of tensors of these shapes.

    Raises:
        UntraceableError: It does not store each of their elements exactly once, and unchanged.
    """
    revert = import_module("transformers.core_model_loading").revert_weight_conversion
    keys: dict[str, str] = {}

    def convert(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        paths = {id(tensor): path for path, tensor in tensors.items()}
        saved = revert(model, dict(tensors))
        keys.update((paths[id(t)], key) for key, t in saved.items() if id(t) in paths)
        renamed = set(keys.values())
        return {key: tensor for key, tensor in saved.items() if key not in renamed}

    mapped: dict[str, list[MappedBox]] = defaultdict(list)
    for key, assembly in trace(convert, shapes).items():
        if not assembly.pieces:
            raise UntraceableError(f"it makes {key} out of no element of the model")
        zeros = prod(assembly.shape) - sum(piece.box.size for piece in assembly.pieces)
        for path, places in _places(assembly).items():
            mapped[path] += (MappedBox(key, assembly.shape, place, zeros) for place in places)
    inexact = [path for path in shapes if (path in keys) == (path in mapped)]
    inexact += [
        p for p, boxes in mapped.items() if not tiles([b.place.box for b in boxes], shapes[p])
    ]
    if inexact:
        raise UntraceableError(f"it drops or repeats elements of {some(inexact)}")
    for path, (first, *others) in list(mapped.items()):
        if not others and first.shape == shapes[path] and first.place.is_contiguous:
            keys[path] = first.key  # a conversion that changed nothing
            del mapped[path]
    return SavedForm(keys, {path: tuple(boxes) for path, boxes in mapped.items()})


def _places(assembly: Assembly) -> dict[str, list[StridedBox]]:
    """Where the boxes of each source lie in the assembly's memory."""
    memory = StridedBox.contiguous(Box.whole(assembly.shape))
    places: dict[str, list[StridedBox]] = defaultdict(list)
    for piece in assembly.pieces:
        box, along = piece.source_box, dict(zip(piece.axes, memory.strides, strict=True))
        strides = tuple(along[dim] if n > 1 else 0 for dim, n in enumerate(box.shape))
        places[piece.source].append(StridedBox(box, memory.part(piece.box).start, strides))
    return {path: coalesce(boxes) for path, boxes in places.items()}
