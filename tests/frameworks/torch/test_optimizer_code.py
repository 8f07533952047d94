"""An optimizer's own code for saving and loading runs, and its state comes back as it was."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import optim
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import anyshard
from anyshard.frameworks.torch.optimizers import private
from support.optimizers import (
    Anchored,
    Averaging,
    Boxing,
    Container,
    advance,
    check_resume,
    job,
    write,
)
from support.oracle import assert_same, whole
from support.ranks import run
from support.shell import cli

CPU = torch.device("cpu")
either = pytest.mark.parametrize("how", ["anyshard", "torch"])


class OneCounter(optim.SGD):
    """All parameters have the same tensor as their counter, and it is advanced once."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        counter = self.state[parameters[0]].get("count", torch.zeros(())).add_(1)
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad / self.state[parameter].setdefault("count", counter)


class OddRows(optim.SGD):
    """Its state is a bare tensor for weights, and a dict with numbers as keys for biases."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p not in self.state:
                self.state[p] = torch.zeros_like(p) if p.dim() > 1 else {7: torch.zeros_like(p)}
            p -= 0.05 * (self.state[p] if p.dim() > 1 else self.state[p][7]).add_(p.grad)


class CountingContainer(Container):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.count = 0

    def step(self):
        self.count += 1
        self.optimizers[0].param_groups[0]["lr"] = 0.1 / self.count
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.count = saved["count"]


def _labelled(parameters):
    """Its hooks key the state by labels, and rename a setting."""

    def label(_, saved):
        (group,) = saved["param_groups"]
        group["rate"] = group.pop("lr")
        saved["state"] = {f"tensor {i}": fields for i, fields in saved["state"].items()}

    def unlabel(_, saved):
        (group,) = saved["param_groups"]
        assert "lr" not in group
        group["lr"] = group.pop("rate")
        saved["state"] = {int(key.split()[1]): fields for key, fields in saved["state"].items()}

    optimizer = optim.Adam(parameters)
    optimizer.register_state_dict_post_hook(label)
    optimizer.register_load_state_dict_pre_hook(unlabel)
    return optimizer


KINDS = [Boxing, Averaging, Anchored, Container, CountingContainer, _labelled]


@either
@pytest.mark.parametrize("make", [*KINDS, OneCounter, OddRows, partial(optim.LBFGS, max_iter=3)])
def test_it_resumes_as_if_unbroken(make, how, tmp_path):
    check_resume(make, tmp_path, how)


def _sharded(model):
    return fully_shard(model)


def _reshard(root, saving):
    for make in KINDS:
        state, twin = job(make, 0 if saving else 1, _sharded), job(make, 0)
        advance(twin)
        folder = root / make.__name__
        if saving:  # the twin's state passes through the shards
            anyshard.load(root / f"{make.__name__}.pt", state)
            anyshard.save(folder, state)
        else:
            anyshard.load(folder, state)
        weights = {name: whole(tensor) for name, tensor in advance(state).items()}
        torch.testing.assert_close(weights, dict(advance(twin)), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_such_state_is_resharded(tmp_path):
    for make in KINDS:
        advance(state := job(make, 0))
        write(state, tmp_path, "torch").rename(tmp_path / f"{make.__name__}.pt")
    run(2, _reshard, tmp_path, saving=True)
    run(3, _reshard, tmp_path, saving=False)
    for make in KINDS:
        twin, resumed = job(make, 0), job(make, 1)
        advance(twin)
        anyshard.load(tmp_path / make.__name__, resumed)
        assert_same(advance(resumed), advance(twin))


def test_each_hook_runs_once_and_never_in_the_rehearsal(tmp_path):
    state, calls = job(Boxing, 0), []
    optimizer = state["optimizer"]
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("before save"))
    optimizer.register_state_dict_post_hook(lambda *_: calls.append("after save"))
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("before load"))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("after load"))
    with anyshard.Checkpointer(tmp_path, overlap=True) as checkpoints:
        checkpoints.restore(state)
        advance(state)
        checkpoints.save(3, state)
        expected = copy.deepcopy(advance(state))
        checkpoints.restore(state)
    assert calls == ["before save", "after save", "before load", "after load"]
    assert optimizer.calls == ["save", "load"]
    assert_same(advance(state), expected)


def test_the_names_of_the_hooks_are_torchs():
    names = {name for name in vars(job(optim.SGD, 0)["optimizer"]) if name.endswith("_hooks")}
    ours = [value for key, value in vars(private).items() if key.startswith(("BEF", "AFT"))]
    assert len(ours) == 5 and names.issuperset(ours)


@either
def test_setstate_runs_once(how, tmp_path):
    class Mending(optim.SGD):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.param_groups[0]["loads"] = self.param_groups[0].get("loads", 0) + 1

    _, resumed = check_resume(partial(Mending, momentum=0.9), tmp_path, how)
    assert resumed["optimizer"].param_groups[0]["loads"] == 1


def _by_torch(source, make, change=lambda model: model):
    state = job(make, 1, change)
    for key, value in state.items():
        value.load_state_dict(copy.deepcopy(source[key].state_dict()))
    return state


@either
def test_an_adamw_stays_one_after_adams_checkpoint(how, tmp_path):
    saved, loaded = job(partial(optim.Adam, weight_decay=0.3), 0), job(optim.AdamW, 1)
    advance(saved)
    anyshard.load(write(saved, tmp_path, how), loaded)
    assert_same(advance(loaded), advance(_by_torch(saved, optim.AdamW)))


@either
def test_moments_that_a_hook_narrows_are_widened_as_torch_does(how, tmp_path):
    def narrow(_, saved):
        rows = saved["state"].items()
        saved["state"] = {i: row | {"exp_avg": row["exp_avg"].bfloat16()} for i, row in rows}

    def make(parameters):
        optimizer = optim.Adam(parameters)
        optimizer.register_state_dict_post_hook(narrow)
        return optimizer

    saved, loaded = job(make, 0), job(make, 1)
    advance(saved)
    anyshard.load(write(saved, tmp_path, how), loaded)
    assert_same(advance(loaded), advance(_by_torch(saved, make)))


@either
def test_torchs_loader_does_not_round_the_state(how, tmp_path):
    saved, loaded = (job(Boxing, seed, lambda model: model.bfloat16()) for seed in (0, 1))
    fields = {"step": torch.tensor(1.0), "master": torch.rand(6, 6), "phase": "warm"}
    saved["optimizer"].state[saved["model"][0].weight] = fields
    anyshard.load(write(saved, tmp_path, how), loaded)
    assert_same(loaded["optimizer"].state[loaded["model"][0].weight], fields)


@either
def test_strides_are_kept(how, tmp_path):
    saved, loaded = job(optim.SGD, 0), job(optim.SGD, 1)
    fields = {
        "bases": [torch.rand(3, 4).T],
        "square": torch.rand(6, 6).T,
        "plain": torch.rand(6, 6),
    }
    saved["optimizer"].state[saved["model"][0].weight] = fields
    loaded["optimizer"].state[loaded["model"][0].weight] = {"plain": torch.rand(6, 6).T}
    anyshard.load(write(saved, tmp_path, how), loaded)
    found = loaded["optimizer"].state[loaded["model"][0].weight]
    assert_same(found, fields)
    strides = [t.stride() for t in (*found["bases"], found["square"], found["plain"])]
    assert strides == [(1, 4), (1, 6), (6, 1)]


@either
def test_parameters_that_share_memory_keep_their_own_moments(how, tmp_path):
    def share(model):
        model[2].weight.data = model[0].weight.data
        return model

    check_resume(optim.AdamW, tmp_path, how, share)


class Forgetful(optim.Optimizer):
    """Keeps slow weights in its state, but its state dict is that of its inner optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = optim.AdamW(parameters, lr=0.01)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        assert saved["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}
        self.inner.load_state_dict(saved)


def test_a_wrappers_own_fields_are_kept_beside_its_state_dict(tmp_path):
    check_resume(Forgetful, tmp_path, "anyshard")


@either
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_state_follows_its_weight_into_another_dtype(dtypes, how, tmp_path):
    old, new = (partial(torch.nn.Module.to, dtype=dtype) for dtype in dtypes)
    saved, loaded = job(optim.AdamW, 0, old), job(optim.AdamW, 1, new)
    advance(saved)
    anyshard.load(write(saved, tmp_path, how), loaded, cast=True)
    assert_same(advance(loaded), advance(_by_torch(saved, optim.AdamW, new)))


def _version(folder):
    return json.loads((folder / "anyshard.json").read_text())["version"]


def test_what_a_reader_of_version_1_would_misread_has_version_2(tmp_path):
    advance(state := job(OneCounter, 0))
    anyshard.save(tmp_path / "counter", state)
    advance(state := job(optim.AdamW, 0))
    state["scheduler"] = scheduler = optim.lr_scheduler.StepLR(state["optimizer"], 2)
    anyshard.save(tmp_path / "plain", state)
    scheduler.then = optim.lr_scheduler.StepLR(state["optimizer"], 3)
    anyshard.save(tmp_path / "nested", state)
    assert [_version(tmp_path / name) for name in ("plain", "counter", "nested")] == [1, 2, 2]


def test_optimizers_in_a_list_that_share_a_parameter_are_refused(tmp_path):
    state = job(lambda ps: [optim.SGD(ps[:3], momentum=0.9), optim.AdamW(ps[2:])], 0)
    for optimizer in state["optimizer"]:
        advance(state | {"optimizer": optimizer})
    with pytest.raises(anyshard.CheckpointError, match=r"step model/2\.weight\. Give them keys"):
        anyshard.save(tmp_path / "saved", state)
    dicts = [optimizer.state_dict() for optimizer in state["optimizer"]]
    torch.save({"model": state["model"].state_dict(), "optimizer": dicts}, tmp_path / "a.pt")
    with pytest.raises(anyshard.StateMismatchError, match="several optimizers with state"):
        anyshard.load(tmp_path / "a.pt", state)


def test_going_back_drops_a_shared_counter(tmp_path):
    state = job(Anchored, 0)
    anyshard.save(tmp_path, state)
    expected = copy.deepcopy(advance(state))
    anyshard.load(tmp_path, state)
    assert_same(advance(state), expected)


def test_state_of_no_parameter_survives_rename(tmp_path):
    saved, loaded = job(Boxing, 0), job(Boxing, 1)
    advance(saved)
    anyshard.save(tmp_path, {"old": saved["model"], "optimizer": saved["optimizer"]})
    anyshard.load(tmp_path, loaded, rename={"^old/": "model/"})
    assert_same(advance(loaded), advance(saved))


def test_a_containers_state_is_that_of_any_optimizer(tmp_path):
    def plain(parameters):
        return optim.AdamW([{"params": parameters[:2]}, {"params": parameters[2:]}])

    saved, between, loaded = job(Container, 0), job(plain, 1), job(Container, 2)
    advance(saved)
    anyshard.load(anyshard.save(tmp_path / "a", saved), between)
    anyshard.load(anyshard.save(tmp_path / "b", between), loaded)
    assert_same(advance(loaded), advance(saved))


def _container_under_fsdp1(root):
    state = job(
        Container, 1, partial(FullyShardedDataParallel, use_orig_params=True, device_id=CPU)
    )
    anyshard.load(root / "whole", state)
    anyshard.save(root / "flat", state)


def test_a_containers_parts_may_step_flat_shards(tmp_path):
    advance(state := job(Container, 0))
    anyshard.save(tmp_path / "whole", state)
    run(2, _container_under_fsdp1, tmp_path)
    assert_same(*(dict(anyshard.open(tmp_path / name)) for name in ("flat", "whole")))


def test_a_file_with_a_list_of_optimizers(tmp_path):
    saved, loaded = job(Container, 0), job(Container, 1)
    advance(saved)
    dicts = [part.state_dict() for part in saved["optimizer"].optimizers]
    torch.save({"model": saved["model"].state_dict(), "optimizers": dicts}, tmp_path / "a.pt")
    parts = loaded["optimizer"].optimizers
    with pytest.raises(anyshard.StateMismatchError, match="2 groups where the live one has 1"):
        anyshard.load(tmp_path / "a.pt", {"model": loaded["model"], "optimizers": parts[:1]})
    anyshard.load(tmp_path / "a.pt", {"model": loaded["model"], "optimizers": parts})
    assert_same(advance(loaded), advance(saved))


def test_a_form_that_the_live_optimizer_cannot_take_is_refused(tmp_path):
    advance(saved := job(Averaging, 0))
    with pytest.raises(anyshard.StateMismatchError, match="its own load_state_dict"):
        anyshard.load(write(saved, tmp_path, "torch"), job(optim.AdamW, 1))


def test_a_tensor_as_a_key_is_refused_where_it_would_be_lost(tmp_path):
    state = job(optim.SGD, 0)
    state["optimizer"].param_groups[0]["scales"] = {state["model"][0].weight: 2.0}
    with pytest.raises(anyshard.CheckpointError, match="keyed by tensors"):
        anyshard.save(tmp_path, state)


def test_an_offloaded_optimizers_hooks_run_and_its_masters_stay(tmp_path):
    loads = []

    def make(parameters):
        optimizer = optim.AdamW(parameters)
        optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"tag": 7})
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: loads.append(set(saved)))
        anyshard.offload(optimizer, master_weights=True)
        return optimizer

    check_resume(make, tmp_path, "anyshard", lambda model: model.bfloat16())
    assert loads == [{"state", "param_groups", "tag"}]


class Gathering(ZeroRedundancyOptimizer):
    def state_dict(self):
        """Spares its caller the first line."""
        self.consolidate_state_dict(to=0)
        return super().state_dict()


def _zero(root):
    _, resumed = check_resume(
        partial(ZeroRedundancyOptimizer, optimizer_class=Boxing), root, "anyshard"
    )
    assert resumed["optimizer"].optim.calls == ["load"]
    resumed["optimizer"].register_state_dict_pre_hook(lambda zero: zero.consolidate_state_dict())
    check_resume(partial(Gathering, optimizer_class=optim.AdamW), root / "gathering", "anyshard")
    anyshard.save(root / "hooked", resumed)
    resumed["optimizer"].register_state_dict_post_hook(lambda _, saved: saved | {"tag": 7})
    with pytest.raises(anyshard.CheckpointError, match=r"optimizer\.optim"):
        anyshard.save(root / "refused", resumed)


def test_zero_runs_the_code_of_its_local_optimizer(tmp_path):
    run(2, _zero, tmp_path)


@pytest.mark.parametrize("make", [Boxing, Averaging, OneCounter])
def test_an_export_is_the_optimizers_own_state_dict(make, tmp_path):
    saved, loaded = job(make, 0), job(make, 1)
    advance(saved)
    cli("convert", anyshard.save(tmp_path / "a", saved), tmp_path / "a.pt", "--to", "torch")
    for key, state_dict in torch.load(tmp_path / "a.pt").items():
        loaded[key].load_state_dict(state_dict)
    assert_same(advance(loaded), advance(saved))


@pytest.mark.parametrize("make", [Boxing, Container])
def test_checkpoints_from_before_the_state_dict_was_used_load(make):
    unbroken, resumed = job(make, 0), job(make, 1)
    advance(unbroken)
    anyshard.load(Path(__file__).parents[2] / "compat/optimizers" / make.__name__.lower(), resumed)
    torch.testing.assert_close(advance(resumed), advance(unbroken))


def test_such_a_checkpoint_with_tensors_as_keys_is_refused():
    with pytest.raises(anyshard.StateMismatchError, match="keyed by tensors"):
        anyshard.load(Path(__file__).parents[2] / "compat/optimizers/anchored", job(Anchored, 1))


@pytest.mark.lightning
def test_fabrics_wrappers_leave_no_trace(tmp_path):
    from lightning.fabric import Fabric

    def wrapped(seed):
        state = job(Boxing, seed)
        model, optimizer = Fabric(accelerator="cpu", devices=1).setup(*state.values())
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def fit(state):
        for _ in range(3):
            state["model"].zero_grad()
            state["model"](torch.ones(6)).square().sum().backward()
            state["optimizer"].step()
        return state["model"].state_dict()

    saved, loaded, plain = wrapped(0), wrapped(1), job(Boxing, 2)
    fit(saved)
    anyshard.load(anyshard.save(tmp_path, saved), loaded)
    anyshard.load(tmp_path, plain)
    assert_same(plain["model"].state_dict(), saved["model"].state_dict())
    assert_same(fit(loaded), fit(saved))
