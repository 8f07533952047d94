"""Changes to a training state between two saves. Each must show in the second."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import anyshard

MUTATIONS = {}


class Counted(nn.Module):
    calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


class Doubling(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}weight"] = self.weight.detach() * 2


class Replacer:
    """Its `state_dict` gives the optimizer, which comes after it, new tensors."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        for fields in self.state["optimizer"].state.values():
            fields["step"] = fields["step"].clone()
            fields["exp_avg"] = fields["exp_avg"].detach().clone().fill_(0.5)
        return {}

    def load_state_dict(self, _):
        pass


def build():
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abc"})
    model.update({"embed": nn.Embedding(4, 4), "norm": nn.BatchNorm1d(4)})
    model["experts"] = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
    model.register_buffer("phase", torch.randn(3, dtype=torch.complex64))
    model.register_buffer("table", torch.randn(4, 4))
    model.register_buffer("passing", torch.ones(2), persistent=False)
    model.register_buffer("unset", None)
    groups = [{"params": list(module.parameters())} for module in model.values()]
    optimizer = torch.optim.Adam(groups, foreach=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "seen": 0}
    state["average"] = nn.Linear(4, 4)
    step(state)
    return state


def mutation(function):
    MUTATIONS[function.__name__] = function
    return function


def _fields(state):
    return state["optimizer"].state[state["model"]["a"].weight]


def _forget(state, parameter):
    for group in state["optimizer"].param_groups:
        group["params"] = [other for other in group["params"] if other is not parameter]
    state["optimizer"].state.pop(parameter, None)


def _table(change):
    def mutate(state):
        state["model"].table.data = change(state["model"].table.data)

    return mutate


@mutation
def step(state):
    for group in state["optimizer"].param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    state["seen"] += 1


MUTATIONS |= {
    "new_memory": _table(lambda data: data + 1),
    # These keep the address.
    "transposed": _table(lambda data: data.t()),
    "narrowed": _table(lambda data: data[:3]),
    "reinterpreted": _table(lambda data: data.view(torch.int32)),
    "conjugated": lambda s: setattr(s["model"].phase, "data", s["model"].phase.data.conj()),
    "negated": _table(lambda data: data._neg_view()),
    "freed": lambda s: s["model"].table.untyped_storage().resize_(0),
    "new_weight_memory": lambda s: setattr(s["model"]["a"].weight, "data", torch.randn(4, 4)),
    "cast": lambda s: s["average"].double(),
    "on_meta": lambda s: s["average"].to("meta"),
    "new_buffer": lambda s: s["model"]["b"].register_buffer("more", torch.randn(2)),
    "set_buffer": lambda s: setattr(s["model"], "unset", torch.randn(2)),
    "sparse_buffer": lambda s: setattr(s["model"], "unset", torch.eye(2).to_sparse()),
    "unset_buffer": lambda s: setattr(s["model"]["norm"], "running_var", None),
    "kept_buffer": lambda s: s["model"].register_buffer("passing", s["model"].passing),
    "passing_buffer": lambda s: s["model"].register_buffer("phase", s["model"].phase, False),
    "new_module": lambda s: s["model"].add_module("d", nn.Linear(1, 1)),
    "shared_module": lambda s: s["model"].add_module("again", s["model"]["b"]),
    "tied_across_keys": lambda s: setattr(s["average"], "weight", s["model"]["a"].weight),
    "frozen": lambda s: s["model"]["b"].requires_grad_(not s["model"]["b"].weight.requires_grad),
    "max_norm": lambda s: setattr(s["model"]["embed"], "max_norm", 1.0),
    "version": lambda s: setattr(s["model"]["a"], "_version", 3),
    "extra_state": lambda s: s["model"].add_module("counted", Counted()),
    "new_class": lambda s: setattr(s["average"], "__class__", Doubling),
    "declared": lambda s: anyshard.declare(s["model"]["c"], bias=anyshard.Split(0, size=3)),
    "numbered": lambda s: anyshard.declare(s["model"], experts=anyshard.Numbered([7, 5])),
    "marked_by_fsdp1": lambda s: setattr(s["average"].bias, "_fsdp_flattened", True),
    "wrapped": lambda s: s.update(average=checkpoint_wrapper(nn.Linear(4, 4))),
    "scripted": lambda s: s["model"].add_module("script", torch.jit.script(nn.Linear(1, 1))),
    "staged": lambda s: s.update(average=[nn.ModuleDict({k: nn.Linear(2, 2)}) for k in "xy"]),
    "learning_rate": lambda s: s["optimizer"].param_groups[0].update(lr=torch.rand(()).item()),
    "new_moment": lambda s: _fields(s).update(exp_avg=torch.randn(4, 4)),
    "new_field": lambda s: _fields(s).update(more=torch.randn(4, 4)),
    "plain_field": lambda s: _fields(s).update(count=s["seen"]),
    "shared_field": lambda s: s["optimizer"].state.update(calls={"step": torch.ones(())}),
    "cleared": lambda s: s["optimizer"].state.clear(),
    "reordered": lambda s: s["optimizer"].param_groups[0]["params"].reverse(),
    "dropped": lambda s: _forget(s, s["model"]["c"].bias),
    "replaced": lambda s: setattr(s["model"]["c"], "weight", nn.Parameter(torch.randn(4, 4))),
    "offloaded": lambda s: anyshard.offload(s["optimizer"]),
}


@mutation
def renamed_module(state):
    state["model"]["layers"] = state["model"].pop("experts")


@mutation
def swapped_modules(state):
    model = state["model"]
    model["b"], model["c"] = model["c"], model["b"]


@mutation
def renamed_key(state):
    state["mean"] = state.pop("average")


@mutation
def renamed_field(state):
    _fields(state)["second"] = _fields(state).pop("exp_avg_sq")


@mutation
def swapped_state(state):
    table, model = state["optimizer"].state, state["model"]
    keys = {model["a"].weight: model["b"].weight, model["b"].weight: model["a"].weight}
    swapped = {keys.get(key, key): fields for key, fields in table.items()}
    table.clear()
    table.update(swapped)


@mutation
def buffer_to_parameter(state):
    table = state["model"].table
    del state["model"].table
    state["model"].table = nn.Parameter(table, requires_grad=False)


@mutation
def tied(state):
    model = state["model"]
    _forget(state, model["c"].weight)
    model["c"].weight = model["b"].weight


@mutation
def stepped_average(state):
    state["second"] = torch.optim.SGD(state["average"].parameters())


@mutation
def loose_parameter(state):
    state["loose"] = nn.Parameter(torch.randn(3))
    state["third"] = torch.optim.Adam([state["loose"]])
    state["loose"].grad = torch.randn(3)
    state["third"].step()


@mutation
def hook_after(state):
    state["model"]["b"].register_state_dict_post_hook(
        lambda module, saved, prefix, _: saved.update({f"{prefix}bias": torch.ones(4)})
    )


@mutation
def hook_before(state):
    state["model"]["norm"].register_state_dict_pre_hook(lambda m, *_: m.running_mean.fill_(7))


@mutation
def patched_method(state):
    def save(destination, prefix, keep_vars):
        destination.update({f"{prefix}weight": torch.ones(4, 4), f"{prefix}bias": torch.ones(4)})

    state["average"]._save_to_state_dict = save


@mutation
def optimizer_hook(state):
    def halve(_, saved):
        halved = {k: {n: v / 2 for n, v in one.items()} for k, one in saved["state"].items()}
        return {**saved, "state": halved}

    state["optimizer"].register_state_dict_post_hook(halve)


@mutation
def code_before_the_optimizer(state):
    others = dict(state)
    state.clear()
    state.update(first=Replacer(state), **others)
