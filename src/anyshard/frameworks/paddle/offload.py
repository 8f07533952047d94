"""Keeps Adam's moments and masters in host memory or files, and brings each in for its update."""

import os
from collections.abc import Callable
from math import prod
from typing import Any

import paddle

from anyshard.engine.shards import LocalShard, Timing
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES
from anyshard.frameworks.paddle import private, tensors
from anyshard.layout import Layout, Shape
from anyshard.offloading.scratch import Readers, Scratch, Space
from anyshard.storage.pages import address

_OFFLOAD, _HOME = "_anyshard_offload", "_anyshard_home"


def offloaded_shard(tensor: Any) -> LocalShard | None:
    """The room that an offloaded tensor lies in."""
    home: LocalShard | None = getattr(tensor, _HOME, None)
    return home if home is not None and address(home.data) == tensor.data_ptr() else None


class OffloadedAdam:
    """The optimizer's tables hold CPU tensors over the room, so `state_dict` still works."""

    def __init__(self, internals: private.OptimizerInternals) -> None:
        self._internals, self.readers = internals, Readers()
        self.space: Space | None = None
        internals.around_creation(self._created)
        internals.around_update(self._update)

    @staticmethod
    def of(internals: private.OptimizerInternals) -> "OffloadedAdam | None":
        found: OffloadedAdam | None = vars(internals.optimizer).get(_OFFLOAD)
        return found if found is not None and found.space is not None else None

    def empty(self, dtype: str, shape: Shape) -> Any:
        assert self.space is not None
        kind = DTYPES[dtype]
        array = self.space.reserve(prod(shape) * kind.size).view(kind.raw).reshape(shape)
        tensor = private.borrow(array if dtype == "bfloat16" else array.view(kind.numpy))
        setattr(
            tensor, _HOME, LocalShard(array, dtype, Layout.whole(shape), self.space, Timing.STREAM)
        )
        return tensor

    def move_out(self, tensor: Any) -> Any:
        home = offloaded_shard(tensor)
        if home is not None and home.device is self.space:
            return tensor
        moved = self.empty(tensors.NAMES[tensor.dtype], tuple(tensor.shape))
        _write(_fetch(tensor, "cpu"), moved)
        return moved

    def _replace(self, parameter: Any, change: Callable[[Any], Any]) -> None:
        """All or nothing, for each tensor but the powers of beta."""
        internals, master = self._internals, self._internals.master(parameter)
        state = {k: t if "beta" in k else change(t) for k, t in internals.state(parameter).items()}
        self._put(parameter, state, None if master is None else change(master))

    def _put(self, parameter: Any, state: dict[str, Any], master: Any) -> None:
        self._internals.set_state(parameter, {})  # a first master changes where state is filed
        if master is not None:
            self._internals.set_master(parameter, master)
        self._internals.set_state(parameter, state)

    def _created(self, parameter: Any) -> None:
        if self.space is not None:
            self._replace(parameter, self.move_out)

    def _update(self, parameter: Any, run: Callable[[bool], None]) -> None:
        if self.space is None:
            run(False)
            return
        self.readers.wait()
        internals, on_host = self._internals, parameter.place.is_cpu_place()
        state, master = internals.state(parameter), internals.master(parameter)
        in_place = on_host and not isinstance(self.space, Scratch)
        if not in_place:
            self._replace(parameter, lambda tensor: _fetch(tensor, parameter.place))
        try:
            run(on_host and master is not None)  # Paddle has no 16-bit Adam for a CPU
            if on_host and master is not None:
                parameter.copy_(internals.master(parameter).astype(parameter.dtype), True)
            if not in_place:
                for key, tensor in internals.state(parameter).items():
                    if tensor is not state[key]:
                        _write(tensor, state[key])
                if master is not None:
                    _write(internals.master(parameter), master)
        finally:
            self._put(parameter, state, master)

    def start(self, to: str | os.PathLike[str], master_weights: bool) -> None:
        self.readers.wait()
        self.space = Space(self.readers) if to == "cpu" else Scratch(self.readers, to)
        internals = self._internals
        if master_weights:
            internals.enable_multi_precision()
        for parameter in internals.parameters():
            state = internals.state(parameter)
            lacking = parameter.dtype in tensors.HALF and internals.master(parameter) is None
            if state and lacking and master_weights:
                wide = {key: tensor.astype("float32") for key, tensor in state.items()}
                self._put(parameter, wide, parameter.detach().astype("float32"))
            self._created(parameter)

    def stop(self) -> None:
        self.readers.wait()
        for parameter in self._internals.parameters():
            self._replace(parameter, lambda t, place=parameter.place: _fetch(t, place))  # type: ignore[misc]
        self.space = None


def _fetch(tensor: Any, place: Any) -> Any:
    """An ordinary tensor with the same values."""
    home = offloaded_shard(tensor)
    if home is not None:
        tensor = tensors.empty(home.dtype, home.layout.shape, "cpu")
        home.device.download(home.data, tensors.local_of(tensor, "offloaded state").data)
    return tensor.to(place)


def _write(tensor: Any, offloaded: Any) -> None:
    home = getattr(offloaded, _HOME)
    home.device.upload(tensors.local_of(tensor.cpu(), "offloaded state").data, home.data)


def offload(
    internals: private.OptimizerInternals, to: str | os.PathLike[str], master_weights: bool
) -> None:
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
    getattr(optimizer, _OFFLOAD).start(to, master_weights)


def reload(internals: private.OptimizerInternals) -> None:
    if (found := OffloadedAdam.of(internals)) is not None:
        found.stop()
