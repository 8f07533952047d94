"""A torch module's tensors, under the names that they have without wrappers."""

from collections import defaultdict
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.engine.shards import LocalShard
from anyshard.frameworks.torch import offload, pretrained, private, tensors
from anyshard.frameworks.torch.parallel import deepspeed, fsdp1
from anyshard.frameworks.torch.parallel.flat import PackedMember, Window
from anyshard.layout import Layout
from anyshard.state.declare import child_names, compose, declared_layouts
from anyshard.state.frontend import Export, ModuleTensor, ModuleView, Stateful
from anyshard.state.memo import per_class


class _Traits(NamedTuple):
    wrapped: str | None  # the attribute that holds the real module
    label: str | None
    fsdp: bool
    extra_state: bool
    own_saving: bool


@per_class
def traits(kind: type[Any]) -> _Traits:
    found = [(n, a) for (m, n), a in _WRAPPERS.items() if private.derives(kind, m, n)]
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


_UNWRAPPED = "FSDP1 has flattened it; put that wrapper in the state"
_WRAPPERS = {**private.WRAPPERS, deepspeed.ENGINE: "module"}
_LABELS = {
    "DistributedDataParallel": "DDP",
    "_PipelineStageBase": "pipeline",
    "FullyShardedDataParallel": "FSDP1",
    "DeepSpeedEngine": "DeepSpeed",
}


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
        self._hooks: list[tuple[Any, nn.Module]] = []
        self._meshes: dict[int, Any] = {}
        self._units: list[Any] = []  # FSDP1's
        self._fragments: dict[int, dict[str, fsdp1.Fragment]] = defaultdict(dict)  # by owner
        self._engines = deepspeed.Engines()
        self._walk(module, "", customised=False)
        self.labels.update(map(_mesh_label, self._meshes.values()))

    def _walk(self, module: Any, prefix: str, customised: bool) -> None:
        wrapped, label, fsdp, extra_state, own_saving = traits(type(module))
        if label == "DeepSpeed":
            label = self._engines.enter(module)
        elif label == "FSDP1":
            self._units.append(module)
            for fragment in fsdp1.fragments(module, self._name):
                self._fragments[id(fragment.owner)][fragment.attribute] = fragment
        if label is not None:
            self.labels.add(label)
        if wrapped is not None:
            self._walk(getattr(module, wrapped), prefix, customised)
            return
        if private.resizes_on_load(type(module)):
            whole = Stateful(module.state_dict, module.load_state_dict)
            self.objects[f"{prefix}_custom_state"] = whole
            return
        if hooks := private.load_hooks(module):
            self._hooks += [(hook, module) for hook in hooks]
        if fsdp:
            module.reshard()  # after a forward pass it holds gathered copies, not its shards
        first, fragments = len(self.members), self._fragments.get(id(module), {})
        if not self._units and private.is_flat_view(vars(module).get("weight")):
            raise tensors.refuse(f"{self._name}/{prefix}weight", _UNWRAPPED)
        for attribute, fragment in fragments.items():
            self._add_fragment(prefix + attribute, fragment)
        for attribute, tensor in private.parameters(module).items():
            if tensor is not None and attribute not in fragments:
                if not (self._units and attribute == private.FLAT_PARAMETER):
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
        if custom:
            paths = {member.path.removeprefix(prefix) for member in self.members[first:]}
            if (state := partial(_custom_state, module, paths))():
                load = partial(_load_custom_state, module)
                self.objects[f"{prefix}_custom_state"] = Stateful(state, load)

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
        declared, marks = self._declared(owner, attribute), vars(tensor)
        if private.FLATTENED in marks:
            raise tensors.refuse(name, _UNWRAPPED)
        if id(tensor) in self._engines.slices or deepspeed.is_managed(marks):
            self._add_deepspeed(owner, path, tensor, declared)
            return
        local = tensors.local_of(tensor, name)
        if declared is not None:
            local = local._replace(layout=compose(declared, local.layout, name))
        if tensors.is_dtensor(type(tensor)):
            mesh = private.dtensor_spec(tensor).mesh
            self._meshes[id(mesh)] = mesh
        volatile = vars(owner).get("max_norm") is not None  # such embeddings renormalise in forward
        trainable = is_parameter and tensor.requires_grad
        member = ModuleTensor(
            path, id(tensor), tensor, local, is_parameter, trainable, declared, volatile
        )
        member.master = _master(tensor, local.layout) if is_parameter else None
        self._append(member, owner)

    def _declared(self, owner: nn.Module, attribute: str) -> Layout | None:
        declared = declared_layouts(owner).get(attribute)
        if declared is not None:
            self.labels.add("declared")
        return declared

    def _append(self, member: ModuleTensor, owner: nn.Module, window: Window | None = None) -> None:
        member.owner = owner
        if window is not None:
            values = (getattr(member, field.name) for field in fields(member))
            member = PackedMember(*values, window=window)
            window.buffer.members.append(member)
        self.members.append(member)

    def _add_fragment(self, path: str, fragment: fsdp1.Fragment) -> None:
        owner, attribute, identity, parameter, buffer, described, _ = fragment
        name, declared = f"{self._name}/{path}", self._declared(owner, attribute)
        window = Window(buffer, described.start, compose(declared, fragment.layout(name), name))
        local = window.cut(buffer.local(name))
        trainable = parameter.requires_grad
        member = ModuleTensor(
            path, identity, parameter, local, True, trainable, declared, volatile=True
        )
        if described.original is not None:
            member.master = _master(parameter, local.layout)
        elif (master := offload.master_of(parameter)) is not None:
            member.master = window.cut(master)
        self._append(member, owner, window)

    def _add_deepspeed(
        self, owner: nn.Module, path: str, tensor: torch.Tensor, declared: Layout | None
    ) -> None:
        name = f"{self._name}/{path}"
        data, layout = self._engines.held(tensor, name)
        local = tensors.local_of(data, name)
        local = local._replace(layout=compose(declared, layout or local.layout, name))
        trainable, window = tensor.requires_grad, None
        member = ModuleTensor(
            path, id(tensor), tensor, local, True, trainable, declared, volatile=True
        )
        if (stepped := self._engines.slices.get(id(tensor))) is not None:
            window = Window(
                stepped.buffer, stepped.start, compose(declared, stepped.layout(), name)
            )
            member.master = window.cut(stepped.buffer.local(name)) if stepped.is_master else None
        self._append(member, owner, window)

    def export(self) -> Export:
        return pretrained.export(self._root, self.members)

    def loaded(self) -> None:
        for member in self.members:
            tensors.written(member.tensor)
        for unit in self._units:
            private.drop_gathered(unit)
        self._engines.loaded()
        pretrained.fill_transient_buffers(self._root, self._transient)
        for hook, module in reversed(self._hooks):  # children first, as in `load_state_dict`
            private.run_load_hook(hook, module)


def _master(parameter: torch.Tensor, layout: Layout) -> LocalShard | None:
    master = offload.master_of(parameter)
    return None if master is None else master._replace(layout=layout)


def _mesh_label(mesh: Any) -> str:
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    sizes = (f"{name}={size}".lstrip("=") for name, size in zip(names, mesh.shape, strict=True))
    return f"mesh({', '.join(sizes)})"


def _custom_state(module: nn.Module, paths: set[str]) -> dict[str, Any]:
    """What a module's own saving code adds to its parameters and buffers."""
    known = dict(
        (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
    )
    identities = set(map(id, known.values()))
    try:
        state = module.state_dict(keep_vars=True)
    except TypeError:  # an override that takes no arguments
        state = module.state_dict()
    return {
        key: value
        for key, value in state.items()
        if id(value) not in identities and not key.endswith("_extra_state")
        if key not in known and key not in paths
    }


def _load_custom_state(module: nn.Module, custom: dict[str, Any]) -> None:
    state = module.state_dict()
    state.update(custom)
    module.load_state_dict(state)
