"""Flipped bytes, truncations and deletions in every kind of file, met by real ranks."""

import random
import re
from pathlib import Path

import torch.distributed as dist

import anyshard
from anyshard.tools.verify import verify
from support import ranks
from torture import job

PROMISES = ("silently wrong", "unnamed", "no fallback")

_BULK = 600_000  # elements: more than one block on each rank
_KINDS = {
    "manifest": r"anyshard\.json",
    "index": r".*\.index\.json",
    "model file": r"model-.*\.safetensors",
    "state file": r"state/.*\.safetensors",
    "sidecar": r".*\.sums\.json",
    "asset": "|".join(job.ASSETS),
}


def _spoil(data, how, rng):
    """Headers and ends are small, so they get a share of their own."""
    header = min(len(data), len(data[:4096].rstrip(b" ")) + 1)
    at = rng.choice([rng.randrange(len(data))] * 3 + [rng.randrange(header)] * 2 + [len(data) - 1])
    if how == "flips":
        return (
            data[:at]
            + bytes([data[at] ^ rng.choice([1, 128, rng.randint(1, 255)])])
            + data[at + 1 :]
        )
    return data[:at] if how == "truncations" else None


def _meet(root, name, state):
    """How a load, a restore and a verification take the damage in the newest checkpoint."""
    newest, broken = root / "checkpoint-2", []
    outcome = "harmless to a load"
    try:
        anyshard.load(newest, job.become(state, 0))
        if state["version"] != 2 or not job.is_exact(state):
            broken.append(("silently wrong", "load"))
    except anyshard.CorruptCheckpointError as error:
        outcome = "detected by a load"
        if name not in str(error):
            broken.append(("unnamed", str(error)))
    try:
        report = anyshard.Checkpointer(root).restore(job.become(state, 0))
        if state["version"] != report.step or not job.is_exact(state):
            broken.append(("silently wrong", "restore"))
        if (report.step, report.skipped) not in ((2, []), (1, [str(newest)])):
            broken.append(("no fallback", str(report)))
    except anyshard.CheckpointError as error:
        broken.append(("no fallback", str(error)))
    if dist.get_rank() == 0 and list(found := verify(newest).damaged) != [name]:
        broken.append(("unnamed", f"verify found {found}"))
    return outcome, broken


def _work(root, count, seed):
    job.quiet()
    tally, rng, rank = job.Tally(), random.Random(seed), dist.get_rank()
    with anyshard.Checkpointer(root, assets=job.ASSETS) as checkpoints:
        for version in (1, 2):
            checkpoints.save(version, job.state_of(version, _BULK))
    newest, state = root / "checkpoint-2", job.state_of(0, _BULK)
    files = {str(p.relative_to(newest)): p.read_bytes() for p in newest.rglob("*") if p.is_file()}
    names = {k: sorted(n for n in files if re.fullmatch(p, n)) for k, p in _KINDS.items()}
    assert sum(map(len, names.values())) == len(files), f"a new kind of file in {sorted(files)}"
    for i in range(count):
        kind = list(_KINDS)[i % len(_KINDS)]
        how = ("flips", "truncations", "deletions", "flips", "flips")[i // len(_KINDS) % 5]
        name = rng.choice(names[kind])
        spoilt = _spoil(files[name], how, rng)
        dist.barrier()
        if rank == 0:
            (newest / name).unlink() if spoilt is None else (newest / name).write_bytes(spoilt)
        dist.barrier()
        outcome, broken = _meet(root, name, state)
        tally.broken += [(k, f"{how} in {name}, rank {rank}: {why}") for k, why in broken]
        dist.barrier()
        if rank == 0:
            (newest / name).write_bytes(files[name])
            tally.counts.update(["faults", how, outcome])
    return tally


def run(count, seed):
    with job.scratch() as name:
        root = Path(name).resolve()
        return sum(ranks.run(2, _work, root, count, seed, deadline=120 + count), job.Tally())
