"""Describes a LoRA run's weights as a PEFT adapter, from what verl recorded of it."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from anyshard.errors import log
from anyshard.format.foreign import ADAPTER_CONFIG
from anyshard.interop.files import Folder
from anyshard.interop.translate.configs import encode_json
from anyshard.interop.translate.wrappers import unwrapped

META = "lora_train_meta.json"

_FACTOR = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_(?P<factor>[AB])\.default\.weight")
_OF_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.)")


class _Meta(msgspec.Struct):
    """lora_train_meta.json. verl writes an alpha of 0 if it found none."""

    r: int = 0
    lora_alpha: int | float = 0
    task_type: str | None = None


def adapter_files(folder: Folder, weights: Mapping[Any, Any]) -> dict[str, bytes]:
    """adapter_config.json, or nothing unless a rank and an alpha describe the whole adapter."""
    meta = folder.json(META, _Meta) if folder.has(META) else _Meta()
    layers = set()
    for key, tensor in weights.items():
        if not _OF_ADAPTER.search(str(key)):
            continue
        found, shape = _FACTOR.fullmatch(unwrapped(str(key))), getattr(tensor, "shape", ())
        if found is None or (found["factor"] == "A" and shape[:1] != (meta.r,)):
            return {}  # such as DoRA, `rank_pattern` or `target_parameters`
        layers.add(found["layer"])
    if not layers or not meta.lora_alpha:
        return {}
    log.warning(
        "this is a LoRA run, so the model files hold its adapter. %s has the rank and the alpha "
        "that verl recorded: if the run began from lora_adapter_path, use that adapter's file",
        ADAPTER_CONFIG,
    )
    settings = {"peft_type": "LORA", "target_modules": sorted(layers), "inference_mode": True}
    return {ADAPTER_CONFIG: encode_json(settings | msgspec.structs.asdict(meta))}
