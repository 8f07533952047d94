"""Keeps Adam's moments and masters in host memory or files, and brings each in for its update.

Paddle updates one parameter at a time, so there are no buckets and no prefetcher: each update
fetches that parameter's state to its device, runs Paddle's own code, and writes the state back.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import paddle

from anyshard.engine.shards import LocalShard, Timing
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES
from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.internals import OptimizerInternals
from anyshard.layout import Layout, Shape
from anyshard.offloading.backends import Destination, DiskBackend, OffloadBackend, PendingSaves
from anyshard.storage.pages import address

_OFFLOAD, _SHARD = "_anyshard_offload", "_anyshard_shard"  # attributes of optimizers and of tensors


def offloaded_shard(tensor: Any) -> LocalShard | None:
    """An offloaded tensor's memory in its backend. None if it has none there, or no longer."""
    shard: LocalShard | None = getattr(tensor, _SHARD, None)
    return shard if shard is not None and address(shard.data) == tensor.data_ptr() else None


class OffloadedAdam:
    """Keeps one optimizer's state in a backend, and wraps its updates.

    Between updates the optimizer holds CPU tensors over the backend's memory, so `state_dict` still
    works. After `reload`, `backend` is None and the wrappers do nothing. `partly_updated` says that
    the disk failed in a step, and that no checkpoint was loaded since.
    """

    def __init__(self, internals: OptimizerInternals) -> None:
        self._internals, self.saves = internals, PendingSaves()
        self.backend: OffloadBackend | None = None
        self.partly_updated = False
        internals.after_creation(self._offload_new_state)
        internals.around_update(self._update)

    @staticmethod
    def of(internals: OptimizerInternals) -> "OffloadedAdam | None":
        """None unless the optimizer is offloaded now."""
        found: OffloadedAdam | None = vars(internals.optimizer).get(_OFFLOAD)
        return found if found is not None and found.backend is not None else None

    def check_intact(self) -> None:
        if self.partly_updated:
            raise CheckpointError(
                "the offload folder failed in the middle of a step, so the optimizer's state is "
                "partly updated. Restore a checkpoint"
            )

    def empty(self, dtype: str, shape: Shape) -> Any:
        """A new tensor in the backend."""
        assert self.backend is not None
        kind = DTYPES[dtype]
        array = self.backend.reserve(prod(shape) * kind.size).view(kind.raw).reshape(shape)
        tensor = private.borrow(array if dtype == "bfloat16" else array.view(kind.numpy))
        shard = LocalShard(array, dtype, Layout.whole(shape), self.backend, Timing.STREAM)
        setattr(tensor, _SHARD, shard)
        return tensor

    def offloaded(self, tensor: Any) -> Any:
        """The tensor if it is in the backend, or else a copy there."""
        shard = offloaded_shard(tensor)
        if shard is not None and shard.device is self.backend:
            return tensor
        moved = self.empty(tensors.NAMES[tensor.dtype], tuple(tensor.shape))
        _write_back(_fetch(tensor, "cpu"), moved)
        return moved

    def _offload_new_state(self, parameter: Any) -> None:
        """Paddle creates a group's state only when it has updated the groups before that."""
        if self.backend is None:
            return
        try:
            self._move_state(parameter, self.offloaded)
        except CheckpointError as error:
            first, *others = self._internals.groups() or [{"params": ()}]
            if others and not any(parameter is other for other in first["params"]):
                raise self._cut_short(error) from error.__cause__
            raise

    def _cut_short(self, error: CheckpointError) -> CheckpointError:
        self.partly_updated = True
        return CheckpointError(
            f"{error}. The step was cut short, so restore a checkpoint before you train on"
        )

    def _fetch_state(self, parameter: Any) -> None:
        self._move_state(parameter, lambda tensor: _fetch(tensor, parameter.place))

    def _move_state(self, parameter: Any, move: Callable[[Any], Any]) -> None:
        """Move all of a parameter's moments and its master, or none. The powers of beta stay."""
        state, master = self._internals.state(parameter), self._internals.master(parameter)
        state = {field: t if "beta" in field else move(t) for field, t in state.items()}
        self._install(parameter, state, None if master is None else move(master))

    def _install(self, parameter: Any, state: dict[str, Any], master: Any) -> None:
        self._internals.set_state(parameter, {})  # a first master changes the state's key
        if master is not None:
            self._internals.set_master(parameter, master)
        self._internals.set_state(parameter, state)

    def _update(self, parameter: Any, run: Callable[[bool], None]) -> None:
        """Update one parameter. `run(on_master)` is Paddle's own update."""
        if self.backend is None:
            run(False)
            return
        self.check_intact()
        self.saves.wait()
        try:
            self._update_offloaded(parameter, run)
        except CheckpointError as error:
            raise self._cut_short(error) from error.__cause__

    def _update_offloaded(self, parameter: Any, run: Callable[[bool], None]) -> None:
        internals, on_host = self._internals, parameter.place.is_cpu_place()
        state, master = internals.state(parameter), internals.master(parameter)
        in_place = on_host and not isinstance(self.backend, DiskBackend)
        on_master = on_host and master is not None  # Paddle has no 16-bit Adam for a CPU
        if not in_place:
            self._fetch_state(parameter)
        try:
            run(on_master)
            if on_master:
                parameter.copy_(internals.master(parameter).astype(parameter.dtype), True)
            if not in_place:
                for field, tensor in internals.state(parameter).items():
                    if tensor is not state[field]:
                        _write_back(tensor, state[field])
                if master is not None:
                    _write_back(internals.master(parameter), master)
        finally:
            self._install(parameter, state, master)

    def offload(self, stepped: list[Any], to: Destination, master_weights: bool) -> None:
        """Move the state to host memory ("cpu") or to a folder, and keep it there.

        All of it is copied before any is replaced, so a failure leaves it where it was.
        """
        self.check_intact()
        self.saves.wait()
        before = self.backend
        self.backend = OffloadBackend(self.saves) if to == "cpu" else DiskBackend(self.saves, to)
        try:
            moved = [self._offloaded_copy(parameter, master_weights) for parameter in stepped]
        except BaseException:
            self.backend = before
            raise
        for parameter in stepped:
            self._internals.set_state(parameter, {})  # under the key that it has now
        if master_weights:
            self._internals.enable_multi_precision()
        for parameter, (state, master) in zip(stepped, moved, strict=True):
            self._install(parameter, state, master)

    def _offloaded_copy(self, parameter: Any, master_weights: bool) -> tuple[dict[str, Any], Any]:
        """A parameter's state and master in the backend. The powers of beta stay where they are."""
        internals = self._internals
        state, master = internals.state(parameter), internals.master(parameter)
        unused = master is None or not internals.multi_precision
        if master_weights and parameter.dtype in tensors.HALF and unused:
            state = {field: tensor.astype("float32") for field, tensor in state.items()}
            if state or master is not None:
                master = parameter.detach().astype("float32")
        state = {field: t if "beta" in field else self.offloaded(t) for field, t in state.items()}
        return state, None if master is None else self.offloaded(master)

    def reload(self, stepped: list[Any]) -> None:
        """Move the state back to the parameters' devices."""
        self.check_intact()
        self.saves.wait()
        for parameter in stepped:
            self._fetch_state(parameter)
        self.backend = None


def _fetch(tensor: Any, place: Any) -> Any:
    """An ordinary tensor at `place` with the same values."""
    if (shard := offloaded_shard(tensor)) is not None:
        tensor = tensors.empty(shard.dtype, shard.layout.shape, "cpu")
        shard.device.download(shard.data, tensors.local_of(tensor, "offloaded state").data)
    return tensor.to(place)


def _write_back(tensor: Any, offloaded: Any) -> None:
    shard = getattr(offloaded, _SHARD)
    shard.device.upload(tensors.local_of(tensor.cpu(), "offloaded state").data, shard.data)


def attach(internals: OptimizerInternals) -> OffloadedAdam:
    """The optimizer's `OffloadedAdam`, made if need be. Refuses what cannot be offloaded."""
    optimizer = internals.optimizer
    if not isinstance(optimizer, paddle.optimizer.Adam | paddle.optimizer.AdamW):
        raise CheckpointError(
            f"only Paddle's Adam and AdamW can be offloaded, not {type(optimizer).__name__}"
        )
    if internals.multi_tensor:
        raise CheckpointError("an offloaded Adam steps one tensor at a time; drop use_multi_tensor")
    if any(parameter.is_dist() for parameter in internals.parameters()):
        raise CheckpointError(
            "the state of shard_tensor parameters cannot be offloaded; use fleet sharding"
        )
    if _OFFLOAD not in vars(optimizer):
        setattr(optimizer, _OFFLOAD, OffloadedAdam(internals))
    offloaded: OffloadedAdam = getattr(optimizer, _OFFLOAD)
    return offloaded
