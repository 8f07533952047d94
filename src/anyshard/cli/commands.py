"""The `anyshard` program: its own options, and the list of its commands."""

from typing import Annotated

import typer

import anyshard
from anyshard.cli import average, convert, diff, inspect, ls, prune, shrink, verify

# Plain help: rendering it with rich would take longer than everything else together.
app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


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


app.command(epilog=_examples(*ls.EXAMPLES))(ls.ls)
app.command(epilog=_examples(*inspect.EXAMPLES))(inspect.inspect)
app.command(epilog=_examples(*verify.EXAMPLES))(verify.verify)
app.command(epilog=_examples(*diff.EXAMPLES))(diff.diff)
app.command(epilog=_examples(*convert.EXAMPLES))(convert.convert)
app.command(epilog=_examples(*average.EXAMPLES))(average.average)
app.command(epilog=_examples(*prune.EXAMPLES))(prune.prune)
app.command(epilog=_examples(*shrink.EXAMPLES))(shrink.shrink)
