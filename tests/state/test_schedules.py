"""Several schedulers on one optimizer, schedulers within schedulers, and older states."""

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import anyshard
from support.optimizers import job, write


class Warmup(lr_scheduler.LRScheduler):
    """Its state dict, which is torch's, has the scheduler that follows and a function."""

    def __init__(self, optimizer, following):
        self.following, self.ramp = following, lambda step: (step + 1) / 3
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]
        self.following.step()
        return self.following.get_last_lr()


def _two(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=8), lr_scheduler.StepLR(optimizer, 3)]


def _nested(optimizer):
    inner = lr_scheduler.SequentialLR(optimizer, _two(optimizer), [6])
    return [lr_scheduler.ChainedScheduler([inner, lr_scheduler.ExponentialLR(optimizer, 0.9)])]


def _warmup(optimizer):
    return [Warmup(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9))]


def _scheduled(make, seed):
    state = job(lambda p: optim.SGD([{"params": p[:2], "lr": 0.5}, {"params": p[2:]}]), seed)
    return state | {"schedulers": make(state["optimizer"])}


def _rates(state):
    rates = []
    for _ in range(5):
        state["optimizer"].step()
        for scheduler in state["schedulers"]:
            scheduler.step()
        rates.append([group["lr"] for group in state["optimizer"].param_groups])
    return rates


@pytest.mark.parametrize("make", [_two, _nested, _warmup])
def test_they_resume(make, tmp_path):
    unbroken, resumed = _scheduled(make, 0), _scheduled(make, 1)
    _rates(unbroken)
    anyshard.load(anyshard.save(tmp_path, unbroken), resumed)
    assert _rates(resumed) == _rates(unbroken)


@pytest.mark.parametrize("make", [_two, _nested])
def test_they_resume_from_torchs_file(make, tmp_path):
    unbroken, resumed = _scheduled(make, 0), _scheduled(make, 1)
    _rates(unbroken)
    saved = {key: unbroken[key].state_dict() for key in ("model", "optimizer")}
    saved["schedulers"] = [scheduler.state_dict() for scheduler in unbroken["schedulers"]]
    torch.save(saved, tmp_path / "a.pt")
    anyshard.load(tmp_path / "a.pt", resumed)
    assert _rates(resumed) == _rates(unbroken)


@pytest.mark.parametrize(
    ("order", "text"), [([0], "more schedulers"), ([1, 0], "another kind of scheduler")]
)
def test_other_schedulers_are_refused(order, text, tmp_path):
    anyshard.save(tmp_path, _scheduled(_two, 0))
    state = _scheduled(_two, 1)
    state["schedulers"] = [state["schedulers"][i] for i in order]
    with pytest.raises(anyshard.StateMismatchError, match=text):
        anyshard.load(tmp_path, state)


def test_a_state_from_an_older_pytorch(tmp_path):
    old, new = (job(optim.SGD, seed) for seed in (0, 1))
    for state in (old, new):
        state["scheduler"] = lr_scheduler.ReduceLROnPlateau(state["optimizer"])
    for loss in (1.0, 2.0, 3.0):
        old["scheduler"].step(loss)
    old["scheduler"].verbose = False
    del old["scheduler"].default_min_lr
    anyshard.load(write(old, tmp_path, "torch"), new)
    assert new["scheduler"].num_bad_epochs == 2
