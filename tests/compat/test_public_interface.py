"""A program written against a release keeps working.

The code must match `interface.txt`. Lines may be added at its end, never changed or removed.
"""

import dataclasses
import hashlib
import inspect
import json
import re
import shutil
from enum import Enum
from pathlib import Path

import typer
from typer.testing import CliRunner

import anyshard
from anyshard.cli.commands import app

REPOSITORY = Path(__file__).parents[2]
LINES = Path(__file__).with_name("interface.txt").read_text().splitlines()
PINNED = set(LINES)
# For each release, its number of lines and their hash: `head -n COUNT interface.txt | sha256sum`.
# A release adds an entry. No entry ever changes.
RELEASED = {
    169: "225a96c04b010d969a2d00f63ee569f992ef314126410e7b3f5522a5ed5bda6b",
    172: "da9dde2219368b4b412ad72da369c72a91321a4eb1878b410b5970dd9b2cd73c",
    182: "633bf78ae9f3fb15921c60faf21aa565b0e9000e9cb429c934492cef82e58a4d",
    215: "d2414915165538f4893fd73ee57c91f7510fa9fb292f402a4750e5039c47bfb1",
}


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
    """Read from the source, since no one environment can import them all."""
    for file in REPOSITORY.glob("src/anyshard/integrations/[a-z]*/__init__.py"):
        (names,) = re.findall(r"^__all__ = (.*)", file.read_text(), re.M)
        for name in json.loads(names):
            yield f"anyshard.integrations.{file.parent.name}.{name}"


def command_line():
    root, lines = typer.main.get_command(app), set()
    for name, command in {"": root, **root.commands}.items():
        for i, option in enumerate(command.params):
            words = option.opts if option.param_type_name == "option" else [f"#{i}", option.metavar]
            start = " ".join(filter(None, ["$ anyshard", name, *words]))
            lines.add(f"{start} = {option.default}")
            if isinstance(option.default, Enum):
                lines.update(f"{start} {choice}" for choice in type(option.default))
    return lines


def keeps_released_lines(lines):
    def digest(count):
        return hashlib.sha256("".join(f"{line}\n" for line in lines[:count]).encode()).hexdigest()

    return {count: digest(count) for count in RELEASED} == RELEASED


def test_no_released_line_was_changed_or_removed():
    assert keeps_released_lines(LINES), "put the line back, and add new lines at the end"


def test_only_an_addition_passes_that_check():
    assert keeps_released_lines([*LINES, "anyshard.new"])
    for i in range(max(RELEASED)):
        assert not keeps_released_lines([*LINES[:i], *LINES[i + 1 :], "anyshard.new"])
        assert not keeps_released_lines([*LINES[:i], LINES[i] + "0", *LINES[i + 1 :]])


def test_names_signatures_and_flags():
    assert library() | command_line() == {line for line in PINNED if ".integrations." not in line}


def test_integrations():
    assert set(integrations()) == {line for line in PINNED if ".integrations." in line}


def test_json_has_the_documented_keys(tmp_path):
    one, other = (REPOSITORY / "tests/compat/v1" / kind for kind in ("sharded", "masters"))
    anyshard.save(tmp_path / "run/checkpoint-1", {"x": 1})

    def keys(value):
        """Those of objects that are keyed by the checkpoint's own names do not count."""
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield key
            named = key in ("entries", "metrics")
            yield from keys(list(inner.values()) if named else inner)
        for item in value if isinstance(value, list) else ():
            yield from keys(item)

    damaged = shutil.copytree(one, tmp_path / "damaged")
    (damaged / "model.safetensors.index.json").unlink()
    for command, *arguments in [
        ("ls", tmp_path / "run"),
        ("inspect", one, "--stats"),
        ("verify", damaged),
        ("diff", one, other),
        ("convert", one, tmp_path / "copy"),
        ("average", one, one, tmp_path / "mean"),
        ("prune", tmp_path / "run"),
    ]:
        printed = CliRunner().invoke(app, [command, *map(str, arguments), "--json"]).stdout
        (row,) = re.findall(
            rf"^\| `{command}` \|(.*)", (REPOSITORY / "docs/cli.md").read_text(), re.M
        )
        assert set(keys(json.loads(printed))) == set(re.findall(r"`(\w+)`", row))


def test_the_reference_names_everything():
    reference = (REPOSITORY / "docs/api.md").read_text()
    assert [name for name in anyshard.__all__ if f"`{name}" not in reference] == []
