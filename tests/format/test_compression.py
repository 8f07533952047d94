"""Small checkpoints."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import anyshard
from anyshard.format import codecs
from support.oracle import assert_same, gathered
from support.ranks import run


def round_trip(codec, values):
    data = codecs.encode(codec, "float32", values.view(np.uint8))
    assert len(data) < values.nbytes
    return codecs.decode(codec, "float32", data, values.nbytes).view(np.float32)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("moment", ["first", "second"])
@pytest.mark.parametrize("odd", [0.0, 1e30, 1e-38, 1e-44, np.inf, np.nan])
def test_an_odd_value_does_not_ruin_its_neighbours(odd, moment, bits):
    noise = np.random.default_rng(0).standard_normal(6401).astype(np.float32)
    clean = noise * 1e-3 if moment == "first" else np.exp(noise) * np.float32(1e-6)
    spoiled, ordinary = clean.copy(), np.arange(len(clean)) % 64 != 7
    spoiled[~ordinary] = odd
    results = [round_trip(f"int{bits}-{moment}", values) for values in (clean, spoiled)]
    before, after = (np.abs(r - clean)[ordinary].mean() / np.abs(clean).mean() for r in results)
    assert after < 1.1 * before
    assert before < (0.01 if bits == 8 else 0.15)
    if moment == "second" or not abs(odd) < 1:
        assert_same(results[1][~ordinary], spoiled[~ordinary])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("spread", [0.1, 2, 3.5])
def test_no_update_blows_up(spread, bits):
    rng = np.random.default_rng(1)
    root = np.exp(rng.standard_normal(50_000) * spread - 10)
    m, v = (root * rng.uniform(-1, 1, len(root))).astype(np.float32), (root**2).astype(np.float32)
    m2, v2 = round_trip(f"int{bits}-first", m), round_trip(f"int{bits}-second", v)
    assert (v2 > v / 2).all()
    assert (np.abs(m2) / np.sqrt(v2) <= 3 * np.abs(m) / np.sqrt(v)).all()


def trained(seed, sharded=False):
    torch.manual_seed(seed)
    model = nn.Linear(1001, 601)
    optimizer = torch.optim.AdamW((fully_shard(model) if sharded else model).parameters())
    for _ in range(3):
        for parameter in model.parameters():
            gradient = torch.randn(parameter.shape)
            parameter.grad = (
                distribute_tensor(gradient, parameter.device_mesh, parameter.placements)
                if sharded
                else gradient
            )
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _save(root):
    state = trained(0, sharded=True)
    for compress in (None, "lossless", "int8", "int4"):
        anyshard.save(root / f"streamed-{compress}", state, compress=compress)
        with anyshard.Checkpointer(root / f"copied-{compress}", compress=compress) as checkpoints:
            checkpoints.save(1, state)
            checkpoints.save(1, state)
    return gathered(**state)


def _load(path):
    state = trained(1, sharded=True)
    anyshard.load(path, state)
    return gathered(**state)


@pytest.mark.slow
def test_compressed_state_is_smaller_and_reshards(tmp_path, caplog):
    exact, sizes = run(2, _save, tmp_path)[0], []
    for compress, tolerance in ((None, 0), ("lossless", 0), ("int8", 0.01), ("int4", 0.15)):
        found = dict(anyshard.open(tmp_path / f"streamed-{compress}"))
        assert_same(run(3, _load, tmp_path / f"copied-{compress}")[0], found)
        for name, tensor in exact.items():
            error = (torch.from_numpy(found[name]) - tensor).abs().mean() / tensor.abs().mean()
            assert error <= (tolerance if "exp_avg" in name else 0)
        files = list(tmp_path.glob(f"streamed-{compress}/state/*.safetensors"))
        assert all(load_file(path) for path in files)
        sizes.append(sum(path.stat().st_size for path in files))
    assert sizes[1] < 0.9 * sizes[0]
    assert sizes[2] < 0.28 * sizes[0]
    assert sizes[3] < 0.15 * sizes[0]
    caplog.set_level("INFO", "anyshard")
    anyshard.load(tmp_path / "streamed-int4", trained(1))
    assert "lossy: Adam's moments in int4" in caplog.text


def with_masters(seed):
    torch.manual_seed(seed)
    model = nn.Linear(300, 200).bfloat16()
    optimizer = anyshard.offload(torch.optim.AdamW(model.parameters()), master_weights=True)
    return {"model": model, "optimizer": optimizer}


def advance(state):
    state["model"](torch.ones(300).bfloat16()).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return dict(state["model"].state_dict())


def test_leaving_out_masters_or_the_weights_they_reproduce(tmp_path):
    state = with_masters(0)
    advance(state)
    state["model"].bias.data[0] += 1  # no longer its master's rounding, so it must be stored
    for omit in (None, "weights", "masters"):
        anyshard.save(tmp_path / str(omit), state, omit=omit)
    everything = dict(anyshard.open(tmp_path / "None"))
    assert_same(dict(anyshard.open(tmp_path / "weights")), everything)
    assert list(load_file(next(tmp_path.glob("weights/model-*")))) == ["bias"]
    resumed = with_masters(1)
    anyshard.load(tmp_path / "weights", resumed)
    assert_same(advance(resumed), advance(state))
    assert not any(name.startswith("master/") for name in anyshard.open(tmp_path / "masters"))
    anyshard.load(tmp_path / "masters", resumed)
    anyshard.save(tmp_path / "rebuilt", resumed)
    rebuilt = anyshard.open(tmp_path / "rebuilt")["master/model/weight"]
    assert_same(rebuilt, everything["model/weight"].astype(np.float32))
