"""What a torch optimizer has of its own: hooks, overrides and inner optimizers.

Every use of an optimizer's private attributes is here.
"""

from typing import Any

from torch.optim import Optimizer

from anyshard.state.optimizer_dicts import children

# The attributes that hold an optimizer's hooks.
BEFORE_SAVE, AFTER_SAVE = "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"
BEFORE_LOAD = "_optimizer_load_state_dict_pre_hooks"
AFTER_LOAD = "_optimizer_load_state_dict_post_hooks"
BEFORE_STEP = "_optimizer_step_pre_hooks"


def hooks_of(optimizer: Any, kind: str) -> list[Any]:
    """The user's hooks, without those that offloading has put there."""
    hooks = vars(optimizer).get(kind, {}).values()
    return [h for h in hooks if not str(getattr(h, "__module__", "")).startswith("anyshard.")]


def overrides(optimizer: Any, method: str) -> bool:
    inherited = getattr(Optimizer, method)
    return method in vars(optimizer) or getattr(type(optimizer), method) is not inherited


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that one holds in its attributes, at any depth."""
    found = [optimizer]
    for outer in found:
        for name, value in vars(outer).items():
            if name not in ("state", "param_groups", "defaults"):
                for item in [child for _, child in children(value)] or [value]:
                    if isinstance(item, Optimizer) and not any(item is one for one in found):
                        found.append(item)
    return found[1:]


def state_of(optimizer: Any) -> Any:
    """A wrapper that never called `Optimizer.__init__` may have none."""
    return getattr(optimizer, "state", {})
