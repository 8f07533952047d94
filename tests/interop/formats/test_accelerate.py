"""Folders of `accelerator.save_state`, against `accelerator.load_state`."""

import pytest
import torch
from torch import nn

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run

KEYS = ["model", "model_1", "optimizer", "optimizer_1", "scheduler", "scheduler_1"]


def build(seed, width=3):
    """Two models, which have the same shapes if `width` is 4. The first has a tied weight."""
    torch.manual_seed(seed)
    models = [nn.Sequential(nn.Linear(n, n), nn.Linear(n, n)) for n in (4, width)]
    models[0][1].weight = models[0][0].weight
    optimizers = [torch.optim.AdamW(m.parameters(), 0.1 * n) for n, m in enumerate(models, 1)]
    schedulers = [torch.optim.lr_scheduler.StepLR(o, n, 0.5) for n, o in enumerate(optimizers, 1)]
    return dict(zip(KEYS, models + optimizers + schedulers, strict=True))


def advance(state):
    for _ in range(3):
        for end in ("", "_1"):
            for parameter in state[f"model{end}"].parameters():
                parameter.grad = torch.rand_like(parameter)
            state[f"optimizer{end}"].step()
            state[f"scheduler{end}"].step()
    return [gathered(state[f"model{end}"], state[f"optimizer{end}"]) for end in ("", "_1")]


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _save(folder, width=3, safe=True):
    """Returns what Accelerate's own resume leads to."""
    from accelerate import Accelerator

    def prepared(seed):
        accelerator, state, counter = Accelerator(cpu=True), build(seed, width), Counter()
        accelerator.prepare(*state.values())
        accelerator.register_for_checkpointing(counter)
        return accelerator, state, counter

    accelerator, state, counter = prepared(0)
    advance(state)
    counter.count = 5
    accelerator.save_state(str(folder), safe_serialization=safe)
    accelerator, state, _ = prepared(1)
    accelerator.load_state(str(folder))
    return advance(state)


@pytest.mark.slow
@pytest.mark.parametrize("safe", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_several_of_each_resume(safe, tmp_path):
    (expected,) = run(1, _save, tmp_path, 4, safe)
    state = build(2, 4) | {"rng": anyshard.RNG(), "custom_checkpoint_0": Counter()}
    anyshard.load(tmp_path, dict(reversed(state.items())))
    assert_same(advance(state), expected)
    assert state["custom_checkpoint_0"].count == 5
    assert "model_1/0.weight" in anyshard.open(tmp_path)

    with pytest.raises(anyshard.StateMismatchError, match=r"model_1.*do not tell.*'critic'"):
        anyshard.load(tmp_path, {"critic": state["model"]})
    (tmp_path / "optimizer.bin").unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match="lacks the file of optimizer"):
        anyshard.open(tmp_path)


@pytest.mark.slow
def test_keys_of_the_users_own_go_by_shapes(tmp_path):
    (expected,) = run(1, _save, tmp_path)
    state = build(2)
    keys = {"model": "g", "model_1": "d", "optimizer": "opt_g", "optimizer_1": "opt_d"}
    own = {keys.get(key, key): state[key] for key in reversed(KEYS)}
    anyshard.load(tmp_path, own | {"rng": anyshard.RNG()})
    assert_same(advance(state), expected)
    with pytest.raises(anyshard.StateMismatchError, match=r"scheduler_1.*'sched_d'"):
        own["sched_d"], own["sched_g"] = own.pop("scheduler_1"), own.pop("scheduler")
        anyshard.load(tmp_path, own)


def _save_sharded(folder, kind):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
    from torch.distributed.fsdp import fully_shard

    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    accelerator, saved = Accelerator(cpu=True), []
    for number in range(2):
        torch.manual_seed(number)
        model = fully_shard(nn.Linear(4, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        save_fsdp_model(plugin, accelerator, model, str(folder), number)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, str(folder), number)
        saved.append(gathered(model, optimizer))
    return saved


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["SHARDED_STATE_DICT", pytest.param("FULL_STATE_DICT", marks=pytest.mark.exhaustive)]
)
def test_several_under_fsdp(kind, tmp_path):
    saved, state = run(2, _save_sharded, tmp_path, kind)[0], {}
    for end in ("", "_1"):
        state[f"model{end}"] = model = nn.Linear(4, 4)
        state[f"optimizer{end}"] = torch.optim.AdamW(model.parameters())
    anyshard.load(tmp_path, state)
    assert_same([gathered(state[f"model{e}"], state[f"optimizer{e}"]) for e in ("", "_1")], saved)
