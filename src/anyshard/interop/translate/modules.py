"""Recasts one saved module's tensors, with their masters and optimizer state."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.source import Source
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.dtypes import VALUE
from anyshard.format.names import GROUP, MASTER, is_under, join, master_name, unescape
from anyshard.interop.tensors import LazyShard, LazyTensor
from anyshard.interop.translate.recast import Recast, read_groups
from anyshard.layout import Shape
from anyshard.ranks.team import Team

Transpose = str | Sequence[str] | None
# Given a matrix's saved and new names and its saved shape: whether to transpose it, if known.
TransposeRule = Callable[[str, str, Shape], bool | None]


class SavedModule(NamedTuple):
    """The parameters and buffers that a source has under one name."""

    prefix: str
    framework: str  # empty if unknown
    tensors: dict[str, LazyTensor]  # by path
    ties: set[str]  # the paths that are stored under another name


class Translation(NamedTuple):
    """What a table of an architecture makes of a module. The default knows nothing.

    Attributes:
        tensors: By their new paths, the tensors that the table knows.
        old_body, new_body: Any other path that starts with the one gets the other instead.
    """

    tensors: Mapping[str, LazyTensor] = {}
    old_body: str = ""
    new_body: str = ""


def saved_modules(source: Source) -> dict[str, SavedModule]:
    modules: dict[str, SavedModule] = {}
    index = EntryIndex(source.entries)
    for name, entry in source.entries.items():
        if entry.role != "state" and "/" in name and not is_under(name, MASTER):
            prefix, _, segment = name.rpartition("/")
            stored, path = index.stored_entry(name), unescape(segment)
            framework = (entry.origin or stored.origin).partition(":")[0]
            module = modules.setdefault(prefix, SavedModule(prefix, framework, {}, set()))
            module.tensors[path] = LazyTensor.whole(entry.dtype, stored.shape, name)
            if index.tied_to(name):
                module.ties.add(path)
    return modules


def transpose_rule(transpose: Transpose) -> TransposeRule:
    """The rule that the user's patterns give. Without any, it knows nothing."""
    if transpose is None:
        return lambda old, new, shape: None
    try:
        texts = [transpose] if isinstance(transpose, str) else transpose
        patterns = [re.compile(text) for text in texts]
    except (re.error, TypeError) as error:
        raise ValueError(f"`transpose` takes regular expressions: {error}") from None
    return lambda old, new, shape: any(pattern.search(old) for pattern in patterns)


def complete(
    module: SavedModule, known: Translation, rule: TransposeRule, cure: str
) -> dict[str, LazyTensor]:
    """All of a module's tensors by their new entry names. `rule` decides what no table knew."""
    tensors = {join(module.prefix, path): tensor for path, tensor in known.tensors.items()}
    taken, unsure = {name for tensor in tensors.values() for name in tensor.entry_names}, []
    for path, tensor in module.tensors.items():
        if (old := join(module.prefix, path)) in taken:
            continue
        if path.startswith(known.old_body):
            path = known.new_body + path.removeprefix(known.old_body)
        new = join(module.prefix, path)
        transposed = rule(old, new, tensor.shape) if len(tensor.shape) > 1 else False
        if transposed is None:
            unsure.append(old)
        tensors[new] = tensor.transposed() if transposed else tensor
    if unsure:
        raise StateMismatchError(
            f"nothing says which way round {some(unsure)} must be: Paddle keeps a Linear's weight "
            f"as [in, out] and PyTorch as [out, in], and this architecture is not known. {cure}"
        )
    return tensors


def recast(team: Team, source: Source, tensors: Mapping[str, LazyTensor], origin: str) -> Recast:
    """Collective: the source with these weights in place of those that they are made of.

    The weights' masters and moments are cut and joined alike, and the groups get the new names.
    """
    result, index = Recast(source), EntryIndex(source.entries)
    becomes: dict[str, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        for saved in tensor.entry_names:
            becomes[saved].append(name)
    records = read_groups(team, source, list(index.records(GROUP)))
    # For each weight, what stands before and after its name in those of its master and its state.
    followers: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in source.entries:
        if (weight := index.weight_of(name)) in becomes:
            followers[weight].append((master_name(""), ""))
        elif (state := index.state_field(name)) and state.parameter in becomes:
            followers[state.parameter].append((f"{state.optimizer}/", f"/{state.field}"))
        elif name not in becomes:
            continue
        del result.entries[name]
    made: dict[tuple[LazyShard, ...], str] = {}  # tensors that are made alike stay tied
    for name in sorted(tensors, key=lambda n: index.tied_to(tensors[n].entry_names[0]) is not None):
        tensor, parts = tensors[name], tensors[name].entry_names
        stored = tensor.made_of({part: index.stored_name(part) for part in parts})
        if (first := made.setdefault(stored.shards, name)) == name:
            _add(result, name, stored, origin)
        else:
            result.entries[name] = result.entries[first]._replace(alias=first)
        for before, after in followers[parts[0]]:
            theirs = {part: before + part + after for part in parts}
            entry = source.entries[theirs[parts[0]]]
            if entry.dtype != VALUE and entry.shape == index.stored_entry(parts[0]).shape:
                _add(result, before + name + after, tensor.made_of(theirs), entry.origin)
            else:  # such as a step, which all parts share
                result.add(before + name + after, entry, theirs[parts[0]])
    for name, record in records.items():
        if any(saved in becomes for saved in record.params):
            params = sorted({new for saved in record.params for new in becomes.get(saved, [saved])})
            # Positions mean nothing to the other framework's model.
            result.add_value(name, replace(record, params=params, order=None).to_value())
    return result


def _add(result: Recast, name: str, tensor: LazyTensor, origin: str) -> None:
    entries = [result.inner.entries.get(part) for part in tensor.entry_names]
    if len({entry and (entry.dtype, entry.ranks is None) for entry in entries}) > 1:
        raise StateMismatchError(
            f"{some(tensor.entry_names)} cannot be fused into {printable(name)}: one is missing or "
            "of another dtype. Build the model without fusion"
        )
    first = result.inner.entries[tensor.entry_names[0]]
    result.add(name, first._replace(shape=tensor.shape, origin=origin), tensor)
