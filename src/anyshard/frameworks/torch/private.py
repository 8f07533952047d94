"""The private interface of PyTorch and its models. `test_private_api.py` watches it.

What concerns only one parallelism is in that one's module, under `parallel/`.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.state.frontend.framework import per_class


def derives(kind: type, module: str, name: str) -> bool:
    """`issubclass` that imports nothing: a class that was never imported has no subclasses."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def version(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor counts none
        return 0


def parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def transient_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


@contextmanager
def state_hidden(module: nn.Module) -> Iterator[None]:
    """Swap all its tensors for stand-ins on the meta device, except for transient buffers."""
    hidden: list[tuple[Any, str, torch.Tensor]] = [
        (table, name, tensor)
        for inner in module.modules()
        for table in (inner._parameters, inner._buffers)
        for name, tensor in table.items()
        if tensor is not None and name not in inner._non_persistent_buffers_set
    ]
    try:
        for table, name, tensor in hidden:
            table[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a module that is used twice under both names."""
    return module._modules


def customises_saving(module: nn.Module) -> bool:
    """Whether its `state_dict` may hold other things than its parameters and buffers."""
    kind = type(module)
    if module._state_dict_hooks or kind.state_dict is not nn.Module.state_dict:
        return True
    return kind._save_to_state_dict is not nn.Module._save_to_state_dict


@per_class
def resizes_on_load(kind: type[Any]) -> bool:
    """Quantization's observers take their buffers' shapes from what they load."""
    return str(kind._load_from_state_dict.__module__).startswith("torch.ao.quantization.")


def load_hooks(module: nn.Module) -> list[Any]:
    """The user's hooks that follow `load_state_dict`. Torch's own expect replaced tensors."""
    hooks = module._load_state_dict_post_hooks
    if not hooks:
        return []
    return [h for h in hooks.values() if not str(getattr(h, "__module__", "")).startswith("torch.")]


def run_load_hook(hook: Any, module: nn.Module) -> None:
    hook(module, nn.modules.module._IncompatibleKeys([], []))


def initialiser(pretrained: Any) -> Any:
    """A transformers model's function that fills one of its modules."""
    return pretrained._init_weights


def is_initialised(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_hf_initialized"))


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Without coalescing, which would change how later sums round."""
    return tensor._indices(), tensor._values()
