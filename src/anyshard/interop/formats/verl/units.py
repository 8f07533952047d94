"""Recovers which parameters FSDP1 had flattened together, from a model's state dict."""

from collections.abc import Mapping
from typing import Any

from anyshard.interop.pickles.unpickle import METADATA
from anyshard.interop.translate.wrappers import unwrapped

_WRAPPED = "_fsdp_wrapped_module"


def fsdp1_units(saved: Mapping[Any, Any]) -> list[list[str]]:
    """The keys under each wrapper and outside its nested ones, in the order of `parameters()`.

    The keys have lost the wrappers' names, but `_metadata` still lists every module. Buffers and
    ties are included. The list is empty if the state dict shows no wrappers.
    """
    keys = [key for key in saved if isinstance(key, str)]
    metadata = getattr(saved, METADATA, None)
    if isinstance(metadata, dict):
        wrappers = [unwrapped(f"{path}.") for path in metadata if str(path).endswith(_WRAPPED)]
    elif all("lora_" in key for key in keys):
        # `save_lora_only` drops the metadata. verl wraps each of LoRA's layers by itself.
        wrappers = [_above(key) for key in keys]
    else:
        return []
    units: dict[str, list[str]] = {prefix: [] for prefix in wrappers}
    for key in keys:
        prefix = _above(unwrapped(key))
        while prefix and prefix not in units:
            prefix = _above(prefix[:-1])
        if prefix in units:
            units[prefix].append(key)
    return list(units.values())


def _above(path: str) -> str:
    """The path up to its last dot, with that dot."""
    return path[: path.rfind(".") + 1]
