"""Small runs in one process, whose state tells which job saved it at which step."""

import json
import os

import numpy as np

import anyshard
from anyshard.format.manifest import seal


def state_of(label="", step=0):
    return {"label": label, "x": np.full(3000, float(step))}


def job(root, steps=(), label="", *, resume=True, step=None, **options):
    """Restore, and save these steps. Returns the label and the step that were restored."""
    state = state_of()
    with anyshard.Checkpointer(root, **options) as checkpoints:
        start = checkpoints.restore(state, step=step).step if resume else 0
        assert set(state["x"]) == {start}
        for number in steps:
            checkpoints.save(number, state_of(label, number))
    return state["label"], start


def steps_in(root):
    return sorted(int(path.parent.name.split("-")[1]) for path in root.glob("*/anyshard.json"))


def cut_short(folder):
    os.truncate(next(folder.glob("state/*.safetensors")), 100)


def edit_manifest(folder, **members):
    """Change members of a manifest, or remove them with None."""
    manifest = json.loads((folder / "anyshard.json").read_bytes()) | members
    envelope = ("format", "version", "checksum")
    body = {
        k: v for k, v in manifest.items() if k not in envelope and members.get(k, 0) is not None
    }
    (folder / "anyshard.json").write_bytes(seal(json.dumps(body).encode(), manifest["version"]))
