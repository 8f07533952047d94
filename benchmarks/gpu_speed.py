"""The measurements of `gpu_check.py`. Each part runs in a process of its own, on one device."""

import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import anyshard

_BYTES_PER_WEIGHT = 12  # in fp32, with AdamW's two moments


def shapes(gigabytes):
    """Layers in a Llama's proportions, as many as make a state of at least that size."""
    width = 2048 if gigabytes >= 1 else 256
    inner, heads = width * 11 // 4, width // 8
    layer = [(width, width), (heads, width), (inner, width), (width,)] * 2 + [(width, inner)]
    found = []
    while state_bytes(found) < gigabytes * 1e9:
        found += layer
    return found


def state_bytes(shapes):
    return _BYTES_PER_WEIGHT * sum(torch.Size(shape).numel() for shape in shapes)


def timed(action):
    torch.accelerator.synchronize()
    began = time.perf_counter()
    action()
    torch.accelerator.synchronize()
    return time.perf_counter() - began


class Bench:
    """A model with AdamW's state on the device, and a folder for its checkpoints."""

    def __init__(self, device, folder, gigabytes):
        self.device, self.folder = device, folder
        weights = [torch.randn(shape, device=device) for shape in shapes(gigabytes)]
        self.model = torch.nn.ParameterList(weights)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer}
        for weight in self.model:
            weight.grad = weight.detach()
        self.optimizer.step()

    def tensors(self):
        fields = self.optimizer.state.values()
        moments = [one[name] for one in fields for name in ("exp_avg", "exp_avg_sq")]
        return [tensor.detach() for tensor in (*self.model, *moments)]

    def time_save(self, start):
        """Seconds blocked, and until durable. `start` returns the function that waits."""
        torch.accelerator.synchronize()
        began = time.perf_counter()
        wait = start()
        blocked = time.perf_counter() - began
        wait()
        return blocked, time.perf_counter() - began

    def time_load(self, path, load):
        """Into zeroed tensors, with the files out of the page cache. Raises if it was wrong."""

        def sums():
            return [tensor.view(torch.int32).sum().item() for tensor in self.tensors()]

        expected = sums()
        for tensor in self.tensors():
            tensor.zero_()
        for file in filter(Path.is_file, path.rglob("*")):
            with open(file, "rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        seconds = timed(load)
        assert sums() == expected, "the load gave other values than were saved"
        return seconds


def bus(bench):
    """The floor: as many bytes as the state has, in flat copies of one pinned buffer."""
    total = sum(tensor.nbytes for tensor in bench.tensors())
    host = torch.empty(min(total, 1 << 28), dtype=torch.uint8, pin_memory=True)
    flat = torch.empty(len(host), dtype=torch.uint8, device=bench.device)

    def copy(source, target):
        for done in range(0, total, len(host)):
            target[: total - done].copy_(source[: total - done], non_blocking=True)

    yield "Bus, to the host", min(timed(lambda: copy(flat, host)) for _ in range(3))
    yield "Bus, to the device", min(timed(lambda: copy(host, flat)) for _ in range(3))


def _two_saves(bench, name, start, clear):
    """`start(step)` begins a save, and `clear(step)` frees its space on the disk."""
    blocked, _ = bench.time_save(lambda: start(1))
    yield f"{name}, first save: blocked", blocked
    clear(1)
    bench.optimizer.step()
    blocked, durable = bench.time_save(lambda: start(2))
    yield f"{name}, second save: blocked", blocked
    yield f"{name}, second save: durable", durable


def _checkpointer(bench, name, overlap):
    with anyshard.Checkpointer(bench.folder, overlap=overlap) as checkpoints:
        yield from _two_saves(
            bench,
            name,
            start=lambda step: checkpoints.save(step, bench.state).result,
            clear=lambda step: shutil.rmtree(bench.folder / f"checkpoint-{step}"),
        )


def ours(bench):
    yield from _checkpointer(bench, "anyshard", overlap=False)
    path = bench.folder / "checkpoint-2"
    yield "anyshard, cold load", bench.time_load(path, lambda: anyshard.load(path, bench.state))


def ours_with_overlap(bench):
    yield from _checkpointer(bench, "anyshard with overlap", overlap=True)


def ours_without_snapshot(bench):
    yield "`anyshard.save`", timed(lambda: anyshard.save(bench.folder / "saved", bench.state))


def _dcp_state(bench):
    model, optimizer = get_state_dict(bench.model, bench.optimizer)
    return {"model": model, "optimizer": optimizer}


def _dcp_saves(bench, name, **options):
    def start(step):
        path = bench.folder / str(step)
        return dcp.async_save(_dcp_state(bench), checkpoint_id=path, **options).result

    yield from _two_saves(bench, name, start, lambda step: shutil.rmtree(bench.folder / str(step)))


def dcp_with_defaults(bench):
    def load():
        dcp.load(loaded := _dcp_state(bench), checkpoint_id=bench.folder / "2")
        parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
        set_state_dict(bench.model, bench.optimizer, **parts)

    yield from _dcp_saves(bench, "DCP")
    yield "DCP, cold load", bench.time_load(bench.folder / "2", load)


def dcp_tuned(bench):
    """With a reused, pinned copy of the state. Torch 2.11's `DefaultStager` cannot be reused."""
    writer = dcp.FileSystemWriter(bench.folder, thread_count=4, cache_staged_state_dict=True)
    yield from _dcp_saves(bench, "DCP tuned", storage_writer=writer)


def offload(bench):
    """The moments, which are two thirds of the state, cross the bus in each direction."""
    yield "Optimizer step", min(timed(bench.optimizer.step) for _ in range(3))
    anyshard.offload(bench.optimizer)
    yield "Optimizer step, offloaded", min(timed(bench.optimizer.step) for _ in range(3))


# If time runs out, the last are left out.
PARTS = [bus, ours, dcp_with_defaults, offload, ours_with_overlap, dcp_tuned, ours_without_snapshot]


def measure(device, part, folder, gigabytes, results):
    """Appends each figure to the file `results` at once, so that a timeout does not lose it."""
    for name, seconds in part(Bench(device, folder, gigabytes)):
        with open(results, "a") as file:
            print(name, seconds, sep="\t", file=file)
