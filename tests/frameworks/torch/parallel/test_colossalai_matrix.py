"""Each of ColossalAI's plugins into every other and into FSDP2, against an unsharded twin."""

import pytest
import torch
import torch.distributed as dist

import anyshard
from support.boosted import SETUPS, Job, Setup, differences
from support.ranks import run
from support.seeded import partners

pytestmark = pytest.mark.colossalai
TWIN = Setup(1, "plain")
ALWAYS = ("ddp", "fsdp", "zero1-fp32", "zero2-bf16")  # into every other, whatever the seed


def _on(ranks):
    return {name: setup for name, setup in SETUPS.items() if setup.ranks == ranks}


def _save(root):
    """For each setup, what this rank has at the save and one step later."""
    unbroken = {}
    for name, setup in _on(dist.get_world_size()).items():
        job = Job(setup).train(0, 1)
        anyshard.save(root / name, job.state)
        unbroken[name] = job.memory(), job.train(2).memory()
    return unbroken


def _load(root, sources, unbroken):
    wrong = {}
    for target, (at_save, after) in unbroken[dist.get_rank()].items():
        job = Job(SETUPS[target], seed=1)  # the first load finds no optimizer state, the rest do
        for source in sources[target]:
            anyshard.load(root / source, job.state, cast=True)  # the frozen layer has no master
            found = differences(job.memory(), at_save) + differences(job.train(2).memory(), after)
            if found:
                wrong[source, target] = found
    return wrong


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("boosted")
    return root, {ranks: run(ranks, _save, root, deadline=280) for ranks in (2, 4)}


@pytest.mark.parametrize("name", SETUPS)
def test_a_checkpoint_holds_what_the_twin_has(saved, name):
    twin, loaded = Job(TWIN).train(0, 1), Job(TWIN, seed=1)
    anyshard.load(saved[0] / name, loaded.state)
    assert differences(loaded.memory(), twin.memory()) == []
    tensors = anyshard.open(saved[0] / name)
    weights = {key.removeprefix("model/") for key in tensors if key.startswith("model/")}
    assert weights == twin.model.state_dict().keys()
    moment = twin.inner.state[twin.model.blocks[1].qkv.weight]["exp_avg"]
    assert torch.tensor(tensors["optimizer/model/blocks.1.qkv.weight/exp_avg"]).equal(moment)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("others", [1, pytest.param(len(SETUPS), marks=pytest.mark.exhaustive)])
def test_each_loads_the_others(saved, ranks, others):
    """A rank's memory must be what training in its own layout gave it, which equals the twin."""
    root, unbroken = saved
    sources = {name: sorted({*ALWAYS, *partners(name, SETUPS, others)}) for name in SETUPS}
    assert run(ranks, _load, root, sources, unbroken[ranks], deadline=280) == [{}] * ranks
