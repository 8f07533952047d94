"""Makes a checkpoint of a transformers model a folder that `from_pretrained` opens."""

import copy
import json
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from anyshard.errors import log, some
from anyshard.frameworks.torch import adapters, private
from anyshard.layout import Shape
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.registry import generators_kept

# Each model's last export, with a signature of all that it depends on. Making one is slow.
_exports: WeakKeyDictionary[nn.Module, tuple[object, Export]] = WeakKeyDictionary()


def _is_pretrained(module: nn.Module) -> bool:
    return private.derives(type(module), "transformers.modeling_utils", "PreTrainedModel")


def export(model: Any, members: Sequence[ModuleTensor]) -> Export:
    """What transformers or PEFT needs to open the folder. Nothing, for any other model."""
    wrapped = private.derives(type(model), "peft.peft_model", "PeftModel")
    if not wrapped and not _is_pretrained(model):
        return Export()
    shapes = {member.path: member.local.layout.shape for member in members}
    if wrapped or vars(model).get("peft_config"):
        trainable = [member.trainable for member in members]
        signature: object = (repr(model.peft_config), adapters.active(model), shapes, trainable)
        describe = partial(adapters.describe, model, members, wrapped)
    else:
        floats = (m.local.dtype for m in members if m.is_parameter and "float" in m.local.dtype)
        dtype = next(floats, None)
        generation = getattr(model, "generation_config", None)
        signature = (repr(vars(model.config)), generation and repr(vars(generation)), dtype, shapes)
        describe = partial(_describe, model, shapes, dtype)
    if model not in _exports or _exports[model][0] != signature:
        _exports[model] = signature, describe()
    return _exports[model][1]


def _describe(model: Any, shapes: dict[str, Shape], dtype: str | None) -> Export:
    # FSDP2 and `replicate` swap the class for a subclass of their own.
    kind = next(k for k in type(model).__mro__ if not k.__module__.startswith("torch."))
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)  # the reader chooses its own parallelism
    expected, tied = _blueprint(kind, config) or (shapes, _ties(model))
    if unlike := [path for path, shape in shapes.items() if expected.get(path) != shape]:
        log.warning("no config.json is saved, since it does not describe %s", some(unlike))
        return Export()
    config.architectures = [kind.__name__]
    settings = json.loads(config.to_json_string(use_diff=True))
    if dtype:
        settings["dtype"] = dtype
    files = {"config.json": json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    return Export(tied=dict(tied), files=files, requires=frozenset(expected.keys() - tied.keys()))


def _blueprint(kind: Any, config: Any) -> tuple[dict[str, Shape], dict[str, str]] | None:
    """The tensors and ties of the model that a reader would build from the config."""
    try:
        with generators_kept(), torch.device("meta"):  # its own code may draw random numbers
            model = kind(copy.deepcopy(config))
    except Exception:  # a subclass may take more arguments
        return None
    state = model.state_dict()
    shapes = {k: tuple(t.shape) for k, t in state.items() if isinstance(t, torch.Tensor)}
    return shapes, _ties(model)


def _ties(model: nn.Module) -> dict[str, str]:
    return getattr(model, "all_tied_weights_keys", {})


def fill_transient_buffers(model: Any, owners: Sequence[nn.Module]) -> None:
    """Have transformers compute the buffers that no checkpoint has, such as rotary frequencies.

    `to_empty` leaves them as noise. Only modules that were built on the meta device need this,
    and they lack the mark that transformers puts on those that it has initialised.
    """
    if not owners:
        return
    wanted = {id(owner) for owner in owners}

    def visit(module: Any, initialiser: Any) -> None:
        initialiser = private.initialiser(module) if _is_pretrained(module) else initialiser
        if id(module) in wanted and initialiser and not private.is_initialised(module):
            with torch.no_grad(), generators_kept(), private.state_hidden(module):
                initialiser(module)
        for child in module.children():
            visit(child, initialiser)

    visit(model, None)
