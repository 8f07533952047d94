"""Parameters and buffers that are sparse, or that belong to a lazy module."""

import pytest
import torch
from torch import nn

import anyshard
from anyshard.interop.pickles import torchfile
from anyshard.tools.convert import convert
from support.hooked import Fused
from support.oracle import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


def ours(folder, state):
    return anyshard.save(folder / "ours", state)


def pickled(folder, state):
    torch.save({key: value.state_dict() for key, value in state.items()}, folder / "state.pt")
    return folder / "state.pt"


def bare(folder, state):
    torch.save(state["model"].state_dict(), folder / "model.pt")
    return folder / "model.pt"


def converted(folder, state):
    convert(str(pickled(folder, state)), str(folder / "converted"), to="anyshard")
    return folder / "converted"


def graph(seed, layout=torch.sparse_coo, first=nn.Identity):
    torch.manual_seed(seed)
    model = nn.Sequential(first(), nn.Linear(6, 6))
    edges = (torch.rand(2, 6, 6) * torch.ones(6, 6).tril(2 * seed)).unbind()
    model.register_buffer("edges", edges[0].to_sparse(layout=layout))
    model.weights = nn.Parameter(edges[1].to_sparse(layout=layout))
    return model


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("first", [nn.Identity, Fused])
@pytest.mark.parametrize("save", [ours, pickled, bare, converted])
def test_sparse_members(tmp_path, layout, first, save):
    old, new = graph(0, layout, first), graph(1, layout, first)
    weights = new.weights
    anyshard.load(save(tmp_path, {"model": old}), {"model": new})
    assert new.weights is weights and new.edges.layout is layout
    assert_same(*([m.edges.to_dense(), m.weights.to_dense(), m(X)] for m in (new, old)))


def test_a_files_sparse_indices_are_checked(tmp_path):
    old, new = graph(0), graph(1)
    old.edges = torch.sparse_coo_tensor([[9], [0]], [1.0], (6, 6), check_invariants=False)
    with pytest.raises(anyshard.CheckpointError, match="model/edges"):
        anyshard.load(pickled(tmp_path, {"model": old}), {"model": new})
    assert_same(new.edges.to_dense(), graph(1).edges.to_dense())


def test_a_files_sparse_tensor_that_is_too_large_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(torchfile, "_MAX_SPARSE", 8)
    with pytest.raises(anyshard.CheckpointError, match="sparse tensor of over") as raised:
        anyshard.load(pickled(tmp_path, {"model": graph(0)}), {"model": graph(1)})
    assert not isinstance(raised.value, anyshard.CorruptCheckpointError)


def lazy(seed, width=6):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, width))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state):
    for _ in range(2):
        state["model"](X).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


@pytest.mark.parametrize("save", [ours, pickled])
def test_a_lazy_module_takes_its_shapes_from_the_checkpoint(tmp_path, save):
    old, new = train(lazy(0)), lazy(1)
    anyshard.load(save(tmp_path, old), new)
    assert_same(*(train(state)["model"].state_dict() for state in (new, old)))


def test_a_refused_load_leaves_a_module_lazy(tmp_path):
    path, new = ours(tmp_path, train(lazy(0))), lazy(1, width=3)
    with pytest.raises(anyshard.StateMismatchError, match="nothing was loaded"):
        anyshard.load(path, new)
    got = train(new)["model"].state_dict()
    assert_same(got, train(lazy(1, width=3))["model"].state_dict())


def test_a_lazy_module_has_nothing_to_save(tmp_path):
    with pytest.raises(anyshard.StateMismatchError, match=r"0.weight .* run one forward pass"):
        ours(tmp_path, lazy(0))


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_are_refused_with_the_cure(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 6)))
    with pytest.raises(anyshard.CheckpointError, match="save the model before converting it"):
        ours(tmp_path, {"model": model})
