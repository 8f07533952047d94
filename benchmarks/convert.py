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
from pathlib import Path

import numpy as np

import anyshard

LIMIT_MB = 512
HELP_SECONDS = 0.5

# The peak is read from /proc, since a child's ru_maxrss starts from its parent's size.
MEASURED = """
import re, sys
import anyshard.cli.commands, anyshard.cli.terminal
import anyshard.tools.convert, anyshard.tools.diff, anyshard.tools.inspect, anyshard.tools.verify
try:
    if sys.argv[1:]:
        anyshard.cli.main()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(*args: object) -> tuple[float, float]:
    """A command's peak in MB, and its seconds."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *map(str, args)], capture_output=True, text=True
    )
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
    imports = measure()[0]
    rows: dict[str, list[tuple[float, float]]] = {}
    for megabytes in (small, 10 * small):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source, out = Path(folder, "source"), Path(folder, "out")
            write_checkpoint(source, megabytes)
            for name, args in {
                "convert --to anyshard": ("convert", source, out),
                "diff": ("diff", source, out),
                "convert --to hf": ("convert", source, out, "--to", "hf"),
                "convert --to hf --dtype bf16": ("convert", source, out, "--to=hf", "--dtype=bf16"),
                "verify": ("verify", source),
                "inspect --stats": ("inspect", source, "--stats"),
            }.items():
                if args[0] == "convert":
                    shutil.rmtree(out, ignore_errors=True)
                peak, seconds = measure(*args)
                rows.setdefault(name, []).append((peak - imports, seconds))
    print(f"Peak memory beyond imports ({imports:.0f} MB), at most {LIMIT_MB} MB; and seconds")
    print(f"{'':30}{f'{small} MB':>20}{f'{10 * small} MB':>20}")
    for name, results in rows.items():
        print(f"{name:30}" + "".join(f"{mb:8.0f} MB {s:6.1f} s" for mb, s in results))
    slowest = max(help_seconds(), help_seconds("convert"))
    print(f"--help: {slowest:.2f} s (median of 5), under {HELP_SECONDS} s")
    worst = max(mb for results in rows.values() for mb, _ in results)
    return int(worst > LIMIT_MB or slowest >= HELP_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
