"""The state that each step should have, and checks of stored files against it. No anyshard here."""

import json
from pathlib import Path

import numpy as np

from support.oracle import assert_same

from ..compat import reader

# Rows of 1,028 bytes. With SMALL, each data file is large enough for direct I/O, and the frozen
# weights for reuse. With LARGE, they are also above the 25 MiB from which s3fs uploads in parts.
SMALL, LARGE = 1201, 26_003
COLUMNS = 257
LOCK = ".anyshard-lock"


def expected(seed, rows=SMALL, frozen=False):
    """Tensors by name. A save's seed is its step, unless the test says otherwise."""

    def noise(seed, *shape):
        return np.random.default_rng([seed, *shape]).random(shape, np.float32)

    return {
        "model/body.weight": noise(0 if frozen else seed, rows, COLUMNS),
        "model/head.weight": noise(seed, 3, COLUMNS),
        "moments": noise(seed, rows, 2 * COLUMNS + 1),
        "odd": (noise(seed, 1001) * 256).astype(np.uint8),
    }


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def manifest(checkpoint):
    return json.loads((checkpoint / "anyshard.json").read_text())


def named_files(checkpoint):
    """The files that the format gives a checkpoint with this manifest."""
    found = manifest(checkpoint)
    data = [file["path"] for file in found["files"]]
    sidecars = [f"state/{Path(path).stem}.sums.json" for path in data]
    return {"anyshard.json", *data, *sidecars, *found["extras"], *found["copies"]}


def committed(root):
    """The steps whose folders have a manifest."""
    folders = [path.parent.name for path in root.glob("checkpoint-*/anyshard.json")]
    return sorted(int(name.removeprefix("checkpoint-")) for name in folders)


def assert_whole(checkpoint, seed, **options):
    """Every size and checksum is right, and so are the values."""
    assert_same(reader.read(checkpoint), expected(seed, **options))


def assert_replaced(checkpoint, old_files, late):
    """The files of the replaced save are gone. If `late`, they and a marker are all still there."""
    others = files(checkpoint) - named_files(checkpoint) - {LOCK}
    if late:
        others = {path for path in others if not path.startswith(".anyshard-unfinished-")}
    assert others == (old_files - named_files(checkpoint) if late else set()), others


def assert_holds_only(root, seeds, **options):
    """The root has these checkpoints, whole, and nothing else. `seeds` may map steps to seeds."""
    seeds = seeds if isinstance(seeds, dict) else {step: step for step in seeds}
    names = {path.name for path in root.iterdir()} - {LOCK}
    assert names == {f"checkpoint-{step}" for step in seeds}, sorted(names)
    for step, seed in seeds.items():
        checkpoint = root / f"checkpoint-{step}"
        assert_whole(checkpoint, seed, **options)
        assert not (others := files(checkpoint) ^ named_files(checkpoint)), others
