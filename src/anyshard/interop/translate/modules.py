"""Recasts one saved module's tensors, with their masters and optimizer state."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from anyshard.engine.read.source import Entry, Source
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.dtypes import VALUE
from anyshard.format.names import GROUP, MASTER, is_under, join, unescape
from anyshard.interop.translate.recast import Recast, Recipe, read_small
from anyshard.layout import Shape

Transpose = str | Sequence[str] | None
# Given a matrix's saved and new names and its saved shape: whether to transpose it, if known.
Judge = Callable[[str, str, Shape], bool | None]


class SavedModule(NamedTuple):
    prefix: str
    framework: str  # empty if unknown
    shapes: dict[str, Shape]  # by path
    aliases: set[str]


def saved_modules(source: Source) -> dict[str, SavedModule]:
    modules: dict[str, SavedModule] = {}
    for name, entry in source.entries.items():
        if entry.role != "state" and "/" in name and not is_under(name, MASTER):
            prefix, _, segment = name.rpartition("/")
            stored = source.entries[entry.alias] if entry.alias else entry
            if prefix not in modules:
                modules[prefix] = SavedModule(
                    prefix, (entry.origin or stored.origin).partition(":")[0], {}, set()
                )
            modules[prefix].shapes[unescape(segment)] = stored.shape
            if entry.alias:
                modules[prefix].aliases.add(unescape(segment))
    return modules


def patterns_judge(transpose: Transpose) -> Judge | None:
    if transpose is None:
        return None
    try:
        patterns = [
            re.compile(p) for p in ([transpose] if isinstance(transpose, str) else transpose)
        ]
    except (re.error, TypeError) as error:
        raise ValueError(f"`transpose` takes regular expressions: {error}") from None
    return lambda old, new, shape: any(pattern.search(old) for pattern in patterns)


def complete(
    module: SavedModule, known: dict[str, Recipe], body: tuple[str, str], judge: Judge, cure: str
) -> dict[str, Recipe]:
    """Add recipes for the tensors that no table knew. `body` is a prefix and what it becomes."""
    taken = {path for recipe in known.values() for path in recipe.sources}
    recipes, unsure = dict(known), []
    for path, shape in module.shapes.items():
        if path not in taken:
            new = body[1] + path.removeprefix(body[0]) if path.startswith(body[0]) else path
            names = join(module.prefix, path), join(module.prefix, new)
            transposed = len(shape) > 1 and judge(*names, shape)
            if transposed is None:
                unsure.append(names[0])
            recipes[new] = Recipe.whole(path, shape, bool(transposed))
    if unsure:
        raise StateMismatchError(
            f"nothing says which way round {some(unsure)} must be: Paddle keeps a Linear's weight "
            f"as [in, out] and PyTorch as [out, in], and this architecture is not known. {cure}"
        )
    return recipes


def recast(source: Source, prefix: str, by_path: Mapping[str, Recipe], origin: str) -> Recast:
    """Collective."""
    result, old = Recast(source), source.entries
    recipes = {
        join(prefix, path): recipe.of({p: join(prefix, p) for p in recipe.sources})
        for path, recipe in by_path.items()
    }
    becomes: dict[str, list[str]] = defaultdict(list)
    for name, recipe in recipes.items():
        for saved in recipe.sources:
            becomes[saved].append(name)
    records = read_small(source, [name for name in old if f"/{GROUP}/" in name])
    optimizers = {name.partition(f"/{GROUP}/")[0] for name in records}
    followers: dict[str, list[tuple[str, str]]] = defaultdict(list)  # a name's before and after
    for name in old:
        if name in becomes or (is_under(name, MASTER) and name[len(MASTER) + 1 :] in becomes):
            del result.entries[name]
            if name not in becomes:
                followers[name[len(MASTER) + 1 :]].append((f"{MASTER}/", ""))
        for owner in (f"{o}/" for o in optimizers if is_under(name, f"{o}/{prefix}")):
            saved, slash, field = name.removeprefix(owner).rpartition("/")
            if saved in becomes:
                del result.entries[name]
                followers[saved].append((owner, slash + field))
    made: dict[Recipe, str] = {}
    for name in sorted(recipes, key=lambda n: old[recipes[n].sources[0]].alias is not None):
        recipe = recipes[name]
        stored = recipe.of({n: old[n].alias or n for n in recipe.sources})
        if (first := made.setdefault(stored, name)) == name:
            _add(result, name, stored, origin=origin)
        else:
            result.entries[name] = result.entries[first]._replace(alias=first)
        for before, after in followers[recipe.sources[0]]:
            theirs = {n: before + n + after for n in recipe.sources}
            entry = old[theirs[recipe.sources[0]]]
            if _like(entry, old, recipe.sources[0]):
                _add(result, before + name + after, recipe.of(theirs))
            else:  # such as a step, which all parts share
                result.add_alike(before + name + after, theirs[recipe.sources[0]])
    for name, record in records.items():
        if any(saved in becomes for saved in record["params"]):
            result.add_value(name, _regrouped(record, becomes))
    return result


def _regrouped(record: dict[str, Any], becomes: Mapping[str, list[str]]) -> dict[str, Any]:
    """The saved order goes, since positions mean nothing to the other framework's model."""
    renamed = {new for saved in record["params"] for new in becomes.get(saved, [saved])}
    return {k: v for k, v in record.items() if k != "order"} | {"params": sorted(renamed)}


def _like(entry: Entry, entries: Mapping[str, Entry], parameter: str) -> bool:
    stored = entries[entries[parameter].alias or parameter]
    return entry.dtype != VALUE and entry.shape == stored.shape


def _add(result: Recast, name: str, recipe: Recipe, **changes: str) -> None:
    entries = [result.inner.entries.get(part) for part in recipe.sources]
    if len({entry and (entry.dtype, entry.ranks is None) for entry in entries}) > 1:
        raise StateMismatchError(
            f"{some(recipe.sources)} cannot be fused into {printable(name)}: one is missing or of "
            "another dtype. Build the model without fusion"
        )
    result.add(name, recipe, **changes)
