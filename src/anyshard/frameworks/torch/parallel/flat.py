"""Optimizers that step flat buffers, each a run of several parameters: FSDP1's and DeepSpeed's.

A buffer's state is cut into a window for each parameter, so it is named like any other layout's.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.errors import some
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.optimizers import SCALARS, CodeWatch, is_entangled
from anyshard.layout import Layout, Shape
from anyshard.state.frontend import Allocation, ModuleTensor, OptimizerView, ParamGroup

log = logging.getLogger("anyshard")


@dataclass(eq=False)
class Buffer:
    """What the optimizer takes for one parameter."""

    tensor: torch.Tensor
    data: torch.Tensor | None = None  # where its values are, if not always in `tensor`
    members: list["PackedMember"] = field(default_factory=list)
    _local: LocalShard | None = None

    def local(self, name: str) -> LocalShard:
        if self._local is None:
            self._local = tensors.local_of(self.tensor if self.data is None else self.data, name)
        return self._local

    @cached_property
    def member(self) -> ModuleTensor:
        path = self.members[0].path
        local = self.local(path)
        return ModuleTensor(path, id(self.tensor), self.tensor, local, True, True, volatile=True)


class Window(NamedTuple):
    """Where a buffer keeps this rank's part of a parameter."""

    buffer: Buffer
    start: int
    layout: Layout

    @property
    def stop(self) -> int:
        return self.start + prod(self.layout.local_shape)

    def cut(self, whole: LocalShard) -> LocalShard:
        """The parameter's part of something that is shaped like the buffer."""
        data, shape = whole.data, self.layout.local_shape
        if whole.layout.local_shape != shape:
            data = data[self.start : self.stop].reshape(shape)
        return whole._replace(data=data, layout=self.layout)


@dataclass(slots=True, eq=False, kw_only=True)
class PackedMember(ModuleTensor):
    window: Window


class _Room(NamedTuple):
    """A buffer's whole state tensor, which its parameters each fill a window of."""

    value: Any
    local: LocalShard


class FlatOptimizer(OptimizerView):
    def __init__(self, inner: OptimizerView, contents: Sequence[list[Hashable]]) -> None:
        """`inner` sees the buffers. `contents` are the real parameters of each of its groups."""
        self._inner = inner
        self.algorithm, self.label, self.extra = inner.algorithm, inner.label, inner.extra
        groups = inner.groups()
        self._groups = [ParamGroup(g.settings, c) for g, c in zip(groups, contents, strict=True)]
        self._direct = {identity for group in groups for identity in group.parameters}
        self._states: dict[Buffer, Mapping[str, Any]] = {}
        self._rooms: dict[tuple[Buffer, str], _Room] = {}
        self._watch = CodeWatch()

    def groups(self) -> list[ParamGroup]:
        return self._groups

    def _window(self, member: ModuleTensor) -> Window | None:
        """None for a parameter that the optimizer steps by itself."""
        if member.identity in self._direct:
            return None
        if not isinstance(member, PackedMember):
            raise tensors.refuse(member.path, "put its engine in the state, not `engine.module`")
        return member.window

    def keeps(self, member: ModuleTensor) -> bool:
        return self._window(member) is not None or self._inner.keeps(member)

    def shard(self, member: ModuleTensor) -> Any:
        window = self._window(member)
        if window is None:
            return self._inner.shard(member)
        return [
            [m.path, m.window.start, [[*box.offset, *box.shape] for box in m.window.layout.boxes]]
            for m in window.buffer.members
        ]

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        window = self._window(member)
        if window is None:
            return self._inner.state(member)
        buffer = window.buffer
        if buffer not in self._states:
            self._states[buffer] = self._inner.state(buffer.member)
        state = self._states[buffer]
        if is_entangled(self.algorithm, state, flat=True):
            # It cannot be cut by parameter, so it is kept in one piece, under the first one's name.
            if member.identity != buffer.members[0].identity:
                return {}
            return {key: v.owner if type(v) is LocalShard else v for key, v in state.items()}
        if not window.layout.parts and 0 not in window.layout.shape:
            return {}
        return {key: window.cut(v) if type(v) is LocalShard else v for key, v in state.items()}

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        window = self._window(member)
        if window is None:
            return self._inner.allocate(member, field, dtype, shape, own)
        whole = window.buffer.member
        scalar = not shape and (field in SCALARS or bool(window.layout.shape))
        if not own and self._watch.sees(member, field, dtype, not scalar):
            return None
        if own or scalar:
            return self._inner.allocate(whole, field, dtype, shape, own)
        if shape != window.layout.shape:
            return None
        room = self._rooms.get((window.buffer, field))
        if room is None:
            found = self._inner.allocate(whole, field, dtype, whole.local.layout.shape, False)
            if found is None or found.local is None:
                return None
            room = self._rooms[window.buffer, field] = _Room(found.value, found.local)
        return Allocation(room, window.cut(room.local))

    def install(
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        ready: dict[ModuleTensor, dict[str, Any]] = {}
        packed: dict[Buffer, list[tuple[ModuleTensor, Window]]] = defaultdict(list)
        for member, state in states.items():
            if (window := self._window(member)) is None:
                ready[member] = state
            else:
                packed[window.buffer].append((member, window))
        for buffer, contents in packed.items():
            ready[buffer.member] = _join([(m.path, w, states[m]) for m, w in contents])
        self._inner.install(ready, settings)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        return self._inner.after_step(callback)

    def wait_for_save(self, events: StagingEvents) -> None:
        self._inner.wait_for_save(events)


def _join(contents: list[tuple[str, Window, dict[str, Any]]]) -> dict[str, Any]:
    """One state for a buffer, as if its parameters had always been stepped together."""
    joined: dict[str, Any] = {}
    furthest = max((state for _, _, state in contents), key=_progress)
    for key in dict.fromkeys(key for _, _, state in contents for key in state):
        having = [(window, state[key]) for _, window, state in contents if key in state]
        room = next((value for _, value in having if type(value) is _Room), None)
        if room is None:
            joined[key] = furthest.get(key, having[0][1])
        else:
            _clear_around(room.local, [w for w, value in having if type(value) is _Room])
            joined[key] = room.value
    if any(type(value) is _Room for value in furthest.values()):
        behind = {path: w for path, w, state in contents if _shared(state) != _shared(furthest)}
        # Said once, by the rank that has the first element of such a parameter.
        if any(not any(box.offset) for window in behind.values() for box in window.layout.boxes):
            log.warning(
                "%s had other step counts or scalars than the parameters that share a flat buffer "
                "with them here, and take those of the one that has stepped most",
                some(behind),
            )
    return joined


def _shared(state: dict[str, Any]) -> dict[str, Any]:
    """What a buffer has only one of."""
    return {
        key: value.tolist() if isinstance(value, torch.Tensor) else value
        for key, value in state.items()
        if type(value) is not _Room
    }


def _progress(state: dict[str, Any]) -> tuple[bool, float]:
    return bool(state), float(state.get("step", 0))


def _clear_around(whole: LocalShard, filled: list[Window]) -> None:
    """Zero the padding, and the windows of parameters that the checkpoint has no state for."""
    at, size = 0, prod(whole.layout.local_shape)
    whole.device.begin()
    for start, stop in [*sorted((w.start, w.stop) for w in filled), (size, size)]:
        if start > at:
            whole.device.zero(whole.data[at:start])
        at = max(at, stop)
    whole.device.wait()
