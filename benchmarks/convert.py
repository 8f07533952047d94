"""Peak memory of the command line for a checkpoint and one ten times larger, and `--help`'s time.

    python benchmarks/convert.py [--megabytes 400] [--folder DIR] [--quick]

Memory is a fresh process's peak resident size, less that of one that only imports. Half of each
model is one tensor, so the larger checkpoint's does not fit in the limit. Exits with 1 on a miss.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import anyshard

LIMIT_MB = 512
HELP_SECONDS = 0.5
WITH_TORCH = ("torch", "dcp", "trainer", "lightning")  # the targets that import it

# The peak is read from /proc, since a child's ru_maxrss starts from its parent's size.
MEASURED = """
import re, sys
import anyshard.cli.commands, anyshard.cli.terminal
import anyshard.tools.convert, anyshard.tools.diff, anyshard.tools.inspect, anyshard.tools.verify
if sys.argv[1] == "torch":
    import torch.distributed.checkpoint
del sys.argv[1]
try:
    if sys.argv[1:]:
        anyshard.cli.main()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(*args: object, torch: bool = False) -> tuple[float, float]:
    """A command's peak in MB, and its seconds."""
    began = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, "torch" if torch else "", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"anyshard {' '.join(map(str, args))} failed:\n{done.stdout}{done.stderr}")
    return int(done.stdout.split()[-1]) * 1024 / 1e6, time.perf_counter() - began


def write_checkpoint(path: Path, megabytes: int) -> None:
    """Two thirds weights and one third moments. Each tensor repeats one row, to save memory."""
    row = np.random.default_rng(0).standard_normal(4096, np.float32)
    third = megabytes * 10**6 // 3 // row.nbytes

    def layers() -> dict[str, np.ndarray]:
        return {f"layers.{i}.weight": np.broadcast_to(row, (third // 32, 4096)) for i in range(32)}

    model = {"embed.weight": np.broadcast_to(row, (third, 4096)), **layers()}
    anyshard.save(path, {"model": model, "moments": layers()})


def write_training_checkpoint(path: Path, megabytes: int) -> None:
    """Weights and a momentum, with what both `--to trainer` and `--to lightning` look for."""
    import torch

    rows = megabytes * 10**6 // 4 // (4 * 4096)
    model = torch.nn.ParameterList(torch.zeros(n, 4096) for n in [rows, *[rows // 32] * 32])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros(parameter.shape)
    state = {"model": model, "optimizer": optimizer, "rng": anyshard.RNG()}
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state["lightning"] = {"anyshard": {"edits": {}, "counts": (1, 1), "gradients": []}}
    anyshard.save(path, state, assets={"trainer_state.json": b'{"global_step": 0}'})


def commands(source: Path, out: Path, megabytes: int) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Each command's name and arguments, once its source is written."""
    write_checkpoint(source, megabytes)
    yield "convert --to anyshard", ("convert", source, out)
    yield "diff", ("diff", source, out)
    yield "convert --to hf --dtype bf16", ("convert", source, out, "--to=hf", "--dtype=bf16")
    for to in ("hf", "torch", "dcp"):
        yield f"convert --to {to}", ("convert", source, out, "--to", to)
    yield "verify", ("verify", source)
    yield "inspect --stats", ("inspect", source, "--stats")
    remove(source)
    write_training_checkpoint(source, megabytes)
    for to in ("trainer", "lightning"):
        yield f"convert --to {to}", ("convert", source, out, "--to", to)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def help_seconds(*args: str) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        command = [sys.executable, "-m", "anyshard", *args, "--help"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=400, help="of the smaller checkpoint")
    parser.add_argument("--folder", help="for the files; needs 20 times that much room")
    parser.add_argument("--quick", action="store_true", help="tiny, to see that it runs")
    options = parser.parse_args()
    small = 5 if options.quick else options.megabytes
    imports = {torch: measure(torch=torch)[0] for torch in (False, True)}
    rows: dict[str, list[tuple[float, float]]] = {}
    for megabytes in (small, 10 * small):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source, out = Path(folder, "source"), Path(folder, "out")
            for name, args in commands(source, out, megabytes):
                if args[0] == "convert":
                    remove(out)
                torch = args[-1] in WITH_TORCH
                peak, seconds = measure(*args, torch=torch)
                rows.setdefault(name, []).append((peak - imports[torch], seconds))
    print(f"Imports take {imports[False]:.0f} MB, and {imports[True]:.0f} MB with PyTorch")
    print(f"Peak memory beyond imports, at most {LIMIT_MB} MB; and seconds")
    print(f"{'':30}{f'{small} MB':>20}{f'{10 * small} MB':>20}")
    for name, results in rows.items():
        print(f"{name:30}" + "".join(f"{mb:8.0f} MB {s:6.1f} s" for mb, s in results))
    slowest = max(help_seconds(), help_seconds("convert"))
    print(f"--help: {slowest:.2f} s (median of 5), under {HELP_SECONDS} s")
    worst = max(mb for results in rows.values() for mb, _ in results)
    return int(worst > LIMIT_MB or slowest >= HELP_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
