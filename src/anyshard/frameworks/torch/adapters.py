"""Makes a checkpoint of a PEFT model a folder that `PeftModel.from_pretrained` opens."""

import json
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from anyshard.errors import log, printable
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.modules import ModuleTensor

_WRAPPED = "base_model.model."  # what `PeftModel` puts before the base model's names


def active(model: Any) -> str:
    """The name of the adapter that is exported."""
    names = model.active_adapters  # a property in PEFT, and a method in transformers
    return str(next(iter((names() if callable(names) else names) or model.peft_config)))


def describe(model: Any, members: Sequence[ModuleTensor], wrapped: bool) -> Export:
    """Export the active adapter. `wrapped` is False if it was put into a transformers model."""
    adapter = active(model)
    try:
        keys = _keys(model, members, adapter)
        inactive = model.peft_config.keys() - {adapter}
        others = {path for other in inactive for path in _keys(model, members, other)}
        # PEFT loads any base weight that it finds in the file. These cannot come from elsewhere.
        extra = {m.path: m.path for m in members if m.trainable and m.path not in others}
        if _embeddings_changed(model, adapter):
            extra |= _keys(model, members, adapter, embeddings=True)
        config = _config(model, adapter, wrapped)
    except Exception as error:  # the checkpoint is whole without the export
        log.warning("no adapter files are saved for PEFT to open: %s", printable(error))
        return Export()
    prefix = "" if wrapped else _WRAPPED
    everything = {path: prefix + key for path, key in (extra | keys).items()}
    return Export(
        key=everything.get,
        tied={},
        files={"adapter_config.json": config},
        requires=frozenset(everything[path] for path in keys),
        single_file="adapter_model.safetensors",
    )


def _keys(
    model: Any, members: Sequence[ModuleTensor], adapter: str, embeddings: bool = False
) -> dict[str, str]:
    """The adapter file's key for each path. PEFT picks from stand-ins, so nothing is gathered."""
    if model.peft_config[adapter].is_prompt_learning:
        own = [m.path for m in members if m.path.startswith(f"prompt_encoder.{adapter}.")]
        if own != [f"prompt_encoder.{adapter}.embedding.weight"]:
            raise ValueError("its prompt has to be computed; use save_pretrained for that")
        return {own[0]: "prompt_embeddings"}
    stand_ins = {m.path: torch.empty(m.local.layout.shape, device="meta") for m in members}
    paths = {id(tensor): path for path, tensor in stand_ins.items()}
    chosen = import_module("peft").get_peft_model_state_dict(
        model, state_dict=dict(stand_ins), adapter_name=adapter, save_embedding_layers=embeddings
    )
    for key, tensor in chosen.items():
        if id(tensor) not in paths:
            raise ValueError(f"{key} has to be computed; use save_pretrained for that")
    return {paths[id(tensor)]: key for key, tensor in chosen.items()}


def _embeddings_changed(model: Any, adapter: str) -> bool:
    """Whether the vocabulary may differ from the base model's, without asking the network."""
    settings, config = model.peft_config[adapter], getattr(model, "config", None)
    if settings.is_prompt_learning or getattr(config, "vocab_size", None) is None:
        return False
    kind: Any = type(config)
    try:
        base, _ = kind.get_config_dict(settings.base_model_name_or_path, local_files_only=True)
        return bool(base["vocab_size"] != vars(config)["vocab_size"])
    except Exception:  # no base to compare with: an adapter on the embeddings suggests new tokens
        return hasattr(model.get_input_embeddings(), "base_layer")


def _config(model: Any, adapter: str, wrapped: bool) -> bytes:
    """`adapter_config.json`, as `save_pretrained` would write it."""
    settings = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    base = model.get_base_model() if wrapped else model
    if not settings.get("base_model_name_or_path"):
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if settings.get("task_type") is None:
        kind = next(k for k in type(base).__mro__ if not k.__module__.startswith("torch.distrib"))
        origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        settings["auto_mapping"] = origin
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted).encode() + b"\n"
