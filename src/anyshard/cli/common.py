"""The arguments, exit statuses and wording that several commands share."""

from typing import Annotated

import typer

FOUND, FAILED = 1, 2  # exit statuses: damage or a difference, and an error
READABLE = "A checkpoint, a run's root (its newest checkpoint), or another tool's folder or file."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Readable = Annotated[str, typer.Argument(metavar="PATH", help=READABLE)]
RunRoot = Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL of a run.")]


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
