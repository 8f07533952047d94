"""A Paddle layer's tensors, under the names that they have without wrappers or pipelines."""

import gc
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle.distributed import fleet

from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.optimizers import refresh_masters
from anyshard.layout import Layout, Shape, Span
from anyshard.state.declare import child_names, compose, declared_layouts
from anyshard.state.frontend import Export, ModuleTensor, ModuleView
from anyshard.state.fused import parts_cut_apart
from anyshard.state.memo import per_class

_LABELS = {"DataParallel": "DataParallel", "PipelineLayer": "pipeline"}
_UNSUPPORTED = ("GroupShardedStage2", "GroupShardedStage3", "CUDAGraphedLayer")
# Parameters to Paddle, but a forward pass changes them, on each rank differently.
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")


class _LayerTraits(NamedTuple):
    wrapped: str | None
    label: str | None
    unsupported: str | None
    pipeline: bool
    normalises: bool


@per_class
def _traits(kind: type) -> _LayerTraits:
    names = private.lineage(kind)
    return _LayerTraits(
        next((private.LAYER_WRAPPERS[n] for n in names if n in private.LAYER_WRAPPERS), None),
        next((_LABELS[name] for name in names if name in _LABELS), None),
        next((name for name in names if name in _UNSUPPORTED), None),
        "PipelineLayer" in names,
        any("BatchNorm" in name or name == "SpectralNorm" for name in names),
    )


class PaddleLayer(ModuleView):
    def __init__(self, layer: Any, name: str) -> None:
        self.members, self.objects, self.labels = [], {}, set()
        self._name = name
        while (attribute := self._note(layer).wrapped) is not None:
            layer = getattr(layer, attribute)
        self._root, self._renamed = layer, private.single_card_names(layer)
        self._walk(layer, "")

    def _note(self, layer: Any) -> _LayerTraits:
        traits = _traits(type(layer))
        if traits.unsupported:
            raise tensors.refuse(
                self._name, f"{traits.unsupported} is not supported; use fleet sharding or a mesh"
            )
        if traits.label:
            self.labels.add(traits.label)
        return traits

    def _walk(self, layer: Any, prefix: str) -> None:
        traits = self._note(layer)
        if traits.wrapped is not None:
            self._walk(getattr(layer, traits.wrapped), prefix)
            return
        for attribute, tensor in private.parameters(layer).items():
            if tensor is not None:
                statistic = traits.normalises and attribute in _STATISTICS
                self._add(layer, prefix, attribute, tensor, is_parameter=not statistic)
        for attribute, tensor in private.persistent_buffers(layer).items():
            if tensor is not None:
                self._add(layer, prefix, attribute, tensor, is_parameter=False)
        children = private.children(layer)
        if traits.pipeline and not self._renamed:
            children = dict(_pipeline_children(layer))
        if children:
            names = child_names(layer, list(children), prefix)
            for name, child in zip(names, children.values(), strict=True):
                if child is not None:
                    self._walk(child, f"{prefix}{name}.")

    def _add(
        self, owner: Any, prefix: str, attribute: str, tensor: Any, is_parameter: bool
    ) -> None:
        path = self._renamed.get(prefix + attribute, prefix + attribute)
        name = f"{self._name}/{path}"
        local, declared = tensors.local_of(tensor, name), declared_layouts(owner).get(attribute)
        if declared is not None:
            self.labels.add("declared")
        elif tensor.is_dist():
            mesh = tensor.process_mesh
            sizes = (f"{n}={size}" for n, size in zip(mesh.dim_names, mesh.shape, strict=True))
            self.labels.add(f"mesh({', '.join(sizes)})")
        elif getattr(tensor, "is_distributed", False) and hasattr(tensor, "split_axis"):
            group = getattr(owner, "model_parallel_group", None)
            group = group or fleet.get_hybrid_communicate_group().get_model_parallel_group()
            parts = parts_cut_apart(path)
            declared = _split(local.layout.shape, tensor.split_axis, group, parts)
            self.labels.add(f"tensor parallel {group.nranks}")
        if declared is not None:
            local = local._replace(layout=compose(declared, local.layout, name))
        trainable = is_parameter and not tensor.stop_gradient
        volatile = private.renormalises(owner)
        fields = path, id(tensor), tensor, local, is_parameter, trainable, declared, volatile
        self.members.append(ModuleTensor(*fields, owner=owner))

    def export(self) -> Export:
        if "PretrainedModel" not in private.lineage(type(self._root)):
            return Export(format_tag="np")
        config = json.loads(self._root.config.to_json_string())
        config = {k: v for k, v in config.items() if "parallel" not in k}  # the reader's choice
        config["architectures"] = [type(self._root).__name__.removesuffix("Pipe")]
        text = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
        return Export(files={"config.json": text}, format_tag="np")

    def loaded(self) -> None:
        """An optimizer that was left out of the state would undo the load from its masters."""
        stale = {
            id(m.tensor)
            for m in self.members
            if m.trainable and m.master is None and m.tensor.dtype in tensors.HALF
        }
        if not stale:
            return
        # Nothing leads from a parameter to its optimizer.
        for found in gc.get_objects():
            if issubclass(type(found), paddle.optimizer.Optimizer):
                refresh_masters(found, stale)


def _split(local: Shape, axis: int, group: Any, parts: int) -> Layout:
    """Fleet's layers always cut evenly."""
    axis, size = axis % len(local), local[axis] // parts
    shape = (*local[:axis], local[axis] * group.nranks, *local[axis + 1 :])
    spans = [Span((i * group.nranks + group.rank) * size, size, i * size) for i in range(parts)]
    return Layout.grid(
        shape, local, [spans if d == axis else [Span(0, n, 0)] for d, n in enumerate(local)]
    )


def _pipeline_children(pipeline: Any) -> Iterator[tuple[str, Any]]:
    """Each layer under its place in the whole list. Virtual stages count from their own start."""
    shared = set(map(id, pipeline.shared_layers.values()))
    for name, child in private.children(pipeline).items():
        if type(child).__name__ != "PipelineLayerChunk":
            yield name, child
            continue
        for index, layer in private.children(child).items():
            if id(layer) not in shared:
                yield str(int(name) + int(index)), layer
