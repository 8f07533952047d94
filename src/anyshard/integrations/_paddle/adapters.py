"""What a checkpoint holds of a `LoRAModel`."""

from collections.abc import Callable
from typing import Any

from anyshard.run.introspect import model_tensors


def is_plain_lora(model: Any) -> bool:
    """Whether it has LoRA adapters on an unchanged base. PiSSA and LoRA-GA change the base."""
    config = getattr(model, "lora_config", None)
    return config is not None and not (getattr(config, "pissa", False) or config.loraga)


def selection(model: Any, wrapped: Any) -> Callable[[str], bool] | None:
    """As in the stock Trainer, the frozen base under LoRA is left out."""
    if not is_plain_lora(model):
        return None
    return {
        name
        for name, member in model_tensors(wrapped).items()
        if member.trainable or not member.is_parameter or "lora_" in name or "_quanter" in name
    }.__contains__


def keep_loaded_adapters(model: Any) -> None:
    """PiSSA's layers would make their adapters anew in the first forward pass."""
    for layer in model.sublayers():
        if vars(layer).get("pissa"):
            layer.apply_pissa = True
