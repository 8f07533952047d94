"""A torch module's tensors, under the names that they have without wrappers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch import (
    conversions,
    members,
    offload,
    parallel,
    pretrained,
    private,
    tensors,
)
from anyshard.frameworks.torch.parallel.flat import FlatMember
from anyshard.frameworks.torch.protocol import TorchCode, bitsandbytes, detection
from anyshard.frameworks.torch.protocol.model import Model
from anyshard.layout import Layout
from anyshard.state.declare import child_names, compose, declared_layouts
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.modules import ModuleTensor, ModuleView
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.pretrained import Pretrained


class TorchModule(ModuleView):
    """Walks a module once, and lets each parallelism describe what it has wrapped or sharded."""

    def __init__(self, module: Any, name: str) -> None:
        self.members, self.objects, self.labels = [], {}, set()
        self._parallelisms = [parallelism(name) for parallelism in parallel.implementations()]
        # The others are not asked about each module and tensor, which would slow every save.
        self._sharding = [p for p in self._parallelisms if p.describes]
        self._name = name
        self._root = parallel.unwrap(module)
        self._transient: list[nn.Module] = []  # those with buffers that no checkpoint has
        self._coded: list[tuple[nn.Module, detection.Code]] = []
        self.metadata: dict[str, dict[str, int]] = {}
        self.added_in: dict[str, int] = {}
        self.is_plain = True
        self._walk(module, "")
        self.labels.update(*(parallelism.labels for parallelism in self._parallelisms))
        if self._coded:
            prepare = self._fill_transient_buffers
            self.code = TorchCode(
                Model(name, module, self.members, self.objects, self._coded, prepare)
            )
        has_engine = any(p.labels and not p.is_passive for p in self._parallelisms)
        if has_engine or self.objects or (self.code is not None and self.code.saves):
            self.is_plain = False

    def _walk(self, module: Any, prefix: str, with_attributes: bool = False) -> None:
        """`with_attributes`: a hook above adds ShardedTensor attributes to the state dict."""
        wrappers = []
        while matches := parallel.matches(type(module)):
            for known in matches:  # several, if `fully_shard` was applied to a wrapper
                next(p for p in self._parallelisms if known in p.classes).enter(module)
                if known.label is not None:
                    self.labels.add(known.label)
            if matches[0].inner is None:
                break
            if isinstance(module, nn.Module) and (code := detection.code_of(module)):
                wrappers.append((module, code))
            module = getattr(module, matches[0].inner)
        if (code := detection.code_of(module)) is not None:
            bitsandbytes.unpack(module)
            with_attributes = with_attributes or detection.saves_sharded_attributes(module)
        self._add_tensors(module, prefix)
        if with_attributes:
            for attribute, value in vars(module).items():
                if isinstance(value, Tensor) and tensors.is_opaque(type(value)):
                    self._add(module, prefix + attribute, value, None, False)
        if (version := private.module_version(module)) != 1:
            self.metadata[prefix.removesuffix(".")] = {"version": version}
            if private.derives(type(module), "torch.nn.modules.batchnorm", "_NormBase"):
                self.added_in[f"{prefix}num_batches_tracked"] = 2
        if detection.has_extra_state(type(module)):
            extra = Stateful(module.get_extra_state, module.set_extra_state)
            self.objects[f"{prefix}_extra_state"] = extra
        if children := private.children(module):
            names = child_names(module, list(children), prefix)
            for name, child in zip(names, children.values(), strict=True):
                if child is not None:
                    self._walk(child, f"{prefix}{name}.", with_attributes)
        if code is not None:
            self._coded.append((module, code))
        if wrappers:
            self._coded += reversed(wrappers)

    def _add_tensors(self, module: nn.Module, prefix: str) -> None:
        parameters = private.parameters(module)
        for parallelism in self._sharding:
            parameters = parallelism.parameters(module, prefix, parameters)
        buffers = private.buffers(module)
        if not parameters and not buffers:
            return
        declared = declared_layouts(module)
        for attribute, tensor in parameters.items():
            if tensor is not None:
                self._add(module, prefix + attribute, tensor, declared.get(attribute), True)
        if buffers:
            if transient := private.transient_buffers(module):
                self._transient.append(module)
            for attribute, tensor in buffers.items():
                if tensor is not None and attribute not in transient:
                    self._add(module, prefix + attribute, tensor, declared.get(attribute), False)

    def _add(
        self,
        owner: nn.Module,
        path: str,
        tensor: Tensor,
        declared: Layout | None,
        is_parameter: bool,
    ) -> None:
        for parallelism in self._sharding:
            if (member := parallelism.describe(owner, tensor, path)) is not None:
                self.is_plain = False
                break
        else:
            name = f"{self._name}/{path}"
            try:
                local = tensors.local_of(tensor, name)
            except CheckpointError as error:
                self.members.append(members.opaque_member(tensor, path, name, is_parameter, error))
                self.members[-1].owner = owner
                self.is_plain = False
                return
            member = ModuleTensor(path, id(tensor), tensor, local, is_parameter=is_parameter)
            member.trainable = is_parameter and tensor.requires_grad
            # An embedding with `max_norm` renormalises its weight in the forward pass.
            member.volatile = "max_norm" in owner.__dict__ and owner.max_norm is not None
            if is_parameter and (master := offload.master_of(tensor)) is not None:
                member.master = master._replace(layout=local.layout)
        member.owner = owner
        if declared is not None:
            self.labels.add("declared")
            _declare(member, declared, f"{self._name}/{path}")
        self.members.append(member)

    def export(self) -> Export:
        return pretrained.export(self._root, self.members)

    def export_saved(self, saved: Sequence[ModuleTensor]) -> Export:
        return pretrained.export(self._root, self.members, saved)

    def pretrained(self) -> Pretrained | None:
        return conversions.find(self._root)

    def loaded(self) -> None:
        for member in self.members:
            tensors.written(member.tensor)
        for parallelism in self._parallelisms:
            parallelism.loaded()
        self._fill_transient_buffers()

    def _fill_transient_buffers(self) -> None:
        """Once, and before any loading code, which may derive them itself."""
        pretrained.fill_transient_buffers(self._root, self._transient)
        self._transient = []


def _declare(member: ModuleTensor, declared: Layout, name: str) -> None:
    """Make all of a member's layouts refer to the larger tensor that `declare` spoke of."""
    member.declared = declared
    member.local = member.local._replace(layout=compose(declared, member.local.layout, name))
    if member.master is not None:
        member.master = member.master._replace(layout=compose(declared, member.master.layout, name))
    if isinstance(member, FlatMember):
        member.set_stepped_layout(compose(declared, member.flat.layout, name))
