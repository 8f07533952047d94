"""Makes a checkpoint of a transformers model a folder that `from_pretrained` opens."""

import copy
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from anyshard.errors import log, printable, some
from anyshard.frameworks.torch import adapters, model_files, private
from anyshard.frameworks.torch.conversions import is_model, own_class
from anyshard.layout import Shape
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.registry import generators_kept

# Each model's last export, with a signature of all that it depends on. Making one is slow.
_exports: WeakKeyDictionary[nn.Module, tuple[object, Export]] = WeakKeyDictionary()


def export(
    model: Any, members: Sequence[ModuleTensor], saved: Sequence[ModuleTensor] | None = None
) -> Export:
    """What transformers or PEFT needs to open the folder. Nothing, for any other model.

    `saved` is what the model's own saving code has made of its members, if it has any.
    """
    if (facts := export_facts(model)) is None:
        return Export()
    has_adapter = _has_adapter(model)
    if saved is not None and not has_adapter:
        members = saved
    shapes = {member.path: member.local.layout.shape for member in members}
    if has_adapter:
        trainable = [member.trainable for member in members]
        signature: object = (facts, shapes, trainable)
        describe = partial(adapters.describe, model, members, _is_peft_model(model))
    else:
        dtypes = {member.path: member.local.dtype for member in members}
        floats = (m.local.dtype for m in members if m.is_parameter and "float" in m.local.dtype)
        signature = (facts, dtypes, shapes)
        describe = partial(_describe, model, shapes, dtypes, next(floats, None))
    if model not in _exports or _exports[model][0] != signature:
        _exports[model] = signature, describe()
    return _exports[model][1]


def export_facts(model: Any) -> object:
    """All that `export` depends on besides the members. None if it has nothing to say."""
    if not _is_peft_model(model) and not is_model(model):
        return None
    if _has_adapter(model):
        return repr(model.peft_config), adapters.active(model)
    generation = getattr(model, "generation_config", None)
    configs = repr(vars(model.config)), generation and repr(vars(generation))
    return configs, model_files.history(model)


def _is_peft_model(model: Any) -> bool:
    return private.derives(type(model), "peft.peft_model", "PeftModel")


def _has_adapter(model: Any) -> bool:
    return _is_peft_model(model) or bool(vars(model).get("peft_config"))


def _describe(
    model: Any, shapes: dict[str, Shape], dtypes: dict[str, str], dtype: str | None
) -> Export:
    kind = own_class(model)
    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)  # the reader chooses its own parallelism
    ignored = model_files.ignored_on_save(model)
    blueprint, expected, tied = model, shapes, model_files.declared_ties(model)
    # A reader puts bitsandbytes' layers in only after it has built the model.
    if not _uses_bitsandbytes(model) and (built := _blueprint(kind, config)) is not None:
        model_files.share_history(model, built)
        with suppress(Exception):  # its saving code may need values
            blueprint, expected, tied = (
                built,
                _shapes(built),
                model_files.omitted_ties(built, ignored),
            )
    if unlike := [path for path, shape in shapes.items() if expected.get(path) != shape]:
        log.warning("no config.json is saved, since it does not describe %s", some(unlike))
        with suppress(Exception):  # the conversions need not fit a model that was changed
            return replace(_weights(blueprint, shapes, tied, ignored), tied=None)
        return Export()
    try:
        weights = _weights(blueprint, expected, tied, ignored)
        _check_dtypes(weights, dtypes)
    except Exception as error:  # the checkpoint is whole without the export
        log.warning(
            "no config.json is saved, since the weights of %s cannot be stored as save_pretrained "
            "stores them: %s. For other tools, load the checkpoint and call save_pretrained",
            kind.__name__,
            printable(error),
        )
        return Export()
    config.architectures = [kind.__name__]
    settings = json.loads(config.to_json_string(use_diff=True))
    if dtype:
        settings["dtype"] = dtype
    if not any("float8" in name for name in dtypes.values()):
        _forget_fp8(settings)
    files = {"config.json": json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"}
    if getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    return replace(weights, files=files)


def _uses_bitsandbytes(model: Any) -> bool:
    return bool(getattr(model, "quantization_method", None) == "bitsandbytes")


def _forget_fp8(settings: dict[str, Any]) -> None:
    """A model that was built from an FP8 folder's config, and is not quantized, must not say so."""
    for part in (settings, settings.get("text_config") or {}):
        if (part.get("quantization_config") or {}).get("quant_method") in ("fp8", "mxfp8"):
            del part["quantization_config"]


def _weights(
    model: Any, shapes: Mapping[str, Shape], tied: Mapping[str, str], ignored: set[str]
) -> Export:
    """The part of an export that names the tensors and lays them out."""
    written = {path: shape for path, shape in shapes.items() if path not in ignored}
    form = model_files.saved_form(model, {p: s for p, s in written.items() if p not in tied})
    # A tie is written after all if training has untied it, or a pipeline has taken it apart.
    untied = model_files.saved_form(model, {p: s for p, s in written.items() if p in tied})
    mapped = form.mapped | untied.mapped
    keys: dict[str, str | None] = {**form.keys, **untied.keys, **dict.fromkeys(ignored)}
    return Export(
        key=lambda path: keys.get(path, path),
        mapped=mapped,
        tied=tied,
        requires=frozenset(form.file_keys()),
    )


def _check_dtypes(weights: Export, dtypes: Mapping[str, str]) -> None:
    """`save_pretrained` would cast the parts of a joined tensor alike. A checkpoint is exact."""
    found: dict[str, str] = {}
    for path in sorted(weights.mapped.keys() & dtypes.keys()):
        for box in weights.mapped[path]:
            if found.setdefault(box.key, dtypes[path]) != dtypes[path]:
                raise ValueError(f"{box.key} joins tensors of different dtypes")


def _blueprint(kind: Any, config: Any) -> Any:
    """The model that a reader would build from the config, without data. None if that fails."""
    try:
        with generators_kept(), torch.device("meta"):  # its own code may draw random numbers
            return kind(copy.deepcopy(config))
    except Exception:  # a subclass may take more arguments
        return None


def _shapes(model: nn.Module) -> dict[str, Shape]:
    return {k: tuple(t.shape) for k, t in model.state_dict().items() if isinstance(t, torch.Tensor)}


def fill_transient_buffers(model: Any, owners: Sequence[nn.Module]) -> None:
    """Have transformers compute the buffers that no checkpoint has, such as rotary frequencies.

    `to_empty` leaves them as noise. Only modules that were built on the meta device need this,
    and they lack the mark that transformers puts on those that it has initialised.
    """
    if not owners:
        return
    wanted = {id(owner) for owner in owners}

    def visit(module: Any, initialiser: Any) -> None:
        initialiser = private.initialiser(module) if is_model(module) else initialiser
        if id(module) in wanted and initialiser and not private.is_initialised(module):
            with torch.no_grad(), generators_kept(), private.state_hidden(module):
                initialiser(module)
        for child in module.children():
            visit(child, initialiser)

    visit(model, None)
