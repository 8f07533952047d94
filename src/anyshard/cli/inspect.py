"""`anyshard inspect`."""

import re
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from anyshard.cli.common import Json, Readable, plural
from anyshard.errors import size_text

if TYPE_CHECKING:
    from anyshard.cli.terminal import Terminal
    from anyshard.tools.inspect import EntryInfo, Inspection

_NUMBER = re.compile(r"(?<![^./@])\d+(?![^./])")  # a whole segment, such as a layer's number
_LINES = 40  # under each key
EXAMPLES = (
    "inspect runs/llama",
    "inspect runs/llama/checkpoint-1200 --stats",
    "inspect model.pt --all",
)


def inspect(
    path: Readable,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read every tensor: count NaN and inf, show the range.")
    ] = False,
    every: Annotated[
        bool, typer.Option("--all", help="Give each name a line; do not fold numbered layers.")
    ] = False,
    json: Json = False,
) -> None:
    """Show what a checkpoint holds, and the layout that wrote it."""
    from anyshard.cli.terminal import reporting
    from anyshard.tools.inspect import inspect_path

    with reporting(json) as out:
        with out.progress("reading") if stats else nullcontext() as progress:
            found = inspect_path(path, previews=not json, stats=progress)
        source, manifest = found.source, found.source.manifest
        bad = {name: counts for name, counts in found.stats.items() if counts.nan or counts.inf}
        out.result(
            path=source.path,
            format=source.format,
            step=source.step,
            world_size=source.world_size,
            layout=source.layout,
            weights=source.weights,
            weights_only=bool(manifest and manifest.weights_only),
            lossy=list(source.lossy),
            created=manifest and manifest.created,
            metrics=source.metrics,
            bytes=manifest and manifest.nbytes,
            assets=found.assets,
            missing=list(source.absent),
            parameters=found.parameters,
            roles=found.bytes_by_role,
            entries={entry.name: _as_json(found, entry) for entry in found.entries},
            **({"not_finite": list(bad)} if stats else {}),
        )
        if json:
            return
        _print_summary(out, found)
        _print_tree(out, found, None if every else _LINES)
        if stats:
            out.line()
            for name, counts in list(bad.items())[: None if every else _LINES]:
                out.line(f"{name}: {counts.nan:,} NaN, {counts.inf:,} inf", "red")
            where = f"NaN or inf in {len(bad):,} of" if bad else "no NaN or inf in"
            out.line(f"{where} {plural(len(found.stats), 'floating-point name')}")


def _as_json(found: "Inspection", entry: "EntryInfo") -> dict[str, object]:
    fields = entry._asdict()
    del fields["name"]
    fields["bytes"] = fields.pop("nbytes")
    if stats := found.stats.get(entry.tied_to or entry.name):
        fields["stats"] = asdict(stats)
    return fields


def _print_summary(out: "Terminal", found: "Inspection") -> None:
    source, manifest = found.source, found.source.manifest
    ranks = plural(source.world_size, "rank")
    facts = [
        ("format", source.format),
        ("step", str(source.step) if manifest or source.step else ""),
        ("layout", f"{source.layout} on {ranks}" if source.layout else ranks),
        ("saved", manifest.created if manifest else ""),
        ("metrics", " ".join(f"{name}={value}" for name, value in source.metrics.items())),
        ("stored", size_text(manifest.nbytes) if manifest else ""),
        ("shrunk", "weights only" if manifest and manifest.weights_only else ""),
        ("assets", ", ".join(found.assets)),
        *(("lossy", choice) for choice in source.lossy),
        *(("missing", file) for file in source.absent[:5]),
    ]
    out.line(source.path, "bold")
    out.table([["  " + name, text] for name, text in facts if text])
    out.line()
    counts = {"parameters": plural(found.parameters, "element")}
    sizes = found.bytes_by_role.items()
    out.table([["  " + role, size_text(n), counts.get(role, "")] for role, n in sizes if n], (1,))
    out.line()


def _print_tree(out: "Terminal", found: "Inspection", limit: int | None) -> None:
    """Each top-level key, with at most `limit` lines under it. With a limit, names are folded."""
    rows: list[list[str]] = []
    styles = {}
    for key, below in found.by_key():
        styles[len(rows)] = "bold"
        if [entry.name for entry in below] == [key]:
            rows.append([key, *_columns(found, below)])
            continue
        size = sum(entry.nbytes for entry in below)
        rows.append([key, size_text(size) if size else "", "", "", ""])
        parents = {entry.name.rpartition("/")[0] for entry in below}
        lines: dict[tuple[str, str, bool], list[EntryInfo]] = defaultdict(list)
        for entry in below:
            if not (entry.is_value and entry.name in parents):  # a container only lists children
                label = entry.inner_name if limit is None else _pattern(entry)
                lines[label, entry.dtype, entry.tied_to is None].append(entry)
        branches = []
        for (label, *_), same in list(lines.items())[:limit]:
            alone = len(same) == 1 and not same[0].is_record
            branches.append([same[0].inner_name if alone else label, *_columns(found, same)])
        if len(branches) < len(lines):
            branches.append([f"and {len(lines) - len(branches):,} more; see --all", "", "", "", ""])
        for i, (label, *columns) in enumerate(branches, 1):
            rows.append([out.branch(last=i == len(branches)) + label, *columns])
    out.table(rows, right=(1,), styles=styles)


def _pattern(entry: "EntryInfo") -> str:
    """The name with `*` for what differs among the entries that share its line."""
    name = entry.inner_name
    if entry.is_record:
        return name.rpartition("/")[0] + "/*"
    if entry.role == "optimizer" and name.count("/") > 1:
        return "*/" + name.rpartition("/")[2]
    return _NUMBER.sub("*", name)


def _columns(found: "Inspection", same: list["EntryInfo"]) -> list[str]:
    """The size, dtype and shape, remarks and statistics of entries that share a line."""
    first, size = same[0], sum(entry.nbytes for entry in same)
    if not first.is_value:
        one_shape = all(entry.shape == first.shape for entry in same)
        form = f"{first.dtype} {list(first.shape)}" if one_shape else first.dtype
    elif first.name in found.previews:
        form = found.previews[first.name]
    else:
        form = "record" if first.is_record else "value"
    remarks = [f"tied to {first.tied_to}" if len(same) == 1 else "tied"] if first.tied_to else []
    if copies := max(entry.copies or 0 for entry in same):
        remarks.append(f"own copy on {plural(copies, 'rank')}")
    total = found.total_stats(same)
    numbers = [f"{total.min:.3g} to {total.max:.3g}"] if total.min is not None else []
    numbers += [f"{n:,} {what}" for n, what in ((total.nan, "NaN"), (total.inf, "inf")) if n]
    form = f"{len(same)} x {form}" if len(same) > 1 else form
    return [size_text(size) if size else "", form, ", ".join(remarks), ", ".join(numbers)]
