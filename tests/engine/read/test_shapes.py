"""Every reader refuses a tiny checkpoint that claims a huge tensor, before any allocation."""

import json
import pickle
import struct

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import anyshard
from anyshard.format.manifest import MANIFEST, seal
from anyshard.interop import tensors
from support.shell import cli, error

HUGE = 1 << 42  # no allocation of this succeeds, and failing at one is not the error expected


def trained():
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "loose": {"w": torch.ones(1, 4)}}


def ours(path, shards=True, sizes=False):
    anyshard.save(path, trained())
    manifest = json.loads((path / MANIFEST).read_bytes())
    for key in ("format", "version", "checksum"):
        del manifest[key]
    huge = HUGE >> 6 if sizes else HUGE
    for entry in manifest["tensors"].values():
        if entry["shape"] == [1, 4]:
            entry["shape"] = [1, huge]
            if shards:
                manifest["cuts"][entry["cut"]][0][2] = [1, huge]
    if sizes:
        for file in manifest["files"]:
            file["size"], file["sidecar"]["size"] = huge * 16, 200 << 20
    (path / MANIFEST).write_bytes(seal(json.dumps(manifest).encode()))


def of_dcp(path, shards=True):
    dcp.save({"loose": {"w": torch.ones(1, 4)}}, checkpoint_id=path, no_dist=True)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    item = metadata.state_dict_metadata["loose.w"]
    item.size = torch.Size([1, HUGE])
    if shards:
        item.chunks[0].sizes = item.size
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


def of_safetensors(path):
    entry = {"dtype": "F32", "shape": [HUGE], "data_offsets": [0, 4 * HUGE]}
    header = json.dumps({"w": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)


def of_paddle(path, shards=True):
    """Paddle's classes are only named, so they are renamed in the pickle."""
    part = LocalTensorMetadata(
        global_offset=(0,),
        local_shape=(HUGE if shards else 4,),
        dtype="float32",
        global_shape=(HUGE,),
    )
    key = LocalTensorIndex(tensor_key="loose.w", global_offset=(0,))
    index = Metadata(
        state_dict_metadata={"loose.w": [part]},
        storage_metadata={key: "0_0.distcp"},
        flat_mapping={"loose.w": ("loose", "w")},
    )
    data = pickle.dumps(index, protocol=2)
    path.mkdir()
    theirs = b"paddle.distributed.flex_checkpoint.dcp.metadata"
    (path / "0.metadata").write_bytes(data.replace(__name__.encode(), theirs))
    (path / "0_0.distcp").write_bytes(pickle.dumps({"loose.w": np.ones(4, np.float32)}, protocol=4))


class Metadata:
    def __init__(self, **fields):
        vars(self).update(fields)


class LocalTensorMetadata(Metadata):
    pass


class LocalTensorIndex(Metadata):
    pass


CLAIMS = {
    "ours": ours,
    "ours, in the entry alone": lambda path: ours(path, shards=False),
    "ours, with files to match": lambda path: ours(path, sizes=True),
    "dcp": of_dcp,
    "dcp, in the entry alone": lambda path: of_dcp(path, shards=False),
    "paddle": of_paddle,
    "paddle, in the entry alone": lambda path: of_paddle(path, shards=False),
    "safetensors": of_safetensors,
    "torch": lambda path: torch.save({"loose": {"w": torch.ones(1).expand(1 << 33)}}, path),
}
REFUSALS = ("is damaged", "leave a gap")


@pytest.fixture(params=CLAIMS)
def claim(request, tmp_path):
    CLAIMS[request.param](tmp_path / "claim")
    return tmp_path / "claim"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_every_reader_refuses(claim, tmp_path):
    with pytest.raises(anyshard.CorruptCheckpointError):
        anyshard.load(claim, {"loose": None}, strict=False)
    with pytest.raises(anyshard.CorruptCheckpointError):
        anyshard.open(claim)["loose/w"]
    assert "is damaged" in cli("verify", claim, status=1).stdout
    commands = [("inspect", claim, "--stats"), ("diff", claim, claim)]
    commands += [("convert", claim, tmp_path / "out", "--to", to) for to in ("anyshard", "torch")]
    for command in commands:
        line = error(*command)
        assert any(refusal in line for refusal in REFUSALS), line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [kind for kind in CLAIMS if kind.startswith("ours")])
def test_no_room_is_made_in_a_lazy_module_or_an_optimizer(tmp_path, kind):
    CLAIMS[kind](tmp_path)
    model = torch.nn.Linear(4, 1, bias=False)
    lazy = {"model": torch.nn.LazyLinear(1, bias=False)}
    for state in (lazy, {"model": model, "optimizer": torch.optim.Adam(model.parameters())}):
        with pytest.raises(anyshard.CorruptCheckpointError):
            anyshard.load(tmp_path, state)


class Quantized(torch.Tensor):
    """Like torchao's 8-bit optimizer state: it says float32, and stores a byte for an element."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        tensor.codes = codes
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(args[0].codes)
        return cls(result) if torch.is_tensor(result) else result


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_quantized_tensor_does_not_spoil_the_rest_of_a_dcp_folder(tmp_path):
    moments = {"w": Quantized(torch.ones(2 << 20, dtype=torch.uint8))}
    dcp.save(
        {"loose": {"w": torch.ones(4)}, "moments": moments}, checkpoint_id=tmp_path, no_dist=True
    )
    anyshard.load(tmp_path, state := {"loose": None})
    assert state["loose"]["w"].tolist() == [1] * 4
    with pytest.raises(anyshard.CheckpointError, match="If it is a quantized tensor"):
        anyshard.load(tmp_path, {"moments": None})


def test_an_expanded_tensor_is_refused_only_where_it_would_be_allocated(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_MAX_EXPANDED_BYTES", 1 << 20)
    torch.save({"x": {"mask": torch.ones(1).expand(2 << 20)}, "epoch": 3}, path := tmp_path / "a")
    anyshard.load(path, state := {"epoch": 0})
    assert state == {"epoch": 3}
    anyshard.load(path, {"x": {"mask": (mask := torch.zeros(2 << 20))}})
    assert (mask == 1).all()
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"after \.contiguous"):
        anyshard.load(path, {"x": None})


def test_zeros_may_compress_to_almost_nothing(tmp_path):
    anyshard.save(tmp_path, {"w": torch.zeros(16 << 20)}, compress="lossless")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < 50_000
    anyshard.load(tmp_path, state := {"w": None})
    assert state["w"].shape == (16 << 20,) and not state["w"].any()
