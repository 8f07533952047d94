"""Takes a state dict apart where DCP would, and says what each leaf is to the engine."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor

from anyshard.errors import CheckpointError, printable, refuse
from anyshard.frameworks.torch import FRAMEWORK
from anyshard.frameworks.torch.parallel.sharded import Chunks
from anyshard.frameworks.torch.tensors import local_tensor

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_COMMON_LEAVES = frozenset({*_PLAIN_TENSORS, DTensor, int, float, bool, str, tuple, type(None)})

Path = tuple[str | int, ...]
Visit = Callable[[str, Any, Any, Any], object]  # a leaf's FQN, container, key and value


class Walk:
    """One pass over a state dict's leaves: all but dicts, and lists with dicts or tensors in them.

    Attributes:
        paths: The keys and positions that lead to each leaf, by its FQN.
        empty: The FQNs of the empty dicts.
        lengths: Those of the lists that are no leaves, by FQN.
        outline: The keys and the nesting, in a form that is quick to compare.
    """

    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}
        self.empty: list[str] = []
        self.lengths: dict[str, int] = {}
        self.outline: list[object] = []

    def copy(
        self, state: Mapping[Any, Any], visit: Visit, prefix: str = "", path: Path = ()
    ) -> dict[Any, Any]:
        """The same nesting in plain dicts and lists, with what `visit` makes of each leaf."""
        copied = {}
        for key, value in state.items():
            text = key if type(key) is str else str(key)
            kept = key if type(key) is int else text
            if kept in copied:
                raise _duplicate(prefix + text)
            copied[kept] = self._child(visit, prefix + text, (*path, text), state, key, value)
        self.outline += (dict, tuple(copied))
        return copied

    def _child(
        self, visit: Visit, fqn: str, path: Path, container: Any, key: Any, value: Any
    ) -> object:
        if type(value) not in _COMMON_LEAVES:
            if isinstance(value, Mapping):
                if not value:
                    self.empty.append(fqn)
                return self.copy(value, visit, f"{fqn}.", path)
            if isinstance(value, list) and _is_taken_apart(value):
                items = [
                    self._child(visit, f"{fqn}.{i}", (*path, i), value, i, item)
                    for i, item in enumerate(value)
                ]
                self.lengths[fqn] = len(items)
                self.outline += (list, len(items))
                return items
        if self.paths.setdefault(fqn, path) is not path:
            raise _duplicate(fqn)
        leaf = visit(fqn, container, key, value)
        self.outline.append(type(leaf))
        return leaf


def _duplicate(fqn: str) -> CheckpointError:
    return CheckpointError(
        f"duplicated flatten key {printable(fqn)}: two things in the state have that name once "
        "their keys are joined with dots. Rename one"
    )


def _is_taken_apart(items: list[Any]) -> bool:
    """DCP would pickle a list of `Stateful` objects, where we have to reach each."""
    return any(
        isinstance(item, Mapping | torch.Tensor)
        or (_is_taken_apart(item) if isinstance(item, list) else is_stateful(item))
        for item in items
        if type(item) not in (str, int, float)
    )


def is_stateful(value: object) -> bool:
    """`isinstance(value, Stateful)`, which is slow, and true of classes too."""
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def is_dense(value: object) -> bool:
    """Whether it is a tensor whose memory holds its values, or those of its shards."""
    return isinstance(value, torch.Tensor) and FRAMEWORK.is_dense(value)


def is_plain(tensor: Any) -> bool:
    """Whether it, or a DTensor's local tensor, is of no subclass."""
    return type(local_tensor(tensor) if type(tensor) is DTensor else tensor) in _PLAIN_TENSORS


def describes_itself(tensor: Any) -> bool:
    """Whether it, or a DTensor's local tensor, has DCP's methods for listing its shards."""
    if type(tensor) in _PLAIN_TENSORS:
        return False
    kind = type(local_tensor(tensor) if isinstance(tensor, DTensor) else tensor)
    return kind not in _PLAIN_TENSORS and hasattr(kind, "__create_chunk_list__")


def chunks_to_save(fqn: str, tensor: Any) -> Chunks:
    items = tensor.__create_write_items__(fqn, tensor) if _takes_part(tensor) else []
    if any(item.tensor_data is None or item.index.fqn != fqn for item in items):
        reason = f"its {type(tensor).__name__} writes items that are not shards of it"
        raise refuse(fqn, f"{reason}. Put those in the state under keys of their own")
    size = items[0].tensor_data.size if items else tensor.size()
    return _chunks(fqn, tensor, size, [(item.tensor_data.chunk, item.index) for item in items])


def chunks_to_load(fqn: str, tensor: Any) -> Chunks:
    chunks = tensor.__create_chunk_list__() if _takes_part(tensor) else []
    indexed = [(chunk, MetadataIndex(fqn, chunk.offsets, i)) for i, chunk in enumerate(chunks)]
    return _chunks(fqn, tensor, tensor.size(), indexed)


def _takes_part(tensor: Any) -> bool:
    return not isinstance(tensor, DTensor) or tensor.device_mesh.get_coordinate() is not None


def _chunks(fqn: str, tensor: Any, size: torch.Size, indexed: list[tuple[Any, Any]]) -> Chunks:
    shards = []
    for chunk, index in indexed:
        if 0 not in chunk.sizes:
            shard = tensor.__get_tensor_shard__(index)
            if tuple(shard.shape) != tuple(chunk.sizes):
                raise refuse(fqn, f"its shard is {tuple(shard.shape)}, not {tuple(chunk.sizes)}")
            shards.append((chunk.offsets, shard))
    return Chunks.of(size, tensor.dtype, shards)
