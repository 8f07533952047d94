"""`inspect`."""

import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from math import prod
from typing import Any

from anyshard.cli.terminal import Terminal, plural
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.scan import Scanner, record_kind
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import VALUE
from anyshard.format.names import top
from anyshard.run.logs import size_text
from anyshard.run.sources import open_source
from anyshard.tools.inspect import ROLES, Item, Stats, gather_stats, items_of, natural

_NUMBER = re.compile(r"(?<![^./@])\d+(?![^./])")  # a whole segment, such as a layer's number
_LINES = 40  # under each key
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 40


def inspect(out: Terminal, path: str, with_stats: bool, every: bool) -> int:
    source = open_source(path)
    manifest = source.manifest if isinstance(source, NativeSource) else None
    items, stats = items_of(source), {}
    if with_stats:
        with out.progress("reading") as progress:
            stats = gather_stats(Scanner(source, progress))
    bad = {name: found for name, found in stats.items() if found.nan or found.inf}
    roles = {role: sum(item.nbytes for item in items if item.role == role) for role in ROLES}
    parameters = sum(prod(i.shape) for i in items if i.role == "parameters" and not i.tied_to)
    absent = list(source.absent) if isinstance(source, NativeSource) else []
    out.result(
        path=source.path,
        format=source.format,
        step=source.step,
        world_size=source.world_size,
        layout=source.layout,
        weights=source.weights,
        lossy=list(source.lossy),
        created=manifest and manifest.created,
        metrics=manifest.metrics if manifest else {},
        bytes=manifest and manifest.nbytes,
        assets=sorted(manifest.untokened) if manifest else [],
        missing=absent,
        parameters=parameters,
        roles=roles,
        entries={item.name: _fields(item, stats.get(item.tied_to or item.name)) for item in items},
        **({"not_finite": list(bad)} if with_stats else {}),
    )
    if out.as_json:
        return 0

    ranks = plural(source.world_size, "rank")
    facts = [
        ["format", source.format],
        ["step", str(source.step) if manifest or source.step else ""],
        ["layout", f"{source.layout} on {ranks}" if source.layout else ranks],
    ]
    if manifest is not None:
        facts += [
            ["saved", manifest.created],
            ["metrics", " ".join(f"{name}={value}" for name, value in manifest.metrics.items())],
            ["stored", size_text(manifest.nbytes)],
            ["assets", ", ".join(sorted(manifest.untokened))],
        ]
    facts += [["lossy", choice] for choice in source.lossy]
    facts += [["missing", file] for file in absent[:5]]
    out.line(source.path, "bold")
    out.table([["  " + name, text] for name, text in facts if text])
    out.line()
    counts = {"parameters": plural(parameters, "element")}
    out.table(
        [["  " + role, size_text(n), counts.get(role, "")] for role, n in roles.items() if n], (1,)
    )
    out.line()
    _tree(out, Scanner(source), items, stats, every)
    if with_stats:
        out.line()
        for name, found in list(bad.items())[: None if every else _LINES]:
            out.line(f"{name}: {found.nan:,} NaN, {found.inf:,} inf", "red")
        total = plural(len(stats), "floating-point name")
        out.line(f"NaN or inf in {len(bad):,} of {total}" if bad else f"no NaN or inf in {total}")
    return 0


def _fields(item: Item, stats: Stats | None) -> dict[str, Any]:
    fields = item._asdict()
    del fields["name"]
    fields["bytes"] = fields.pop("nbytes")
    return fields | ({"stats": asdict(stats)} if stats else {})


def _label(item: Item) -> str:
    """What a name has in common with those that share its line."""
    rest = item.name.partition("/")[2]
    if record_kind(item.name) is not None:
        return rest.rpartition("/")[0] + "/*"
    if item.role == "optimizer" and rest.count("/") > 1:
        return "*/" + rest.rpartition("/")[2]
    return _NUMBER.sub("*", rest)


def _tree(
    out: Terminal, scanner: Scanner, items: Sequence[Item], stats: Mapping[str, Stats], every: bool
) -> None:
    keys: dict[str, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: natural(item.name)):
        keys[top(item.name)].append(item)
    rows: list[list[str]] = []
    styles = {}
    for key, below in sorted(keys.items(), key=lambda pair: -sum(i.nbytes for i in pair[1])):
        styles[len(rows)] = "bold"
        if [item.name for item in below] == [key]:
            rows.append([key, *_cells(scanner, below, stats)])
            continue
        size = sum(item.nbytes for item in below)
        rows.append([key, size_text(size) if size else "", "", "", ""])
        parents = {item.name.rpartition("/")[0] for item in below}  # containers only list children
        lines: dict[tuple[str, str, bool], list[Item]] = defaultdict(list)
        for item in below:
            if item.dtype != VALUE or item.name not in parents:
                label = item.name.partition("/")[2] if every else _label(item)
                lines[label, item.dtype, item.tied_to is None].append(item)
        branches = [
            [_title(label, same), *_cells(scanner, same, stats)]
            for (label, *_), same in list(lines.items())[: None if every else _LINES]
        ]
        if len(branches) < len(lines):
            branches.append([f"and {len(lines) - len(branches):,} more; see --all", "", "", "", ""])
        for i, (label, *cells) in enumerate(branches, 1):
            rows.append([out.branch(last=i == len(branches)) + label, *cells])
    out.table(rows, right=(1,), styles=styles)


def _title(label: str, same: Sequence[Item]) -> str:
    alone = len(same) == 1 and record_kind(same[0].name) is None
    return same[0].name.partition("/")[2] if alone else label


def _cells(scanner: Scanner, same: Sequence[Item], stats: Mapping[str, Stats]) -> list[str]:
    """The size, form, remarks and statistics of names that share a line."""
    first, size = same[0], sum(item.nbytes for item in same)
    shapes = Counter(item.shape for item in same)
    form = f"{first.dtype} {list(first.shape)}" if len(shapes) == 1 else first.dtype
    if first.dtype == VALUE:
        form = "record" if record_kind(first.name) else "value"
        if first.name == top(first.name) and first.copies is None:
            form = _preview(scanner, first.name)
    remarks = [f"tied to {first.tied_to}" if len(same) == 1 else "tied"] if first.tied_to else []
    if copies := max(item.copies or 0 for item in same):
        remarks.append(f"own copy on {plural(copies, 'rank')}")
    total = Stats()
    for item in same:
        total.add(stats.get(item.name, Stats()))
    numbers = [f"{total.min:.3g} to {total.max:.3g}"] if total.min is not None else []
    numbers += [f"{n:,} {what}" for n, what in ((total.nan, "NaN"), (total.inf, "inf")) if n]
    return [
        size_text(size) if size else "",
        f"{len(same)} x {form}" if len(same) > 1 else form,
        ", ".join(remarks),
        ", ".join(numbers),
    ]


def _preview(scanner: Scanner, name: str) -> str:
    try:
        return _SHORT.repr(scanner.value(scanner.copies(name)[0]))
    except CheckpointError:  # the outline of a damaged checkpoint is still worth seeing
        return "value (unreadable)"
