"""The settings of a Paddle optimizer's groups, under the names that checkpoints give them."""

from collections.abc import Mapping
from typing import Any

from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from anyshard.frameworks.paddle.internals import OptimizerInternals


def load_schedule(scheduler: Any, state: Any) -> None:
    """`set_state_dict`, and whatever that leaves out."""
    scheduler.set_state_dict(state)
    if isinstance(scheduler, CosineAnnealingWarmRestarts):  # its state lacks its place in a cycle
        place, length = scheduler.last_epoch, scheduler.T_0
        while place >= length and scheduler.T_mult > 1:
            place, length = place - length, length * scheduler.T_mult
        scheduler.T_cur, scheduler.T_i = place % length, length


def group_settings(internals: OptimizerInternals, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings for a checkpoint. Its `learning_rate` multiplies the optimizer's."""
    rate, scale = internals.rate, float(group.get("learning_rate", 1.0))
    settings = {key: group.get(key, value) for key, value in internals.defaults().items()}
    if "beta1" in settings and "beta2" in settings:
        settings["betas"] = settings.pop("beta1"), settings.pop("beta2")
    if "epsilon" in settings:
        settings["eps"] = settings.pop("epsilon")
    scheduled = isinstance(rate, LRScheduler)
    settings |= {"schedule": rate.state_dict()} if scheduled else {"base_lr": rate}
    return settings | {"lr": float(rate() if scheduled else rate) * scale, "lr_scale": scale}


def load_settings(
    internals: OptimizerInternals,
    group: dict[str, Any],
    parameters: list[Any],
    saved: Mapping[str, Any],
) -> None:
    """The inverse of `group_settings`. Saved settings that came from PyTorch have only `lr`."""
    grouped = internals.groups() is not None
    given = dict(zip(("beta1", "beta2"), saved.get("betas", ()), strict=False))
    given |= {"epsilon" if key == "eps" else key: value for key, value in saved.items()}
    for key in internals.defaults().keys() & given.keys():
        if grouped:
            group[key] = given[key]
        else:
            internals.set_default(key, given[key])
    scale = saved.get("lr_scale")
    if isinstance(internals.rate, LRScheduler):
        if "schedule" in saved:
            load_schedule(internals.rate, saved["schedule"])
    elif "lr" in saved and not grouped:
        internals.optimizer.set_lr(saved["lr"])
    elif "base_lr" in saved:
        internals.optimizer.set_lr(saved["base_lr"])
    elif "lr" in saved and internals.rate:
        scale = saved["lr"] / internals.rate
    # A parameter's own multiplier stays, unless its group's has changed.
    if grouped and scale is not None and scale != group.get("learning_rate", 1.0):
        group["learning_rate"] = scale
        for parameter in parameters:
            parameter.optimize_attr["learning_rate"] = scale
