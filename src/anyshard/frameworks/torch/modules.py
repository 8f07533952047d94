"""A torch module's tensors, under the names that they have without wrappers."""

from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from anyshard.frameworks.torch import conversions, offload, parallel, pretrained, private, tensors
from anyshard.frameworks.torch.parallel.flat import FlatMember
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
        self._load_hooks: list[tuple[Any, nn.Module]] = []
        self._walk(module, "", within_custom=False)
        self.labels.update(*(parallelism.labels for parallelism in self._parallelisms))

    def _walk(self, module: Any, prefix: str, within_custom: bool) -> None:
        """`within_custom` says that a parent's own saving code already covers this module."""
        while matches := parallel.matches(type(module)):
            for known in matches:  # several, if `fully_shard` was applied to a wrapper
                next(p for p in self._parallelisms if known in p.classes).enter(module)
                if known.label is not None:
                    self.labels.add(known.label)
            if matches[0].inner is None:
                break
            module = getattr(module, matches[0].inner)
        kind = type(module)
        if private.resizes_on_load(kind):
            whole = Stateful(module.state_dict, module.load_state_dict)
            self.objects[f"{prefix}_custom_state"] = whole
            return
        for hook in private.load_hooks(module):
            self._load_hooks.append((hook, module))
        first = len(self.members)
        self._add_tensors(module, prefix)
        if kind.get_extra_state is not nn.Module.get_extra_state:
            extra = Stateful(module.get_extra_state, module.set_extra_state)
            self.objects[f"{prefix}_extra_state"] = extra
        custom = not within_custom and private.customises_saving(module)
        if children := private.children(module):
            names = child_names(module, list(children), prefix)
            for name, child in zip(names, children.values(), strict=True):
                if child is not None:
                    self._walk(child, f"{prefix}{name}.", within_custom or custom)
        if custom:
            paths = {member.path.removeprefix(prefix) for member in self.members[first:]}
            if _custom_state(module, paths):
                self.objects[f"{prefix}_custom_state"] = Stateful(
                    partial(_custom_state, module, paths), partial(_load_custom_state, module)
                )

    def _add_tensors(self, module: nn.Module, prefix: str) -> None:
        parameters = private.parameters(module)
        for parallelism in self._sharding:
            parameters = parallelism.parameters(module, prefix, parameters)
        for attribute, tensor in parameters.items():
            if tensor is not None:
                self._add(module, prefix, attribute, tensor, is_parameter=True)
        if buffers := private.buffers(module):
            if transient := private.transient_buffers(module):
                self._transient.append(module)
            for attribute, tensor in buffers.items():
                if tensor is not None and attribute not in transient:
                    self._add(module, prefix, attribute, tensor, is_parameter=False)

    def _add(
        self, owner: nn.Module, prefix: str, attribute: str, tensor: Tensor, is_parameter: bool
    ) -> None:
        path = prefix + attribute
        for parallelism in self._sharding:
            if (member := parallelism.describe(owner, tensor, path)) is not None:
                break
        else:
            local = tensors.local_of(tensor, f"{self._name}/{path}")
            member = ModuleTensor(path, id(tensor), tensor, local, is_parameter=is_parameter)
            member.trainable = is_parameter and tensor.requires_grad
            # An embedding with `max_norm` renormalises its weight in the forward pass.
            member.volatile = vars(owner).get("max_norm") is not None
            if is_parameter and (master := offload.master_of(tensor)) is not None:
                member.master = master._replace(layout=local.layout)
        member.owner = owner
        if (declared := declared_layouts(owner).get(attribute)) is not None:
            self.labels.add("declared")
            _declare(member, declared, f"{self._name}/{path}")
        self.members.append(member)

    def export(self) -> Export:
        return pretrained.export(self._root, self.members)

    def pretrained(self) -> Pretrained | None:
        return conversions.find(self._root)

    def loaded(self) -> None:
        for member in self.members:
            tensors.written(member.tensor)
        for parallelism in self._parallelisms:
            parallelism.loaded()
        pretrained.fill_transient_buffers(self._root, self._transient)
        for hook, module in reversed(self._load_hooks):  # children first, as in `load_state_dict`
            private.run_load_hook(hook, module)


def _declare(member: ModuleTensor, declared: Layout, name: str) -> None:
    """Make all of a member's layouts refer to the larger tensor that `declare` spoke of."""
    member.declared = declared
    member.local = member.local._replace(layout=compose(declared, member.local.layout, name))
    if member.master is not None:
        member.master = member.master._replace(layout=compose(declared, member.master.layout, name))
    if isinstance(member, FlatMember):
        member.flat = member.flat._replace(layout=compose(declared, member.flat.layout, name))


def _custom_state(module: nn.Module, paths: set[str]) -> dict[str, Any]:
    """What a module's own saving code adds to its parameters and buffers."""
    parameters = module.named_parameters(remove_duplicate=False)
    known = dict(chain(parameters, module.named_buffers(remove_duplicate=False)))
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
