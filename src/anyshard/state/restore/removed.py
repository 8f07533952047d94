"""Finds the keys that a plain value loses when the saved one replaces it, as a config may."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from anyshard.format.dtypes import VALUE
from anyshard.format.values import Ref
from anyshard.state import instances
from anyshard.state.categories import is_container, items_of
from anyshard.state.instances import StoredInstance
from anyshard.state.restore.decoding import parse, parsed_children
from anyshard.state.restore.plan import RestorePlan


def removed_keys(plan: RestorePlan, live: object, parsed: Any, name: str) -> Iterator[str]:
    """The names of the keys and attributes, at any depth of `live`, that the saved value lacks.

    Fields are not among them: those that the checkpoint lacks are missing, and keep their values.
    Nor are the items of a list, whose length is part of its value.
    """
    if not (is_container(live) or isinstance(live, Mapping) or type(live) is Namespace):
        return
    if type(parsed) is Ref:  # it has an entry of its own, since it was saved beside a tensor
        if name not in plan.saved:
            return
        rank = plan.saved.whose_copy(name)
        if plan.saved.form(name, rank)[0] != VALUE:
            return
        parsed = parse(plan.saved.encoded(name, rank), name)
    if type(parsed) is Namespace:
        parsed = vars(parsed)
    if type(parsed) is not StoredInstance and not isinstance(parsed, (dict, *instances.SEQUENCES)):
        return
    saved = parsed_children(parsed, lambda key: plan.build_key(name, key))
    fields, is_sequence = instances.field_names(type(live)), isinstance(live, instances.SEQUENCES)
    for key, segment, child in items_of(vars(live) if type(live) is Namespace else live):
        if segment in saved:
            yield from removed_keys(plan, child, saved[segment], f"{name}/{segment}")
        elif key not in fields and not (is_sequence and type(key) is int):
            yield f"{name}/{segment}"
