"""`FullyShardedDataParallel`: each wrapper, or *unit*, shards one flat buffer of parameters.

Every use of its internals is here. `test_private_api.py` fails when one moves.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from anyshard.errors import refuse
from anyshard.frameworks.torch import offload
from anyshard.frameworks.torch.parallel import KnownClass, MakeView, Parallelism, Parameters
from anyshard.frameworks.torch.parallel.dtensor import layout_of
from anyshard.frameworks.torch.parallel.flat import FlatBuffer, FlatMember, FlatOptimizer, FlatShard
from anyshard.layout import Layout
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import OptimizerView

_MANAGED = "_fsdp_flattened"  # set on a flat parameter, and on the originals within it
_UNIT = ("torch.distributed.fsdp", "FullyShardedDataParallel")
_UNWRAPPED = "FSDP1 has flattened it; put that wrapper in the state"
_SUMMONED = "summon_full_params is in effect; leave that block first"
_STRIDED = "FSDP1 flattened it in another order than row-major; make it contiguous first"


class FlattenedParameter(NamedTuple):
    """One of the original module's parameters, as a position in a unit's flat parameter."""

    buffer: FlatBuffer
    position: int
    sharded: bool

    def member(self, path: str, name: str) -> FlatMember:
        flat: Any = self.buffer.tensor
        shard = self._shard(flat, name)
        local = shard.cut(self.buffer.local(name))
        if flat._params is None:  # without `use_orig_params`, optimizers get the flat parameter
            member = FlatMember(path, (id(flat), self.position), flat, local, shard)
        else:
            original = flat._params[self.position]
            member = FlatMember(path, id(original), original, local, shard)
        if (master := offload.master_of(member.tensor)) is not None:
            whole = member.tensor is flat
            member.master = shard.cut(master) if whole else master._replace(layout=shard.layout)
        return member

    def _shard(self, flat: Any, name: str) -> FlatShard:
        if not flat._contiguities[self.position]:
            raise refuse(name, _STRIDED)
        shape, part = tuple(flat._shapes[self.position]), flat._shard_param_infos[self.position]
        run = part.offset_in_shard, part.intra_param_start_idx, part.numel_in_shard
        start, first, length = run if part.in_shard else (0, 0, 0)
        layout = Layout.flat(shape, first, length) if self.sharded else Layout.whole(shape)
        if (spec := flat._param_extensions[self.position]) is not None:  # it was a DTensor
            try:
                layout = layout_of(spec, shape).then(layout)
            except (AttributeError, ValueError) as e:
                raise refuse(name, f"FSDP1 holds it through an extension ({e})") from None
        return FlatShard(self.buffer, start, layout)


class Fsdp1(Parallelism):
    """Gives each module its own parameters back, as shards of the units' flat parameters."""

    classes = (KnownClass(*_UNIT, "module", inner="_fsdp_wrapped_module", label="FSDP1"),)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._units: list[Any] = []
        # By the identity of the module that had it, and by its attribute there.
        self._flattened: dict[int, dict[str, FlattenedParameter]] = defaultdict(dict)

    def enter(self, module: Any) -> None:
        self._units.append(module)
        if (handle := module._handle) is None:  # all its parameters belong to nested units
            return
        if module.training_state.name == "SUMMON_FULL_PARAMS":
            raise refuse(self.name, _SUMMONED)
        flat = handle.flat_param
        # The flat parameter itself may point at a gathered or a narrower copy.
        buffer = FlatBuffer(flat, data=getattr(flat, "_local_shard", flat))
        primaries = [(id(info.module), info.param_name) for info in flat._param_infos]
        places = {place: [place] for place in primaries}  # each parameter's, with those tied to it
        for tied in flat._shared_param_infos:
            primary = id(tied.prim_module), tied.prim_param_name
            places[primary].append((id(tied.module), tied.param_name))
        for position, primary in enumerate(primaries):
            found = FlattenedParameter(buffer, position, handle.uses_sharded_strategy)
            for owner, attribute in places[primary]:
                self._flattened[owner][attribute] = found

    def parameters(self, module: nn.Module, prefix: str, found: Parameters) -> Parameters:
        if not self._units:
            # Without `use_orig_params`, a module is left with views in place of its parameters.
            weight = vars(module).get("weight")
            if isinstance(weight, Tensor) and weight._base is not None and _is_flat(weight._base):
                raise refuse(f"{self.name}/{prefix}weight", _UNWRAPPED)
            return found
        flattened = {key: p.buffer.tensor for key, p in self._flattened[id(module)].items()}
        others = {k: v for k, v in found.items() if k not in flattened and k != "_flat_param"}
        return {**flattened, **others}

    def describe(self, owner: nn.Module, tensor: Tensor, path: str) -> ModuleTensor | None:
        if self._units and (found := self._flattened[id(owner)].get(path.rpartition(".")[2])):
            return found.member(path, f"{self.name}/{path}")
        if _MANAGED in vars(tensor):
            raise refuse(f"{self.name}/{path}", _UNWRAPPED)
        return None

    def loaded(self) -> None:
        """After a forward pass a unit may keep a gathered copy, and would use it again."""
        for handle in (unit._handle for unit in self._units):
            if handle is not None and hasattr(handle.flat_param, "_local_shard"):  # it has run
                handle.reshard(handle.uses_sharded_strategy)
                handle._prefetched = False

    @classmethod
    def optimizer_view(cls, optimizer: Any, inner: MakeView) -> OptimizerView:
        view = inner(optimizer)
        if view.parts or not view.groups():  # a container's parts have each come through here
            return view
        groups = [group["params"] for group in optimizer.param_groups]
        if not any(_MANAGED in vars(parameter) for group in groups for parameter in group):
            return view
        contents = [[i for parameter in group for i in _identities(parameter)] for group in groups]
        return Fsdp1Optimizer(view, contents)


class Fsdp1Optimizer(FlatOptimizer):
    """Steps flat parameters or, with `use_orig_params`, this rank's shards of the originals."""

    def keeps(self, member: ModuleTensor) -> bool:
        # An original parameter that lies wholly on other ranks gets no gradient, and so no state.
        layout = member.local.layout
        absent = layout.local_shape == (0,) and 0 not in layout.shape
        original = member.identity in self._direct and _MANAGED in vars(member.tensor)
        return not (absent and original) and super().keeps(member)


def _is_flat(parameter: Tensor) -> bool:
    return "_param_infos" in vars(parameter)


def _identities(parameter: Any) -> list[Hashable]:
    """Those of the model's parameters that an optimizer's parameter stands for."""
    if not _is_flat(parameter):
        return [id(parameter)]
    return [(id(parameter), position) for position in range(len(parameter._param_infos))]


PARALLELISM = Fsdp1
