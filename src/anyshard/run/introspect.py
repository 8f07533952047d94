"""Questions about live objects that the integrations ask, answered as a save would."""

from collections.abc import Mapping
from typing import Any

from anyshard.errors import CheckpointError
from anyshard.format import values
from anyshard.state import registry
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Generator
from anyshard.state.registry import global_generators as global_generators
from anyshard.state.restore.streams import has_position as has_position
from anyshard.state.tree import build_tree

Generators = dict[str, Generator]


def model_tensors(model: Any) -> dict[str, ModuleTensor]:
    """A model's parameters and buffers, by their names under the key "model"."""
    return build_tree({"model": model}).members


def tensor_forms(state: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The dtype and shape of each parameter and buffer in a state, and whether it has a master."""
    return {
        name: (member.local.dtype, member.local.layout.shape, member.master is not None)
        for name, member in build_tree(state).members.items()
    }


def adapter_tensors(model: Any) -> set[str]:
    """The names in a PEFT model that are not of its frozen base."""
    tree = build_tree({"model": model})
    export = tree.modules["model"][0].export()
    return {
        name
        for name, tensor in tree.members.items()
        if tensor.trainable
        or not tensor.is_parameter
        or not model.peft_config.keys().isdisjoint(tensor.path.split("."))
        or (export.single_file and export.key(tensor.path))  # such as resized embeddings
    }


def torch_generator(generator: Any) -> Generator:
    return registry.framework("torch").generator(generator)


def is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it as a plain value, which loads without the user's classes."""
    try:
        values.encode(value, "a value", registry.pack_framework)
    except CheckpointError:
        return False
    return True
