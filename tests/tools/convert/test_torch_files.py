"""The files that `convert` streams for PyTorch, against PyTorch's own loaders and `zipfile`."""

import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import anyshard
from anyshard.interop.writing import job, unread
from support.oracle import assert_same
from support.shell import cli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DTYPES = (
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.uint16,
    torch.complex64,
    torch.bool,
    torch.int8,
)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for module in (job, unread):
        monkeypatch.setattr(module, "WINDOW", 7)


@pytest.fixture
def state():
    tensors = {str(dtype): torch.arange(45.0).reshape(3, 15).to(dtype) for dtype in DTYPES}
    tensors |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(1.5)}
    return {"tensors": tensors, "list": [torch.ones(9), 2], "pair": (torch.arange(20), "x")}


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_the_file(state, tmp_path, mmap):
    state["sparse"] = torch.eye(3).to_sparse()
    cli("convert", anyshard.save(tmp_path / "src", state), tmp_path / "a.pt", "--to", "torch")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap)
    assert_same(loaded, state)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded["tensors"].values())
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.testzip() is None


def test_dcp_loads_the_folder(state, tmp_path):
    cli("convert", anyshard.save(tmp_path / "src", state), tmp_path / "out", "--to", "dcp")
    zeros = {key: torch.zeros_like(tensor) for key, tensor in state["tensors"].items()}
    loaded = {"tensors": zeros, "list": [torch.zeros(9), 0], "pair": ()}
    dcp.load(loaded, checkpoint_id=tmp_path / "out")
    assert_same(loaded, state)


class Placing(torch.optim.SGD):
    """Keeps a tensor that is not contiguous, and one that all parameters share."""

    def step(self):
        shared = torch.arange(10.0)
        for parameter in self.param_groups[0]["params"]:
            turned = torch.randn(5, 3, 4).permute(1, 2, 0)
            self.state[parameter] = {"turned": turned, "shared": shared}


def test_optimizer_state_keeps_its_strides_and_what_it_shares(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = Placing(model.parameters())
    optimizer.step()
    source = anyshard.save(tmp_path / "src", {"model": model, "optimizer": optimizer})
    cli("convert", source, tmp_path / "a.pt", "--to", "torch")
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)["optimizer"]["state"]
    assert_same(loaded, optimizer.state_dict()["state"])
    assert loaded[0]["turned"].stride() == (4, 1, 12)
    assert loaded[0]["shared"] is loaded[1]["shared"]


@pytest.mark.exhaustive
def test_a_tensor_and_a_file_over_4_gib(tmp_path, monkeypatch):
    monkeypatch.undo()
    row = np.arange(1 << 20, dtype=np.float32)
    state = {"a": np.broadcast_to(row, (1030, row.size)), "z": row[:5]}
    cli("convert", anyshard.save(tmp_path / "src", state), tmp_path / "a.pt", "--to", "torch")
    for mmap in (True, False):
        loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap)
        assert loaded["a"].nbytes > 1 << 32
        assert all(np.array_equal(found, row) for found in loaded["a"].numpy())
        assert_same(loaded["z"], row[:5])
    assert_same(anyshard.open(tmp_path / "a.pt")["model/z"], row[:5])
