"""Adds the entries of `StateDicts`, whose tensors are new at each save, but seldom their memory."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from anyshard.format.names import escape
from anyshard.state.categories import items_of, memory_of
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.flatten.collector import Collector
from anyshard.state.fqns import BY_RANK, OwnEntry, StateDicts, top_name


class _Described(NamedTuple):
    """What is kept beside the write items of the tensors and the containers."""

    value_names: list[str]  # one for each of `StateDicts.values`
    twins: dict[str, str]
    model_keys: dict[str, str]  # which values need too, since a NumPy array is one


def add_state_dicts(
    collector: Collector, dicts: StateDicts, cache: DescriptionCache | None
) -> None:
    describe = partial(_describe, collector, dicts)
    if cache is None or dicts.fingerprint is None:
        described = describe()
    else:
        described = cache.add_part(
            collector, StateDicts, [dicts.fingerprint], collector.weights, describe
        )
    collector.model_keys = described.model_keys
    for name, value in zip(described.value_names, dicts.values, strict=True):
        collector.add_data(name, value)
    if dicts.by_rank:
        collector.add_value(BY_RANK, True)
    collector.request.twins = described.twins
    collector.request.by_fqn = True
    collector.request.replicas_may_differ = not dicts.by_rank


def _describe(collector: Collector, dicts: StateDicts) -> _Described:
    names = [
        name
        for key, value in dicts.nested.items()
        for name in _add(collector, top_name(escape(key)), value)
    ]
    twins = {} if dicts.fingerprint is None else _twins(collector)
    return _Described(names, twins, collector.model_keys)


def _add(collector: Collector, name: str, value: object) -> Iterator[str]:
    """Adds containers and tensors, and yields the names of the `OwnEntry`s."""
    if type(value) is OwnEntry:
        yield name
    elif type(value) in (dict, list):
        inline = collector.add_container(name, value)
        for key, segment, child in items_of(value):
            if key not in inline:
                yield from _add(collector, f"{name}/{segment}", child)
    else:
        collector.add_data(name, value)


def _twins(collector: Collector) -> dict[str, str]:
    """The tied weights. A reader of the model files may not know of a tie, so it gets both."""
    firsts: dict[object, str] = {}
    twins = {}
    for name, (spec, local) in collector.items.items():
        if spec.key is not None and local.layout.parts:
            if (first := firsts.setdefault(memory_of(local), name)) != name:
                twins[name] = first
    return twins
