"""Time blocked and extra memory under Paddle's stages 2 and 3 and `split_param`.

    .venv-paddle/bin/python benchmarks/paddle_sharding.py [--quick] [--ranks 2] [--folder PATH]

Each tool saves the same trained model and AdamW state. Paddle's savers block until they have
written, but not synced, their files. Under stage 3 both need the weights gathered first, which
counts as part of their save. Extra memory is the rise of a rank's peak resident memory, at most
over all of a tool's saves, and its share is the state's size over the number of ranks. These
layouts train on a CPU only with the stubs in tests/support/paddle_stubs.py.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from paddle_speed import launch

LAYOUTS = {"stage 2": "os_g", "stage 3": "p_g_os", "split_param": None}
ALLOWANCE = 256e6  # bytes beyond its share that a rank may take


def build(arguments):
    """The bare layer, and the wrapped model and optimizer."""
    import paddle
    import paddle.distributed as dist
    from paddle.distributed import fleet

    from support import paddle_stubs

    paddle_stubs.allow_sharding()
    if level := LAYOUTS[arguments.layout]:
        dist.init_parallel_env()
    else:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": arguments.ranks}
        strategy.hybrid_configs["sharding_configs"].split_param = True
        fleet.init(is_collective=True, strategy=strategy)
    width, depth = (128, 4) if arguments.quick else (1536, 24)
    layer = paddle.nn.Sequential(*[paddle.nn.Linear(width, width) for _ in range(depth)])
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    if level is None:
        return layer, fleet.distributed_model(layer), fleet.distributed_optimizer(optimizer)
    wrapped = dist.sharding.group_sharded_parallel(layer, optimizer, level, segment_size=width)
    return layer, *wrapped[:2]


def tools(layer, model, optimizer, checkpoints, layout):
    """For each, a save that takes a step and a folder."""
    import paddle.distributed as dist

    def ours(step, folder):
        checkpoints.save(step, {"model": model, "optimizer": optimizer})

    def group_sharded(step, folder):
        own = folder / str(dist.get_rank())  # every rank uses the same file names
        dist.sharding.save_group_sharded_model(model, str(own), optimizer)

    def distributed(step, folder):
        if layout == "stage 3":
            model.get_all_parameters()
        weights = layer.sharded_state_dict()
        dist.save_state_dict(weights | optimizer.sharded_state_dict(weights), str(folder))

    found = {"anyshard": ours, "save_state_dict": distributed}
    return found | ({"save_group_sharded_model": group_sharded} if LAYOUTS[layout] else {})


def resident(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


def work(arguments):
    import paddle
    import paddle.distributed as dist

    import anyshard

    layer, model, optimizer = build(arguments)
    root, rank = Path(arguments.folder), dist.get_rank()

    def train():
        model(paddle.rand([2, layer[0].weight.shape[0]])).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    train()
    results = {}
    with anyshard.Checkpointer(root / "anyshard", keep=1) as checkpoints:
        for name, save in tools(layer, model, optimizer, checkpoints, arguments.layout).items():
            times, extra, first = [], 0, resident("VmRSS")
            for step in range(1, 2 + arguments.repeats):  # the first warms the tool up
                folder = root / "theirs"
                # anyshard keeps its staging buffer between saves, so count from before its first.
                before = first if name == "anyshard" else resident("VmRSS")
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                dist.barrier()
                began = time.perf_counter()
                save(step, folder)
                times.append(time.perf_counter() - began)
                checkpoints.wait()
                extra = max(extra, resident("VmHWM") - before)
                dist.barrier()
                if rank == 0:
                    shutil.rmtree(folder, ignore_errors=True)
                if name != "anyshard" and arguments.layout == "stage 3":
                    train()  # which releases the gathered weights
            results[name] = {"blocked": statistics.median(times[1:]), "extra": extra}
    size = 3 * 4 * sum(int(parameter._numel()) for parameter in layer.parameters())
    (root / f"times-{rank}.json").write_text(json.dumps({"size": size, "tools": results}))
    dist.barrier()


def report(layout, ranks):
    """Print the slowest and the largest rank's figures. Returns the targets that were missed."""
    share = ranks[0]["size"] / len(ranks)
    worst = {
        name: [max(rank["tools"][name][m] for rank in ranks) for m in ("blocked", "extra")]
        for name in ranks[0]["tools"]
    }
    ours, limit = worst["anyshard"], share + ALLOWANCE
    print(f"{layout}, {len(ranks)} ranks, a share of {share / 1e6:.0f} MB")
    print(f"{'':28}{'blocked, s':>12}{'times ours':>12}{'extra, MB':>12}{'of share + 256 MB':>20}")
    for name, (blocked, extra) in worst.items():
        cells = f"{blocked:12.3f}{blocked / ours[0]:11.1f}x{extra / 1e6:12.0f}{extra / limit:20.2f}"
        print(f"  {name:26}{cells}")
    missed = [f"{layout} against {name}" for name, theirs in worst.items() if theirs[0] < ours[0]]
    return [*missed, f"memory under {layout}"] if ours[1] > limit else missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="1 MB instead of 680; no verdict")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layout", choices=LAYOUTS, help="only this one")
    parser.add_argument("--folder", help="where to write; by default a temporary folder")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments)
    missed = []
    for layout in [arguments.layout] if arguments.layout else LAYOUTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            missed += report(layout, launch(arguments, Path(folder), "--layout", layout))
    if missed and not arguments.quick:
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
