"""`anyshard verify`."""

from anyshard.cli.common import FOUND, Json, Readable, plural
from anyshard.errors import size_text

EXAMPLES = ("verify runs/llama", "verify runs/llama/checkpoint-1200 --json")


def verify(path: Readable, json: Json = False) -> None:
    """Check every byte, and name the damaged files.

    Exits with 1 if there are any. Other tools' checkpoints can only be checked for being complete.
    """
    from anyshard.cli.terminal import reporting
    from anyshard.tools.verify import verify as verify_checkpoint

    with reporting(json) as out:
        with out.progress("verifying") as progress:
            found = verify_checkpoint(path, progress)
        out.result(
            path=found.path,
            format=found.format,
            ok=found.ok,
            checksums=found.checksums,
            files=found.files,
            bytes=found.nbytes,
            damaged=[{"file": file, "reason": why} for file, why in found.damaged.items()],
            interrupted=found.interrupted,
        )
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
