"""`anyshard convert`."""

from enum import StrEnum
from typing import Annotated

import typer

from anyshard.cli.common import READABLE, Json
from anyshard.errors import CheckpointError, printable

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
EXAMPLES = (
    "convert runs/llama export --to hf --dtype bf16 --max-shard-size 2GB",
    "convert runs/llama ema-export --to hf --weights ema",
    "convert deepspeed-run/global_step900 runs/llama/checkpoint-900",
    "convert s3://bucket/llama state.pt --to torch",
    "convert runs/llama stock/checkpoint-900 --to trainer",
)
OutputFormat = StrEnum(
    "OutputFormat",
    ["anyshard", "hf", "dcp", "torch", "paddlenlp", "trainer", "trainer-fsdp", "lightning"],
)


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=READABLE)],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The new folder; for torch and lightning, a file.")
    ],
    to: Annotated[
        OutputFormat,
        typer.Option(
            help="The format. hf is the weights alone, as save_pretrained's. "
            "trainer, trainer-fsdp and lightning are what the stock Trainers resume from."
        ),
    ] = OutputFormat.anyshard,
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
    from anyshard.cli.terminal import reporting
    from anyshard.tools.convert import convert as convert_checkpoint

    with reporting(json) as out:
        with out.progress("converting") as progress:
            done = convert_checkpoint(
                source,
                destination,
                to.value,
                dtype=None if dtype is None else parse_dtype(dtype),
                max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
                weights=weights,
                transpose=transpose or None,
                overwrite=overwrite,
                progress=progress,
            )
        out.result(**done._asdict(), to=to.value, warnings=out.warnings)
        out.line(f"converted {done.source} ({done.format}) to {done.destination} ({to})")


def parse_dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (dtype := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise CheckpointError(f"--dtype takes {', '.join(_DTYPES)}; not {printable(text)}")
    return dtype


def parse_size(text: str) -> int:
    from anyshard.run.checks import check_size

    try:
        return check_size("--max-shard-size", text, least=1)
    except ValueError as error:
        raise CheckpointError(str(error).replace("`", "", 2)) from None
