"""`anyshard diff`."""

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from anyshard.cli.common import FOUND, READABLE, Json, plural
from anyshard.format.names import GROUP, SCHEDULE, top

if TYPE_CHECKING:
    from anyshard.tools.diff import Difference

_SHOWN = 10  # of each kind of difference
_TITLES = {
    "shape": "different shapes",
    "dtype": "different dtypes",
    "elements": "different elements, the largest first",
    "value": "different values",
    "unreadable": "not compared, since only running a pickle would give them",
    "ranks": "stored by different ranks",
}
EXAMPLES = ("diff runs/fsdp/checkpoint-100 runs/tp/checkpoint-100", "diff runs/llama export --json")


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=READABLE)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same.")],
    every: Annotated[bool, typer.Option("--all", help="List every difference.")] = False,
    json: Json = False,
) -> None:
    """Compare two checkpoints bit for bit, whatever layouts wrote them.

    Exits with 1 if they differ.
    """
    from anyshard.cli.terminal import reporting
    from anyshard.tools.diff import compare_paths

    with reporting(json) as out:
        with out.progress("comparing") as progress:
            left, right, compared, found = compare_paths(a, b, progress)
        fields = [asdict(difference) for difference in found]
        out.result(a=left, b=right, equal=not found, compared=compared, differences=fields)
        out.line(f"A: {left}")
        out.line(f"B: {right}")
        by_size = sorted(found, key=lambda d: -(d.largest or 0))
        for kind in sorted({d.kind for d in found}):
            differences = [d for d in by_size if d.kind == kind]
            rows = [_row(d) for d in differences] if every else _folded_rows(differences)
            out.line()
            out.line(f"{_TITLES.get(kind, kind)} ({len(differences):,}):", "bold")
            out.table([["  " + name, *rest] for name, *rest in (rows if every else rows[:_SHOWN])])
            if not every and len(rows) > _SHOWN:
                out.line(f"  and {len(rows) - _SHOWN:,} more; --all lists them", "dim")
        out.line()
        if not found:
            out.line(f"equal: {plural(compared, 'name')}, bit for bit", "green")
            return
        unequal = len({d.name for d in found if not d.one_sided})
        summary = f"different: {unequal:,} of {plural(compared, 'common name')}"
        if alone := sum(d.one_sided for d in found):
            summary += f"; {alone:,} on one side only"
        out.line(summary, "bold")
        out.status = FOUND


def _row(d: "Difference") -> list[str]:
    name = d.name if d.rank is None else f"{d.name} (rank {d.rank})"
    sides = "" if d.a is None else d.a if d.kind == "elements" else f"{d.a} -> {d.b}"
    count = "" if d.count is None else f"{d.count:,} of {d.size:,} differ"
    return [name, sides, count, f"by up to {d.largest:.3g}" if d.count and d.largest else ""]


def _folded_rows(differences: list["Difference"]) -> list[list[str]]:
    """Rows in which similar differences share a line.

    These are a setting that differs in the same way for several parameters, and the names under a
    top-level key of which one side lacks many.
    """
    tops = Counter(top(d.name) for d in differences)
    alike: dict[tuple[str, ...], list[Difference]] = defaultdict(list)
    for d in differences:
        name = d.name
        if d.one_sided and tops[top(name)] > _SHOWN:
            name = f"{top(name)}/..."
        for record in (GROUP, SCHEDULE):
            if setting := name.partition(f"/{record}/")[2]:
                name = f"{top(name)}/.../{setting}"
        alike[name, str(d.rank), *_row(d)[1:]].append(d)
    return [
        _row(same[0]) if len(same) == 1 else [f"{name} ({len(same):,} names)", *rest]
        for (name, _, *rest), same in alike.items()
    ]
