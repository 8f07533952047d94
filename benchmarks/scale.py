"""The real planner and manifest code for simulated ranks: Llama-70B with Adam under FSDP x TP.

No data moves. Each figure is the work of one rank, for the busiest of a few that are tried; what
the other ranks would send is made beforehand, and its decoding is counted.
"""

import argparse
import time
from functools import partial

from harness import row
from msgspec import msgpack

from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.plan import ReadRequest, ReadTarget, plan_load
from anyshard.engine.save.census import Outline, build_census, group_locally
from anyshard.engine.save.gather import needs_transport, plan_rounds
from anyshard.engine.save.plan import make_plan
from anyshard.engine.save.replicas import ReplicaCheck, disputed
from anyshard.engine.shards import EntrySpec
from anyshard.format import manifest as manifests
from anyshard.format.sidecar import ShardRecord, decode_sidecar, encode_sidecar
from anyshard.layout import Box, Layout
from anyshard.ranks.team import Team
from anyshard.storage import open_store

WIDTH, HIDDEN, VOCABULARY, LAYERS = 8192, 28672, 128256, 80
LAYER = {  # each weight's shape, and the dimension that TP cuts
    "q": ((WIDTH, WIDTH), 0),
    "k": ((1024, WIDTH), 0),
    "v": ((1024, WIDTH), 0),
    "o": ((WIDTH, WIDTH), 1),
    "gate": ((HIDDEN, WIDTH), 0),
    "up": ((HIDDEN, WIDTH), 0),
    "down": ((WIDTH, HIDDEN), 1),
    "input_norm": ((WIDTH,), None),
    "post_attention_norm": ((WIDTH,), None),
}
WEIGHTS = {f"model.layers.{i}.{k}_proj.weight": v for i in range(LAYERS) for k, v in LAYER.items()}
WEIGHTS |= dict.fromkeys(["embed.weight", "head.weight"], ((VOCABULARY, WIDTH), 0))
WEIGHTS["norm.weight"] = ((WIDTH,), None)


def layout(shape, dim, rank, world, tp):
    offset, size = [0] * len(shape), list(shape)
    for along, count, index in ((dim, tp, rank % tp), (0, world // tp, rank // tp)):
        if along is not None:
            step = -(-size[along] // count)
            offset[along] += index * step
            size[along] = max(0, min(step, size[along] - index * step))
    return Layout.box(shape, Box(tuple(offset), tuple(size)))


def structure(rank, world, tp):
    layouts = {form: layout(*form, rank, world, tp) for form in set(WEIGHTS.values())}
    found = [(EntrySpec("rng/torch", "value", "own"), Layout.whole(()))]
    for name, form in WEIGHTS.items():
        found.append(
            (EntrySpec(f"model/{name}", "float32", "parameter", "torch", name), layouts[form])
        )
        for field in ("exp_avg", "exp_avg_sq"):
            found.append(
                (EntrySpec(f"optimizer/model/{name}/{field}", "float32", "moment"), layouts[form])
            )
        found.append(
            (EntrySpec(f"optimizer/model/{name}/step", "float32", "state"), Layout.whole(()))
        )
    return found


def sidecar(plan, file):
    shards = [(s.key, s.dtype, s.box.shape if s.box else (99,)) for s in file.shards]
    shards += [(w.key, w.dtype, w.shape) for w in file.weights]
    records, end = {}, 0
    for key, dtype, shape in shards:
        record = records[key] = ShardRecord(dtype, shape, end)
        record.checksums, end = "0" * 16 * len(record.block_sizes()), end + record.nbytes
    return encode_sidecar(records), end


class Simulated(NativeSource):
    """Decodes the sidecars that a rank would fetch. Making them is taken off the clock."""

    def __init__(self, manifest, census, own):
        super().__init__(manifest, Fetcher(open_store("nowhere")))
        self.census, self.own, self.made, self.fetched, self.idle = census, own, {}, 0, 0.0
        self.common = make_plan(census, own, 0)

    def read_details(self, team, files):
        for number in set(files) - self._sidecars.keys():
            began = time.perf_counter()
            plan = (
                make_plan(self.census, self.own, number)
                if number < self.world_size
                else self.common
            )
            data, size = sidecar(plan, plan.files[number])
            self.idle += time.perf_counter() - began
            self._sidecars[number] = decode_sidecar(data, size, "sidecar")
            self.fetched += len(data)
        return []


def clock(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4096)
    world, tp, own = parser.parse_args().ranks, 8, frozenset({"rng/torch"})
    outlines, local_groups, known = [], {}, {}
    for rank in range(world):
        # Ranks whose boxes coincide alike have the same local groups, so only the boxes are new.
        layouts = {
            form: layout(*form, rank, world, tp) for form in sorted(set(WEIGHTS.values()), key=str)
        }
        boxes = [(one.shape, one.boxes) for one in layouts.values()]
        pattern = tuple(boxes.index(one) for one in boxes)
        if pattern not in known:
            outline, theirs = group_locally(structure(rank, world, tp))
            local_groups |= theirs
            place = {(s.shape, outline[k]): k for k, s in theirs.items()}
            known[pattern] = outline, [place[one] for one in boxes]
        first, keys = known[pattern]
        outlines.append(first | {key: one[1] for key, one in zip(keys, boxes, strict=True)})
    message = msgpack.encode(outlines)

    def first_plan(rank):
        group_locally(structure(rank, world, tp))
        census = build_census(msgpack.decode(message, type=list[Outline]), local_groups)
        plan = make_plan(census, own, rank)
        list(plan.provided_shards()), needs_transport(plan.files)
        return census, plan, ReplicaCheck(census, rank), plan_rounds(plan.files, rank)

    tried = [clock(lambda rank=rank: first_plan(rank)) for rank in (0, 9, world - 1)]
    (census, plan, _, rounds), _ = tried[0]
    print("| Measure | Figures | Result | Target | |\n" + "| --- " * 5 + "|")
    row("First plan", f"{len(plan.tensors)} tensors", max(t for _, t in tried), "<=", 10, " s")

    shared = [(n, group) for n, group in enumerate(census.groups) if group.writers.shape[1] > 1]
    votes = [
        msgpack.encode([f"{n} {i} {'0' * 32}" for n, group in shared for i in group.held_by(r)])
        for r in range(world)
    ]
    before, now = structure(0, world, tp), structure(0, world, tp)
    _, later = clock(
        lambda: (before == now, disputed([msgpack.decode(v, type=list[str]) for v in votes]))
    )
    row(
        "A later save's planning",
        "on rank 0, which reduces the votes",
        1000 * later,
        "<=",
        50,
        " ms",
    )

    blob = manifests.Blob(4096, "0" * 16)
    files = [manifests.DataFile(file.path("0" * 12), 10**9, blob, blob) for file in plan.files]
    data = manifests.encode_manifest(
        manifests.Manifest(
            step=1, sequence=1, token="0" * 12, created="", world_size=world, files=files,
            cuts=plan.cuts, rank_sets=plan.rank_sets, tensors=plan.tensors,
        )
    )  # fmt: skip
    row("Manifest", f"{len(files)} files", len(data) / 1e6, "<=", 16, " MB")

    for name, new_world, new_tp in (
        ("the same layout", world, tp),
        ("half the ranks, TP 4", world // 2, 4),
    ):
        manifest, seconds = clock(lambda: manifests.decode_manifest(data, "manifest"))
        source = Simulated(manifest, census, own)
        requests = [
            ReadRequest(spec.name, [ReadTarget(box, spec.dtype, print) for box in local.boxes])
            for spec, local in structure(77, new_world, new_tp)[1:]
        ]
        _, more = clock(partial(plan_load, Team(), source, requests))
        figures = f"{len(source._sidecars)} sidecars, {source.fetched / 1e6:.1f} MB"
        row(f"A rank's load plan, {name}", figures, seconds + more - source.idle, "<=", 2, " s")

    def traffic(side):
        messages = [m for r in rounds for peer, m in getattr(r, side).items() if peer != 0]
        nbytes = sum(copy.nbytes for message in messages for copy in message)
        return f"{len(messages)} messages, {nbytes / 1e6:.0f} MB"

    print(f"\nCensus: each rank sends {len(message) // world} bytes", end=" ")
    print(f"and receives {(len(message) + len(msgpack.encode(local_groups))) / 1e6:.1f} MB, once.")
    print(f"Each save: a vote of {len(votes[0])} bytes from each rank.")
    print(f"Weights, rank 0: sends {traffic('outgoing')}; receives {traffic('incoming')}.")


if __name__ == "__main__":
    main()
