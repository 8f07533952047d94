"""Finds the overrides and hooks that make a module save or load otherwise than by default."""

from typing import Any, NamedTuple

from torch import nn

from anyshard.frameworks.torch import parallel, private
from anyshard.state.frontend.framework import per_class

SAVING = frozenset({"state_dict", "_save_to_state_dict"})
METHODS = SAVING | {"load_state_dict", "_load_from_state_dict"}
# These differ from the default only in what they make of older checkpoints' keys.
_HARMLESS = ("torch.nn.modules.", "torch.jit.")
# Their hooks gather, reshard or take a wrapper's name out of keys, which the walk does itself.
_WRAPPING = ("torch.distributed.fsdp.", "torch.distributed.algorithms.")
_SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor"
_FSDP2 = {f"torch.distributed.fsdp._fully_shard._fsdp_param{end}" for end in ("", "_group")}


class Code(NamedTuple):
    """One module's own saving and loading code, without that of its parallelisms."""

    methods: frozenset[str]  # those of `METHODS` that are overridden
    saves: bool
    pre_hooks: bool  # of loading
    post_hooks: list[Any]  # likewise


def code_of(module: nn.Module) -> Code | None:
    """None if it has none. This runs for each module in each save."""
    methods, hooks = overridden(type(module))[0], private.state_hooks(module)
    if not METHODS.isdisjoint(module.__dict__):
        methods = methods.union(METHODS.intersection(vars(module)))
    if not methods:
        if not any(hooks):
            return None
        # FSDP2 puts hooks on every module, and must not slow a save down.
        if {getattr(h, "__module__", "") for table in hooks for h in table.values()} <= _FSDP2:
            return None
    own = [[hook for hook in table.values() if not is_wrappers(hook)] for table in hooks]
    if not methods and not any(own):
        return None
    saves = bool(own[0] or own[1] or methods & SAVING)
    return Code(methods, saves, pre_hooks=bool(own[2]), post_hooks=own[3])


@per_class
def overridden(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The methods that a class overrides, and those that its parallelism's library does."""
    libraries = tuple(f"{known.module.partition('.')[0]}." for known in parallel.matches(kind))
    own, theirs = set(), set()
    for name in METHODS:
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if owner.__module__.startswith(_HARMLESS):
            continue
        if owner.__module__.startswith(libraries) and not owner.__module__.startswith("torch.ao."):
            theirs.add(name)
        else:
            own.add(name)
    return frozenset(own), frozenset(theirs)


def is_wrappers(hook: Any) -> bool:
    """Whether a hook belongs to FSDP or to activation checkpointing."""
    return str(getattr(private.hook_function(hook), "__module__", "")).startswith(_WRAPPING)


@per_class
def has_extra_state(kind: type[Any]) -> bool:
    owner = next(base for base in kind.__mro__ if "get_extra_state" in vars(base))
    return not owner.__module__.startswith(_HARMLESS)


def saves_sharded_attributes(module: nn.Module) -> bool:
    """Whether it has torch's hook that saves ShardedTensors which are plain attributes."""
    hooks = map(private.hook_function, private.state_hooks(module)[1].values())
    return any(getattr(hook, "__module__", "") == _SHARDED_TENSOR for hook in hooks)
