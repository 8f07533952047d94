"""The job under torture. Every value follows from one number, so any mix of two saves shows."""

import json
import logging
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.numpy import load_file

import anyshard

ASSETS = {"tokenizer.json": b'{"vocabulary": ["a", "b"]}', "code/layers.py": b"WIDTH = 50\n"}

_SHAPES = {"model/weight": (12, 50), "model/bias": (7,), "moments": (18, 30), "shared": (33,)}


@dataclass
class Tally:
    """What was tried, and each broken promise by kind."""

    counts: Counter = field(default_factory=Counter)
    broken: list[tuple[str, str]] = field(default_factory=list)
    slowest: float = 0.0  # from a fault to its error on the last living rank, in timeouts
    delays: list[float] = field(default_factory=list)  # the same for each fault, if all are shown

    def __add__(self, other):
        counts, broken = self.counts + other.counts, self.broken + other.broken
        return Tally(counts, broken, max(self.slowest, other.slowest), self.delays + other.delays)

    def show(self, promises):
        kinds = Counter(kind for kind, _ in self.broken)
        print("  " + ", ".join(f"{count} {what}" for what, count in self.counts.most_common()))
        if self.slowest:
            print(f"  the slowest error came {self.slowest:.2f} timeouts after its fault")
        if self.delays:
            shares = (0, 10, 50, 90, 99, 100)
            delays = np.percentile(self.delays, shares, method="inverted_cdf")
            parts = [f"{share}%: {delay:.2f}" for share, delay in zip(shares, delays, strict=True)]
            print(
                "  timeouts until the last living rank raised, by percentile: " + ", ".join(parts)
            )
        print("  " + ", ".join(f"{kinds[kind]} {kind}" for kind in promises), flush=True)
        for kind, why in self.broken[:50]:
            print(f"  {kind.upper()}: {why}", flush=True)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def quiet():
    logging.getLogger("anyshard").setLevel(logging.CRITICAL)


def scratch():
    """A folder in memory, where there is one: a sync there costs nothing."""
    return tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)


def arrays(version, bulk=0):
    shapes = _SHAPES | ({"bulk": (bulk,)} if bulk else {})
    return {
        name: np.random.default_rng([version, i]).random(shape, np.float32)
        for i, (name, shape) in enumerate(shapes.items())
    }


def _share(version, bulk):
    """This rank's part of each array."""
    (rank, world), whole = place(), arrays(version, bulk)
    return whole | {n: np.array_split(whole[n], world)[rank] for n in ("model/weight", "moments")}


def _notes(version):
    return {"losses": [version / 7, None], 3: (b"\xff", f"v{version}")}


def state_of(version, bulk=0):
    """Collective: split and replicated weights, a piece, arrays, and plain values."""
    (rank, world), share, model = place(), _share(version, bulk), torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.from_numpy(share.pop("model/weight")))
    model.bias = torch.nn.Parameter(torch.from_numpy(share.pop("model/bias")))
    if world > 1:
        anyshard.declare(model, weight=anyshard.Split(0))
    shape = _SHAPES["moments"]
    first = int(np.array_split(np.arange(shape[0]), world)[rank][0])
    share["moments"] = anyshard.Piece(share["moments"], shape=shape, offset=(first, 0))
    return {"model": model, **share, "version": version, "notes": _notes(version)}


def _live(state):
    found = {f"model/{n}": p.detach().numpy() for n, p in state["model"].named_parameters()}
    found |= {name: state[name] for name in ("shared", "bulk") if name in state}
    return found | {"moments": state["moments"].tensor}


def become(state, version):
    """Like `state_of`, in place, and without a word to the other ranks."""
    share = _share(version, len(state.get("bulk", ())))
    for name, array in _live(state).items():
        array[...] = share[name]
    state.update(version=version, notes=_notes(version))
    return state


def is_exact(state):
    """Whether all of the state is from the save that its `version` names."""
    share = _share(state["version"], len(state.get("bulk", ())))
    same = all(array.tobytes() == share[name].tobytes() for name, array in _live(state).items())
    return same and state["notes"] == _notes(state["version"])


def audit(root, low, high, bulk=0):
    """In one process: the broken promises, if a save from `low` to `high` should be the newest.

    Version 0 stands for a fresh run.
    """
    state = state_of(0, bulk)
    try:
        with anyshard.Checkpointer(root) as checkpoints:
            report = checkpoints.restore(state)
            if report.skipped or state["version"] < low:
                return [("lost", f"version {low} was durable, {state['version']} loads: {report}")]
            if state["version"] > high or not is_exact(state):
                return [("mixed", f"{report.path} is not version {state['version']}")]
            for step in checkpoints.steps():
                if step != report.step:
                    checkpoints.restore(state, step=step)
                folder = Path(root) / f"checkpoint-{step}"
                if not is_exact(state) or not index_is_whole(folder, state["version"], high):
                    return [("mixed", f"{folder} is not version {state['version']}")]
    except (anyshard.CheckpointError, OSError) as error:
        return [("lost", f"version {low} was durable, but: {error}")]
    return []


def index_is_whole(folder, low, high):
    """As `transformers` reads it. While a step is replaced, the index may be one save ahead."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    found = {f"model/{key}": load_file(folder / name)[key].tobytes() for key, name in index.items()}
    return any(
        found == {k: v.tobytes() for k, v in arrays(version).items() if k.startswith("model/")}
        for version in range(low, high + 1)
    )


def litter(root):
    """What the root holds besides the files that its manifests list."""
    root, listed = Path(root), set()
    for path in root.glob("*/anyshard.json"):
        manifest = json.loads(path.read_bytes())
        names = [file["path"] for file in manifest["files"]]
        names += [f"state/{Path(name).stem}.sums.json" for name in names]
        listed |= {path.parent / name for name in (*names, *manifest["extras"], path.name)}
    listed |= {parent for path in listed for parent in path.parents}
    return sorted(str(path.relative_to(root)) for path in set(root.rglob("*")) - listed)
