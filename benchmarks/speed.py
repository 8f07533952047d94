"""Saving and loading SmolLM2-135M with AdamW, beside the floors and the peers, in one run."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import harness
import peers
import scenarios
from drop_in import drop_in
from harness import across_ranks, ratio, run
from safetensors.torch import load_file
from storage_states import links, restores
from trainers import trainers

import anyshard

SAVERS = {
    "plain copy": peers.Copy,
    "raw write": peers.RawWrite,
    "anyshard": peers.Anyshard,
    "DCP": peers.Dcp,
    "DCP tuned": peers.DcpTuned,
    "DCP + consolidation": peers.DcpConsolidated,
    "torch_checkpointing": peers.TorchCheckpointing,
    "torch.save": peers.TorchSave,
}
OVERLAPPING = {
    "anyshard": peers.AnyshardOverlap,
    "DCP tuned": peers.DcpOverlap,
    "torch_checkpointing": peers.TorchCheckpointingOverlap,
}
PEERS = list(SAVERS)[3:]
IDLE_STEP = 1.0  # seconds for which a GPU's forward and backward pass leave the CPU idle


def time_saves(options, folder, kinds, idle=0.0):
    """Medians of interleaved saves, after one that is not counted."""
    harness.silence_peers()
    state, samples = harness.with_adamw(harness.llama(options)), defaultdict(list)
    contenders = {
        name: kind(state, folder / str(i)) for i, (name, kind) in enumerate(kinds.items())
    }
    for _ in range(options.repeats + 1):
        for name, contender in contenders.items():
            cpu, began = harness.cpu_seconds(), harness.start_clock()
            contender.begin()
            time.sleep(idle)
            contender.hold()
            blocked = time.perf_counter() - began - idle
            contender.end()
            durable, cpu = time.perf_counter() - began, harness.cpu_seconds() - cpu
            samples[name].append(
                (across_ranks(blocked), across_ranks(durable), across_ranks(cpu, sum))
            )
            harness.discard(contender.path)
    for contender in contenders.values():
        contender.close()
    return {
        name: [median(c) for c in zip(*found[1:], strict=True)] for name, found in samples.items()
    }


def write_sources(options, folder):
    state = harness.with_adamw(harness.llama(options))
    for kind in (peers.Anyshard, peers.Dcp):
        with closing(kind(state, folder / kind.__name__)) as contender:
            contender.begin()
            contender.end()


def time_loads(options, folder, layout, warm):
    state, samples = harness.with_adamw(harness.llama(options, layout)), defaultdict(list)
    ours, theirs = (folder / name / "checkpoint-1" for name in ("Anyshard", "Dcp"))
    loaders = [(peers.Anyshard.load, ours), (peers.Dcp.load, theirs), (peers.RawRead(warm), ours)]
    for _ in range(options.repeats + 1):
        for load, path in loaders:
            harness.set_cache(path, warm)
            samples[load].append(harness.timed(partial(load, path, state)))
    return [median(found[1:]) for found in samples.values()]


def saves(options, folder):
    disk = run(2, time_saves, options, folder, SAVERS)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        tmpfs = run(2, time_saves, options, Path(memory), SAVERS)
    overlap = run(2, time_saves, options, folder, OVERLAPPING, IDLE_STEP)
    blocked, copy, best = disk["anyshard"][0], disk["plain copy"][0], min(disk[n][0] for n in PEERS)
    ratio("Blocked, over a plain copy", blocked, copy, "<=", 1.1)
    ratio("Blocked, best peer over ours", best, blocked, ">=", 2)
    ours, theirs = overlap["anyshard"][0], min(overlap[name][0] for name in list(overlap)[1:])
    ratio("Blocked with overlap, best peer over ours", best, ours, ">=", 10)
    ratio("Blocked with overlap, over the best peer that does the same", ours, theirs, "<=", 0.7)
    for place, times, target in (("disk", disk, 1.15), ("tmpfs", tmpfs, 1.3)):
        ours, floor = times["anyshard"][1], times["raw write"][1] + times["plain copy"][0]
        ratio(f"Durable on {place}, over raw write + copy", ours, floor, "<=", target)
        ratio(f"Durable on {place}, over torch.save", ours, times["torch.save"][1], "<=", 1)
    ratio("Durable on tmpfs, DCP over ours", tmpfs["DCP"][1], tmpfs["anyshard"][1], ">=", 2.5)
    ratio("CPU time of a save to disk, DCP over ours", disk["DCP"][2], disk["anyshard"][2], ">=", 3)
    return lambda: show(disk, tmpfs)


def loads(options, folder):
    run(2, write_sources, options, folder)
    for name, world, layout, warm, target in (
        ("same layout, warm", 2, "fsdp2", True, 5),
        ("same layout, cold", 2, "fsdp2", False, 3),
        ("into FSDP2 on 3 ranks", 3, "fsdp2", True, 3),
        ("into TP on 3 ranks", 3, "tp", True, 3),
    ):
        ours, theirs, raw = run(world, time_loads, options, folder, layout, warm)
        ratio(f"Load, {name}, DCP over ours", theirs, ours, ">=", target)
        if world == 2:
            ratio(f"Load, {name}, over a raw read", ours, raw, "<=", None if warm else 1.4)


def time_weights(options, folder):
    model = harness.llama(options, layout=None)
    path = Path(anyshard.save(folder / "model", {"model": model}))

    def with_safetensors():
        for file in path.glob("*.safetensors"):
            model.load_state_dict(load_file(file), strict=False)

    harness.set_cache(path, warm=True)
    loaders = partial(anyshard.load, path, {"model": model}), with_safetensors
    samples = [[harness.timed(load) for load in loaders] for _ in range(options.repeats + 1)]
    return [median(column) for column in zip(*samples[1:], strict=True)]


def weights(options, folder):
    ours, theirs = run(1, time_weights, options, folder)
    ratio("Weights into one process, over safetensors", ours, theirs, "<=", 1)


def show(disk, tmpfs):
    from matplotlib.figure import Figure

    print(
        "\n| Seconds | Blocked | Durable, disk | Durable, tmpfs | CPU, disk |\n"
        + "| --- " * 5
        + "|"
    )
    for name, (blocked, durable, cpu) in disk.items():
        print(f"| {name} | {blocked:.3f} | {durable:.2f} | {tmpfs[name][1]:.2f} | {cpu:.2f} |")
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = [
        ("Training blocked", "plain copy", disk, 0),
        ("Durable on disk", "raw write", disk, 1),
        ("Durable on tmpfs", "raw write", tmpfs, 1),
    ]
    colours = ["#b0b0b0", "#1f77b4", *["#e0a060"] * len(PEERS)]
    for axes, (title, floor, table, column) in zip(
        figure.subplots(1, 3, sharey=True), panels, strict=True
    ):
        values = [table[name][column] for name in (floor, "anyshard", *PEERS)]
        axes.bar_label(axes.barh(["floor", "anyshard", *PEERS], values, color=colours), fmt=" %.2f")
        axes.set(title=title, xlabel="seconds", xlim=(0, 1.2 * max(values)))
    axes.invert_yaxis()
    figure.savefig(harness.RUNS / "performance.png", dpi=90)


def main():
    parts = {f.__name__: f for f in (saves, loads, restores, links, weights, trainers, drop_in)}
    parts |= scenarios.PARTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", type=Path, default=harness.RUNS, help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    options = parser.parse_args()
    afterwards = []
    os.makedirs(options.folder, exist_ok=True)
    os.makedirs(harness.RUNS, exist_ok=True)
    print("| Measure | Figures | Result | Target | |\n" + "| --- " * 5 + "|")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            afterwards.append(parts[name](options, Path(folder)))
    for finish in filter(None, afterwards):
        finish()


if __name__ == "__main__":
    main()
