"""For parallelisms whose optimizer steps flat buffers, each holding shards of several parameters.

A buffer's state is cut up by parameter, so that it is saved and named as any other layout's is.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.errors import log, refuse, some
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.optimizers import SCALARS, QuantizationDetector, is_entangled
from anyshard.layout import Layout, Shape
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import (
    Allocation,
    LoadedSettings,
    LoadedStates,
    OptimizerView,
    ParamGroup,
)


@dataclass(slots=True)
class _Slot:
    """Where a member lies in its buffer.

    A buffer must not refer to the members themselves: that cycle would keep its memory allocated
    after the user has let go of it, as an offload does.
    """

    path: str
    identity: Hashable
    start: int
    layout: Layout


@dataclass(eq=False)
class FlatBuffer:
    """A tensor that the optimizer takes for one parameter, and that holds shards of several."""

    tensor: Tensor
    data: Tensor | None = None  # where its values are, if not always in `tensor`
    slots: list[_Slot] = field(default_factory=list)
    _local: LocalShard | None = None

    def local(self, name: str) -> LocalShard:
        if self._local is None:
            self._local = tensors.local_of(self.tensor if self.data is None else self.data, name)
        return self._local

    @cached_property
    def as_member(self) -> ModuleTensor:
        """The buffer as a parameter, for the plain view of the optimizer that steps it."""
        path = self.slots[0].path
        return ManagedParameter(path, id(self.tensor), self.tensor, self.local(path))


class FlatShard(NamedTuple):
    """This rank's shard of a parameter, as the elements of a buffer from `start` on."""

    buffer: FlatBuffer
    start: int
    layout: Layout

    @property
    def stop(self) -> int:
        return self.start + prod(self.layout.local_shape)

    def cut(self, whole: LocalShard) -> LocalShard:
        """The parameter's share of something that is shaped like the buffer."""
        data, shape = whole.data, self.layout.local_shape
        if whole.layout.local_shape != shape:
            data = data[self.start : self.stop].reshape(shape)
        return whole._replace(data=data, layout=self.layout)


class ManagedParameter(ModuleTensor):
    """A parameter whose memory a parallelism may move or reuse in any forward or backward pass."""

    def __init__(self, path: str, identity: Hashable, tensor: Tensor, local: LocalShard) -> None:
        super().__init__(path, identity, tensor, local, is_parameter=True)
        self.trainable, self.volatile = tensor.requires_grad, True


class FlatMember(ManagedParameter):
    """A parameter that is stepped as part of a buffer. Making one adds it to that buffer."""

    def __init__(
        self, path: str, identity: Hashable, tensor: Tensor, local: LocalShard, flat: FlatShard
    ) -> None:
        super().__init__(path, identity, tensor, local)
        self.flat = flat
        self._slot = _Slot(path, identity, flat.start, flat.layout)
        flat.buffer.slots.append(self._slot)

    def set_stepped_layout(self, layout: Layout) -> None:
        self.flat, self._slot.layout = self.flat._replace(layout=layout), layout


class FlatOptimizer(OptimizerView):
    """Shows an optimizer of flat buffers as an optimizer of the parameters within them.

    Parameters that the optimizer steps directly may be mixed in, and are left to the inner view.
    """

    cure = "put the wrapper that flattened it in the state"  # for a parameter found without it

    def __init__(self, inner: OptimizerView, contents: Sequence[list[Hashable]]) -> None:
        """`inner` sees the buffers. `contents` are the real parameters of each of its groups."""
        self._inner = inner
        self.algorithm, self.label, self.extra = inner.algorithm, inner.label, inner.extra
        groups = inner.groups()
        self._groups = [g._replace(parameters=c) for g, c in zip(groups, contents, strict=True)]
        self._direct = {identity for group in groups for identity in group.parameters}
        self._states: dict[FlatBuffer, Mapping[str, Any]] = {}
        self._allocated: dict[tuple[FlatBuffer, str], Allocation] = {}  # by field
        self._quantization = QuantizationDetector()

    def groups(self) -> list[ParamGroup]:
        return self._groups

    def _flat(self, member: ModuleTensor) -> FlatShard | None:
        """Where the parameter is stepped, or None if the optimizer steps it directly."""
        if member.identity in self._direct:
            return None
        if not isinstance(member, FlatMember):
            raise refuse(member.path, self.cure)
        return member.flat

    def keeps(self, member: ModuleTensor) -> bool:
        return self._flat(member) is not None or self._inner.keeps(member)

    def shard(self, member: ModuleTensor) -> object:
        if (flat := self._flat(member)) is None:
            return self._inner.shard(member)
        return [
            [slot.path, slot.start, [[*box.offset, *box.shape] for box in slot.layout.boxes]]
            for slot in flat.buffer.slots
        ]

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        if (flat := self._flat(member)) is None:
            return self._inner.state(member)
        buffer = flat.buffer
        if buffer not in self._states:
            self._states[buffer] = self._inner.state(buffer.as_member)
        state = self._states[buffer]
        if is_entangled(self.algorithm, state, flat=True):
            # It cannot be cut by parameter, so it is kept whole, under the first one's name.
            if member.identity != buffer.slots[0].identity:
                return {}
            return {key: v.owner if type(v) is LocalShard else v for key, v in state.items()}
        if not flat.layout.parts and 0 not in flat.layout.shape:  # it is all on other ranks
            return {}
        return {key: flat.cut(v) if type(v) is LocalShard else v for key, v in state.items()}

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        if (flat := self._flat(member)) is None:
            return self._inner.allocate(member, field, dtype, shape, own)
        buffer, key = flat.buffer.as_member, (flat.buffer, field)
        scalar = not shape and (field in SCALARS or bool(flat.layout.shape))
        if not own and self._quantization.detects(member, field, dtype, not scalar):
            return None
        if own or scalar:
            return self._inner.allocate(buffer, field, dtype, shape, own)
        if shape != flat.layout.shape:
            return None
        if (whole := self._allocated.get(key)) is None:
            whole = self._inner.allocate(buffer, field, dtype, buffer.local.layout.shape, own=False)
        if whole is None:
            return None
        self._allocated[key] = whole
        return Allocation(whole, flat.cut(whole.local))  # each parameter fills its own shard

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        ready: dict[ModuleTensor, dict[str, Any]] = {}
        by_buffer: dict[FlatBuffer, list[tuple[str, FlatShard, dict[str, Any]]]] = defaultdict(list)
        for member, state in states.items():
            if (flat := self._flat(member)) is None:
                ready[member] = state
            else:
                by_buffer[flat.buffer].append((member.path, flat, state))
        ready |= {buffer.as_member: _join(contents) for buffer, contents in by_buffer.items()}
        self._inner.install(ready, settings)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        return self._inner.after_step(callback)

    def wait_for_save(self, events: StagingEvents) -> bool:
        return self._inner.wait_for_save(events)


def _join(contents: list[tuple[str, FlatShard, dict[str, Any]]]) -> dict[str, Any]:
    """One state for a buffer, as if its parameters had always been stepped together.

    A field that is shaped like the parameters comes as the `Allocation` for the whole buffer.
    """
    joined: dict[str, Any] = {}
    states = [state for _, _, state in contents]
    furthest = max(states, key=lambda state: (bool(state), float(state.get("step", 0))))
    for key in dict.fromkeys(key for state in states for key in state):
        values = [state[key] for state in states if key in state]
        whole: Any = next((value for value in values if type(value) is Allocation), None)
        if whole is None:
            joined[key] = furthest.get(key, values[0])
        else:
            filled = [flat for _, flat, state in contents if type(state.get(key)) is Allocation]
            _clear_around(whole.local, filled)
            joined[key] = whole.value
    if any(type(value) is Allocation for value in furthest.values()):
        behind = {path: f for path, f, state in contents if _scalars(state) != _scalars(furthest)}
        # Said once, by the rank that has the first element of such a parameter.
        if any(not any(box.offset) for flat in behind.values() for box in flat.layout.boxes):
            log.warning(
                "%s had other step counts or scalars than the parameters that share a flat buffer "
                "with them here, and take those of the one that has stepped most",
                some(behind),
            )
    return joined


def _scalars(state: dict[str, Any]) -> dict[str, Any]:
    """The fields that a buffer has only one of, for all its parameters."""
    return {
        key: value.tolist() if isinstance(value, Tensor) else value
        for key, value in state.items()
        if type(value) is not Allocation
    }


def _clear_around(whole: LocalShard, filled: list[FlatShard]) -> None:
    """Zero the padding, and the shards of parameters that the checkpoint has no state for."""
    at, size = 0, prod(whole.layout.local_shape)
    whole.device.begin()
    for start, stop in [*sorted((flat.start, flat.stop) for flat in filled), (size, size)]:
        if start > at:
            whole.device.zero(whole.data[at:start])
        at = max(at, stop)
    whole.device.wait()
