"""anyshard in place of `torch.distributed.checkpoint` (DCP).

Change `import torch.distributed.checkpoint as dcp` to `from anyshard.integrations import dcp`.
`save`, `async_save` and `load` are ours, and `Reader` lets DCP's own `load` read our folders. Any
other name, such as `dcp.FileSystemWriter`, is DCP's.

A save keeps the state's nesting: `{"model": {"0.weight": w}}` has the entry `model/0.weight`, and
each of DCP's leaves has an entry of its own. A load finds a leaf by its FQN, which is the entry's
name with dots for slashes: `model.0.weight`. So it does not matter how either state is nested.
"""

from typing import Any

from anyshard.integrations._packages import extra

with extra("dcp"):
    import torch.distributed.checkpoint as _torch_dcp

    from anyshard.integrations.dcp.loading import load, load_state_dict
    from anyshard.integrations.dcp.reader import Reader
    from anyshard.integrations.dcp.saving import async_save, save, save_state_dict

__all__ = ["Reader", "async_save", "load", "load_state_dict", "save", "save_state_dict"]


def __getattr__(name: str) -> Any:
    if not name.startswith("__") and hasattr(_torch_dcp, name):
        return getattr(_torch_dcp, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
