"""The fingerprint of a module: all that `TorchModule` reads of a plain one, without its walk.

Whatever that walk comes to depend on must be added here, or make `TorchModule.is_plain` False.
"""

from typing import Any

from torch import Tensor, nn

from anyshard.frameworks.torch import offload, parallel, pretrained, private
from anyshard.frameworks.torch.fingerprints import fingerprint_of
from anyshard.frameworks.torch.protocol import detection
from anyshard.state.declare import DECLARED, declarations
from anyshard.state.frontend.fingerprint import Fingerprint
from anyshard.state.frontend.framework import per_class

# Attributes of an instance that change how it is saved. Few modules have any.
_SWITCHES = (*sorted(detection.SAVING), "max_norm")
_SPECIAL = DECLARED.union(_SWITCHES)


def fingerprint(module: Any, name: str, is_exported: bool) -> Fingerprint | None:
    """None if it cannot be plain. Like a view, this makes sharded modules drop gathered weights."""
    walk = _Walk(name)
    if not walk.add(module) or offload.has_masters(walk.tensors):
        return None
    export = pretrained.export_facts(parallel.unwrap(module)) if is_exported else None
    return fingerprint_of(walk.tensors, (walk.facts, export))


@per_class
def _parallelisms(kind: type) -> list[type[parallel.Parallelism]]:
    """Those that a walk tells of a module of this class."""
    everyone = parallel.implementations()
    return [one for known in parallel.matches(kind) for one in everyone if known in one.classes]


class _Walk:
    """Collects a module's tensors, and facts about all else, in the order of `TorchModule`."""

    def __init__(self, name: str) -> None:
        self.facts: list[object] = []
        self.tensors: list[Tensor] = []
        self._name = name

    def add(self, module: Any) -> bool:
        """Returns False at the first module that cannot be plain."""
        facts, kind, inner = self.facts, type(module), None
        facts.append(kind)
        if parallelisms := _parallelisms(kind):
            for parallelism in parallelisms:
                if not parallelism.is_passive:
                    return False
                parallelism(self._name).enter(module)
            inner = parallel.matches(kind)[0].inner
            if inner is not None and not isinstance(module, nn.Module):
                return self.add(getattr(module, inner))
        own = module.__dict__
        try:
            parameters, buffers, children, before, after, forward = private.registers(own)
        except KeyError:  # its class provides them in some other way
            return False
        facts.append(private.module_version(module))
        if before or after or forward:  # one before a forward pass may lead to an engine
            facts.append([*before, *after, *forward])
        if not own.keys().isdisjoint(_SPECIAL):
            facts.append(([own.get(key) is None for key in _SWITCHES], declarations(module)))
        if inner is not None:
            return self.add(getattr(module, inner))
        if not isinstance(parameters, dict):  # TorchScript's
            return False
        if parameters:
            self._add_tensors("parameter", parameters)
        if buffers:
            transient = private.transient_buffers(module)
            self._add_tensors("buffer", {k: v for k, v in buffers.items() if k not in transient})
        if children:
            facts.append(("children", *children))
            for child in children.values():
                if child is None:
                    facts.append(None)
                elif not self.add(child):
                    return False
        return True

    def _add_tensors(self, role: str, table: dict[str, Tensor | None]) -> None:
        for key, tensor in table.items():
            if tensor is not None:
                self.tensors.append(tensor)
                # Its attributes are where sharding libraries mark the tensors that they manage.
                self.facts.append((role, key, id(tensor), tensor.requires_grad, *vars(tensor)))
