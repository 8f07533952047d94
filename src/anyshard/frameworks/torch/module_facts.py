"""The fingerprint of a module: all that `TorchModule` reads of a plain one, without its walk.

Whatever that walk comes to depend on must be added here, or make `TorchModule.is_plain` False.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import nn

from anyshard.frameworks.torch import offload, parallel, pretrained, private
from anyshard.frameworks.torch.fingerprints import fingerprint_of
from anyshard.frameworks.torch.protocol import detection
from anyshard.state.declare import declarations
from anyshard.state.frontend.fingerprint import Fingerprint


def fingerprint(module: Any, name: str, is_exported: bool) -> Fingerprint | None:
    """None if it cannot be plain. Like a view, this makes sharded modules drop gathered weights."""
    if (found := _submodules(module, name)) is None:
        return None
    modules, graph = found
    tables = private.tensor_tables(modules)
    if not all(issubclass(kind, dict) for kind in set(map(type, tables))):  # TorchScript's
        return None
    transient = private.all_transient_buffers(modules)
    values = list(chain.from_iterable(table.values() for table in tables))
    if any(transient):
        skipped = chain(repeat((), len(modules)), transient)  # the parameters' tables come first
        values = [
            None if key in keys else value
            for table, keys in zip(tables, skipped, strict=True)
            if table
            for key, value in table.items()
        ]
    tensors = [value for value in values if value is not None]
    if offload.has_masters(tensors):
        return None
    attributes = list(map(vars, modules))
    facts = (
        graph,
        _keys(tables),
        list(map(id, values)),
        list(map(attrgetter("requires_grad"), tensors)),
        _keys(list(map(vars, tensors))),  # where sharding libraries mark the tensors they manage
        private.module_versions(modules),
        private.hook_numbers(modules),
        [_are_set(attributes, key) for key in (*detection.SAVING, "max_norm")],
        declarations(attributes),
        pretrained.export_facts(parallel.unwrap(module)) if is_exported else None,
    )
    return fingerprint_of(tensors, facts)


def _submodules(root: Any, name: str) -> tuple[list[nn.Module], object] | None:
    """Each module once, and facts about their classes and which holds which."""
    found, seen = [root], {id(root)}
    inner, tables = [], []
    for module in found:
        children = []
        for known in parallel.matches(type(module)):
            if not (parallelism := parallel.parallelism_of(known)).is_passive:
                return None
            parallelism(name).enter(module)
            if known.inner is not None:
                children.append(getattr(module, known.inner))
                inner.append(id(children[-1]))
        if isinstance(module, nn.Module):  # a wrapper need not be one
            tables.append(table := private.children(module))
            children += table.values()
        for child in children:
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    held = list(map(id, chain.from_iterable(table.values() for table in tables)))
    graph = list(map(type, found)), list(map(id, found)), inner, _keys(tables), held
    return [module for module in found if isinstance(module, nn.Module)], graph


def _keys(tables: Sequence[Any]) -> tuple[list[int], list[object]]:
    return list(map(len, tables)), list(chain.from_iterable(tables))


def _are_set(attributes: Iterable[dict[str, Any]], key: str) -> list[bool]:
    return [own.get(key) is not None for own in attributes]
