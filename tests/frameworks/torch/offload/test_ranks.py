"""Offload on real ranks: training, and checkpoints that cross layouts and places."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import anyshard
from support.models import Block, Net, shard, train
from support.offloading import OPTIMIZERS, parameters_of, scratch_bytes, shrink_buckets
from support.oracle import assert_same
from support.ranks import run


def build(layout, name="adamw", seed=0, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    model = Net().to(dtype)
    if layout.startswith("fsdp1"):
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=torch.device("cpu"),
            use_orig_params=layout == "fsdp1-orig",
        )
    else:
        model = shard(model, "ddp" if layout == "zero" else layout)
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        chosen = list(model.parameters())
        if layout == "fsdp2" and name == "adafactor":  # torch's own cannot step a sharded matrix
            chosen = [p for p in chosen if p.dim() == 1]
        if name == "muon":  # nor its Muon one with fewer rows than ranks
            chosen = [p for p in chosen if len(p) > 1]
        optimizer = OPTIMIZERS[name](chosen, **options)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def held(state):
    """This rank's parameters and optimizer state."""

    def local(value):
        return value.to_local() if isinstance(value, DTensor) else value

    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    return [
        (local(p), {key: local(value) for key, value in optimizer.state.get(p, {}).items()})
        for p in parameters_of(optimizer)
    ]


def _train_both(layout, folder):
    shrink_buckets(600)
    # Muon takes matrices, and FSDP1 shows an optimizer only vectors.
    cases = [(name, {}) for name in OPTIMIZERS if name != "muon" or "fsdp1" not in layout]
    cases = cases[:1] if layout == "zero" else [*cases, ("adamw", {"foreach": True})]
    for number, (name, options) in enumerate(cases):
        ours, plain = build(layout, name, **options), build(layout, name, **options)
        anyshard.offload(ours["optimizer"], to=folder if number else "cpu")
        assert train(ours, 3) == train(plain, 3), name
        assert_same(held(ours), held(plain), name)
        assert scratch_bytes(folder) or not number
        anyshard.reload(ours["optimizer"])
        assert train(ours) == train(plain), name
        assert_same(held(ours), held(plain), name)
    return len(cases)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp1", "fsdp1-orig", "fsdp2"])
def test_training_is_bit_identical_on_ranks_that_share_a_folder(layout, tmp_path):
    assert all(run(2, _train_both, layout, tmp_path))
    assert not list(tmp_path.iterdir())


def _place(state, to, masters):
    if to is not None or masters:
        anyshard.offload(state["optimizer"], to=to or "cpu", master_weights=masters)
    if to is None:
        anyshard.reload(state["optimizer"])
    return state


def _save_everywhere(layout, root, masters, name):
    shrink_buckets(600)
    dtype, losses = torch.bfloat16 if masters else torch.float32, []
    for label, to in {"off": None, "cpu": "cpu", "folder": root / "old"}.items():
        state = _place(build(layout, name, dtype=dtype), to, masters)
        train(state, 2)
        with anyshard.Checkpointer(root / label) as checkpoints:
            checkpoints.save(2, state)
            losses.append(train(state, 2))
    assert losses[0] == losses[1] == losses[2]
    return losses[0]


def _resume_everywhere(layout, root, masters, name):
    shrink_buckets(600)
    dtype, losses = torch.bfloat16 if masters else torch.float32, []
    for label, to in {"off": None, "cpu": "cpu", "folder": root / "new"}.items():
        state = _place(build(layout, name, seed=1, dtype=dtype), to, masters)
        anyshard.load(root / "folder", state)
        assert bool(scratch_bytes(root / "new")) == (label == "folder")
        anyshard.save(root / f"again-{label}", state)
        losses.append(train(state, 2))
    assert losses[0] == losses[1] == losses[2]
    dist.barrier()
    return losses[0]


def _cross(source, target, masters, name, root):
    before = run(source[1], _save_everywhere, source[0], root, masters, name)[0]
    shutil.rmtree(root / "old")
    after = run(target[1], _resume_everywhere, target[0], root, masters, name)[0]
    assert after == (before if source == target else pytest.approx(before, rel=0.03))
    expected = dict(anyshard.open(root / "off" / "checkpoint-2"))
    assert any(key.startswith("master/") for key in expected) == masters
    for label in ("off", "cpu", "folder"):
        assert_same(dict(anyshard.open(root / label / "checkpoint-2")), expected, label)
        assert_same(dict(anyshard.open(root / f"again-{label}")), expected, label)


@pytest.mark.parametrize(
    ("source", "target", "masters", "name"),
    [(("fsdp2", 2), ("fsdp1", 2), True, "adamw"), (("ddp", 2), ("single", 1), False, "adamw")],
    ids=str,
)
def test_a_checkpoint_is_the_same_wherever_the_state_lives(source, target, masters, name, tmp_path):
    _cross(source, target, masters, name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target", "masters", "name"),
    [
        (("fsdp2", 3), ("fsdp2", 3), True, "adamw"),
        (("fsdp1", 2), ("fsdp1", 2), True, "adamw"),
        (("fsdp1", 3), ("fsdp1-orig", 2), False, "adam"),
        (("fsdp1-orig", 3), ("fsdp2", 2), True, "sgd"),
        (("zero", 2), ("fsdp1-orig", 2), True, "adamw"),
        (("single", 1), ("zero", 2), True, "adamw"),
        (("fsdp2", 2), ("fsdp2", 2), True, "adafactor"),
        (("fsdp2", 2), ("ddp", 2), True, "muon"),
    ],
    ids=str,
)
def test_checkpoints_cross_more_layouts(source, target, masters, name, tmp_path):
    _cross(source, target, masters, name, tmp_path)
