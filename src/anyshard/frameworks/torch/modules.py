"""A torch module's tensors, under the names that they have without wrappers."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.frameworks.base import Export, Member, ModuleView, Stateful
from anyshard.frameworks.declarations import child_names, compose, declared_layouts
from anyshard.frameworks.memo import per_class
from anyshard.frameworks.torch import pretrained, private, tensors


class _Traits(NamedTuple):
    wrapped: str | None  # the attribute that holds the real module
    label: str | None
    fsdp: bool
    extra_state: bool
    own_saving: bool


@per_class
def traits(kind: type[Any]) -> _Traits:
    found = [(n, a) for (m, n), a in private.WRAPPERS.items() if private.derives(kind, m, n)]
    if found:
        name, attribute = found[0]
        return _Traits(attribute, _LABELS.get(name), False, False, False)
    if not issubclass(kind, nn.Module):
        return _Traits(None, None, False, False, False)
    fsdp = private.derives(kind, "torch.distributed.fsdp", "FSDPModule")
    extra_state = kind.get_extra_state is not nn.Module.get_extra_state
    return _Traits(
        None, "FSDP2" if fsdp else None, fsdp, extra_state, private.overrides_saving(kind)
    )


_LABELS = {"DistributedDataParallel": "DDP", "_PipelineStageBase": "pipeline"}


def unwrap(module: Any) -> nn.Module:
    while (attribute := traits(type(module)).wrapped) is not None:
        module = getattr(module, attribute)
    found: nn.Module = module
    return found


class TorchModule(ModuleView):
    def __init__(self, module: Any, name: str) -> None:
        self.members, self.objects, self.labels = [], {}, set()
        self._name = name
        self._root = unwrap(module)
        self._transient: list[nn.Module] = []
        self._meshes: dict[int, Any] = {}
        self._walk(module, "", customised=False)
        self.labels.update(map(_mesh_label, self._meshes.values()))

    def _walk(self, module: Any, prefix: str, customised: bool) -> None:
        wrapped, label, fsdp, extra_state, own_saving = traits(type(module))
        if label is not None:
            self.labels.add(label)
        if wrapped is not None:
            self._walk(getattr(module, wrapped), prefix, customised)
            return
        if fsdp:
            module.reshard()  # after a forward pass it holds gathered copies, not its shards
        for attribute, tensor in private.parameters(module).items():
            if tensor is not None:
                self._add(module, prefix, attribute, tensor, is_parameter=True)
        if buffers := private.buffers(module):
            transient = private.transient_buffers(module)
            self._transient += [module] if transient else []
            for attribute, tensor in buffers.items():
                if tensor is not None and attribute not in transient:
                    self._add(module, prefix, attribute, tensor, is_parameter=False)
        if extra_state:
            self.objects[f"{prefix}_extra_state"] = Stateful(
                module.get_extra_state, module.set_extra_state
            )
        custom = not customised and (own_saving or private.has_state_dict_hooks(module))
        if children := private.children(module):
            names = child_names(module, list(children), prefix)
            for name, child in zip(names, children.values(), strict=True):
                if child is not None:
                    self._walk(child, f"{prefix}{name}.", customised or custom)
        if custom and _custom_state(module):
            load = partial(_load_custom_state, module)
            self.objects[f"{prefix}_custom_state"] = Stateful(partial(_custom_state, module), load)

    def _add(
        self,
        owner: nn.Module,
        prefix: str,
        attribute: str,
        tensor: torch.Tensor,
        is_parameter: bool,
    ) -> None:
        path = prefix + attribute
        name = f"{self._name}/{path}"
        local = tensors.local_of(tensor, name)
        declared = declared_layouts(owner).get(attribute)
        if declared is not None:
            local = local._replace(layout=compose(declared, local.layout, name))
            self.labels.add("declared")
        if tensors.is_dtensor(type(tensor)):
            mesh = private.dtensor_spec(tensor).mesh
            self._meshes[id(mesh)] = mesh
        volatile = vars(owner).get("max_norm") is not None  # such embeddings renormalise in forward
        trainable = is_parameter and tensor.requires_grad
        self.members.append(
            Member(path, id(tensor), tensor, local, is_parameter, trainable, declared, volatile)
        )

    def export(self) -> Export:
        return pretrained.export(self._root, self.members)

    def loaded(self) -> None:
        for member in self.members:
            tensors.written(member.tensor)
        pretrained.fill_transient_buffers(self._root, self._transient)


def _mesh_label(mesh: Any) -> str:
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    sizes = (f"{name}={size}".lstrip("=") for name, size in zip(names, mesh.shape, strict=True))
    return f"mesh({', '.join(sizes)})"


def _custom_state(module: nn.Module) -> dict[str, Any]:
    """What a module's own saving code adds to its parameters and buffers."""
    known = dict(
        (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
    )
    identities = set(map(id, known.values()))
    return {
        key: value
        for key, value in module.state_dict(keep_vars=True).items()
        if id(value) not in identities and key not in known and not key.endswith("_extra_state")
    }


def _load_custom_state(module: nn.Module, custom: dict[str, Any]) -> None:
    state = module.state_dict()
    state.update(custom)
    module.load_state_dict(state)
