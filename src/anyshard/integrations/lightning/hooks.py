"""The weights that `on_save_checkpoint` and `on_load_checkpoint` see, and may replace."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import Precision

from anyshard.run.introspect import model_tensors


def has_hook(module: Any, name: str) -> bool:
    """Whether the module, a callback or the precision plugin has its own hook of that name."""
    trainer = module.trainer
    owners = [(module, LightningModule), (trainer.precision_plugin, Precision)]
    owners += [(callback, Callback) for callback in trainer.callbacks]
    return any(
        getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)
        for owner, base in owners
    )


def replaced_weights(weights: Mapping[str, Any], shown: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `weights` that a hook has put in place of what it was `shown`."""
    return {key: value for key, value in weights.items() if value is not shown.get(key)}


def load_weights(module: Any, weights: Mapping[str, Any]) -> None:
    """Load some keys of a state dict. The module's own loading code may count on the others."""
    state = module.state_dict()
    state.update(weights)
    module.load_state_dict(state, strict=False)


def frozen_names(module: Any, keys: set[str]) -> set[str]:
    """Our names for the frozen parameters among a state dict's keys."""
    if not keys:
        return set()
    named = list(module.named_parameters(remove_duplicate=False))
    kept = {id(p) for key, p in named if p.requires_grad or key not in keys}
    members = model_tensors(module)
    return {name for name, m in members.items() if m.is_parameter and id(m.tensor) not in kept}
