"""`anyshard average`."""

from typing import Annotated

import typer

from anyshard.cli.common import Json, plural
from anyshard.cli.convert import parse_dtype, parse_size
from anyshard.errors import CheckpointError, printable

EXAMPLES = (
    "average runs/llama merged --last 8",
    "average runs/llama merged --last 3 --coefficients 0.2,0.3,0.5 --dtype bf16",
    "average runs/a/checkpoint-900 s3://bucket/b hf-folder soup",
)


def average(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC...",
            help="With --last, a run's root. Else two or more checkpoints, in any formats.",
        ),
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="The new folder.")],
    last: Annotated[
        int | None, typer.Option(metavar="N", help="Take the run's last N checkpoints.")
    ] = None,
    coefficients: Annotated[
        str | None,
        typer.Option(
            metavar="C1,C2,...",
            help="One for each checkpoint; with --last, oldest first. They are scaled to sum to 1.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="DTYPE", help="Write bf16, fp16, fp32 or fp64."),
    ] = None,
    max_shard_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The largest file of weights, such as 500MB. [5GB]"),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="The state's key that holds the weights, such as ema."),
    ] = None,
    transpose: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REGEX", help="From Paddle: the weights of linear layers. May be repeated."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that is at DST.")
    ] = False,
    json: Json = False,
) -> None:
    """Average the weights of several checkpoints into a Hugging Face folder.

    Master weights are used where there are any. DST appears whole or not at all.
    """
    from anyshard.cli.terminal import reporting
    from anyshard.tools.average import average as average_checkpoints

    with reporting(json) as out:
        with out.progress("averaging") as progress:
            done = average_checkpoints(
                paths,
                destination,
                last=last,
                coefficients=None if coefficients is None else _numbers(coefficients),
                dtype=None if dtype is None else parse_dtype(dtype),
                max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
                weights=weights,
                transpose=transpose or None,
                overwrite=overwrite,
                progress=progress,
            )
        sources = [source._asdict() for source in done.sources]
        out.result(sources=sources, destination=done.destination, warnings=out.warnings)
        out.table(
            [
                (f"{one.coefficient:.4g}", one.path, "masters" if one.masters else "")
                for one in done.sources
            ]
        )
        out.line(f"averaged {plural(len(sources), 'checkpoint')} into {done.destination}")


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise CheckpointError(
            f"--coefficients takes numbers with commas between, such as 0.25,0.75; not "
            f"{printable(text)}"
        ) from None
