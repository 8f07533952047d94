"""`declare` and `Piece` at their edges, and layouts that cannot be described."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

import anyshard
from anyshard import Numbered, Piece, Split, declare
from support.oracle import assert_same
from support.ranks import run

WHOLE = torch.arange(35.0).reshape(7, 5)


def holding(tensor):
    module = nn.Module()
    module.weight = nn.Parameter(tensor.clone())
    return module


def _pieces(zeroed):
    rank, world = dist.get_rank(), dist.get_world_size()
    columns, length = torch.arange(5).tensor_split(world)[rank], -(-35 // world)
    flat = torch.cat([WHOLE.flatten(), torch.zeros(world)])[rank * length :][:length]
    box, run = WHOLE[:, columns] * (not zeroed), flat.numpy() * (not zeroed)
    state = {
        "box": Piece(box, shape=(7, 5), offset=(0, columns[0])),
        "nested": {"run": Piece(run, shape=(7, 5), start=rank * length)},
    }
    return state, [box, run], [WHOLE[:, columns], flat.numpy()]


def _save_pieces(path):
    anyshard.save(path, _pieces(False)[0])


def _load_pieces(path):
    state, loaded, expected = _pieces(True)
    anyshard.load(path, state)
    assert_same(loaded, expected)


def test_pieces_reshard(tmp_path):
    run(3, _save_pieces, tmp_path)
    assert_same(dict(anyshard.open(tmp_path)), {"box": WHOLE, "nested/run": WHOLE})
    run(2, _load_pieces, tmp_path)


def _on_meta(path):
    """Declared under the meta device, copied, sharded again, and only then given memory."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    rows = WHOLE.tensor_split([2])[dist.get_rank()]
    with torch.device("meta"):
        layer = nn.Linear(5, len(rows), bias=False)
        layer.register_buffer("scale", torch.empty(len(rows)))
        split = Split(np.int64(0), group=mesh["tp"], parts=np.array([[2, 5]]))
        declare(nn.Sequential(layer), **{"0.weight": split, "0.scale": Split(0)})
    layer = fully_shard(copy.deepcopy(layer), mesh=mesh["dp"]).to_empty(device="cpu")
    anyshard.load(path, {"model": layer})
    assert_same([layer.weight.full_tensor(), layer.scale], [rows, rows[:, 0]])


def test_declarations_survive_meta_copying_and_wrapping(tmp_path):
    model = holding(WHOLE)
    model.register_buffer("scale", WHOLE[:, 0].clone())
    anyshard.save(tmp_path, {"model": model})
    run(2, _on_meta, tmp_path)


def _declared(tensor, split):
    model = holding(tensor)
    declare(model, weight=split)
    return model


def _undescribable(root):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    resized, twice = _declared(WHOLE, Split(0)), nn.Module()
    if rank == 1:
        resized.weight = nn.Parameter(WHOLE[:3])
    twice.experts = nn.ModuleList([holding(WHOLE + rank)])
    undeclared = copy.deepcopy(twice)
    declare(twice, experts=Numbered([3]))
    summed = nn.ParameterDict({"weight": DTensor.from_local(WHOLE, mesh, [Partial()])})
    cases = [
        ("model/weight.*declare", holding(WHOLE + rank)),
        ("model/weight.*declare", holding(WHOLE[: 3 + rank])),
        ("model/weight.*drifted", _declared(WHOLE + rank, Split(0, replicas=2))),
        ("model/weight was declared with", resized),
        ("model/weight.*Partial", summed),
        (r"model/experts\.0\.weight.*declare", undeclared),
        (r"model/experts\.3\.weight", twice),
        ("model.*gap", Piece(WHOLE[:3], shape=(7, 5), offset=(4 * rank, 0))),
        ("model.*overlap", Piece(WHOLE[:4], shape=(7, 5), offset=(3 * rank, 0))),
        ("named model/weight", [holding(WHOLE), holding(WHOLE)]),
    ]
    for words, model in cases:
        with pytest.raises(anyshard.StateMismatchError, match=words):
            anyshard.save(root, {"model": model}, timeout=30)
            pytest.fail(f"saved in spite of {words}")
        assert not root.exists() or not list(root.rglob("*")), words

    only_first = dist.new_group([0])
    for words, tensor, split in [
        ("differ outside dimension 0", WHOLE[:, : 2 + rank], Split(0)),
        ("no dimension 1", WHOLE[0] if rank else WHOLE, Split(1)),
        ("ranks 0 and 1 say", WHOLE, Split(rank)),
        ("Parts are global sizes", WHOLE, Split(0, parts=[3, 2, 2])),
        # The ranks' sizes add up, but no usual way of cutting gives them.
        ("cut unevenly", WHOLE[: 7 - 4 * rank], Split(0, parts=[5, 5])),
        ("must divide", WHOLE, Split(0, replicas=3)),
        ("at most the joined size 14", WHOLE, Split(0, size=15)),
        *[("not a member", WHOLE, Split(0, group=only_first))] * rank,
    ]:
        with pytest.raises(ValueError, match=rf"Module\.weight: .*{words}"):
            _declared(tensor, split)


def test_what_cannot_be_described_fails_on_every_rank_before_anything_is_written(tmp_path):
    run(2, _undescribable, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (partial(declare, WHOLE, weight=Split(0)), TypeError, "takes a module"),
        (partial(declare, nn.Linear(1, 1), wieght=Split(0)), TypeError, "Linear.wieght"),
        (partial(declare, nn.Linear(1, 1), weight=Numbered([0])), TypeError, "Linear.weight"),
        (partial(declare, nn.Linear(1, 1), weight=[]), TypeError, "Linear.weight"),
        (partial(declare, nn.Linear(1, 1), weight=Split(0, parts=[])), ValueError, "`parts`"),
        (partial(declare, nn.Linear(1, 1), weight=Split(0, parts=[2, -1])), ValueError, "`parts`"),
        (partial(Piece, WHOLE, shape=(7, 5), offset=(1, 0)), ValueError, "does not lie within"),
        (partial(Piece, WHOLE, shape=(7, 5), start=0), ValueError, "flat"),
        (partial(Piece, WHOLE, shape=(7, 5)), ValueError, "either"),
        (partial(Piece, WHOLE[0], shape=(-7,), start=0), ValueError, "`shape`"),
        (partial(Piece, [1], shape=(1,), start=0), TypeError, "takes a tensor"),
    ],
)
def test_a_bad_declaration(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("numbers", [[0], [1, 1], [-1, 0]])
def test_bad_numbers(numbers):
    model = nn.ModuleDict({"experts": nn.ModuleList([nn.Tanh(), nn.Tanh()])})
    with pytest.raises(ValueError, match=r"ModuleDict\.experts"):
        declare(model, experts=Numbered(numbers))


@pytest.mark.parametrize("declared", ["first", "second"])
def test_a_tie_that_is_declared_under_one_name_only(declared, tmp_path):
    model = nn.ModuleDict({"first": holding(WHOLE), "second": holding(WHOLE)})
    model["second"].weight = model["first"].weight
    declare(model[declared], weight=Split(0, size=6))
    with pytest.raises(anyshard.StateMismatchError, match=r"second\.weight.*tied"):
        anyshard.save(tmp_path, {"model": model})
