"""Holds the states of random generators until a trainer is ready to use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anyshard.run.introspect import Generators

States = dict[str, Any]


def states_of(generators: Generators) -> States:
    return {key: generator.get() for key, generator in generators.items()}


def assign(generators: Generators, states: States) -> None:
    for key in generators.keys() & states.keys():
        generators[key].set(states[key])


@contextmanager
def restoring(generators: Generators) -> Iterator[None]:
    """After the block, the generators are as they were before it."""
    before = states_of(generators)
    try:
        yield
    finally:
        assign(generators, before)
