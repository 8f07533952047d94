"""Loads from a page cache in several states, and from storage that is made slow."""

import os
import random
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from statistics import median
from unittest import mock

import harness
import peers
import torch.distributed as dist
from harness import ratio, run, timed

import anyshard
from anyshard.engine.read import read_ahead
from anyshard.storage.local.files import FileReader
from anyshard.storage.local.store import LocalStore

# The size of the runs of a file that are cached or not, and the share that is.
PARTLY_CACHED = {
    "half, in runs of 16 MiB": (16 << 20, 0.5),
    "half, in runs of 256 KiB": (256 << 10, 0.5),
    "nine tenths, in runs of 64 KiB": (64 << 10, 0.9),
}
# The seconds that a request waits, and the bytes a second that a rank gets.
LINKS = {"2 ms and 1 GB/s": (0.002, 1e9), "20 ms and 250 MB/s": (0.02, 250e6)}


def time_fresh(options, path):
    """Three reads in a row after a save.

    A disk may stay slow for seconds after a write. So each series follows a save of its own, and
    only reads at the same place in their series can be compared. Raw reads are quicker, so the
    later ones of their series come sooner after the save than the loads do.
    """
    state, samples = harness.with_adamw(harness.llama(options)), defaultdict(list)
    load, raw = partial(anyshard.load, path, state), partial(peers.RawRead(False), path, state)
    anyshard.save(path, state)
    raw()  # it touches its memory
    for _ in range(options.repeats):
        for series, read in (("as left", load), ("cold", load), ("raw", raw)):
            anyshard.save(path, state)
            for number in (1, 2, 3):
                if series == "cold":
                    harness.set_cache(path, warm=False)
                samples[series, number].append(timed(read))
    return {key: median(found) for key, found in samples.items()}


def cache_partly(path, size, share):
    harness.set_cache(path, warm=False)
    if dist.get_rank() == 0:
        chance = random.Random(0)
        for file in path.rglob("*.safetensors"):
            with open(file, "rb", buffering=0) as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                for at in range(0, file.stat().st_size, size):
                    if chance.random() < share:
                        os.pread(opened.fileno(), size, at)


def time_partly_cached(options, path):
    state, samples = harness.with_adamw(harness.llama(options)), defaultdict(list)
    for _ in range(options.repeats + 1):
        for name, (size, share) in {"cold": (1 << 30, 0), **PARTLY_CACHED}.items():
            cache_partly(path, size, share)
            samples[name].append(timed(partial(anyshard.load, path, state)))
    return {name: median(found[1:]) for name, found in samples.items()}


def restores(options, folder):
    fresh = run(2, time_fresh, options, folder / "fresh")
    for number in (1, 2, 3):
        ours, cold, raw = (fresh[series, number] for series in ("as left", "cold", "raw"))
        ratio(f"Load {number} after a save, over a cold one as soon after", ours, cold, "<=", 1)
        ratio(f"Load {number} after a save, over raw read {number}", ours, raw, "<=", None)
    first, second = fresh["as left", 1], fresh["as left", 2]
    ratio("Load 2 after a save, over load 1", second, first, "<=", None)
    partly = run(2, time_partly_cached, options, folder / "fresh")
    ratio("Load 1 after a save, over a cold one long after", first, partly["cold"], "<=", None)
    for name in PARTLY_CACHED:
        ratio(f"Load with {name} cached, over a cold one", partly[name], partly["cold"], "<=", 1)


@contextmanager
def behind_link(latency, speed):
    """Local files count as a network mount's. A rank's requests wait, and then share its link."""
    open_, read_into, lock, free_at = LocalStore.open, FileReader.read_into, threading.Lock(), 0.0

    def slow_open(*args):
        time.sleep(latency)
        return open_(*args)

    def slow_read(reader, offset, buffers):
        nonlocal free_at
        with lock:
            begins = max(free_at, time.perf_counter() + latency)
            ends = free_at = begins + sum(map(len, buffers)) / speed
        read_into(reader, offset, buffers)
        time.sleep(max(0, ends - time.perf_counter()))

    with (
        mock.patch.multiple(LocalStore, open=slow_open, remote=True),
        mock.patch.object(FileReader, "read_into", slow_read),
    ):
        yield


def time_links(options, path):
    state, samples = harness.with_adamw(harness.llama(options)), defaultdict(list)
    anyshard.save(path, state)
    harness.set_cache(path, warm=True)
    for _ in range(options.repeats):
        for name, link in LINKS.items():
            for size in (read_ahead.AHEAD_BYTES, 0):
                with behind_link(*link), mock.patch.object(read_ahead, "AHEAD_BYTES", size):
                    samples[name, bool(size)].append(timed(partial(anyshard.load, path, state)))
    return {key: median(found) for key, found in samples.items()}


def links(options, folder):
    times = run(2, time_links, options, folder / "checkpoint")
    for name in LINKS:
        ahead, without = times[name, True], times[name, False]
        ratio(f"Load at {name}, over one that does not read ahead", ahead, without, "<=", 1)
