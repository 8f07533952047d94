"""A program written against a release keeps working: lines may be added to `interface.txt`, never
changed or removed."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer

import anyshard

PINNED = set(Path(__file__).with_name("interface.txt").read_text().splitlines())


def describe(name, value):
    """A line for the object, and one for each of its parameters and own members."""
    bases = [b.__name__ for b in getattr(value, "__bases__", ()) if b.__name__[0] != "_"]
    yield f"{name} ({', '.join(bases)})" if bases and issubclass(value, Exception) else name
    ours = getattr(value.__init__ if inspect.isclass(value) else value, "__module__", "") or ""
    if callable(value) and (ours.startswith("anyshard") or dataclasses.is_dataclass(value)):
        for i, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"#{i}"
            yield f"{name} {place} {parameter.replace(annotation=parameter.empty)}"
    for member, inner in vars(value).items() if inspect.isclass(value) else ():
        if member[0] != "_" and (inspect.isfunction(inner) or isinstance(inner, property)):
            yield from describe(f"{name}.{member}", inner)


def library():
    return {
        line for n in anyshard.__all__ for line in describe(f"anyshard.{n}", getattr(anyshard, n))
    }


def integrations():
    modules = [
        f"anyshard.integrations.{name}" for name in ("accelerate", "lightning", "transformers")
    ]
    return {f"{name}.{item}" for name in modules for item in importlib.import_module(name).__all__}


def command_line():
    from anyshard.cli.commands import app

    return {
        f"$ anyshard {name} {' '.join(option.opts)} = {option.default}"
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
    }


def test_names_signatures_and_flags():
    assert library() | command_line() == {line for line in PINNED if ".integrations." not in line}


@pytest.mark.engines
def test_integrations():
    assert integrations() == {line for line in PINNED if ".integrations." in line}


def test_the_reference_names_everything():
    reference = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [name for name in anyshard.__all__ if f"`{name}" not in reference] == []
