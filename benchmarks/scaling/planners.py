"""The real planners and manifest code on Llama's shapes. No data moves, and no ranks meet."""

import time
import zlib
from functools import partial

import numpy as np
from harness import row
from msgspec import msgpack

from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.plan import ReadRequest, ReadTarget, plan_load
from anyshard.engine.save.census import group_locally
from anyshard.engine.save.gather import GatherPlan
from anyshard.engine.save.plan import make_plan
from anyshard.engine.save.replicas import ReplicaCheck, Vote, count_votes
from anyshard.engine.save.schedule import steps_backwards
from anyshard.format import manifest as manifests
from anyshard.format.sidecar import ShardRecord, decode_sidecar, encode_sidecar
from anyshard.ranks.team import Team
from anyshard.storage import open_store
from scaling.job import PER_HOST
from scaling.llama import LLAMA_8B, LLAMA_70B, PER_RANK, census_messages, structure
from support.counted_ranks import Place


def _exchange(weights, world, tensor_parallel):
    """The model files of a save, and the steps in which their weights are exchanged."""
    census = census_messages(weights, world, tensor_parallel, PER_HOST).census()
    files = make_plan(census, PER_RANK, 0).files
    return files, list(steps_backwards(files, world))


def busiest_host(world):
    """The bytes of Llama-70B's weights that it receives, their mean, and the largest tensor's."""
    files, steps = _exchange(LLAMA_70B, world, PER_HOST)
    by_host = sum(step.received for step in steps).reshape(-1, PER_HOST).sum(axis=1)
    return by_host.max(), by_host.mean(), max(w.nbytes for file in files for w in file.weights)


def critical_path(tensor_parallel):
    """For Llama-8B on 8 ranks, as a multiple of what a rank sends on average.

    Each step lasts as long as the most that any rank sends or receives in it.
    """
    _, steps = _exchange(LLAMA_8B, 8, tensor_parallel)
    path = sum(max(step.sent.max(), step.received.max()) for step in steps)
    return path / np.mean(sum(step.sent for step in steps))


def print_times(world):
    """Each figure is the work of one rank. What the others would send is made beforehand."""
    messages = census_messages(LLAMA_70B, world, PER_HOST, PER_HOST)

    def first_plan(rank):
        group_locally(structure(LLAMA_70B, Place(rank, world, PER_HOST)))
        census = messages.census()
        plan = make_plan(census, PER_RANK, rank)
        list(plan.provided_shards()), ReplicaCheck(census, rank)
        return census, plan

    tried = [_clock(partial(first_plan, rank)) for rank in (0, PER_HOST + 1, world - 1)]
    (census, plan), _ = tried[0]
    planning = max(seconds for _, seconds in tried)
    _, scheduling = _clock(partial(GatherPlan, plan.files, 0, world))
    print("| Measure | Figures | Result | Target | |\n" + "| --- " * 5 + "|")
    figures = f"{len(plan.tensors)} tensors; {scheduling:.2g} s of it in the background"
    row("First plan", figures, planning + scheduling, "<=", 10, " s")
    row("A later save's planning", "on rank 0", 1000 * _later_plan(world), "<=", 50, " ms")
    manifest = _manifest(plan)
    row("Manifest", f"{len(plan.files)} files", len(manifest) / 1e6, "<=", 16, " MB")
    for name, place in (
        ("the same layout", Place(77 % world, world, PER_HOST)),
        ("half the ranks, TP 4", Place(77 % (world // 2), world // 2, 4)),
    ):
        row(f"A rank's load plan, {name}", *_load_plan(manifest, census, place), "<=", 2, " s")
    received = len(zlib.compress(messages.outlines))
    print(f"\nCensus: each rank sends {len(messages.outlines) // world} bytes", end=" ")
    print(f"and receives {received / 1e3:.0f} kB, once.")


def _clock(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def _later_plan(world):
    """The seconds to find that the structure is as before, and to count the votes on replicas."""
    before, now = (structure(LLAMA_70B, Place(0, world, PER_HOST)) for _ in range(2))
    votes, decode = [msgpack.encode(Vote(bytes(16), []))] * world, msgpack.Decoder(Vote).decode
    return _clock(lambda: (before == now, count_votes(list(map(decode, votes)))))[1]


def _manifest(plan):
    blob, token = manifests.Blob(4096, "0" * 16), "0" * 12
    manifest = manifests.Manifest(
        step=1,
        sequence=1,
        token=token,
        created="",
        world_size=plan.world_size,
        files=[manifests.DataFile(file.path(token), 10**12, blob, blob) for file in plan.files],
        cuts=plan.cuts,
        rank_sets=plan.rank_sets,
        tensors=plan.tensors,
    )
    return manifests.encode_manifest(manifest)


def _load_plan(data, census, place):
    """What a rank reads to plan its load, and the seconds that the planning takes."""
    manifest, decoding = _clock(lambda: manifests.decode_manifest(data, "manifest"))
    source = _MadeUpSource(manifest, census)
    requests = [
        ReadRequest(spec.name, [ReadTarget(box, spec.dtype, print) for box in layout.boxes])
        for spec, layout in structure(LLAMA_70B, place)
        if spec.name not in PER_RANK
    ]
    _, planning = _clock(partial(plan_load, Team(), source, requests))
    figures = f"{len(source._sidecars)} sidecars, {source.fetched / 1e6:.1f} MB"
    return figures, decoding + planning - source.making


class _MadeUpSource(NativeSource):
    """Decodes the sidecars that a rank would fetch. `making` them is to be taken off the clock."""

    def __init__(self, manifest, census):
        super().__init__(manifest, Fetcher(open_store("nowhere")))
        self.fetched, self.making = 0, 0.0
        self._census, self._common = census, make_plan(census, PER_RANK, 0)

    def read_details(self, team, files):
        for number in set(files) - self._sidecars.keys():
            (data, size), seconds = _clock(partial(self._sidecar, number))
            self._sidecars[number] = decode_sidecar(data, size, "sidecar")
            self.fetched += len(data)
            self.making += seconds

    def _sidecar(self, number):
        """A file's sidecar, and the size of its data. Only its writer plans a state file."""
        is_state = number < self.world_size
        plan = make_plan(self._census, PER_RANK, number) if is_state else self._common
        file = plan.files[number]
        shards = [(s.key, s.dtype, s.box.shape if s.box else (99,)) for s in file.shards]
        shards += [(w.key, w.dtype, w.shape) for w in file.weights]
        records, end = {}, 0
        for key, dtype, shape in shards:
            record = records[key] = ShardRecord(dtype, shape, end)
            record.checksums, end = "0" * 16 * len(record.block_sizes()), end + record.nbytes
        return encode_sidecar(records), end
