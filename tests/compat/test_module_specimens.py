"""The first release ran no module's saving code, and stored what that added under another key.

The folders in `modules/` are its work, and are never written again. To add one, run this file
with that release on `PYTHONPATH`, and the specimen's name as the argument.
"""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.fsdp import FullyShardedDataParallel

import anyshard
from anyshard.tools.convert import convert
from support import engines
from support.hooked import Fused, move, transform
from support.oracle import assert_same
from support.ranks import run

FOLDER = Path(__file__).parent / "modules"
X = torch.arange(64.0).reshape(1, 64) / 64


def filled(model, seed):
    """Values that depend on no random generator."""
    for i, parameter in enumerate(model.parameters()):
        values = (torch.arange(parameter.numel()) * (seed + i + 3) % 17 - 8) / (seed + 1)
        parameter.data.copy_(values.view_as(parameter))
    return model


def hooks(seed):
    flip = move("weight", "weight", torch.t)
    layers = Fused(2), transform(nn.Linear(2, 2), flip, flip), PerChannelMinMaxObserver()
    model = filled(nn.Sequential(*layers), seed)
    if seed == 0:
        model[2](X.view(4, 16))
    return model


def qlora(seed, base=None):
    from bitsandbytes.nn import Linear4bit

    frozen = Linear4bit(64, 4, bias=False, quant_type="nf4")
    frozen = filled(frozen, seed if base is None else base).to("cpu")
    return nn.Sequential(frozen, filled(nn.Linear(4, 2), seed))


SPECIMENS = {
    "hooks": (hooks, None),
    "qlora": (qlora, None),
    "qlora-trainable": (lambda seed: qlora(seed, base=0), "trainable"),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.bitsandbytes] * ("qlora" in name))
        for name in SPECIMENS
    ],
)
def test_it_loads(name):
    build, only = SPECIMENS[name]
    model = build(1)
    anyshard.load(FOLDER / name, {"model": model}, only=only)
    assert_same(model.state_dict(), build(0).state_dict())


@pytest.mark.parametrize("save", [move("weight", "w"), lambda state, at: state.pop(at + "bias")])
def test_it_loads_whatever_the_saving_code_renames_or_drops(save, caplog):
    def edit(state, prefix):
        save(state, prefix)

    model = hooks(1)
    model[1] = transform(nn.Linear(2, 2), edit, None)
    anyshard.load(FOLDER / "hooks", {"model": model})
    assert_same(dict(model.named_parameters()), dict(hooks(0).named_parameters()))
    assert "does not load" not in caplog.text


def _flattened(layout):
    state = engines.wrap(model := hooks(1), layout)
    anyshard.load(FOLDER / "hooks", {"model": state["model"]})
    with FullyShardedDataParallel.summon_full_params(state["model"]):
        found = [tensor.detach().clone() for tensor in (*model.parameters(), *model.buffers())]
    assert_same(found, [*(expected := hooks(0)).parameters(), *expected.buffers()])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1-full", "fsdp1-full-orig"])
def test_it_loads_where_the_saving_code_could_not_run(layout):
    run(2, _flattened, layout)


def test_a_new_layer_does_not_make_the_loading_code_undo_what_was_never_done():
    model = hooks(1).append(nn.Linear(2, 2, bias=False))
    with pytest.raises(anyshard.StateMismatchError, match=r"lacks model/3\.weight"):
        anyshard.load(FOLDER / "hooks", {"model": model})
    report = anyshard.load(FOLDER / "hooks", {"model": model}, strict=False)
    assert (report.missing, report.unexpected) == (["model/3.weight"], [])
    assert_same(model[:3].state_dict(), hooks(0).state_dict())


@pytest.mark.bitsandbytes
@pytest.mark.parametrize("to", ["torch", "hf"])
def test_its_scales_get_their_own_keys_in_a_conversion(tmp_path, caplog, to):
    convert(str(FOLDER / "qlora"), str(tmp_path / "out"), to)
    if to == "torch":
        found = torch.load(tmp_path / "out")["model"]
    else:
        found = load_file(tmp_path / "out" / "model.safetensors")
    assert_same(dict(found), dict(qlora(0).state_dict()))
    assert "_custom_state" not in caplog.text


def test_no_message_has_the_private_key():
    with pytest.raises(anyshard.StateMismatchError, match=r"model/0\.gate") as caught:
        anyshard.load(FOLDER / "hooks", {"model": nn.Sequential(nn.Identity(), nn.Linear(2, 2))})
    assert "_custom_state" not in str(caught.value)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        build, only = SPECIMENS[name]
        anyshard.save(FOLDER / name, {"model": build(0)}, only=only)
