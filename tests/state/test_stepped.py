"""An object that steps tensors which no checkpoint would have is refused."""

import io
from collections import UserDict
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn, optim

import anyshard
from support.optimizers import advance, check_resume, job


class Masters:
    """Steps one flat copy of the weights. Its state dict has only that copy's moments."""

    def __init__(self, parameters):
        self.working = parameters
        self.flat = nn.utils.parameters_to_vector(parameters).detach().float()
        self.inner = optim.Adam([self.flat])

    def zero_grad(self):
        self.inner.zero_grad()

    def pieces(self):
        return self.flat.split([parameter.numel() for parameter in self.working])

    @torch.no_grad()
    def step(self):
        self.flat.grad = torch.cat([parameter.grad.flatten() for parameter in self.working]).float()
        self.inner.step()
        for parameter, piece in zip(self.working, self.pieces(), strict=True):
            parameter.copy_(piece.view_as(parameter))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


class Disguised(Masters, optim.Optimizer):
    """An `Optimizer` whose groups show the model's parameters."""

    def __init__(self, parameters):
        optim.Optimizer.__init__(self, parameters, {})
        Masters.__init__(self, parameters)


class Saving(Masters):
    def state_dict(self):
        return {"inner": super().state_dict(), "masters": self.pieces()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved["inner"])
        self.flat.copy_(torch.cat(saved["masters"]))


class SavingCopies(Saving):
    def state_dict(self):
        return super().state_dict() | {"masters": [piece.clone() for piece in self.pieces()]}


class Viewing(Masters):
    """The model's parameters are views of what it steps."""

    def __init__(self, parameters):
        super().__init__(parameters)
        for parameter, piece in zip(parameters, self.pieces(), strict=True):
            parameter.data = piece.view_as(parameter)


class ByHand(optim.Optimizer):
    """Has no inner optimizer, and its masters are in an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.masters = [parameter.detach().float().clone() for parameter in parameters]

    @torch.no_grad()
    def step(self):
        for parameter, master in zip(self.param_groups[0]["params"], self.masters, strict=True):
            parameter.copy_(master.sub_(parameter.grad, alpha=0.1))


class Refreshing(Masters):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.refresh()

    def refresh(self):
        self.flat.copy_(nn.utils.parameters_to_vector(self.working).detach())


class RefreshingByGroups(Masters):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        (flat,) = self.inner.param_groups[0]["params"]
        flat.copy_(nn.utils.parameters_to_vector(self.working).detach())


class Encoding(Saving):
    def state_dict(self):
        return super().state_dict() | {"masters": [self.flat.double()]}


class NotAsked(Masters):
    """It could save its masters, and load them."""

    with_masters = False

    def state_dict(self):
        return super().state_dict() | ({"masters": self.flat} if self.with_masters else {})

    def load_state_dict(self, saved):
        if self.with_masters:
            self.flat.copy_(saved.pop("masters"))
            nn.utils.vector_to_parameters(self.flat, self.working)
        super().load_state_dict(saved)


class NotGiven(Masters):
    def load_state_dict(self, saved):
        self.flat.copy_(saved.pop("masters", self.flat))
        super().load_state_dict(saved)


class Slotted:
    """Has its wrapper far down, and nothing that tells that it is an optimizer."""

    __slots__ = ("helper",)

    def __init__(self, parameters):
        self.helper = SimpleNamespace(wrappers=[Masters(parameters)])

    def step(self):
        self.helper.wrappers[0].step()

    def state_dict(self):
        return self.helper.wrappers[0].state_dict()["state"]

    def load_state_dict(self, saved):
        raise NotImplementedError


class Module(nn.Module):
    def __init__(self, parameters):
        super().__init__()
        self.wrapper = Masters(parameters)

    def step(self):
        self.wrapper.step()


class OnParameters(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        for parameter in parameters:
            parameter.main_param = parameter.detach().float().clone()

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(parameter.main_param.sub_(parameter.grad, alpha=0.1))


class BackingUp(optim.SGD):
    """Its copies of the weights are overwritten in each step."""

    def step(self):
        self.before = [p.detach().float().clone() for p in self.param_groups[0]["params"]]
        super().step()


class Forwarding:
    def __init__(self, parameters):
        self.inner, self.dummy = optim.Adam(parameters), optim.SGD([torch.ones(1)])
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Descending(optim.Optimizer):
    """Its subclasses keep their masters in different places."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.keep([parameter.detach().float().clone() for parameter in parameters])

    @torch.no_grad()
    def step(self):
        for i, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.copy_(self.master(i, parameter).sub_(parameter.grad, alpha=0.1))


class InRecords(Descending):
    def keep(self, masters):
        self.records = UserDict({i: SimpleNamespace(full=one) for i, one in enumerate(masters)})

    def master(self, i, _):
        return self.records[i].full


class SavingRecords(InRecords):
    def state_dict(self):
        return super().state_dict() | {"full": [one.full.clone() for one in self.records.values()]}

    def load_state_dict(self, saved):
        self.keep(saved["full"])


class InPairs(Descending):
    def keep(self, masters):
        self.pairs = [(one.double(), torch.randn_like(one)) for one in masters]

    def master(self, i, _):
        return self.pairs[i][0]


class InModule(Descending):
    def keep(self, masters):
        self.twin = nn.ParameterList(masters)

    def master(self, i, _):
        return self.twin[i]


class InPrivateAttributes(Descending):
    def keep(self, masters):
        for parameter, master in zip(self.param_groups[0]["params"], masters, strict=True):
            parameter._full = master

    def master(self, _, parameter):
        return parameter._full


class InFields(Descending):
    def keep(self, masters):
        for parameter, master in zip(self.param_groups[0]["params"], masters, strict=True):
            self.state[parameter]["full"] = master

    def master(self, _, parameter):
        return self.state[parameter]["full"]


class DroppingFields(InFields):
    def state_dict(self):
        return super().state_dict() | {"state": {}}


class Bare:
    """Has no inner optimizer, and nothing but `step` of an optimizer's interface."""

    def __init__(self, parameters):
        self.pairs = [(parameter, parameter.detach().float().clone()) for parameter in parameters]

    def step(self):
        for parameter, master in self.pairs:
            parameter.data.copy_(master.sub_(parameter.grad, alpha=0.1))

    def state_dict(self):
        return {}

    def load_state_dict(self, saved):
        pass


class Pickling(Masters):
    def state_dict(self):
        torch.save([self.inner.state_dict(), self.flat], file := io.BytesIO())
        return {"bytes": file.getvalue()}

    def load_state_dict(self, saved):
        inner, flat = torch.load(io.BytesIO(saved["bytes"]))
        self.inner.load_state_dict(inner)
        self.flat.copy_(flat)


class Listing(Masters):
    def state_dict(self):
        return super().state_dict() | {"masters": self.flat.tolist()}

    def load_state_dict(self, saved):
        self.flat.copy_(torch.tensor(saved.pop("masters")))
        super().load_state_dict(saved)


class Keeper:
    """Saves a tensor, and may hold an optimizer, as a scheduler does."""

    def __init__(self, tensor, optimizer=None):
        self.tensor, self.optimizer = tensor, optimizer

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, saved):
        self.tensor.copy_(saved["tensor"])


class DisguisedSaving(Saving, Disguised):
    pass


def with_a_stash(parameters):
    def step(self):
        for parameter, master in zip(parameters, self.stash.masters, strict=True):
            parameter.data.copy_(master.sub_(parameter.grad, alpha=0.1))

    optimizer = optim.SGD(parameters)
    optimizer.stash = SimpleNamespace(masters=[p.detach().float().clone() for p in parameters])
    optimizer.step = MethodType(step, optimizer)
    optim.lr_scheduler.StepLR(optimizer, 1)  # this wraps the step once more
    return optimizer


def with_a_closure(parameters):
    def step():
        for parameter, master in zip(parameters, masters, strict=True):
            parameter.data.copy_(master.sub_(parameter.grad, alpha=0.1))

    masters = [parameter.detach().float().clone() for parameter in parameters]
    optimizer = optim.SGD(parameters)
    optimizer.step = step
    return optimizer


def with_clipping(parameters):
    def step():
        nn.utils.clip_grad_norm_(parameters, 0.1)
        original()

    optimizer = optim.Adam(parameters)
    original, optimizer.step = optimizer.step, step
    return optimizer


@pytest.mark.parametrize("make", [with_a_stash, with_a_closure])
def test_masters_behind_a_patched_step_are_refused(make, tmp_path):
    advance(state := job(make, 0, nn.Module.bfloat16))
    with pytest.raises(anyshard.CheckpointError, match="SGD steps 4 tensors"):
        anyshard.save(tmp_path, state)


def test_a_patched_step_without_masters_resumes(tmp_path):
    check_resume(with_clipping, tmp_path, "anyshard")


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("make", [Masters, Disguised, NotAsked, NotGiven])
def test_masters_that_are_nowhere_are_refused(make, steps, tmp_path):
    advance(state := job(make, 0), steps)
    with pytest.raises(anyshard.CheckpointError, match=f"{make.__name__} steps .* master copies"):
        anyshard.save(tmp_path / "saved", state)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "make",
    [
        ByHand,
        OnParameters,
        Slotted,
        Module,
        InRecords,
        InPairs,
        InModule,
        InPrivateAttributes,
        Bare,
    ],
)
def test_masters_are_known_by_their_values(make, dtype, tmp_path):
    advance(state := job(make, 0, lambda model: model.to(dtype)))
    with pytest.raises(anyshard.CheckpointError, match=f"{make.__name__} steps [14] tensors"):
        anyshard.save(tmp_path, state)


@pytest.mark.parametrize("make", [Refreshing, DroppingFields])
def test_masters_that_only_narrower_weights_could_restore_are_refused(make, tmp_path):
    advance(state := job(make, 0, nn.Module.bfloat16))
    with pytest.raises(anyshard.CheckpointError, match=f"{make.__name__} steps"):
        anyshard.save(tmp_path, state)


@pytest.mark.parametrize("make", [Refreshing, RefreshingByGroups])
def test_copies_that_the_loader_refreshes_need_not_be_saved(make, tmp_path):
    check_resume(make, tmp_path, "anyshard")


@pytest.mark.parametrize("make", [Encoding, InFields, lambda given: BackingUp(given, lr=0.1)])
def test_other_wide_tensors_beside_narrow_weights_pass(make, tmp_path):
    check_resume(make, tmp_path, "anyshard", nn.Module.bfloat16)


def test_they_are_refused_without_the_model_too(tmp_path):
    with pytest.raises(anyshard.CheckpointError, match="Masters steps"):
        anyshard.save(tmp_path, {"optimizer": job(Masters, 0)["optimizer"]})


@pytest.mark.parametrize(
    "make", [Saving, SavingCopies, SavingRecords, Pickling, Listing, Viewing, Forwarding]
)
def test_a_wrapper_that_loses_nothing_resumes(make, tmp_path):
    check_resume(make, tmp_path, "anyshard")


@pytest.mark.parametrize("make", [Saving, DisguisedSaving, Refreshing])
def test_another_object_may_hold_a_wrapper_that_is_in_the_state(make, tmp_path):
    advance(state := job(make, 0))
    anyshard.save(tmp_path, state | {"scheduler": Keeper(torch.ones(2), state["optimizer"])})


def test_an_object_without_a_step_is_refused_if_it_saves_only_the_optimizer_of_masters(tmp_path):
    class Trainer:
        def __init__(self, parameters):
            self.inner = Masters(parameters).inner

        state_dict, load_state_dict = Masters.state_dict, Masters.load_state_dict

    with pytest.raises(anyshard.CheckpointError, match="Trainer steps"):
        anyshard.save(tmp_path, job(Trainer, 0))


@pytest.mark.parametrize("holder", [lambda tensor: tensor, Keeper], ids=["bare", "in an object"])
def test_masters_may_be_in_the_state_themselves(holder, tmp_path):
    unbroken, resumed = (job(Masters, seed) for seed in (0, 1))
    for state in (unbroken, resumed):
        state["flat"] = holder(state["optimizer"].flat)
    advance(unbroken)
    anyshard.load(anyshard.save(tmp_path, unbroken), resumed)
    torch.testing.assert_close(advance(resumed), advance(unbroken), rtol=0, atol=0)


def test_a_plain_wrapper_may_be_saved_apart_from_its_model(tmp_path):
    advance(state := job(Forwarding, 0))
    saved = anyshard.open(anyshard.save(tmp_path, {"optimizer": state["optimizer"]}))
    assert saved["optimizer/state/@0/step"] == 3
