"""The commands and their options. Each imports its work when it runs, so that `--help` is quick."""

from enum import StrEnum
from typing import Annotated

import typer

import anyshard

# Plain help: rendering it with rich would take longer than everything else together.
app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class Target(StrEnum):
    anyshard = "anyshard"
    hf = "hf"
    dcp = "dcp"
    torch = "torch"
    paddlenlp = "paddlenlp"


class Mode(StrEnum):
    min = "min"
    max = "max"


_READABLE = "A checkpoint, a run's root (its newest checkpoint), or another tool's folder or file."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Readable = Annotated[str, typer.Argument(metavar="PATH", help=_READABLE)]
RunRoot = Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL of a run.")]


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  anyshard {line}" for line in lines)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"anyshard {anyshard.__version__}")
        raise typer.Exit


@app.callback(
    epilog=_examples(
        "ls runs/llama",
        "inspect runs/llama --stats",
        "verify s3://bucket/llama/checkpoint-1200",
        "convert runs/llama export --to hf --dtype bf16",
        "diff runs/llama/checkpoint-1200 copy",
        "prune runs/llama --keep 3 --dry-run",
    )
)
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Look at, check, compare and convert checkpoints, local or in an object store.

    The exit status is 1 if `verify` finds damage or `diff` a difference, and 2 after any error.
    """


@app.command(epilog=_examples("ls runs/llama", "ls s3://bucket/llama --json"))
def ls(root: RunRoot, json: Json = False) -> None:
    """List a run's checkpoints, the newest last."""
    from anyshard.cli import runs, terminal

    terminal.run(json, lambda out: runs.ls(out, root))


@app.command(
    epilog=_examples(
        "inspect runs/llama", "inspect runs/llama/checkpoint-1200 --stats", "inspect model.pt --all"
    )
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
    from anyshard.cli import contents, terminal

    terminal.run(json, lambda out: contents.inspect(out, path, stats, every))


@app.command(epilog=_examples("verify runs/llama", "verify runs/llama/checkpoint-1200 --json"))
def verify(path: Readable, json: Json = False) -> None:
    """Check every byte, and name the damaged files.

    Exits with 1 if there are any. Other tools' checkpoints can only be checked for being complete.
    """
    from anyshard.cli import checks, terminal

    terminal.run(json, lambda out: checks.verify(out, path))


@app.command(
    epilog=_examples(
        "diff runs/fsdp/checkpoint-100 runs/tp/checkpoint-100", "diff runs/llama export --json"
    )
)
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_READABLE)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same.")],
    every: Annotated[bool, typer.Option("--all", help="List every difference.")] = False,
    json: Json = False,
) -> None:
    """Compare two checkpoints bit for bit, whatever layouts wrote them.

    Exits with 1 if they differ.
    """
    from anyshard.cli import checks, terminal

    terminal.run(json, lambda out: checks.diff(out, a, b, every))


@app.command(
    epilog=_examples(
        "convert runs/llama export --to hf --dtype bf16 --max-shard-size 2GB",
        "convert runs/llama ema-export --to hf --weights ema",
        "convert deepspeed-run/global_step900 runs/llama/checkpoint-900",
        "convert s3://bucket/llama state.pt --to torch",
    )
)
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=_READABLE)],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The new folder; for torch, the new file.")
    ],
    to: Annotated[
        Target, typer.Option(help="The format. hf is the weights alone, as save_pretrained's.")
    ] = Target.anyshard,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="DTYPE", help="Cast the weights to bf16, fp16, fp32 or fp64."),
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
            metavar="REGEX",
            help="Between Paddle and PyTorch: the weights of linear layers. May be repeated.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is at DST.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a checkpoint in another format, in one process.

    DST appears whole or not at all.
    """
    from anyshard.cli import conversion, terminal

    options = (to.value, dtype, max_shard_size, weights, transpose, overwrite)
    terminal.run(json, lambda out: conversion.convert(out, source, destination, *options))


@app.command(
    epilog=_examples(
        "prune runs/llama --keep 3 --dry-run",
        "prune runs/llama --keep 2 --every 10000 --best loss",
    )
)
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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = False,
) -> None:
    """Remove old checkpoints, and what killed saves left.

    Without --keep, no checkpoint is removed. Files that anyshard did not write never are.
    """
    from anyshard.cli import runs, terminal

    policy = (keep, every, best, mode.value, top)
    terminal.run(json, lambda out: runs.prune(out, root, *policy, dry_run))
