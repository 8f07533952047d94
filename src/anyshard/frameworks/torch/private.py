"""The private interface of PyTorch and its models. `test_private_api.py` watches it.

What concerns only one parallelism is in that one's module, under `parallel/`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from operator import attrgetter, itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

PARAMETERS = "_parameters"  # the attribute that `parameters` gives
FLAT_PARAMETER = "_flat_param"  # FSDP1 registers it with the module that it wraps
# From a module's `vars`, in one call: its `parameters`, `buffers` and `children`, and then its
# hooks before and after `state_dict` and before a forward pass. No two hooks have the same key.
registers = itemgetter(
    "_parameters",
    "_buffers",
    "_modules",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_forward_pre_hooks",
)


def derives(kind: type, module: str, name: str) -> bool:
    """`issubclass` that imports nothing: a class that was never imported has no subclasses."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def group_timeout(group: Any) -> timedelta | None:
    """The longest that a process group's collectives wait. Not every backend has a limit."""
    options = (getattr(group._get_backend(d), "options", None) for d in group._device_types)
    return max((one._timeout for one in options if one is not None), default=None)


def gloo_options(device: Any, timeout: timedelta) -> Any:
    """For a group that only sends and receives, and so needs no threads."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = [device], 0, timeout
    return options


def version(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor counts none
        return 0


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(version, tensors))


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
    children = module._modules
    return children if isinstance(children, dict) else dict(children.items())  # TorchScript's


def state_hooks(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    """The hooks before and after `state_dict`, then those before and after `load_state_dict`."""
    return (
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )


def hook_function(hook: Any) -> Any:
    """The function within torch's wrapper and any `partial`."""
    hook = hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook
    return getattr(hook, "func", hook)


def module_version(module: nn.Module) -> int:
    return module._version


def metadata_of(state_dict: Any) -> Mapping[str, dict[str, Any]]:
    return getattr(state_dict, "_metadata", {})


def set_metadata(state_dict: Any, metadata: Mapping[str, Any]) -> None:
    state_dict._metadata = metadata


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view is of."""
    return tensor._base


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """On a GPU, contiguous tensors of one dtype take few kernels, however many they are."""
    torch._foreach_copy_(targets, sources)


def unobserved() -> Any:
    """A context in which no `TorchFunctionMode` sees the calls."""
    return torch._C.DisableTorchFunction()


def before_each_operator(hook: Callable[[str, Any], None]) -> Any:
    """A context that calls `hook` with the name and the arguments of each operator that runs."""
    return _OperatorHook(hook)


class _OperatorHook(TorchDispatchMode):
    def __init__(self, hook: Callable[[str, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hook = hook

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else its first use imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._hook(func.overloadpacket.__name__, (args, kwargs))
        return func(*args, **(kwargs or {}))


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


def storage_parts(storage: Any) -> tuple[torch.UntypedStorage, type, int]:
    """A storage's memory, the class that `torch.save` names for it, and the size of an element."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, 1
    kind = getattr(torch, storage._pickle_storage_type())
    return storage._untyped_storage, kind, storage._element_size()


def dcp_location(path: str, offset: int, length: int) -> Any:
    """Where an item lies, as the index of a DCP folder records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(path, offset, length)
