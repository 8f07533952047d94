"""Loads the scales of bitsandbytes' quantized weights. Every use of its internals is here.

Its 4-bit layer saves them and has no code to load them. Its 8-bit layer loads them only until its
first forward pass. `test_quantized.py` fails when an interface moves.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from anyshard.frameworks.torch import private
from anyshard.state.frontend.modules import ModuleTensor

_MODULES = "bitsandbytes.nn.modules"
_EIGHT_BIT_KEYS = ("SCB", "weight_format")


def _is(module: Any, name: str) -> bool:
    return private.derives(type(module), _MODULES, name)


def is_quantized(module: nn.Module) -> bool:
    return _is(module, "Linear4bit") or _is(module, "Linear8bitLt")


def unpack(module: Any) -> None:
    """Inference on a CPU rearranges a 4-bit weight. The layer undoes that whenever it is saved."""
    if _is(module, "Linear4bit"):
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            module._save_to_state_dict({}, "", False)


def weight_of(key: str, members: Mapping[str, ModuleTensor]) -> ModuleTensor | None:
    """The 8-bit weight that a key describes."""
    prefix, dot, last = key.rpartition(".")
    weight = members.get(f"{prefix}{dot}weight") if last in _EIGHT_BIT_KEYS else None
    return weight if weight is not None and _is(weight.owner, "Linear8bitLt") else None


def load_scales(
    module: Any,
    is_kept: Callable[[Any], bool],
    on_undo: Callable[[Any], None],
    state: dict[str, Any],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    _missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    """A load pre-hook, given its first three arguments. `on_undo` takes an object to restore."""
    weight, four = module.weight, _is(module, "Linear4bit")
    keys = [key for key in state if key.startswith(f"{prefix}weight.")]
    keys += [prefix + key for key in _EIGHT_BIT_KEYS if prefix + key in state]
    saved = {key.removeprefix(prefix): state.pop(key) for key in keys}
    if f"{prefix}weight" not in state or is_kept(weight):
        return  # the scales must stay those of the weight
    if four:
        live = getattr(weight, "quant_state", None) or module.quant_state
    else:
        live = module.state.SCB if getattr(weight, "SCB", None) is None else weight.SCB
        live = None if module.state.has_fp16_weights else live
    if (live is None) != (not saved):
        here, there = ("is not", "is") if live is None else ("is", "is not")
        errors.append(f"{prefix}weight {here} quantized here, and {there} in the checkpoint")
    elif four and live is not None:
        on_undo(weight)
        new = type(live).from_dict(saved, device=weight.device)
        weight.quant_state = module.quant_state = new
        weight.blocksize, weight.quant_type = new.blocksize, new.quant_type
        weight.compress_statistics = new.nested
    elif live is not None:
        on_undo(weight)
        on_undo(module.state)
        for holder in (weight, module.state):
            if getattr(holder, "SCB", None) is not None:
                holder.SCB = saved["SCB"].to(live.device)
