"""DCP's `load`."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.tensor import DTensor

from anyshard.errors import StateMismatchError, printable
from anyshard.frameworks.torch.tensors import is_opaque
from anyshard.integrations.dcp import arguments, leaves, wrappers
from anyshard.integrations.dcp.arguments import PathLike
from anyshard.integrations.dcp.exceptions import dcp_errors
from anyshard.integrations.dcp.groups import ranks_of, wait_for_saves
from anyshard.run.fqns import ByFqn, OwnEntry, load_by_fqn


def load(
    state_dict: MutableMapping[str, Any],
    storage_reader: Any = None,
    *,
    checkpoint_id: PathLike | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Load a checkpoint into a state dict, whatever layout saved it. Every rank calls it.

    Only the keys that the state has are loaded. Tensors are filled in place, other values are
    replaced in their dicts, and `Stateful` objects get `load_state_dict`. Keys and shapes are
    checked on all ranks before anything changes. This first waits for this process's saves.

    Args:
        state_dict: Tensors, plain values and `Stateful` objects, nested in dicts and lists.
        storage_reader: A plain `FileSystemReader`, which stands for its path.
        checkpoint_id: A folder or a URL, with a checkpoint of ours or one that DCP wrote.
        planner: A plain `DefaultLoadPlanner`, for its `allow_partial_load`, or None.
        process_group: The ranks that load together. By default, all.
        no_dist: Load without the other ranks.

    Raises:
        CheckpointException: On every rank, if the load fails on any. It is a `CheckpointError` too.

    Example:
        dcp.load({"app": AppState(model, optimizer)}, checkpoint_id="checkpoint")
    """
    with dcp_errors():
        path = arguments.path_to_read(checkpoint_id, storage_reader)
        planner = arguments.checked_load_planner(planner)
        arguments.check_state(state_dict)
        wait_for_saves()
        keys = sorted(state_dict, key=str)  # DCP's order, so that the objects' collectives match
        objects = {key: state_dict[key] for key in keys if leaves.is_stateful(state_dict[key])}
        state = {**state_dict, **{key: value.state_dict() for key, value in objects.items()}}
        targets = _Targets(state, objects, planner)
        load_by_fqn(path, targets.flatten, ranks_of(process_group, no_dist))
        targets.install()
    for key in keys:
        if key in objects:
            objects[key].load_state_dict(state[key])
        else:
            state_dict[key] = state[key]


def load_state_dict(
    state_dict: MutableMapping[str, Any],
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> None:
    """DCP's older name for `load`. `coordinator_rank` has no effect."""
    load(state_dict, storage_reader, planner=planner, process_group=process_group, no_dist=no_dist)


class _Place(NamedTuple):
    """Where a leaf is in the user's state, and what the engine was given for it."""

    container: Any
    key: Any
    given: object


class _Targets:
    """The leaves of a state for one load, and the way back into their containers."""

    def __init__(
        self, state: dict[str, Any], objects: dict[str, Any], planner: DefaultLoadPlanner
    ) -> None:
        self._state, self._objects, self._planner = state, objects, planner
        self._flat: dict[str, Any] = {}
        self._places: dict[str, _Place] = {}
        self._whole: set[str] = set()
        self._allocated: list[_Place] = []  # in place of tensors on the meta device

    def flatten(self) -> tuple[dict[str, Any], ByFqn]:
        walk = leaves.Walk()
        if self._planner.flatten_state_dict:
            walk.copy(self._state, self._add)
        else:
            self._whole.update(map(str, self._state))
            for key, value in self._state.items():
                self._add(str(key), self._state, key, value)
        return self._flat, ByFqn(
            allow_partial=self._planner.allow_partial_load,
            empty=walk.empty,
            lengths=walk.lengths,
            whole=frozenset(self._whole),
            nested={"state": self._state, "objects": self._objects},
        )

    def _add(self, fqn: str, container: Any, key: Any, value: Any) -> None:
        given: object
        if isinstance(value, torch.Tensor):
            if not is_opaque(type(value)) and value.is_meta:
                value = _allocate(value)
                self._allocated.append(_Place(container, key, value))
            if not leaves.is_plain(value):
                value = wrappers.unwrapped(value)
                if (shard := wrappers.packed_shard(value)) is not None:
                    self._add(f"{fqn}.{shard.key}", [shard.local], 0, shard.local)
                    return
            if leaves.describes_itself(value):
                given = leaves.chunks_to_load(fqn, value)
            else:
                given = value if leaves.is_dense(value) else OwnEntry(None)
        elif leaves.is_stateful(value):
            given = OwnEntry(value.state_dict())
            self._whole.add(fqn)
        else:
            given = OwnEntry(value)
        self._flat[fqn], self._places[fqn] = given, _Place(container, key, given)

    def install(self) -> None:
        """Hand over what the load has put in place of leaves."""
        for container, key, tensor in self._allocated:
            container[key] = tensor
        for fqn, (container, key, given) in self._places.items():
            if (loaded := self._flat[fqn]) is given:
                continue
            live = container[key]
            if leaves.is_stateful(live):
                live.load_state_dict(loaded)
            elif isinstance(live, torch.Tensor) and isinstance(loaded, torch.Tensor):
                container[key] = _copy(fqn, loaded, into=live)
            else:
                container[key] = loaded


def _allocate(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor like one on the meta device, on the device that the job computes on."""
    if not isinstance(tensor, DTensor):
        is_job = dist.is_initialized() and dist.get_backend() != "gloo"
        device = torch.accelerator.current_accelerator(check_available=True) if is_job else None
        return torch.empty_like(tensor, device=device or "cpu")
    mesh = tensor.device_mesh
    local = torch.empty_like(tensor.to_local(), device=mesh.device_type)
    return DTensor.from_local(
        local, mesh, tensor.placements, shape=tensor.size(), stride=tensor.stride()
    )


def _copy(fqn: str, loaded: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """PyTorch does in place what the engine could not, as for a quantized subclass."""
    if loaded.shape != into.shape:
        raise StateMismatchError(
            f"Size mismatch between saved {tuple(loaded.shape)} and current: {tuple(into.shape)} "
            f"for {printable(fqn)}. The state is partly overwritten; do not train on it"
        )
    if loaded.layout != torch.strided or into.layout != torch.strided:
        return loaded
    into.detach().copy_(loaded)
    return into
