"""`anyshard average` of 8 checkpoints: its time beside that of reading them, and its memory.

    python benchmarks/average.py [--megabytes 100] [--dtype bfloat16] [--folder DIR] [--quick]

Reading is `anyshard verify --all`, which reads every byte once and checks it. The checkpoints hold
only weights, so both read the same bytes; `average` also writes and syncs its result. The target is
for reads from the disk. From the page cache the arithmetic dominates, and that is shown too.

Each command runs in a fresh process, and is timed from after its imports. Memory is its peak
resident size, with the imports. Half of each model is one tensor. Exits with 1 on a miss.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import anyshard

COUNT = 8
LIMIT_MB = 256
LIMIT_RATIO = 1.5
LIMIT_GROWTH = 1.1  # the peak varies by a few percent with the order of the threads

# The peak is read from /proc, since a child's ru_maxrss starts from its parent's size.
MEASURED = """
import re, sys, time
import anyshard.cli.commands, anyshard.cli.terminal, anyshard.tools.average, anyshard.tools.verify
began = time.perf_counter()
try:
    anyshard.cli.main()
finally:
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print(peak, time.perf_counter() - began)
"""


def measure(*args: object) -> tuple[float, float]:
    """A command's peak in MB, and its seconds."""
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *map(str, args)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"anyshard {' '.join(map(str, args))} failed:\n{done.stdout}{done.stderr}")
    peak, seconds = done.stdout.split()[-2:]
    return int(peak) * 1024 / 1e6, float(seconds)


def write_run(root: Path, megabytes: int, dtype: str) -> None:
    """Each tensor repeats one row, to save memory."""
    for step in range(1, COUNT + 1):
        row = np.random.default_rng(step).standard_normal(4096)
        row = row.astype(getattr(ml_dtypes, dtype, dtype))
        half = megabytes * 10**6 // 2 // row.nbytes
        model = {f"layers.{i}.weight": np.broadcast_to(row, (half // 16, 4096)) for i in range(16)}
        model["embed.weight"] = np.broadcast_to(row, (half, 4096))
        with anyshard.Checkpointer(root, memory=0) as checkpoints:
            checkpoints.save(step, {"model": model})


def set_cache(root: Path, warm: bool) -> None:
    for file in filter(Path.is_file, root.rglob("*")):
        with open(file, "rb", buffering=0) as opened:
            while warm and opened.read(8 << 20):
                pass
            if not warm:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(root: Path, warm: bool, repeats: int) -> tuple[float, float, float]:
    """The median seconds of `average` and of reading, and the highest peak of `average`."""
    out, averages, reads = root.with_name("out"), [], []

    def run(*args: object) -> tuple[float, float]:
        if not (warm and reads):
            set_cache(root, warm)
        return measure(*args)

    for _ in range(repeats):
        reads.append(run("verify", root, "--all")[1])
        averages.append(run("average", root, out, "--last", COUNT))
        shutil.rmtree(out)
    seconds = statistics.median(seconds for _, seconds in averages)
    return seconds, statistics.median(reads), max(peak for peak, _ in averages)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=100, help="of a smaller checkpoint")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--folder", help="for the files; needs 90 times that much room")
    parser.add_argument("--quick", action="store_true", help="tiny, to see that it runs")
    options = parser.parse_args()
    small, repeats = (1, 1) if options.quick else (options.megabytes, 3)
    peaks, ratios = {}, {}
    print(f"| {COUNT} x {options.dtype} | Page cache | average | Reading | Ratio | Peak memory |")
    for megabytes in (small, 10 * small):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            write_run(Path(folder, "run"), megabytes, options.dtype)
            for cache in ("cold", "warm"):
                seconds, reading, peak = compare(Path(folder, "run"), cache == "warm", repeats)
                peaks[megabytes] = max(peak, peaks.get(megabytes, 0))
                ratios[cache] = seconds / reading
                print(
                    f"| {megabytes} MB | {cache} | {seconds:.2f} s | {reading:.2f} s "
                    f"| {seconds / reading:.2f}x | {peak:.0f} MB |",
                    flush=True,
                )
    growth = peaks[10 * small] / peaks[small]
    targets = {
        f"the larger, cold, at most {LIMIT_RATIO}x": ratios["cold"] <= LIMIT_RATIO,
        f"memory at most {LIMIT_MB} MB": max(peaks.values()) <= LIMIT_MB,
        f"memory of the larger ({growth:.2f}x) at most {LIMIT_GROWTH}x": growth <= LIMIT_GROWTH,
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return int(not (options.quick or all(targets.values())))


if __name__ == "__main__":
    sys.exit(main())
