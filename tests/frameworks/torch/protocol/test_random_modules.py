"""Random models with random hooks and overrides, against torch's own `load_state_dict`."""

import random

import pytest
import torch

import anyshard
from anyshard.frameworks.torch.protocol import loading
from support.hooked import contents, random_model
from support.oracle import assert_same
from support.seeded import SEED

BATCH = 20


def by_torch(design, file, strict):
    """The loaded model and torch's lists of keys, which are None if it refuses."""
    model = random_model(design, 1)
    try:
        return model, model.load_state_dict(torch.load(file), strict=strict)
    except RuntimeError:
        return model, None


def check(design, source, file, strict=True):
    want, keys = by_torch(design, file, strict)
    model = random_model(design, 1)
    if keys is None:
        with pytest.raises(anyshard.StateMismatchError, match="othing was loaded"):
            anyshard.load(source, {"model": model}, strict=strict)
        assert_same(contents(model), contents(random_model(design, 1)))
        return
    report = anyshard.load(source, {"model": model}, strict=strict)
    assert_same(contents(model), contents(want), f"design {design}")
    if not (keys.missing_keys or keys.unexpected_keys):
        assert model.calls == want.calls
    assert (bool(report.missing), bool(report.unexpected)) == tuple(map(bool, keys))


def unwrapped(keys):
    return sorted(key.replace("module.", "") for key in keys)


def compare(design, folder):
    """From our checkpoint, from torch's file, and from that file with a key more or less."""
    old, twin, file = random_model(design, 0), random_model(design, 0), folder / f"{design}.pt"
    state = twin.state_dict()
    torch.save(state, file)
    path = anyshard.save(folder / str(design), {"model": old})
    assert old.calls == twin.calls
    stored = [name.removeprefix("model/") for name in anyshard.open(path) if name.count("/") == 1]
    assert unwrapped(stored) == unwrapped(key for key in state if torch.is_tensor(state[key]))
    check(design, path, file)
    check(design, file, file)
    choose = random.Random(design)
    if choose.random() < 0.5:
        state["stray"] = torch.ones(2)
    else:
        del state[choose.choice([key for key in state if key.endswith("seen")])]
    torch.save(state, file)
    check(design, file, file, strict=choose.random() < 0.5)


@pytest.mark.parametrize(
    "batch", [pytest.param(i, marks=[pytest.mark.exhaustive] * (i > 1)) for i in range(50)]
)
def test_random_modules(batch, tmp_path, monkeypatch):
    if batch % 2:  # as for large tensors, none is read before it is needed
        monkeypatch.setattr(loading, "SMALL_BYTES", 0)
    first = (SEED * 50 + batch) * BATCH
    for design in range(first, first + BATCH):
        compare(design, tmp_path)
