"""A reader of versions 1 to 3, written from docs/format.md alone. It must not import anyshard."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest as checksum

STARTS = tuple(b'{"format":"anyshard","version":%d,"checksum":"' % number for number in (1, 2, 3))
BLOCK = 1_048_576


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def checked(data, blob, what):
    require(len(data) == blob["size"] and checksum(data) == blob["checksum"], f"damaged: {what}")
    return data


def region(offset, shape):
    return tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))


def check_data_file(folder, file):
    path = folder / file["path"]
    data, end = path.read_bytes(), file["header"]["size"]
    require(len(data) == file["size"], f"wrong size: {path}")
    checked(data[:end], file["header"], path)
    sidecar = folder / "state" / f"{path.stem}.sums.json"
    pieces = json.loads(checked(sidecar.read_bytes(), file["sidecar"], sidecar))
    header = json.loads(data[8:end])
    for key, piece in pieces.items():
        require("codec" not in piece, f"compressed pieces are not supported: {key}")
        stored = data[end + piece["start"] : end + header[key]["data_offsets"][1]]
        sums = "".join(checksum(stored[i : i + BLOCK]) for i in range(0, len(stored), BLOCK))
        require(sums == piece.get("checksums", ""), f"damaged: {key} in {path}")


def read(folder):
    """Check the checkpoint and return its tensors by name. NumPy must know their dtypes."""
    folder = Path(folder)
    raw, at = (folder / "anyshard.json").read_bytes(), len(STARTS[0])
    require(raw.startswith(STARTS), "anyshard.json is not a manifest of version 1 to 3")
    zeroed = raw[:at] + b"0" * 16 + raw[at + 16 :]
    require(checksum(zeroed).encode() == raw[at : at + 16], "damaged: anyshard.json")
    manifest = json.loads(raw)
    for file in manifest["files"]:
        check_data_file(folder, file)
    for path, blob in manifest["extras"].items():
        checked((folder / path).read_bytes(), blob, path)

    def stored(number, key, dtype):
        with safe_open(folder / manifest["files"][number]["path"], framework="numpy") as file:
            array = file.get_tensor(key)
        return array.view(dtype)[..., 0] if dtype == "complex128" else array

    def tensor(name):
        entry = manifest["tensors"][name]
        require("rounded" not in entry, f"rounded entries are not supported: {name}")
        if "alias" in entry:
            return tensor(entry["alias"])
        if "cut" not in entry and "mapped" not in entry:
            return stored(manifest["rank_sets"][entry["ranks"]][0], name, entry["dtype"])
        whole = np.empty(entry["shape"], entry["dtype"])
        for number, key, _, offset, shape, start, strides in entry.get("mapped", ()):
            flat = stored(number, key, entry["dtype"]).reshape(-1)
            positions = start + sum(i * s for i, s in zip(np.indices(shape), strides, strict=True))
            whole[region(offset, shape)] = flat[positions]
        if "mapped" in entry:
            return whole
        for number, offset, shape in manifest["cuts"][entry["cut"]]:
            key = entry.get("key", f"{name}@{','.join(map(str, offset))}")
            whole[region(offset, shape)] = stored(number, key, entry["dtype"])
        return whole

    return {name: tensor(name) for name, e in manifest["tensors"].items() if e["dtype"] != "value"}
