"""Modules that save and load themselves in one process. The oracle is torch's own loader."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import anyshard
from anyshard.frameworks.torch.protocol import loading, memory, undo
from anyshard.tools.convert import convert
from support.hooked import Fused, move, transform
from support.oracle import assert_same

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)


def net(seed, first=Fused):
    torch.manual_seed(seed)
    return nn.Sequential(first(), nn.Tanh(), nn.Linear(6, 6))


def linear():
    return nn.Linear(6, 6)


def transposed():
    return transform(linear(), move("weight", "weight", torch.t), move("weight", "weight", torch.t))


def renamed():
    return transform(linear(), move("weight", "kernel"), move("kernel", "weight"))


def job(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.05)}


def train(state, steps=2):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](X.to(state["model"][2].weight.dtype)).square().mean().backward()
        state["optimizer"].step()
    return state


def round_trip(folder, old, new, **options):
    return anyshard.load(
        anyshard.save(folder, {"model": old}, **options), {"model": new}, **options
    )


@pytest.mark.parametrize("first", [Fused, transposed, renamed])
@pytest.mark.parametrize("how", ["ours", "overlap", "torch.save", "masters"])
def test_training_resumes(tmp_path, first, how):
    def build(seed):
        state = job(net(seed, first).to(torch.bfloat16 if how == "masters" else torch.float32))
        if how == "masters":
            anyshard.offload(state["optimizer"], master_weights=True)
        return state

    old, new, source = train(build(0)), build(1), tmp_path / "old"
    if how == "torch.save":
        torch.save({key: value.state_dict() for key, value in old.items()}, source)
    else:
        with anyshard.Checkpointer(source, overlap=how == "overlap") as checkpoints:
            checkpoints.save(1, old)
    anyshard.load(source, new)
    assert_same(*(dict(train(state)["model"].named_parameters()) for state in (new, old)))


def test_the_model_files_hold_the_state_dict_once(tmp_path):
    model = net(0)
    path = Path(anyshard.save(tmp_path, {"model": model}))
    (file,) = path.glob("model-*.safetensors")
    assert_same(load_file(file), dict(model.state_dict()))
    assert sorted(anyshard.open(path)) == sorted(f"model/{key}" for key in model.state_dict())


def test_only_a_tensor_changed_under_its_own_name_needs_version_2(tmp_path):
    for first, version in ((Fused, 1), (transposed, 2)):
        path = Path(anyshard.save(tmp_path / str(version), {"model": net(0, first)}))
        assert json.loads((path / "anyshard.json").read_text())["version"] == version


def test_code_runs_once_and_not_in_the_warm_up(tmp_path):
    calls, state = [], job(net(0))
    transform(state["model"], lambda *_: calls.append("save"), lambda *_: calls.append("load"))
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state)
        checkpoints.save(1, train(state))
        checkpoints.save(2, train(state))
    anyshard.load(tmp_path, state)
    assert calls == ["save", "save", "load"]


def test_a_hook_on_the_root_costs_no_copy(tmp_path, monkeypatch):
    def build(seed):
        model = transform(net(seed, linear), move("0.weight", "w"), move("w", "0.weight"))
        model.register_load_state_dict_post_hook(lambda m, _: sums.append(m[2].weight.sum()))
        return model

    sums, old, new = [], build(0), build(1)
    monkeypatch.setattr(memory, "allocate", None)
    round_trip(tmp_path, old, new)
    assert_same([new.state_dict(), sums], [old.state_dict(), [old[2].weight.sum()]])


def test_torchscript_within_a_hook_gets_the_saved_values(tmp_path):
    def build(seed):
        model = net(seed, lambda: torch.jit.script(linear()))
        transform(model, None, move("2.weight", "2.weight", torch.jit.script(nn.Tanh())))
        model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "cached", m[0](X)))
        return model

    old, new, want = build(0), build(1), build(2)
    round_trip(tmp_path, old, new)
    want.load_state_dict(old.state_dict())
    assert_same([new.state_dict(), new.cached], [want.state_dict(), want.cached])


def test_a_converted_file_has_the_versions(tmp_path):
    model = nn.Sequential(linear(), nn.BatchNorm1d(6))
    convert(anyshard.save(tmp_path / "ours", {"model": model}), str(tmp_path / "a.pt"), "torch")
    assert torch.load(tmp_path / "a.pt")["model"]._metadata == model.state_dict()._metadata


def test_saving_code_of_a_transformers_class_may_need_values(tmp_path):
    from transformers import PretrainedConfig, PreTrainedModel

    class OnTheHost(PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.layer = linear()
            self.post_init()

        def state_dict(self, *args, **kwargs):
            return {key: value.cpu() for key, value in super().state_dict(*args, **kwargs).items()}

    old, new = (OnTheHost(PretrainedConfig()) for _ in range(2))
    round_trip(tmp_path, old, new)
    assert_same(new.state_dict(), old.state_dict())


def test_code_does_not_compute_with_another_key_before_that_is_loaded(tmp_path):
    def build():
        model, average = linear(), linear()
        transform(average, None, lambda *_: sums.append(model.weight.sum()))
        return {"model": model, "average": average}

    sums, old, new = [], build(), build()
    anyshard.save(tmp_path, old)
    with pytest.raises(anyshard.StateMismatchError, match="of average uses model/weight"):
        anyshard.load(tmp_path, new)
    anyshard.load(tmp_path, dict(reversed(build().items())))
    for key, module in new.items():
        anyshard.load(tmp_path, {key: module})
    assert_same(sums[-1], old["model"].weight.sum())


@pytest.mark.parametrize("strict", [True, False])
def test_an_override_may_require_strict(tmp_path, strict):
    old, new, seen = linear(), linear(), []

    def load_state_dict(state, strict):
        seen.append(strict)
        return nn.Linear.load_state_dict(new, state, strict)

    new.load_state_dict = load_state_dict
    anyshard.load(anyshard.save(tmp_path, {"model": old}), {"model": new}, strict=strict)
    assert_same([new.state_dict(), seen], [old.state_dict(), [strict]])


def test_an_array_stays_an_array(tmp_path):
    def add(state, _):
        state["counts"] = np.arange(3)

    seen = []
    model = transform(linear(), add, lambda state, _: seen.append(state.pop("counts")))
    round_trip(tmp_path, model, model)
    assert [(type(array), array.tolist()) for array in seen] == [(np.ndarray, [0, 1, 2])]


def test_a_key_that_a_hook_removes_keeps_its_live_value(tmp_path):
    old, new = net(0, linear), net(1, linear)
    transform(new, None, lambda state, _: state.pop("2.weight"))
    before = new[2].weight.clone()
    report = anyshard.load(anyshard.save(tmp_path, {"model": old}), {"model": new}, strict=False)
    assert report.missing == ["model/2.weight"]
    assert_same([new[0].weight, new[2].weight], [old[0].weight, before])


def test_a_post_hook_may_excuse_keys(tmp_path):
    old, new = net(0, linear), net(1, linear).append(linear())
    new.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    assert round_trip(tmp_path, old, new).missing == []
    assert_same(new[0].weight, old[0].weight)


@pytest.mark.parametrize("frozen", [0, 2])
def test_only_follows_what_a_key_was_computed_from(tmp_path, frozen):
    old, new = net(0), net(1)
    for model in (old, new):
        model[frozen].requires_grad_(False)
    before = [parameter.clone() for parameter in new[frozen].parameters()]
    round_trip(tmp_path, old, new, only="trainable")
    assert {name[6] for name in anyshard.open(tmp_path)} == {str(2 - frozen)}
    assert_same(list(new[frozen].parameters()), before)
    assert_same(new[2 - frozen].state_dict(), old[2 - frozen].state_dict())


def test_rename_and_cast(tmp_path):
    old, new = net(0), nn.ModuleDict({"body": net(1).half()})
    path, rename = anyshard.save(tmp_path, {"model": old}), {"^model/": "model/body."}
    with pytest.raises(anyshard.StateMismatchError, match=r"body.0.both would lose precision"):
        anyshard.load(path, {"model": new}, rename=rename)
    anyshard.load(path, {"model": new}, rename=rename, cast=True)
    assert_same(new["body"].state_dict(), old.half().state_dict())


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper, torch.compile])
def test_wrappers_leave_no_trace(tmp_path, wrap):
    wrapped, plain, again = wrap(net(0, lambda: wrap(Fused()))), net(1), wrap(net(2))
    round_trip(tmp_path / "a", wrapped, plain)
    round_trip(tmp_path / "b", plain, again)
    assert_same(list(again.parameters()), list(wrapped.parameters()))


@pytest.mark.lightning
def test_fabrics_wrapper(tmp_path):
    from lightning import Fabric

    old, new = (Fabric(accelerator="cpu").setup(net(seed)) for seed in (0, 1))
    round_trip(tmp_path, old, new)
    assert_same(new.state_dict(), old.state_dict())


def test_a_refusal_after_too_much_has_changed_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "BUDGET", 0)
    with pytest.raises(anyshard.StateMismatchError, match="do not train on it"):
        round_trip(tmp_path, net(0).append(linear()), net(1))


def test_an_error_in_a_hook_is_a_mismatch(tmp_path):
    new = net(1)
    with pytest.raises(anyshard.StateMismatchError, match=r"raised KeyError: '0.gate'"):
        round_trip(tmp_path, net(0, linear), new)
    assert_same(new.state_dict(), net(1).state_dict())


def test_damage_found_by_a_hook_falls_back(tmp_path):
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": net(0)})
        checkpoints.save(2, {"model": net(2)})
    (file,) = (tmp_path / "checkpoint-2").glob("model-*.safetensors")
    data = file.read_bytes()
    file.write_bytes(data[:-450] + bytes(450))
    new = net(1)
    assert anyshard.load(tmp_path, {"model": new}).step == 1
    assert_same(new.state_dict(), net(0).state_dict())


def test_what_no_code_could_load_is_refused_at_save(tmp_path):
    model = transform(linear(), move("weight", "flat", torch.flatten), None)
    with pytest.raises(anyshard.StateMismatchError, match=r"model/weight .* no loading code"):
        anyshard.save(tmp_path, {"model": model})


def test_keys_that_only_the_saving_code_knows(tmp_path, caplog):
    def build(seed):
        def save(state, prefix):
            state.update({"kernel": state.pop("weight"), "scales": model.scales, "format": 2})
            del state["bias"]

        torch.manual_seed(seed)
        model = transform(linear(), save, None)
        model.scales, model.bias.requires_grad = torch.randn(6), False
        return model

    old, new = build(0), build(1)
    with caplog.at_level(logging.WARNING):
        round_trip(tmp_path, old, new)
    assert_same([new.weight, new.scales, new.bias], [old.weight, old.scales, build(1).bias])
    assert "does not load: model/bias" in caplog.text


class Counting(nn.Linear):
    """Its overrides work only when they are called directly."""

    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state.pop("count")
        super().load_state_dict(state)


def test_a_submodules_own_pair_of_methods(tmp_path):
    old, new = (net(seed, lambda: Counting(6, 6)) for seed in (0, 1))
    old[0].count = 4
    round_trip(tmp_path, old, new)
    assert_same(new[0].state_dict(), old[0].state_dict())


def test_a_newer_class_learns_the_saved_version(tmp_path):
    class Newer(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[prefix + "bias"] = -state[prefix + "bias"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    old, new, newest = linear(), Newer(6, 6), Newer(6, 6)
    round_trip(tmp_path / "a", old, new)
    round_trip(tmp_path / "b", new, newest)
    assert_same([new.bias, newest.bias], [-old.bias, -old.bias])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("before", "now"),
    [(nn.utils.weight_norm, parametrizations.weight_norm), (nn.utils.spectral_norm,) * 2],
)
def test_normalised_weights(tmp_path, before, now):
    old = net(0, lambda: before(linear())).eval()
    torch.save(old.state_dict(), tmp_path / "old.pt")
    for source in (tmp_path / "old.pt", anyshard.save(tmp_path / "own", {"model": old})):
        anyshard.load(source, {"model": (new := net(1, lambda: now(linear())).eval())})
        assert_same(new(X), old(X))


def test_batch_norm_from_before_it_counted_batches(tmp_path):
    state = {k: v + 1 for k, v in nn.BatchNorm1d(2).state_dict().items() if "tracked" not in k}
    torch.save(state, tmp_path / "old.pt")
    want, new = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    want.load_state_dict(state)
    anyshard.load(tmp_path / "old.pt", {"model": new})
    assert_same(new.state_dict(), want.state_dict())


def quantization_aware(seed):
    model = net(seed, linear)
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


def with_metrics(seed):
    from torchmetrics import CatMetric, MeanMetric

    metrics = nn.ModuleList([MeanMetric(), CatMetric()])
    for metric in metrics:
        metric.persistent(True)
        for _ in range(2 - seed):
            metric.update(X[seed])
    return metrics


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build", [quantization_aware, pytest.param(with_metrics, marks=pytest.mark.lightning)]
)
def test_state_that_changes_its_size(tmp_path, build):
    old = build(0)
    if build is quantization_aware:
        old(X)
    torch.save(old.state_dict(), tmp_path / "old.pt")
    for source in (tmp_path / "old.pt", anyshard.save(tmp_path / "own", {"model": old})):
        anyshard.load(source, {"model": (new := build(1))})
        assert_same(new.state_dict(), old.state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compile_", [torch.jit.script, lambda model: torch.jit.trace(model, X)])
@pytest.mark.parametrize("inner", [False, True])
def test_torchscript(tmp_path, compile_, inner):
    def build(seed):
        model = compile_(net(seed, lambda: nn.BatchNorm1d(6)))
        return job(nn.Sequential(model, Fused(), linear()) if inner else model)

    old, new = build(0), build(1)
    old["model"](X).sum().backward()
    old["optimizer"].step()
    anyshard.load(anyshard.save(tmp_path, old), new)
    assert_same(*([value.state_dict() for value in state.values()] for state in (new, old)))


@pytest.mark.parametrize("first", [linear, Fused])
def test_what_only_leaves_out_is_not_examined(tmp_path, first):
    def build(seed):
        model = net(seed, first)
        model.base = nn.Linear(6, 6, device="meta").requires_grad_(False)
        return model

    old, new = build(0), build(1)
    round_trip(tmp_path / "some", old, new, only="trainable")
    assert_same(new[0].state_dict(), old[0].state_dict())
    with pytest.raises(anyshard.StateMismatchError, match=r"base.weight .* meta device"):
        anyshard.save(tmp_path / "all", {"model": old})


def test_a_trained_or_tied_parameter_that_the_saving_code_drops(tmp_path):
    def drop(state, _):
        del state["2.weight"], state["2.bias"]

    def build(seed):
        model = net(seed, linear)
        model[2].weight = model[0].weight
        return transform(model, drop, None)

    old, new = build(0), build(1)
    round_trip(tmp_path, old, new)
    assert_same(list(new.parameters()), list(old.parameters()))


@dataclass
class Calibration:
    samples: int


def test_a_dataclass_that_a_hook_adds(tmp_path):
    def build(samples):
        model = transform(
            linear(),
            lambda state, _: state.update(calibration=model.calibration),
            lambda state, _: setattr(model, "calibration", state.pop("calibration")),
        )
        model.calibration = Calibration(samples)
        return model

    round_trip(tmp_path, build(7), new := build(0))
    assert new.calibration == Calibration(7)


def test_a_master_keeps_the_precision_of_a_weight_that_a_hook_reads(tmp_path):
    old, new = net(0, linear), job(net(1, linear).bfloat16())
    transform(new["model"], None, lambda *_: None)
    new["model"].register_load_state_dict_post_hook(
        lambda model, _: None if model[0].weight.any() else 1
    )
    anyshard.offload(new["optimizer"], master_weights=True)
    anyshard.load(anyshard.save(tmp_path / "a", {"model": old}), {"model": new["model"]})
    assert_same(
        anyshard.open(anyshard.save(tmp_path / "b", new))["master/model/0.weight"], old[0].weight
    )


@pytest.mark.parametrize("small", [0, 1 << 16])
def test_tensors_saved_apart_are_not_loaded_into_one(tmp_path, monkeypatch, small):
    monkeypatch.setattr(loading, "SMALL_BYTES", small)
    new = transform(net(1, linear), None, lambda *_: None)
    new[2].weight = new[0].weight
    with pytest.raises(anyshard.StateMismatchError, match="are tied here but differ"):
        round_trip(tmp_path, net(0, linear), new)
    assert_same(new[0].state_dict(), net(1, linear)[0].state_dict())
