"""`anyshard shrink`."""

from typing import Annotated

import typer

from anyshard.cli.common import Json
from anyshard.errors import size_text, some

EXAMPLES = (
    "shrink runs/llama/checkpoint-1200 --dry-run",
    "shrink s3://bucket/llama/checkpoint-1200",
)


def shrink(
    path: Annotated[str, typer.Argument(metavar="PATH", help="One checkpoint's folder or URL.")],
    force: Annotated[
        bool,
        typer.Option("--force", help="Even if its run resumes from it, or it lacks files."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = False,
) -> None:
    """Cut a checkpoint down to its weights, in place and atomically.

    Its step, its metrics and its place in the run stay. No run can resume from it afterwards.
    """
    from anyshard.cli.terminal import reporting
    from anyshard.tools.shrink import shrink_checkpoint

    with reporting(json) as out:
        done = shrink_checkpoint(path, force, dry_run)
        out.result(
            path=done.path,
            dry_run=dry_run,
            kept=done.kept,
            dropped=done.dropped,
            bytes_before=done.before,
            bytes=done.after,
        )
        keep, drop = ("would keep", "would drop") if dry_run else ("kept", "dropped")
        out.table([[keep, some(done.kept, 20)], [drop, some(done.dropped, 20) or "nothing"]])
        if done.after is not None:
            sizes = f"{size_text(done.after)}, from {size_text(done.before)}"
            out.line(f"{done.path} is weights only: {sizes}", "bold")
