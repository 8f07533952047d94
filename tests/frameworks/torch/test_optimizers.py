"""Optimizers, schedulers and modules follow names and resume exactly."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import anyshard
from support.models import Net, build, train
from support.oracle import assert_same, gathered
from support.ranks import run

OPTIMIZERS = [
    kind for kind in vars(optim).values()
    if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]
]  # fmt: skip
SCHEDULERS = {
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=9),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 0.9**n),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 1e-3, [g["lr"] for g in o.param_groups], 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
    ),
}


def step(model, optimizer, times=1):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.tensor([1, 2, 2])).float().square().sum()
        loss.backward()
        return loss

    for _ in range(times):
        optimizer.step(closure)


def small(seed, sparse=False):
    torch.manual_seed(seed)
    layers = [] if sparse else [nn.Linear(4, 3, bias=False)]
    return nn.Sequential(nn.Embedding(5, 4, sparse=sparse), *layers)


@pytest.mark.parametrize(
    "make",
    [
        *OPTIMIZERS,
        partial(optim.SGD, momentum=0.9),
        partial(optim.AdamW, fused=True, amsgrad=True),
        lambda parameters, lr: optim.Adam(parameters, lr=torch.tensor(lr)),
    ],
)
def test_any_optimizer_resumes_exactly_with_gradients_pending(make, tmp_path):
    first, second = (small(seed, make is optim.SparseAdam) for seed in (0, 1))
    unbroken, resumed = make(first.parameters(), lr=0.01), make(second.parameters(), lr=0.5)
    step(first, unbroken, 2)
    anyshard.save(tmp_path, {"model": first, "optimizer": unbroken})
    second(torch.tensor([0])).sum().backward()
    anyshard.load(tmp_path, {"model": second, "optimizer": resumed})
    assert_same(resumed.state_dict(), unbroken.state_dict())
    step(first, unbroken, 2)
    step(second, resumed, 2)
    assert_same(second.state_dict(), first.state_dict())


def test_absent_state_stays_absent(tmp_path):
    def make(seed):
        model = nn.ModuleDict({"used": small(seed), "unused": nn.Linear(2, 2)})
        return model, optim.Adam([{"params": model.parameters()}, {"params": [], "lr": seed + 1.0}])

    (first, unbroken), (second, resumed) = make(0), make(1)
    step(first["used"], unbroken)
    first["used"][0].requires_grad_(False)
    step(first["used"], unbroken)
    second["unused"](torch.ones(2)).sum().backward()
    resumed.step()
    anyshard.save(tmp_path, {"model": first, "optimizer": unbroken})
    anyshard.load(tmp_path, {"model": second, "optimizer": resumed})
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_saving_at_step_zero_changes_nothing(tmp_path):
    expected = train(build(), 3)
    state = build()
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.restore(state) == anyshard.LoadReport(step=0, path=None)
        checkpoints.save(0, state)
        assert not state["optimizer"].state
        assert train(state, 3) == expected
        assert checkpoints.restore(state).path == str(tmp_path / "checkpoint-0")
        assert train(state, 3) == expected


@pytest.mark.parametrize("dtypes", list(itertools.permutations([torch.bfloat16, torch.float32])))
def test_moments_keep_their_own_dtype(dtypes, tmp_path):
    first, second = small(0).to(dtypes[0]), small(1).to(dtypes[0])
    saved, loaded = optim.Adam(first.parameters()), optim.Adam(second.parameters())
    for parameter in first.parameters():
        saved.state[parameter] = {
            "exp_avg": torch.randn(parameter.shape).to(dtypes[1]),
            "step": torch.tensor(3.0),
        }
    anyshard.save(tmp_path, {"model": first, "optimizer": saved})
    anyshard.load(tmp_path, {"model": second, "optimizer": loaded})
    assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_groups_in_another_order_keep_their_rates(schedule, tmp_path):
    def make(seed, order):
        model = small(seed)
        groups = [{"params": model[i].parameters(), "lr": 0.1 / (i + 1)} for i in order]
        optimizer = optim.AdamW(groups)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": SCHEDULERS[schedule](optimizer),
        }

    def advance(state):
        for _ in range(3):
            step(state["model"], state["optimizer"])
            state["scheduler"].step()

    unbroken, resumed = make(0, [0, 1]), make(1, [1, 0])
    advance(unbroken)
    anyshard.save(tmp_path, unbroken)
    anyshard.load(tmp_path, resumed)
    advance(unbroken)
    advance(resumed)
    assert_same(resumed["model"].state_dict(), unbroken["model"].state_dict())
    assert resumed["scheduler"].get_last_lr() == unbroken["scheduler"].get_last_lr()[::-1]


def test_a_grad_scaler_and_a_bare_parameter(tmp_path):
    def make(scale):
        alpha = nn.Parameter(torch.tensor(scale))
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2)
        return {"alpha": alpha, "optimizer": optim.Adam([alpha]), "scaler": scaler}

    def advance(state):
        for _ in range(3):
            state["optimizer"].zero_grad()
            state["scaler"].scale(state["alpha"] ** 2).backward()
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
        return state["alpha"], state["scaler"].state_dict()

    unbroken, resumed = make(4.0), make(64.0)
    advance(unbroken)
    anyshard.save(tmp_path, unbroken)
    anyshard.load(tmp_path, resumed)
    assert_same(advance(resumed), advance(unbroken))


def _changed(change):
    state = build(seed=1)
    model = state["model"]
    if change == "shape":
        model.scale = torch.ones(8)
    elif change == "extra":
        model.register_buffer("more", torch.ones(1))
    elif change == "fewer":
        del model.scale
    elif change == "algorithm":
        state = {"model": model, "optimizer": optim.SGD(model.parameters())}
    elif change == "unnamed":
        del state["model"]
    return model, state


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("shape", r"model/scale has shape \(8,\) here and \(7,\)"),
        ("extra", "checkpoint lacks model/more"),
        ("fewer", "state lacks model/scale"),
        ("algorithm", "SGD here and Adam"),
        ("unnamed", "Put its module in the state"),
    ],
)
def test_a_mismatch_is_named_and_touches_nothing(change, text, tmp_path):
    saved = build()
    train(saved)
    anyshard.save(tmp_path, saved)
    model, state = _changed(change)
    before, generator = gathered(model), torch.get_rng_state()
    with pytest.raises(anyshard.StateMismatchError, match=text):
        anyshard.load(tmp_path, state)
    assert_same([gathered(model), torch.get_rng_state()], [before, generator])
    assert not state["optimizer"].state


def test_ties(tmp_path):
    tied, untied = Net(), Net(tied=False)
    anyshard.save(tmp_path / "tied", {"model": tied})
    anyshard.save(tmp_path / "unequal", {"model": untied})
    anyshard.load(tmp_path / "tied", {"model": untied})
    assert_same(untied.state_dict(), tied.state_dict())
    anyshard.save(tmp_path / "equal", {"model": untied})
    target = Net()
    before = gathered(target)
    with pytest.raises(anyshard.StateMismatchError, match="are tied here but differ"):
        anyshard.load(tmp_path / "unequal", {"model": target})
    assert_same(gathered(target), before)
    anyshard.load(tmp_path / "equal", {"model": target})
    assert target.head.weight is target.embed.weight
    assert_same(target.state_dict(), tied.state_dict())


def _wrapped(kind, seed):
    torch.manual_seed(seed)
    plain = Net()
    weights = dict(plain.state_dict())
    if "checkpointed" in kind:
        plain.blocks[0] = checkpoint_wrapper(plain.blocks[0])
    model = nn.parallel.DistributedDataParallel(plain) if "ddp" in kind else plain
    return weights, torch.compile(model, backend="eager") if "compiled" in kind else model


def _cross_load(root):
    kinds = ["plain", "ddp", "compiled", "checkpointed", "checkpointed ddp compiled"]
    for source in kinds:
        expected, model = _wrapped(source, 0)
        anyshard.save(root / source, {"model": model})
        for target in kinds:
            weights, model = _wrapped(target, 1)
            for _ in range(2):
                anyshard.load(root / source, {"model": model})
            assert_same(weights, expected)


def test_wrappers_leave_no_trace_in_names(tmp_path):
    run(1, _cross_load, tmp_path)
    with pytest.raises(anyshard.StateMismatchError, match="no name matches"):
        anyshard.load(tmp_path / "ddp", {"model": nn.ModuleDict({"module": Net()})}, strict=False)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state(tmp_path):
    saved, loaded = Counting(1, 1), Counting(1, 1)
    saved.calls = 5
    anyshard.save(tmp_path, {"model": saved})
    anyshard.load(tmp_path, {"model": loaded})
    assert loaded.calls == 5


def _after_forward(root):
    unbroken, resumed = (build("fsdp2", seed) for seed in (0, 1))
    train(unbroken, 2)
    for state in (unbroken, resumed):
        state["model"](torch.tensor([[1]]))
    anyshard.save(root, unbroken)
    anyshard.load(root, resumed)
    assert train(resumed, 2) == train(unbroken, 2)


def test_fsdp_after_a_forward_with_no_backward(tmp_path):
    run(2, _after_forward, tmp_path)


class Wrapping(optim.Optimizer):
    """Keeps an inner optimizer out of sight, and a counter that appears at the first step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = optim.Adam(self.param_groups[0]["params"])
        self.load_state_dict = self.inner.load_state_dict

    def state_dict(self):
        return self.inner.state_dict()

    def step(self, closure):
        self.state["k"] = self.state.get("k", 0) + 1
        self.inner.step(closure)


def test_state_that_an_optimizer_keeps_elsewhere(tmp_path):
    first, second = small(0), small(1)
    unbroken, resumed = Wrapping(first.parameters()), Wrapping(second.parameters())
    step(first, unbroken, 2)
    anyshard.save(tmp_path, {"model": first, "optimizer": unbroken})
    anyshard.load(tmp_path, {"model": second, "optimizer": resumed})
    step(first, unbroken)
    step(second, resumed)
    assert_same([second.state_dict(), resumed.state["k"]], [first.state_dict(), 3])


def test_another_kind_of_scheduler_is_refused(tmp_path):
    state = build()
    anyshard.save(tmp_path, state)
    state["scheduler"] = SCHEDULERS["lambda"](state["optimizer"])
    with pytest.raises(anyshard.StateMismatchError, match=r"another kind of scheduler.*milestones"):
        anyshard.load(tmp_path, state)


def test_two_names_for_one_memory_cannot_overwrite_each_other(tmp_path):
    model = small(0)
    anyshard.save(tmp_path / "same", {"model": model, "best": model.state_dict()})
    anyshard.save(tmp_path / "other", {"model": model, "best": small(1).state_dict()})
    target = small(2)
    with pytest.raises(
        anyshard.StateMismatchError, match=r"model/0.weight, best/0.weight are tied"
    ):
        anyshard.load(tmp_path / "other", {"model": target, "best": target.state_dict()})
    anyshard.load(tmp_path / "same", {"model": target, "best": target.state_dict()})
    assert_same(target.state_dict(), model.state_dict())


def test_load_hooks_run_and_observers_take_their_shape(tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    saved, loaded = (nn.Sequential(nn.Linear(4, 4), PerChannelMinMaxObserver()) for _ in range(2))
    saved(torch.randn(3, 4))
    seen = []
    loaded[0].register_load_state_dict_post_hook(lambda m, _: seen.append(m.bias.clone()))
    anyshard.save(tmp_path, {"model": saved})
    anyshard.load(tmp_path, {"model": loaded})
    assert_same([loaded.state_dict(), seen], [saved.state_dict(), [saved[0].bias]])
