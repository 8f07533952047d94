"""What a load leaves out is said, and no error advises a way out that gives wrong values."""

import pytest
import torch
from torch import nn

import anyshard


def job(*layers, width=2, stepped=None):
    model = nn.ModuleDict({name: nn.Linear(2, width) for name in layers})
    optimizer = torch.optim.Adam(p for name in stepped or layers for p in model[name].parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def model(*layers, **options):
    return {"model": job(*layers, **options)["model"]}


def refusal(path, state, **options):
    with pytest.raises(anyshard.StateMismatchError) as error:
        anyshard.load(path, state, **options)
    return str(error.value)


def test_a_load_that_is_not_strict_counts_and_names_what_it_left(tmp_path, caplog):
    anyshard.save(tmp_path, job(*"abcde"))
    anyshard.load(tmp_path, model("a", "z"), strict=False)
    (warning,) = caplog.messages
    assert "2 names of the state as it was (model/z.bias, model/z.weight)" in warning
    assert "8 names of the checkpoint unloaded (model/b.bias, " in warning
    assert "and 3 more)" in warning
    anyshard.load(tmp_path, job("a"), strict=False)
    assert "That includes optimizer state: optimizer/model/b.bias/" in caplog.messages[1]


def test_what_a_lenient_override_leaves_unloaded_is_named(tmp_path, caplog):
    class Lenient(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict=False)

    anyshard.save(tmp_path, {"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))})
    anyshard.load(tmp_path, {"model": Lenient(nn.Linear(2, 2))})
    assert "does not load: model/1.bias, model/1.weight" in caplog.text


def test_what_is_left_out_on_purpose_is_quiet(tmp_path, caplog):
    anyshard.save(tmp_path, job("a", "b"))
    anyshard.load(tmp_path, model("a", "b"), strict=False)
    anyshard.load(tmp_path, job("a"), strict=False, rename={r"^model/b\..*": None})
    anyshard.load(tmp_path, model("a", "b", "c"), strict=False, only=r"/[ab]\.")
    assert not caplog.messages


def test_strict_false_is_advised_only_if_it_drops_no_optimizer_state(tmp_path):
    anyshard.save(tmp_path, job("a", "b"))
    for harmless in (model("a"), model("a", "b", width=3), job("a", "b", "c")):
        assert "strict=False" in refusal(tmp_path, harmless)
    for harmful in (job("a"), job("a", "b", stepped="a"), job("a", "c"), job("a", "b", width=3)):
        text = refusal(tmp_path, harmful)
        assert "strict=False" not in text
        assert "optimizer" in text.rpartition("(")[2]
    anyshard.save(tmp_path, model("a"))
    assert "strict=False" not in refusal(tmp_path, job("a"))


@pytest.mark.parametrize(
    ("scale", "dtype", "shape"),
    [
        ("weight_scale_inv", torch.float32, (2, 2)),
        ("s", torch.int8, (2, 2)),
        ("scale", torch.float8_e4m3fn, (2, 2)),
        ("absmax", torch.uint8, (2, 1)),
    ],
)
def test_strict_false_is_never_advised_for_scales(scale, dtype, shape, tmp_path, caplog):
    saved = model("a")
    saved["model"].a.weight = nn.Parameter(torch.ones(shape).to(dtype), requires_grad=False)
    saved["model"].a.register_buffer(scale, torch.ones(1))
    anyshard.save(tmp_path, saved)
    text = refusal(tmp_path, model("a"))
    assert "strict=False" not in text
    assert "quantize the model as the saved one was" in text
    if dtype == torch.float8_e4m3fn:
        with pytest.raises(anyshard.StateMismatchError, match="no place for the scales"):
            anyshard.load(tmp_path, model("a"), strict=False)
    elif shape == (2, 2):
        anyshard.load(tmp_path, model("a"), strict=False)
        assert f"wrong without their scales: model/a.{scale}" in caplog.text
