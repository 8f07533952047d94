"""What sharing reads saves: bytes read, load time, and memory as a mixture of experts grows.

Bytes are the kernel's count for each process, so they include metadata.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import harness
import psutil
import torch
import torch.distributed as dist
from harness import across_ranks, row, run, timed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import anyshard

RANKS = 4
# The dimension that is cut. Along 1, every block of a file holds something for every rank.
LAYOUTS = {"DDP": None, "column-wise TP": 0, "row-wise TP": 1}


def _dense(options, dim=None):
    width, count = (1024, 2) if options.quick else (2048, 12)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))
    if dim is not None:
        mesh = init_device_mesh("cpu", (RANKS,))
        for layer in model:
            cut = distribute_tensor(layer.weight.detach(), mesh, [Shard(dim)], src_data_rank=None)
            layer.weight = nn.Parameter(cut)
    return model


def _save_dense(options, path):
    anyshard.save(path, harness.with_adamw(_dense(options)))


def _load_dense(options, path, dim):
    model = _dense(options, dim)
    state = harness.with_adamw(nn.parallel.DistributedDataParallel(model) if dim is None else model)
    anyshard.load(path, state, share_reads=True)  # so that no import is counted as reading
    me, read, seconds = psutil.Process(), {}, {}
    for warm in (True, False):
        for _ in range(options.repeats):
            for share in (False, True):
                harness.set_cache(path, warm)
                before = me.io_counters().read_chars
                load = partial(anyshard.load, path, state, share_reads=share)
                seconds.setdefault((warm, share), []).append(timed(load))
                read[share] = across_ranks(me.io_counters().read_chars - before, sum)
    return read, {case: median(times) for case, times in seconds.items()}


def _experts(options, path, count, loading):
    """Saved by four ranks, and loaded by two replicas of two."""
    group, _ = dist.new_subgroups(2 if loading else RANKS)
    model, width = nn.Module(), 256 if options.quick else 1024
    model.experts = nn.Parameter(torch.rand(count // group.size(), width, width))
    anyshard.declare(model, experts=anyshard.Split(0, group=group))
    state = harness.with_adamw(model)
    if not loading:
        return anyshard.save(path, state)
    with harness.extra_memory() as extra:
        anyshard.load(path, state, share_reads=True)
    return extra[0]


def _size(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def main(options, folder):
    print("| Measure | Figures | Result | Target | |\n| --- | --- | --- | --- | --- |")
    run(1, _save_dense, options, folder / "dense")
    size, times = _size(folder / "dense"), {}
    for name, dim in LAYOUTS.items():
        read, times[name] = run(RANKS, _load_dense, options, folder / "dense", dim)
        figures = f"{size / 1e6:.0f} MB checkpoint; {read[False] / size:.2f}x without sharing"
        row(f"Read by {RANKS} ranks, {name}", figures, read[True] / size, "<=", 1.1)
    for count in (8, 80):
        path = folder / f"experts-{count}"
        run(RANKS, _experts, options, path, count, False)
        extra = run(RANKS, _experts, options, path, count, True)
        figures = f"{_size(path) / 1e6:.0f} MB checkpoint"
        row(f"Extra memory on a rank, {count} experts", figures, extra / 1e6, "<=", 256, " MB")
    print("\n| Load | Cache | Each rank reads | Shared | Ratio |\n| --- | --- | --- | --- | --- |")
    for name, seconds in times.items():
        for warm, cache in ((True, "warm"), (False, "cold")):
            alone, shared = seconds[warm, False], seconds[warm, True]
            print(f"| {name} | {cache} | {alone:.2f} s | {shared:.2f} s | {shared / alone:.2f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=harness.RUNS, help="on the disk to measure")
    parser.set_defaults(device="cpu")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        main(arguments, Path(scratch))
