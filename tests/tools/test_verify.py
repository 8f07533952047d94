import json
import random

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import anyshard
from anyshard.engine.commit.folder import marker
from anyshard.format.foreign import MODEL_INDEX
from anyshard.format.manifest import Blob, CutShard, decode_manifest, encode_manifest
from anyshard.tools.verify import verify
from support.shell import cli, error, files, flip, report


def damaged(path):
    return {item["file"]: item["reason"] for item in report("verify", path, status=1)["damaged"]}


def rewrite_manifest(folder, change):
    manifest = decode_manifest((folder / "anyshard.json").read_bytes(), "")
    change(manifest)
    (folder / "anyshard.json").write_bytes(encode_manifest(manifest))


def test_an_intact_checkpoint_is_read_to_the_last_byte(root):
    found = report("verify", root)
    on_disk = {k: v for k, v in files(root / "checkpoint-3").items() if v is not None}
    assert found["ok"] and found["checksums"] and found["path"] == str(root / "checkpoint-3")
    assert found["files"] == len(on_disk)
    assert found["bytes"] == sum(len(v) for k, v in on_disk.items() if k != "anyshard.json")


def test_any_flip_cut_growth_or_deletion_is_pinned_on_its_file(root):
    folder, rng = root / "checkpoint-3", random.Random(0)
    for name, data in files(folder).items():
        if data is None:
            continue
        spoiled = [data[:-1], data[: len(data) // 2], b"", data + b" ", None]
        for at in (0, len(data) - 1, *rng.choices(range(len(data)), k=2)):
            spoiled.append(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        for content in spoiled:
            (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
            assert list(verify(folder).damaged) == [name]
        (folder / name).write_bytes(data)
    assert verify(folder).ok


def test_all_damaged_files_are_named_at_once(root):
    folder = root / "checkpoint-3"
    names = {n for n, data in files(folder).items() if data and n != "anyshard.json"}
    for name in names:
        flip(folder / name, 20 if name.endswith("safetensors") else -1)
    assert damaged(folder).keys() == names
    text = cli("verify", folder, status=1).stdout
    assert all(name in text for name in names)


@pytest.mark.parametrize("compress", [None, "lossless"])
def test_a_late_block_of_a_large_tensor(tmp_path, compress):
    state = {"big": np.random.default_rng(0).random(3 << 19)}
    anyshard.save(tmp_path, state, compress=compress)
    cli("verify", tmp_path)
    (file,) = tmp_path.glob("state/*.safetensors")
    flip(file, -(2 << 20))
    assert "big" in damaged(tmp_path)[f"state/{file.name}"]


def test_pieces_that_do_not_tile(root):
    def overlap(manifest):
        cut = manifest.cuts[manifest.tensors["optimizer/model/embed.weight/exp_avg"].cut]
        cut[1] = CutShard(cut[1].file, (0, 0), cut[1].shape)

    rewrite_manifest(root / "checkpoint-3", overlap)
    assert "gap or overlap" in damaged(root)["anyshard.json"]


def test_a_header_that_disagrees_with_its_sidecar(root):
    folder = root / "checkpoint-3"

    def retype(manifest):
        file = manifest.files[-1]
        data = (folder / file.path).read_bytes().replace(b'"F32"', b'"I32"', 1)
        (folder / file.path).write_bytes(data)
        header = Blob.of(data[: file.header.size])
        manifest.files[-1] = msgspec.structs.replace(file, header=header)

    rewrite_manifest(folder, retype)
    assert list(damaged(folder).values()) == ["its header and its sidecar disagree"]


def test_a_second_name_of_a_data_file(root):
    folder = root / "checkpoint-3"

    def add_copy(manifest):
        manifest.copies["adapter_model.safetensors"] = 2
        data = (folder / manifest.files[2].path).read_bytes()
        (folder / "adapter_model.safetensors").write_bytes(data)

    rewrite_manifest(folder, add_copy)
    cli("verify", folder)
    flip(folder / "adapter_model.safetensors")
    assert list(damaged(folder)) == ["adapter_model.safetensors"]


def test_an_interrupted_replacement_is_told_from_damage(root):
    folder = root / "checkpoint-3"
    (folder / MODEL_INDEX).write_text("{}")
    assert list(damaged(folder)) == [MODEL_INDEX]
    (folder / marker("0123456789ab")).write_text(json.dumps([MODEL_INDEX]))
    found = report("verify", folder)
    assert found["ok"] and found["interrupted"] == [MODEL_INDEX]
    assert "never finished" in cli("verify", folder).stdout
    flip(folder / "tokenizer.json")  # which the marker does not list
    assert list(damaged(folder)) == ["tokenizer.json"]


def test_a_root_is_not_vouched_for_by_an_older_checkpoint(root):
    flip(root / "checkpoint-1" / "anyshard.json", 30)
    assert report("verify", root)["ok"]
    flip(root / "checkpoint-3" / "anyshard.json", 30)
    assert report("verify", root, status=1)["path"] == str(root / "checkpoint-3")
    assert "checkpoint-3/anyshard.json" in error("convert", root, root.parent / "out")


def test_other_tools_files_have_no_checksums(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"a.weight": torch.ones(4)}, file)
    found = report("verify", tmp_path)
    assert found["ok"] and not found["checksums"]
    assert "no checksums" in cli("verify", file).stdout
    file.write_bytes(file.read_bytes()[:-1])
    assert "model.safetensors" in cli("verify", tmp_path, status=1).stdout


def test_no_checkpoint_is_an_error_and_not_damage(tmp_path):
    assert "does not exist" in error("verify", tmp_path / "nothing")
    assert "does not exist" in report("verify", tmp_path / "nothing", status=2)["error"]
