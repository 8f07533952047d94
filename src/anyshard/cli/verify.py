"""`anyshard verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from anyshard.cli.common import FOUND, Json, Readable, plural
from anyshard.errors import size_text

if TYPE_CHECKING:
    from anyshard.cli.terminal import Terminal
    from anyshard.tools.verify import Verification

EXAMPLES = (
    "verify runs/llama",
    "verify runs/llama --all",
    "verify runs/llama/checkpoint-1200 --json",
)


def verify(
    path: Readable,
    json: Json = False,
    all_: Annotated[bool, typer.Option("--all", help="Check every checkpoint of a run.")] = False,
) -> None:
    """Check every byte, and name the damaged files.

    Exits with 1 if there are any. Other tools' checkpoints can only be checked for being complete.
    """
    from anyshard.cli.terminal import reporting
    from anyshard.tools.verify import verify as verify_checkpoint

    with reporting(json) as out:
        if all_:
            _verify_run(out, path)
            return
        with out.progress("verifying") as progress:
            found = verify_checkpoint(path, progress)
        out.result(**_as_json(found))
        _show(out, found)


def _verify_run(out: "Terminal", root: str) -> None:
    from anyshard.tools.verify_run import verify_run

    with out.progress("verifying") as progress:
        run = verify_run(root, progress)
    damaged = sum(not found.ok for found in run.checked)
    out.result(
        root=run.root,
        ok=not damaged,
        checkpoints=list(map(_as_json, run.checked)),
        skipped=[{"path": path, "reason": why} for path, why in run.skipped.items()],
    )
    for path, why in run.skipped.items():
        out.line(f"passed over {path}: {why}", "yellow")
    for found in run.checked:
        _show(out, found)
    out.line(f"{plural(len(run.checked), 'checkpoint')} checked, {damaged} damaged", "bold")


def _as_json(found: "Verification") -> dict[str, object]:
    return {
        "path": found.path,
        "format": found.format,
        "ok": found.ok,
        "checksums": found.checksums,
        "files": found.files,
        "bytes": found.nbytes,
        "damaged": [{"file": file, "reason": why} for file, why in found.damaged.items()],
        "interrupted": found.interrupted,
    }


def _show(out: "Terminal", found: "Verification") -> None:
    for file, why in found.damaged.items():
        out.line(f"damaged: {why}" if file == "." else f"damaged: {file}: {why}", "red")
    for file in found.interrupted:
        out.line(f"interrupted: {file} is from a replacement that never finished", "yellow")
    if found.interrupted:
        out.line(
            "anyshard loads this checkpoint as it was saved, but other tools would read the "
            "replacement's files. Save the step again"
        )
    amount = f"{plural(found.files, 'file')}, {size_text(found.nbytes)}"
    if not found.ok:
        out.line(f"{found.path} is damaged. Use another copy, or an older checkpoint", "bold")
        out.status = FOUND
    elif found.checksums:
        out.line(f"{found.path} is intact: {amount}", "green")
    else:
        out.line(f"{found.path} is complete and readable: {amount}")
        out.line(
            f"{found.format} checkpoints have no checksums that anyshard can check, so changed "
            "bytes would go unnoticed",
            "yellow",
        )
