"""`verify` and `diff`."""

from collections import Counter, defaultdict
from dataclasses import asdict

from anyshard.cli.terminal import FOUND, Terminal, plural
from anyshard.format.names import GROUP, SCHEDULE, top
from anyshard.run.logs import size_text
from anyshard.run.sources import open_source
from anyshard.tools import verify as verifier
from anyshard.tools.diff import Difference, compare

_SHOWN = 10  # of each kind of difference


def verify(out: Terminal, path: str) -> int:
    with out.progress("verifying") as progress:
        verdict = verifier.verify(path, progress)
    out.result(
        path=verdict.path,
        format=verdict.format,
        ok=verdict.ok,
        checksums=verdict.checksums,
        files=verdict.files,
        bytes=verdict.nbytes,
        damaged=[{"file": file, "reason": why} for file, why in verdict.damaged.items()],
        interrupted=verdict.interrupted,
    )
    for file, why in verdict.damaged.items():
        out.line(f"damaged: {why}" if file == "." else f"damaged: {file}: {why}", "red")
    for file in verdict.interrupted:
        out.line(f"interrupted: {file} is from a replacement that never finished", "yellow")
    if verdict.interrupted:
        out.line(
            "anyshard loads this checkpoint as it was saved, but other tools would read the "
            "replacement's files. Save the step again"
        )
    amount = f"{plural(verdict.files, 'file')}, {size_text(verdict.nbytes)}"
    if not verdict.ok:
        out.line(f"{verdict.path} is damaged. Use another copy, or an older checkpoint", "bold")
    elif verdict.checksums:
        out.line(f"{verdict.path} is intact: {amount}", "green")
    else:
        out.line(f"{verdict.path} is complete and readable: {amount}")
        out.line(
            f"{verdict.format} checkpoints have no checksums that anyshard can check, so changed "
            "bytes would go unnoticed",
            "yellow",
        )
    return 0 if verdict.ok else FOUND


def diff(out: Terminal, a: str, b: str, every: bool) -> int:
    left, right = open_source(a), open_source(b)
    with out.progress("comparing") as progress:
        result = compare(left, right, progress)
    found = result.differences
    out.result(
        a=left.path,
        b=right.path,
        equal=not found,
        compared=result.compared,
        differences=[asdict(difference) for difference in found],
    )
    out.line(f"A: {left.path}")
    out.line(f"B: {right.path}")
    kinds: dict[str, list[Difference]] = defaultdict(list)
    for difference in sorted(found, key=lambda d: -(d.largest or 0)):
        kinds[difference.kind].append(difference)
    for kind, differences in sorted(kinds.items()):
        rows = [_cells(d) for d in differences] if every else _folded(differences)
        out.line()
        out.line(f"{_TITLES.get(kind, kind)} ({len(differences):,}):", "bold")
        out.table([["  " + name, *rest] for name, *rest in (rows if every else rows[:_SHOWN])])
        if not every and len(rows) > _SHOWN:
            out.line(f"  and {len(rows) - _SHOWN:,} more; --all lists them", "dim")
    out.line()
    if not found:
        out.line(f"equal: {plural(result.compared, 'name')}, bit for bit", "green")
        return 0
    unequal = len({d.name for d in found if not d.kind.startswith("only")})
    alone = sum(d.kind.startswith("only") for d in found)
    summary = f"different: {unequal:,} of {plural(result.compared, 'common name')}"
    out.line(summary + f"; {alone:,} on one side only" * bool(alone), "bold")
    return FOUND


_TITLES = {
    "shape": "different shapes",
    "dtype": "different dtypes",
    "elements": "different elements, the largest first",
    "value": "different values",
    "unreadable": "not compared, since only running a pickle would give them",
    "ranks": "stored by different ranks",
}


def _cells(d: Difference) -> list[str]:
    name = d.name if d.rank is None else f"{d.name} (rank {d.rank})"
    sides = "" if d.a is None else d.a if d.kind == "elements" else f"{d.a} -> {d.b}"
    count = "" if d.count is None else f"{d.count:,} of {d.size:,} differ"
    return [name, sides, count, f"by up to {d.largest:.3g}" if d.count and d.largest else ""]


def _folded(differences: list[Difference]) -> list[list[str]]:
    """One line for a setting that differs alike for many parameters, or for much that is absent."""
    tops = Counter(top(d.name) for d in differences)
    alike: dict[tuple[str, ...], list[Difference]] = defaultdict(list)
    for d in differences:
        name = d.name
        if d.kind.startswith("only") and tops[top(name)] > _SHOWN:
            name = f"{top(name)}/..."
        for record in (GROUP, SCHEDULE):
            if setting := name.partition(f"/{record}/")[2]:
                name = f"{top(name)}/.../{setting}"
        alike[name, str(d.rank), *_cells(d)[1:]].append(d)
    return [
        _cells(same[0]) if len(same) == 1 else [f"{name} ({len(same):,} names)", *rest]
        for (name, _, *rest), same in alike.items()
    ]
