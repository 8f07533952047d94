"""Feeds mangled metadata to `open`, `load`, `restore` and `save`; only our errors may come out.

Most mutations are sealed again with fresh checksums, so that they reach the validation behind them.
"""

import argparse
import copy
import json
import random
import shutil
import sys
import time
import traceback
import tracemalloc
from collections import Counter, defaultdict, deque
from datetime import date, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import conftest  # noqa: F401  (keeps the ranks on loopback and on one thread each)
import numpy as np
import torch
import xxhash

import anyshard
from anyshard.format import header, values
from anyshard.format.manifest import seal, sidecar_path
from anyshard.tools.convert import convert
from anyshard.tools.verify import verify
from support import ranks
from torture import job

PROMISES = ("escaped", "slow", "greedy")
TARGETS = ("manifest", "sidecar", "header", "value", "marker")

_CPU_SECONDS = 5
_MEMORY = 64 << 20
_ODD = [
    *(None, True, 0, 1, 2, -1, 0.5, 1e308, 2**20, 2**31, 2**40, 2**48, 2**63 - 1, 2**64, 10**30),
    *("", ".", "..", "../outside", "/outside", "a\0b", "\x1b[2J", "\ud800", "x" * 300, "state"),
    *("anyshard.json", "value", "bool", "complex128", "bfloat16", "zstd", "torch", "O", "U9999999"),
    *(
        [],
        [[]],
        [0],
        [1] * 32,
        [1] * 33,
        [2**20, 2**20],
        [0, 2**48],
        [2**63 - 1] * 32,
        {},
        {"": {}},
    ),
]
_PLAIN = {
    "all": [1.5, float("inf"), 2j, b"a", bytearray(b"b"), range(3), Decimal(1), Path("a")],
    "nested": (date(2030, 1, 2), timedelta(1), {1, 2}, frozenset([3]), deque([1], 4), Counter("a")),
    "typed": [defaultdict(list, a=[1]), np.float16(1), np.array(["a"]), torch.bfloat16],
}


def _state():
    state = job.state_of(1)
    state["model"].tied = state["model"].bias
    optimizer = torch.optim.Adam(state["model"].parameters())
    for parameter in state["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    state |= {"optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 2)}
    return state | {"plain": copy.deepcopy(_PLAIN), "rng": anyshard.RNG(), "empty": np.zeros(0)}


def _save(folder):
    anyshard.save(folder, _state() | {"own": np.full(3, job.place()[0])}, assets=job.ASSETS)


def _places(node):
    children = node if isinstance(node, dict) else range(len(node))
    for key in children:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutate_tree(text, rng):
    """Valid JSON that differs in a place or two."""
    top = [json.loads(text)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(top))
        parent, key = rng.choice(places)
        old, choice = parent[key], rng.random()
        alike = [p[k] for p, k in places if type(p[k]) is type(old)]
        if choice < 0.1 and parent is not top:
            del parent[key]
        elif choice < 0.2 and isinstance(parent, dict):
            keys = [k for k in (*_ODD, *(k for _, k in places)) if isinstance(k, str)]
            parent[rng.choice(keys)] = copy.deepcopy(old) if rng.random() < 0.5 else parent.pop(key)
        elif choice < 0.3 and type(old) is int:
            parent[key] += rng.choice([-1, 1])
        elif choice < 0.55:
            parent[key] = copy.deepcopy(rng.choice(alike))
        else:
            odd = [x for x in _ODD if type(x) is type(old) or choice > 0.85] or _ODD
            parent[key] = copy.deepcopy(rng.choice(odd))
    return json.dumps(top[0], separators=(",", ":")).encode()


def mutate(text, rng):
    if rng.random() < 0.85:
        return mutate_tree(text, rng)
    at, size = rng.randrange(len(text)), rng.choice([0, 1, 1, 8, len(text)])
    junk = [b"", rng.randbytes(1), rng.randbytes(9), b"[" * 10**5, b'{"a":' * 10**5, b"9" * 5000]
    return text[:at] + rng.choice(junk) + text[at + size :]


def _blob(data):
    return {"size": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}


def _mangle(folder, target, rng):
    """Mutate one thing in the checkpoint, and make everything that covers it agree."""
    manifest = json.loads((folder / "anyshard.json").read_bytes())
    for key in ("format", "version", "checksum"):
        del manifest[key]
    if target == "marker":
        text = mutate(json.dumps([*manifest["extras"], "left/over"]).encode(), rng)
        (folder / f".anyshard-unfinished-{rng.choice([manifest['token'], '0' * 12])}").write_bytes(
            text
        )
        if rng.random() < 0.5:
            (folder / "anyshard.json").unlink()
        return
    if target == "manifest":
        (folder / "anyshard.json").write_bytes(seal(mutate(json.dumps(manifest).encode(), rng)))
        return
    record = manifest["files"][0] if target == "value" else rng.choice(manifest["files"])
    file, sums = folder / record["path"], folder / sidecar_path(record["path"])
    data, sidecar = file.read_bytes(), sums.read_bytes()
    head, body = data[: record["header"]["size"]], data[record["header"]["size"] :]
    if target == "sidecar":
        sidecar = mutate(sidecar, rng)
    elif target == "header":
        text = mutate(head[8:].rstrip(), rng)
        length = rng.choice([len(text)] * 9 + [0, 2**40, 2**64 - 1])
        head = length.to_bytes(8, "little") + text
    else:
        sidecar, body = _mangle_value(json.loads(sidecar), body, rng)
    file.write_bytes(head + body)
    sums.write_bytes(sidecar)
    record.update(size=len(head + body), header=_blob(head), sidecar=_blob(sidecar))
    (folder / "anyshard.json").write_bytes(seal(json.dumps(manifest).encode()))
    if target == "header":  # our own files are read by their sidecars, other tools' by headers
        (folder.parent.parent / "bare").mkdir()
        (folder.parent.parent / "bare" / "model.safetensors").write_bytes(head + body)


def _mangle_value(chunks, body, rng):
    chunk = rng.choice([chunk for chunk in chunks.values() if chunk["dtype"] == "value"])
    start, (size,) = chunk["start"], chunk["shape"]
    text = mutate(body[start : start + size], rng) or b" "
    for other in chunks.values():
        other["start"] += (len(text) - size) * (other["start"] > start)
    chunk.update(shape=[len(text)], checksums=xxhash.xxh3_64_hexdigest(text))
    return json.dumps(chunks).encode(), body[:start] + text + body[start + size :]


def _calls(place, target):
    root = place / "root"
    folder, state = root / "checkpoint-1", _state()
    yield "open", lambda: dict(anyshard.open(folder))
    yield "load", lambda: anyshard.load(folder, state, strict=False, cast=True)
    if target == "header":
        yield "open bare", lambda: dict(anyshard.open(place / "bare"))
    elif target != "value":
        yield "verify", lambda: verify(folder)
    if target in ("manifest", "marker"):
        yield "restore", lambda: anyshard.Checkpointer(root).restore(job.state_of(0), strict=False)
        yield "prune", lambda: anyshard.Checkpointer(root, keep=1).save(2, {"n": 2}).result()


def _try(label, call, tally, wrapped=OSError):
    """`wrapped` are the errors that may be the cause of ours."""
    began = time.process_time()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        call()
        tally.counts["accepted"] += 1
    except anyshard.CheckpointError as error:
        tally.counts["refused"] += 1
        # The engine wraps whatever is raised inside it, which must not hide a failed validation.
        cause = error.__cause__
        if type(error) is anyshard.CheckpointError and f"{type(cause).__name__}: " in str(error):
            if not isinstance(cause, wrapped):
                tally.broken.append(("escaped", f"{label}: {error} {_where(cause)}"))
        if isinstance(cause, MemoryError):
            tally.broken.append(("greedy", f"{label}: {error} {_where(cause)}"))
        if not str(error).isprintable():
            tally.broken.append(("escaped", f"{label}: control characters in {str(error)!r}"))
    except Exception as error:
        tally.broken.append(("escaped", f"{label}: {error!r} {_where(error)}"))
    if (seconds := time.process_time() - began) > _CPU_SECONDS:
        tally.broken.append(("slow", f"{label}: {seconds:.0f} s"))
    if (peak := tracemalloc.get_traced_memory()[1] - before) > _MEMORY:
        tally.broken.append(("greedy", f"{label}: {peak} bytes"))


def _where(error):
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "anyshard" in f.filename]
    return " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-2:])


def _work(folder, cases, seed):
    job.quiet()
    tally, place = job.Tally(), folder / "case"
    anyshard.load(folder / "whole", _state())  # and with it, the imports
    tracemalloc.start()
    for case in cases:
        rng = random.Random(f"{seed}/{case}")
        target = (*TARGETS, "manifest", "value", "manifest")[case % 8]
        shutil.copytree(folder / "whole", place / "root" / "checkpoint-1")
        (place / "root" / "outside").write_text("not ours")
        _mangle(place / "root" / "checkpoint-1", target, rng)
        tally.counts[target] += 1
        for name, call in _calls(place, target):
            # A valid value may still be refused by the optimizer or generator that it is for.
            wrapped = Exception if (target, name) == ("value", "load") else OSError
            _try(f"case {case}, {target}, {name}", call, tally, wrapped)
        if not (place / "root" / "outside").exists():
            tally.broken.append(("escaped", f"case {case} deleted a file outside the checkpoint"))
        shutil.rmtree(place)
    return tally


def through_the_api(cases, seed):
    with job.scratch() as name:
        ranks.run(2, _save, Path(name) / "whole")
        limit = 120 + 2 * len(cases)
        return ranks.run(1, _work, Path(name), cases, seed, backend=None, deadline=limit)[0]


def parsers_alone(count, seed):
    """The two parsers that need no folder, many more times."""
    tally, rng = job.Tally(), random.Random(seed)
    value = values.encode({**_PLAIN, "typed": _PLAIN["typed"][:-1]}, "plain")
    slots = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [0, 4], "data_offsets": [24, 24]},
    }
    for case in range(count):
        text, head = mutate(value, rng), bytes(8) + mutate(json.dumps(slots).encode(), rng)
        _try(f"value {case}", partial(values.decode, text, "plain"), tally)
        _try(f"header {case}", partial(header.decode_header, head, len(head) + 24, "file"), tally)
    return tally


def mappings(count, seed):
    """Format version 2's mapped entries, through every tool that follows them."""
    tally, rng = job.Tally(), random.Random(seed)
    specimen = Path(__file__).parents[1] / "compat/v2/rearranged"
    manifest = dict(list(json.loads((specimen / "anyshard.json").read_bytes()).items())[3:])
    names = [name for name, entry in manifest["tensors"].items() if "mapped" in entry]
    with job.scratch() as name:
        folder, out = shutil.copytree(specimen, Path(name) / "mapped"), Path(name) / "out"
        calls = {
            "open": lambda: dict(anyshard.open(folder)),
            "verify": lambda: verify(folder),
            "convert": lambda: convert(str(folder), str(out)),
            "convert to hf": lambda: convert(str(folder), str(out), "hf"),
        }
        for case in range(count):
            tensors, entry = dict(manifest["tensors"]), rng.choice(names)
            tensors[entry] = json.loads(mutate_tree(json.dumps(tensors[entry]), rng))
            changed = {"tensors": tensors, "model_files": rng.choice([None, "copied"])}
            (folder / "anyshard.json").write_bytes(seal(json.dumps(manifest | changed).encode(), 2))
            state = {"model": torch.nn.Module()}
            calls["load"] = partial(anyshard.load, folder, state, strict=False)
            for label, call in calls.items():
                _try(f"mapping {case}, {label}", call, tally)
                shutil.rmtree(out, ignore_errors=True)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=4000, help="of mangled checkpoints")
    parser.add_argument("--first", type=int, default=0, help="the case to start from")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tally = through_the_api(range(options.first, options.first + options.count), options.seed)
    tally += parsers_alone(10 * options.count, options.seed)
    tracemalloc.start()
    tally += mappings(options.count, options.seed)
    tally.show(PROMISES)
    return int(bool(tally.broken))


if __name__ == "__main__":
    sys.exit(main())
