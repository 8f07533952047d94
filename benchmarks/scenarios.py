"""The speed benchmark's special cases."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import fmean, median

import harness
import peers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import ratio, row, run, timed
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import anyshard


def _first_save(options, folder):
    state, blocked = harness.with_adamw(harness.llama(options), stepped=False), []
    with anyshard.Checkpointer(folder, keep=1) as checkpoints:
        checkpoints.restore(state)
        for _ in range(3):
            harness.step(state)
        for step in range(4):
            blocked.append(timed(lambda: checkpoints.save(step, state)))  # noqa: B023
            checkpoints.wait()
    harness.discard(folder)
    return blocked[0], median(blocked[1:])


def first(options, folder):
    results = [run(2, _first_save, options, folder / "run") for _ in range(min(options.repeats, 3))]
    first, later = (median(column) for column in zip(*results, strict=True))
    ratio("First save over a later one", first, later, "<=", 2)


def _memory(options, folder, loading):
    state = harness.with_adamw(harness.llama(options))
    with harness.extra_memory() as extra, anyshard.Checkpointer(folder) as checkpoints:
        checkpoints.restore(state) if loading else checkpoints.save(1, state)
    return extra[0] / 1e6, sum(tensor.nbytes for tensor in harness.local_tensors(state)) / 1e6


def memory(options, folder):
    extra, share = run(2, _memory, options, folder, False)
    row(
        "Memory of a save beyond the share",
        f"share {share:.0f} MB",
        extra - share,
        "<=",
        256,
        " MB",
    )
    row("Memory of a load", "", run(2, _memory, options, folder, True)[0], "<=", 256, " MB")


def _python_step():
    began, total = time.perf_counter(), 0
    for i in range(200_000):
        total += i * i % 7
    return time.perf_counter() - began


def _slowdown(start):
    """The percentage by which steps slow down while `start`'s future is pending, and its time."""
    idle, busy = [_python_step() for _ in range(30)], []
    future = start()
    while not busy or not future.done():
        busy.append(_python_step())
    idle += [_python_step() for _ in range(30)]
    return 100 * (fmean(busy) / fmean(idle) - 1), sum(busy)


def _interference(options, folder, tiny):
    state = _many(options, 5000) if tiny else harness.with_adamw(harness.llama(options))
    raw, samples = peers.RawWrite(state, folder / "raw"), []
    with anyshard.Checkpointer(folder / "run", keep=1) as checkpoints, ThreadPoolExecutor() as pool:
        for step in range(options.repeats + 1):
            ours = _slowdown(partial(checkpoints.save, step, state))
            samples.append((*ours, _slowdown(partial(pool.submit, raw.begin))[0]))
            harness.discard(raw.path)
    return [median(column) for column in zip(*samples[1:], strict=True)]


def interference(options, folder):
    for name, tiny in (("", False), (", 20,000 tiny tensors", True)):
        ours, seconds, raw = run(1, _interference, options, folder / str(tiny), tiny)
        figures = f"one rank, in flight for {seconds:.1f} s"
        row(f"Python step slowed by a save{name}", figures, ours, "<=", 5 if tiny else None, "%")
        if not tiny:
            figures = f"a raw write {raw:.1f}%"
            row("The same, beyond a raw write", figures, ours - raw, "<=", 3, " points")


def _many(options, count, size=64):
    """With Adam's three tensors for each parameter, four times `count` tensors."""
    count = count // 20 if options.quick else count
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(torch.rand(size, device=options.device) for _ in range(25))
        for _ in range(max(1, count // 25))
    )
    holder = torch.nn.Sequential(model)
    if dist.get_world_size() > 1:
        fully_shard(holder, mesh=init_device_mesh(options.device, (dist.get_world_size(),)))
    return harness.with_adamw(holder)


def _save_and_load(options, folder, count, size, kinds, repeats):
    state, results = _many(options, count, size), []
    for kind in kinds:
        with closing(kind(state, folder / kind.__name__)) as contender:
            samples = []
            for _ in range(repeats + 1):
                save = timed(lambda: (contender.begin(), contender.end()))
                harness.set_cache(contender.path, warm=True)
                samples.append((save, timed(lambda: kind.load(contender.path, state))))  # noqa: B023
                harness.discard(contender.path)
            results.append([median(column) for column in zip(*samples[1:], strict=True)])
    return results


def _blocked(options, folder):
    state, samples = _many(options, 5000), []
    with closing(peers.Anyshard(state, folder)) as ours:
        copy = peers.Copy(state, folder)
        for _ in range(options.repeats + 1):
            blocked = timed(ours.begin)
            ours.end()
            samples.append((blocked, timed(copy.begin)))
    return [median(column) for column in zip(*samples[1:], strict=True)]


def tiny(options, folder):
    ours, copy = run(2, _blocked, options, folder / "blocked")
    ratio("20,000 tiny tensors, blocked, over a plain copy", ours, copy, "<=", 3)
    ours, theirs = run(2, _save_and_load, options, folder, 5000, 64, (peers.Anyshard, peers.Dcp), 1)
    for what, a, b in zip(("save", "load"), ours, theirs, strict=True):
        ratio(f"20,000 tiny tensors, {what}, DCP over ours", b, a, ">=", 5)


def growth(options, folder):
    def seconds(count, size):
        return run(
            2, _save_and_load, options, folder, count, size, [peers.Anyshard], options.repeats
        )[0]

    for name, small, large in (
        ("bytes", (50, 270_000), (50, 2_700_000)),
        ("tensors", (500, 64), (5000, 64)),
    ):
        for what, a, b in zip(("save", "load"), seconds(*small), seconds(*large), strict=True):
            ratio(f"Ten times the {name}, {what}", b, a, "<=", 11)


def _lora(options, folder):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    state = harness.with_adamw(harness.llama(options, adapt=lambda m: get_peft_model(m, config)))
    written, process = [], harness.psutil.Process()
    with anyshard.Checkpointer(folder) as checkpoints:
        for step in (1, 2):
            harness.step(state)
            before = process.io_counters().write_bytes
            checkpoints.save(step, state).result()
            written.append(harness.across_ranks(process.io_counters().write_bytes - before, sum))
    return written


def lora(options, folder):
    first, second = run(2, _lora, options, folder)
    figures = f"{first / 1e6:.0f} MB, {second / 1e6:.1f} MB"
    row("Bytes written by a LoRA run's second save", figures, 100 * second / first, "<=", 5, "%")


def _s3(options, environment, url):
    os.environ.update(environment)
    state, samples = harness.with_adamw(harness.llama(options)), []
    with anyshard.Checkpointer(f"{url}/ours", keep=1) as checkpoints:

        def dcp_save():
            writer = FsspecWriter(f"{url}/dcp", thread_count=2, sync_files=False)
            dcp.save(peers.dcp_state(state), storage_writer=writer)

        def dcp_load():
            # By default s3fs reads 50 MB ahead for every tensor, which is many times slower.
            tuned = {"default_block_size": 8 << 20, "default_cache_type": "background"}
            peers.Dcp.load(None, state, FsspecReader(f"{url}/dcp", **tuned))

        works = [
            lambda: checkpoints.save(len(samples), state).result(),
            dcp_save,
            lambda: anyshard.load(f"{url}/ours", state),
            dcp_load,
        ]
        for _ in range(min(options.repeats, 3)):
            samples.append([timed(work) for work in works])
    return [median(column) for column in zip(*samples, strict=True)]


def s3(options, folder):
    from support.s3 import Server

    with Server(folder) as server:
        times = run(2, _s3, options, server.environment(), server.url())
    for what, (a, b) in (("save", times[:2]), ("load", times[2:])):
        ratio(f"S3 on loopback, {what}, DCP over ours", b, a, ">=", 1)


PARTS = {f.__name__: f for f in (first, memory, interference, tiny, growth, lora, s3)}
