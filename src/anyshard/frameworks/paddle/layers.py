"""A Paddle layer's tensors, under the names that they have without wrappers or pipelines."""

import json
from typing import Any, NamedTuple

import paddle.distributed as dist
from paddle.distributed import fleet

from anyshard.errors import refuse
from anyshard.frameworks.paddle import parallel, private, tensors
from anyshard.frameworks.paddle.masters import refresh_masters
from anyshard.frameworks.paddle.parallel import (
    described_layers,
    fleet_sharding,
    group_sharded,
    hybrid,
)
from anyshard.frameworks.paddle.private import LAYER_WRAPPERS
from anyshard.state.declare import child_names, compose, declared_layouts
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.framework import per_class
from anyshard.state.frontend.modules import ModuleTensor, ModuleView
from anyshard.state.fused import parts_cut_apart

_LABELS = {"DataParallel": "DataParallel", "PipelineLayer": "pipeline"}
# Parameters to Paddle, but a forward pass changes them, on each rank differently.
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")


class _LayerTraits(NamedTuple):
    """What a layer's class tells us, worked out once for each class.

    Attributes:
        wrapped: The attribute that holds the real layer, if this is a wrapper.
        label: Its kind of parallelism, for people.
        unsupported: The name to refuse it by.
        pipeline: Whether it is a `PipelineLayer`.
        normalises: Whether it may keep statistics among its parameters.
        describes_itself: Whether it has a `sharded_state_dict` of its own.
    """

    wrapped: str | None
    label: str | None
    unsupported: str | None
    pipeline: bool
    normalises: bool
    describes_itself: bool


@per_class
def _traits(kind: type) -> _LayerTraits:
    names = private.base_names(kind)
    return _LayerTraits(
        wrapped=next((LAYER_WRAPPERS[n] for n in names if n in LAYER_WRAPPERS), None),
        label=next((_LABELS[name] for name in names if name in _LABELS), None),
        unsupported=private.first_base_in(kind, parallel.UNSUPPORTED_LAYERS),
        pipeline="PipelineLayer" in names,
        normalises=any("BatchNorm" in name or name == "SpectralNorm" for name in names),
        describes_itself=described_layers.describes_itself(kind),
    )


class PaddleLayer(ModuleView):
    """The view of a Paddle layer: its parameters and buffers, with this rank's shard of each."""

    def __init__(self, layer: Any, name: str) -> None:
        self.members, self.objects, self.labels = [], {}, set()
        self._name = name
        self._root, _ = self._unwrap(layer)
        self._renamed = private.single_card_names(self._root)
        self._described: dict[int, described_layers.Description] = {}
        self._walk(self._root, "")
        if dist.get_world_size() > 1:
            self._keep_what_is_current()

    def _keep_what_is_current(self) -> None:
        """Cut each member that awaits an all-gather down to the range that this rank stepped."""
        pipeline = self._root if _traits(type(self._root)).pipeline else None
        current = fleet_sharding.ungathered((m.tensor for m in self.members), pipeline, self._name)
        if not current:
            return
        for member in self.members:
            if (local := current.get(id(member.tensor))) is not None:
                whole = member.local.layout
                member.local = local._replace(layout=whole.then(local.layout))

    def _unwrap(self, layer: Any) -> tuple[Any, _LayerTraits]:
        """The layer inside any wrappers. Notes or refuses each parallelism on the way."""
        traits = _traits(type(layer))
        if traits.unsupported:
            reason = f"{traits.unsupported} is not supported; use another kind of sharding"
            raise refuse(self._name, reason)
        if traits.label:
            self.labels.add(traits.label)
        return self._unwrap(getattr(layer, traits.wrapped)) if traits.wrapped else (layer, traits)

    def _walk(self, layer: Any, prefix: str) -> None:
        layer, traits = self._unwrap(layer)
        if traits.describes_itself:
            for identity, description in described_layers.descriptions(layer).items():
                self._described.setdefault(identity, description)  # an outer layer knows more
        for attribute, tensor in private.parameters(layer).items():
            if tensor is not None:
                statistic = traits.normalises and attribute in _STATISTICS
                self._add(layer, prefix, attribute, tensor, is_parameter=not statistic)
        for attribute, tensor in private.persistent_buffers(layer).items():
            if tensor is not None:
                self._add(layer, prefix, attribute, tensor, is_parameter=False)
        children = private.children(layer)
        if traits.pipeline and not self._renamed:
            children = dict(hybrid.pipeline_children(layer))
        if children:
            names = child_names(layer, list(children), prefix)
            for name, child in zip(names, children.values(), strict=True):
                if child is not None:
                    self._walk(child, f"{prefix}{name}.")

    def _add(
        self, owner: Any, prefix: str, attribute: str, tensor: Any, is_parameter: bool
    ) -> None:
        path = self._renamed.get(prefix + attribute, prefix + attribute)
        if (description := self._described.get(id(tensor))) is not None:
            path = description.rename(path)
        name = f"{self._name}/{path}"
        if group_sharded.is_sliced(tensor):
            local = group_sharded.local_of(tensor, name)
            self.labels.add(group_sharded.STAGE_3)
        else:
            local = tensors.local_of(tensor, name)
        declared = declared_layouts(owner).get(attribute)
        if declared is not None:
            self.labels.add("declared")
        elif tensor.is_dist():
            mesh = tensor.process_mesh
            sizes = (f"{n}={size}" for n, size in zip(mesh.dim_names, mesh.shape, strict=True))
            self.labels.add(f"mesh({', '.join(sizes)})")
        elif description is not None and (described := description.layout(tensor, name)):
            declared = hybrid.with_parts(described, parts_cut_apart(path))
            self.labels.add("sharded_state_dict")
        elif getattr(tensor, "is_distributed", False) and hasattr(tensor, "split_axis"):
            group = getattr(owner, "model_parallel_group", None)
            group = group or fleet.get_hybrid_communicate_group().get_model_parallel_group()
            declared = hybrid.tensor_parallel_layout(
                local.layout.shape,
                tensor.split_axis,
                group.rank,
                group.nranks,
                parts_cut_apart(path),
            )
            self.labels.add(f"tensor parallel {group.nranks}")
        if declared is not None:
            local = local._replace(layout=compose(declared, local.layout, name))
        member = ModuleTensor(path, id(tensor), tensor, local, is_parameter=is_parameter)
        member.trainable = is_parameter and not tensor.stop_gradient
        member.declared, member.volatile = declared, private.renormalises(owner)
        member.owner = owner
        self.members.append(member)

    def export(self) -> Export:
        if "PretrainedModel" not in private.base_names(type(self._root)):
            return Export(format_tag="np")
        config = json.loads(self._root.config.to_json_string())
        config = {k: v for k, v in config.items() if "parallel" not in k}  # the reader's choice
        config["architectures"] = [type(self._root).__name__.removesuffix("Pipe")]
        text = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
        return Export(files={"config.json": text}, format_tag="np")

    def loaded(self) -> None:
        """Renew the copies that would undo the load: stage 3's, and the masters not loaded."""
        if group_sharded.STAGE_3 in self.labels:
            for member in self.members:
                if group_sharded.is_sliced(member.tensor):
                    group_sharded.drop_copies(member.tensor)
        trained = (m.tensor for m in self.members if m.trainable and m.master is None)
        if stale := {id(tensor) for tensor in trained if tensor.dtype in tensors.HALF}:
            refresh_masters(stale)
