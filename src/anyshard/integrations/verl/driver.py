"""Makes a PPO trainer's `fit` wait for its workers' last save, since Ray then kills them.

A worker cannot tell that a save is the last: the data may run out before `total_training_steps`.
So the trainer ends with `save_checkpoint(None)`, which in verl saves nothing, and here waits.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from anyshard.integrations._packages import require_name
from anyshard.integrations.verl.manager import TESTED

_TRAINERS = {
    "verl.trainer.ppo.ray_trainer": "RayPPOTrainer",
    "verl.trainer.ppo.v1.trainer_base": "PPOTrainer",
}


def install() -> None:
    """Patch each trainer once it is imported. Workers need neither, nor their dependencies."""
    sys.meta_path.insert(0, _PatchOnImport())
    for name in _TRAINERS.keys() & sys.modules.keys():
        _patch(sys.modules[name])


class _PatchOnImport:
    """An import hook for the trainers' modules."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _TRAINERS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module)

        loader.exec_module = execute_and_patch
        return spec


def _patch(module: ModuleType) -> None:
    """Recipes override `fit`, so subclasses are patched too, as they are defined."""
    base = require_name(module, _TRAINERS[module.__name__], TESTED)
    require_name(base, "fit", TESTED)

    def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
        super(base, subclass).__init_subclass__(**kwargs)
        _patch_with_subclasses(subclass)

    _patch_with_subclasses(base)
    base.__init_subclass__ = classmethod(init_subclass)


def _patch_with_subclasses(trainer: Any) -> None:
    if "fit" in vars(trainer):
        trainer.fit = _then_wait(trainer.fit)
    for subclass in trainer.__subclasses__():
        _patch_with_subclasses(subclass)


def _then_wait(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Not after an error, when a worker may be dead or stuck in a collective."""

    @wraps(fit)
    def waiting(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = fit(self, *args, **kwargs)
        _wait(self)
        return result

    @wraps(fit)
    async def waiting_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = await fit(self, *args, **kwargs)
        _wait(self)
        return result

    return waiting_async if inspect.iscoroutinefunction(fit) else waiting


def _wait(trainer: Any) -> None:
    """Some subclasses, such as the one that only makes rollouts, have no workers that train."""
    actor, critic = (getattr(trainer, name, None) for name in ("actor_rollout_wg", "critic_wg"))
    if actor is not None and "fsdp" in trainer.config.actor_rollout_ref.actor.strategy:
        actor.save_checkpoint(None)
    if critic is not None and "fsdp" in trainer.config.critic.strategy:
        critic.save_checkpoint(None)
