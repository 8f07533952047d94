"""ColossalAI's Booster and its plugins. Every use of its internals is in this package.

`test_colossalai.py` fails when one moves. ColossalAI itself is never imported.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, refuse, some
from anyshard.frameworks.torch import offload, private, tensors
from anyshard.frameworks.torch.parallel import KnownClass, MakeView, Parallelism, flat, matches
from anyshard.frameworks.torch.parallel.colossalai import gemini, instances, shardformer
from anyshard.frameworks.torch.parallel.colossalai.optimizers import (
    BoostedOptimizer,
    StandIn,
    has_stand_ins,
    loss_scale,
    stand_ins,
)
from anyshard.layout import Layout
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.optimizers import OptimizerView


def _saves_as_shipped(kind: type[Any]) -> bool:
    """A user's subclass that has a `state_dict` of its own is saved through that."""
    return str(kind.state_dict.__module__).startswith("colossalai.")


def _is_shipped(kind: type) -> bool:
    """A user's subclass may have parameters of its own, so it is walked as any other module."""
    return kind.__module__.startswith("colossalai.")


MODEL = KnownClass(
    instances.INTERFACE, "ModelWrapper", "module", "module", "ColossalAI", accepts=_is_shipped
)
OPTIMIZER = KnownClass(
    instances.INTERFACE, "OptimizerWrapper", "optimizer", accepts=_saves_as_shipped
)
LAYER = KnownClass("colossalai.shardformer.layer.parallel_module", "ParallelModule", "module")
_DISTRIBUTED = ("colossalai.interface.optimizer", "DistributedOptim")
_IN_RANK_ORDER = (
    "ColossalAI saves the moments of a fused layer in the order of the tensor-parallel ranks, and "
    "its files do not say so (load those with booster.load_optimizer under the same tp_size; load "
    "another tool's without tensor parallelism first, and save that)"
)


class ColossalAI(Parallelism):
    """Finds each parameter's values, its place in the original one, and its master."""

    classes = (MODEL, OPTIMIZER, LAYER)
    libraries = ("colossalai",)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._stand_ins: dict[int, StandIn] = {}  # by the parameter's identity; likewise:
        self._chunked: dict[int, gemini.ChunkedParameter] = {}
        self._copies: list[StandIn] = []  # the members' stand-ins that a load does not fill
        self._chunked_models: set[Any] = set()
        for wrapper in instances.wrappers():
            self._add(wrapper)

    @property
    def describes(self) -> bool:
        return "colossalai" in sys.modules

    def _add(self, wrapper: Any) -> None:
        if has_stand_ins(wrapper):
            self._stand_ins.update((id(s.parameter), s) for s in stand_ins(wrapper))
        elif private.derives(type(wrapper), *gemini.MODEL) and hasattr(wrapper, "module"):
            self._chunked.update(gemini.chunked_parameters(wrapper))

    def enter(self, module: Any) -> None:
        if not private.derives(type(module), MODEL.module, MODEL.name):
            return
        own = [*private.parameters(module), *private.buffers(module), *private.children(module)]
        if added := [name for name in own if name != "module"]:
            reason = f"{some(added)} was added to ColossalAI's wrapper; put it in the model itself"
            raise refuse(self.name, reason)
        self._add(module)
        # If several optimizers have had the parameters, the last to be boosted is the one in use.
        if (update := vars(module).get("update_master_params")) is not None:
            self._add(getattr(update.__func__, "__self__", module))

    def describe(self, owner: nn.Module, tensor: Tensor, path: str) -> ModuleTensor | None:
        stand_in, chunked = self._stand_ins.get(id(tensor)), self._chunked.get(id(tensor))
        if stand_in is None and chunked is None and shardformer.MARKS.isdisjoint(vars(tensor)):
            return None
        name = f"{self.name}/{path}"
        layout = shardformer.layout_of(owner, tensor, name)
        if chunked is not None:
            return self._in_chunk(chunked, stand_in, tensor, layout, path)
        if stand_in is not None and "_all_gather_handle" in vars(tensor):
            stand_in.wrapper._force_wait_all_gather()  # the last step is still writing the weights
        local = _local(tensor, layout, name)
        if stand_in is None or stand_in.tensor is None or stand_in.tensor is tensor:
            is_parameter = isinstance(tensor, nn.Parameter)
            member = ModuleTensor(path, id(tensor), tensor, local, is_parameter=is_parameter)
            member.trainable = is_parameter and tensor.requires_grad
            if (master := offload.master_of(tensor)) is not None:
                member.master = master._replace(layout=layout)
            return member
        if stand_in.first is not None:
            layout = _flattened(layout, stand_in.first, stand_in.tensor.numel())
        shard = flat.FlatShard(flat.FlatBuffer(stand_in.tensor), 0, layout)
        member = flat.FlatMember(path, id(tensor), tensor, local, shard)
        if stand_in.is_master:
            member.master = shard.cut(shard.buffer.local(name))
        else:
            self._copies.append(stand_in)
        return member

    def _in_chunk(
        self,
        chunked: gemini.ChunkedParameter,
        stand_in: StandIn | None,
        parameter: Tensor,
        layout: Layout,
        path: str,
    ) -> ModuleTensor:
        self._chunked_models.add(chunked.model)
        self.labels.add("Gemini")
        data, first = chunked.shard()
        local = _local(data, _flattened(layout, first, data.numel()), f"{self.name}/{path}")
        if stand_in is None or stand_in.tensor is None:
            return flat.ManagedParameter(path, id(parameter), parameter, local)
        shard = flat.FlatShard(flat.FlatBuffer(stand_in.tensor, data), 0, local.layout)
        return flat.FlatMember(path, id(parameter), parameter, local, shard)

    @torch.no_grad()
    def loaded(self) -> None:
        for _, parameter, _, tensor, first in self._copies:
            assert tensor is not None
            values = parameter.data.view(-1)[first or 0 :][: tensor.numel()]
            tensor.view(-1)[: values.numel()].copy_(values)
        for model in self._chunked_models:
            gemini.refresh(model)

    @classmethod
    def stepper(cls, optimizer: Any) -> Any:
        stepped, wrappers = _unwrapped(optimizer)
        if (wrapper := next(filter(has_stand_ins, wrappers), None)) is not None:
            raise StateMismatchError(
                f"ColossalAI's {type(wrapper).__name__} cannot be offloaded by anyshard; use its "
                "plugin's own offload"
            )
        return stepped

    @classmethod
    def optimizer_view(cls, optimizer: Any, inner: MakeView) -> OptimizerView:
        """The state may hold the wrapper, or the torch optimizer that it has taken over."""
        stepped, wrappers = _unwrapped(optimizer)
        if vars(stepped).get("nvme_offload_fraction"):
            raise StateMismatchError(
                f"{type(stepped).__name__}'s state is on NVMe, where ColossalAI cannot save it "
                "either. Set nvme_offload_fraction to 0, or leave the optimizer out"
            )
        view = inner(stepped)
        if (wrapper := next(filter(has_stand_ins, wrappers), None)) is not None:
            view = BoostedOptimizer(wrapper, view)
        else:
            _check_not_taken_over(view)
        view.engine = next(filter(None, map(loss_scale, wrappers)), view.engine)
        if wrappers and wrappers[0] is optimizer:  # as the first release saved it
            view.as_object = Stateful(optimizer.state_dict, optimizer.load_state_dict)
        if any(map(_has_fused_layers, wrappers)):
            view.cannot_import = _IN_RANK_ORDER
        return view


def _unwrapped(optimizer: Any) -> tuple[Any, list[Any]]:
    """The torch optimizer that steps, and ColossalAI's wrappers around it, given any of them."""
    wrappers = []
    while OPTIMIZER in matches(type(optimizer)):  # mixed precision wraps a plugin's wrapper again
        wrappers.append(optimizer)
        optimizer = optimizer.optim
    if wrappers or not (live := instances.wrappers()):
        return optimizer, wrappers
    # Not by the optimizer's identity: the plugins replace some with a distributed version.
    group = _first_group(optimizer)
    wrappers = [one for one in live if group and _first_group(vars(one).get("optim")) is group]
    replaced = (one.optim for one in wrappers if private.derives(type(one.optim), *_DISTRIBUTED))
    return next(replaced, optimizer), wrappers


def _check_not_taken_over(view: OptimizerView) -> None:
    """Another optimizer's masters of these parameters are out of date, and must not be saved."""
    for wrapper in filter(has_stand_ins, instances.wrappers()):
        taken = {id(s.parameter) for s in stand_ins(wrapper) if s.tensor is not s.parameter}
        if any(not taken.isdisjoint(group.parameters) for group in view.groups()):
            raise StateMismatchError(
                f"a {type(wrapper).__name__} of ColossalAI has masters of this optimizer's "
                "parameters. Put that one in the state, or delete it and call gc.collect()"
            )


def _has_fused_layers(wrapper: Any) -> bool:
    """Whether a hybrid plugin has cut a layer part by part, such as into Q, K and V."""
    model = vars(wrapper).get("model")
    if model is None or not hasattr(model, "tp_group"):
        return False
    return any("shard_fn" in vars(p) for p in model.parameters())


def _first_group(optimizer: Any) -> Any:
    return next(iter(getattr(optimizer, "param_groups", ())), None)


def _local(tensor: Tensor, layout: Layout, name: str) -> LocalShard:
    return tensors.local_of(tensor, name)._replace(layout=layout)


def _flattened(layout: Layout, first: int, length: int) -> Layout:
    """The layout of a range of the flattened local tensor."""
    return layout.then(Layout.flat(layout.local_shape, first, length))


PARALLELISM = ColossalAI
