"""`anyshard prune`."""

from enum import StrEnum
from typing import Annotated

import typer

from anyshard.cli.common import FAILED, Json, RunRoot, plural
from anyshard.errors import CheckpointError, size_text

EXAMPLES = (
    "prune runs/llama --keep 3 --dry-run",
    "prune runs/llama --keep 2 --every 10000 --best loss",
)


class Mode(StrEnum):
    """The choices of `--mode`."""

    min = "min"
    max = "max"


def prune(
    root: RunRoot,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the newest N checkpoints.")
    ] = None,
    every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Also keep steps that N divides.")
    ] = None,
    best: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Also keep the best by this metric.")
    ] = None,
    mode: Annotated[Mode, typer.Option(help="Whether the best is the lowest.")] = Mode.min,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many of the best.")] = 1,
    weights_every: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Shrink the other steps that N divides to weights."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = False,
) -> None:
    """Remove old checkpoints, and what killed saves left.

    Without --keep, no checkpoint is removed. Files that anyshard did not write never are.
    """
    from anyshard.cli.terminal import reporting
    from anyshard.run.retention import Keep
    from anyshard.tools.prune import prune_run

    with reporting(json) as out:
        if keep is None and (every is not None or best is not None):
            raise CheckpointError("--every and --best add to --keep N; give that too")
        if keep is None and weights_every is not None:
            raise CheckpointError("--weights-every adds to --keep N; give that too")
        if best is None and (mode, top) != ("min", 1):
            raise CheckpointError("--mode and --top describe --best METRIC; give that too")
        policy = None
        if keep is not None:
            policy = Keep(
                last=keep,
                every=every,
                best=best,
                mode=mode.value,
                top=top,
                weights_every=weights_every,
            )
        location, removed, kept, failed, shrunk = prune_run(root, policy, dry_run)
        freed = sum(folder.nbytes for folder in removed)
        out.result(
            root=location,
            dry_run=dry_run,
            removed=[folder.name for folder in removed],
            kept=[folder.name for folder in kept],
            shrunk=[folder.name for folder in shrunk],
            failed=[folder.name for folder in failed],
            bytes=freed,
        )
        verb = "would remove" if dry_run else "removed"
        rows = []
        actions = {verb: removed, "would shrink" if dry_run else "shrank": shrunk}
        for action, folders in (actions | {"could not remove": failed, "kept": kept}).items():
            for folder in folders:
                size = size_text(folder.nbytes) if folder.summary else ""
                rows.append([action, folder.name, size, folder.problem])
        out.table(rows, right=(2,))
        out.line(f"{verb} {plural(len(removed), 'folder')}, {size_text(freed)}", "bold")
        out.status = FAILED if failed else 0
