"""Recognises data sources whose state is a position in one rank's share of the data.

Such a state can be alike on all ranks, and so be stored once. On another number of ranks it would
load without complaint, and the job would skip some samples and repeat others.
"""

import re
from collections.abc import Iterator
from typing import Any

from anyshard.errors import printable
from anyshard.format.dtypes import VALUE
from anyshard.state import instances
from anyshard.state.categories import is_container, items_of
from anyshard.state.nodes import Leaf
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.view import CheckpointView

_PACKAGES = ("datasets", "torchdata")  # whose streams and loaders are known to count so
# One of these keys is in each of their states.
_KEYS = ("examples_iterable", "_sampler_iter_yielded", "_steps_since_snapshot")
_POSITION = re.compile(rb'\["(%s)",' % "|".join(_KEYS).encode())  # in a saved value
_DEPTH = 4  # enough for a prefetcher around a loader over a mixture of streams
_MOST_ITEMS = 256  # a longer list holds samples, not streams


def counts_per_rank(source: object, state: object) -> bool:
    """Whether it is such a stream, iterates over one, or has one's position in its `state`."""
    if _is_known(source):
        return True
    streams = [value for value in _held(source, _DEPTH) if _is_known(value)]
    if streams and _iterates(source):
        return True
    # A trainer may hold a stream and save only its step. Asking a loader would start its workers.
    positions = (stream.state_dict() for stream in streams if _package(stream, "datasets"))
    return any(
        one.keys() == dict(position).keys() for position in positions for one in _dicts(state)
    )


def holds_position(saved: CheckpointView, name: str) -> bool:
    """Whether the state of such a stream is within what was saved under a name."""
    for entry in saved.names.below(name):
        rank = saved.nearest_copy(entry)
        if saved.form(entry, rank)[0] == VALUE and _POSITION.search(saved.encoded(entry, rank)):
            return True
    return False


def check_copy(plan: RestorePlan, leaf: Leaf, parsed: object) -> None:
    """On another number of ranks, for a plain value that may be a copy of such a stream's state."""
    if not (holds_position(plan.saved, leaf.name) or has_position(parsed)):
        return
    if has_position(leaf.value):  # this job's stream gave it, and is to get the saved one
        plan.problems.append(
            f"{printable(leaf.name)} counts the batches of one of {plan.saved.source.world_size} "
            "ranks, so here it would skip some samples and repeat others (resume on as many ranks; "
            "leave it out of the state to start it over; or use anyshard.Sampler on a data set "
            "with indices)"
        )
    else:
        plan.warn(
            "the number of ranks changed, so a stream would skip and repeat samples from the "
            "position in",
            leaf.name,
        )


def has_position(value: object) -> bool:
    """Whether the state of such a stream is within a live value."""
    return any(key in one for one in _dicts(value) for key in _KEYS)


def is_iterable_dataset(source: object) -> bool:
    """Whether it is one of the user's own, whose position may or may not count so."""
    return any(base.__name__ == "IterableDataset" for base in type(source).__mro__)


def _package(value: object, name: str) -> bool:
    return any(str(base.__module__).partition(".")[0] == name for base in type(value).__mro__)


def _is_known(value: object) -> bool:
    return hasattr(type(value), "state_dict") and any(_package(value, p) for p in _PACKAGES)


def _iterates(value: object) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__next__")


def _dicts(state: object) -> Iterator[dict[object, object]]:
    if isinstance(state, dict):
        yield state
    if is_container(state):
        for _, _, child in items_of(state):
            yield from _dicts(child)


def _held(owner: object, depth: int) -> Iterator[Any]:
    """The values in an object's attributes, and those in the iterables among them."""
    children = list(instances.own_dict(owner).values())
    if isinstance(owner, dict | list | tuple) and len(owner) <= _MOST_ITEMS:
        children += [child for _, _, child in instances.builtin_children(owner)]
    for child in children:
        yield child
        if depth > 1 and _iterates(child) and not isinstance(child, str | bytes):
            yield from _held(child, depth - 1)
