"""Blocked, durable and load times in Paddle, beside `paddle.save` and its distributed checkpoint.

    .venv-paddle/bin/python benchmarks/paddle_speed.py [--quick] [--ranks 2] [--folder PATH]

Every tool saves the same model and AdamW state to the same disk, and is durable only once its
files and their folder are synced. Paddle's own calls do not sync, so that is done for them after
they return, and does not count as blocked. Loads are from a warm cache, into live state.
`save_state_dict(async_save=True)` is absent because it fails on a CPU. `load_state_dict` moves
tensors to a GPU whether there is one or not; here that move is free.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.ports import reserved

MEASURES = ("blocked", "durable", "load")


def build(arguments):
    """Matrices cut over a mesh of all ranks, which both distributed checkpointers can reshard."""
    import paddle
    import paddle.distributed as dist

    width, depth = (128, 4) if arguments.quick else (1024, 32)
    sizes = [(width, 2 * width), (2 * width, width)] * depth
    model = paddle.nn.Sequential(*[paddle.nn.Linear(*size) for size in sizes])
    optimizer_of = lambda: paddle.optimizer.AdamW(parameters=model.parameters())  # noqa: E731
    if arguments.ranks == 1:
        optimizer = optimizer_of()
    else:
        mesh = dist.ProcessMesh(list(range(arguments.ranks)), dim_names=["x"])
        for index, layer in enumerate(model):
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1 - index % 2)])
            layer.bias = dist.shard_tensor(layer.bias, mesh, [dist.Replicate()])
        optimizer = dist.shard_optimizer(optimizer_of())
    model(paddle.rand([2, width])).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    return model, optimizer


def sync(folder, rank):
    """A rank's own files, and the folders that name them."""
    files = [path for path in folder.iterdir() if path.name.startswith((f"{rank}_", f"{rank}."))]
    files = [path for path in files if path.suffix != ".lock"]
    for path in (*files, folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def tools(model, optimizer, root, stack):
    """For each: a save that returns a wait for durability, and a load."""
    import paddle
    import paddle.distributed as dist

    import anyshard

    rank, state = dist.get_rank(), {"model": model, "optimizer": optimizer}
    checkpoints = stack.enter_context(anyshard.Checkpointer(root / "anyshard"))

    def ours(step, folder):
        checkpoints.save(step, state)
        return checkpoints.wait

    def flat():
        return {**model.state_dict(), **optimizer.state_dict()}

    def local():
        return {k: t._local_value() if t.is_dist() else t for k, t in flat().items()}

    def plain(step, folder):
        paddle.save(local(), str(folder / f"{rank}.pdparams"))
        return lambda: sync(folder, rank)

    def plain_load(folder):
        saved = paddle.load(str(folder / f"{rank}.pdparams"), return_numpy=True)
        for key, tensor in local().items():
            tensor.get_tensor().set(saved[key], paddle.CPUPlace())

    def distributed(step, folder):
        dist.save_state_dict(flat(), str(folder))
        return lambda: sync(folder, rank)

    def distributed_load(folder):
        with patch.object(paddle.Tensor, "cuda", lambda tensor: tensor):
            dist.load_state_dict(flat(), str(folder))

    return {
        "anyshard": (ours, lambda _: checkpoints.restore(state)),
        "paddle.save": (plain, plain_load),
        "save_state_dict": (distributed, distributed_load),
    }


def work(arguments):
    import paddle.distributed as dist

    many, root = arguments.ranks > 1, Path(arguments.folder)
    if many:
        dist.init_parallel_env()
    barrier = dist.barrier if many else lambda: None
    times = {}
    with ExitStack() as stack:
        contenders = tools(*build(arguments), root, stack)
        for step in range(1 + arguments.repeats):  # the first round warms every tool up
            for number, (name, (save, load)) in enumerate(contenders.items()):
                folder = root / f"{number}-{step}"
                folder.mkdir(exist_ok=True)
                barrier()
                began = time.perf_counter()
                finish = save(step + 1, folder)
                blocked = time.perf_counter() - began
                finish()
                barrier()
                durable = time.perf_counter() - began
                if step == arguments.repeats:
                    for path in root.rglob("*.safetensors"):  # direct writes leave them cold
                        path.read_bytes()
                    load(folder)
                    loads = []
                    for _ in range(arguments.repeats):
                        barrier()
                        began = time.perf_counter()
                        load(folder)
                        barrier()
                        loads.append(time.perf_counter() - began)
                    times.setdefault(name, {})["load"] = loads
                if step:
                    times.setdefault(name, {}).setdefault("blocked", []).append(blocked)
                    times[name].setdefault("durable", []).append(durable)
                if dist.get_rank() == 0:
                    shutil.rmtree(folder)
                    shutil.rmtree(root / f"anyshard/checkpoint-{step}", ignore_errors=True)
                    os.sync()
    (root / f"times-{dist.get_rank()}.json").write_text(json.dumps(times))
    barrier()


def launch(arguments, folder, *options):
    command = [sys.executable, *sys.argv, *options, "--worker", "--folder", str(folder)]
    with ExitStack() as stack, open(folder / "log", "w") as log:
        ports = stack.enter_context(reserved(arguments.ranks + 1))
        master, *endpoints = [f"127.0.0.1:{port}" for port in ports]
        ranks = []
        for rank, endpoint in enumerate(endpoints):
            variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            if arguments.ranks > 1:
                variables |= {
                    "PADDLE_TRAINER_ID": str(rank),
                    "PADDLE_RANK_IN_NODE": str(rank),
                    "PADDLE_TRAINERS_NUM": str(arguments.ranks),
                    "PADDLE_CURRENT_ENDPOINT": endpoint,
                    "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
                    "PADDLE_MASTER": master,
                    "PADDLE_DISTRI_BACKEND": "gloo",
                }
            ranks.append(
                subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
            )
            stack.callback(ranks[-1].kill)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
    if any(codes):
        sys.exit(f"a rank failed:\n{(folder / 'log').read_text()[-3000:]}")
    return [json.loads(path.read_text()) for path in folder.glob("times-*.json")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="3 MB instead of 1.6 GB; no verdict")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default a temporary folder")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        ranks = launch(arguments, Path(folder))
    medians = {
        name: [max(statistics.median(rank[name][m]) for rank in ranks) for m in MEASURES]
        for name in ranks[0]
    }
    ours = medians["anyshard"]
    print(f"{arguments.ranks} ranks; median seconds of the slowest rank, and times ours")
    print(f"{'':24}" + "".join(f"{measure:>18}" for measure in MEASURES))
    for name, theirs in medians.items():
        cells = (f"{t:10.3f} {t / o:6.1f}x" for t, o in zip(theirs, ours, strict=True))
        print(f"{name:24}" + "".join(cells))
    behind = [
        f"{measure} against {name}"
        for name, theirs in medians.items()
        for measure, t, o in zip(MEASURES, theirs, ours, strict=True)
        if t < o
    ]
    if behind and not arguments.quick:
        sys.exit(f"MISSED: behind on {', '.join(behind)}")


if __name__ == "__main__":
    main()
