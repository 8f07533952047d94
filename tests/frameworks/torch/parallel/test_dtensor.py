"""Every DTensor layout into every other, against state that PyTorch gathered."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import anyshard
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run
from support.seeded import partners

pytestmark = pytest.mark.slow

LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp2", 3), ("tp", 3), ("hsdp", 4), ("fsdp2+tp", 4)]


def _save(layout, root):
    state = build(layout)
    train(state, 3)
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(3, state)
        saved = gathered(state["model"], state["optimizer"])
        losses = train(state, 2)
    return saved, losses, gathered(state["model"], state["optimizer"])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    roots = {layout: tmp_path_factory.mktemp("run") for layout, _ in LAYOUTS}
    return {name: (roots[name], *run(n, _save, name, roots[name])[0]) for name, n in LAYOUTS}


def _load_all(layout, sources, share_reads):
    for source, (root, saved, losses, final) in sources.items():
        state = build(layout, seed=1)
        with anyshard.Checkpointer(root) as checkpoints:
            assert checkpoints.restore(state, share_reads=share_reads).step == 3
        assert_same(gathered(state["model"], state["optimizer"]), saved, source)
        resumed = train(state, 2)
        assert resumed == pytest.approx(losses, rel=1e-4)
        if source == layout:
            assert resumed == losses
            assert_same(gathered(state["model"], state["optimizer"]), final)
    return dist.get_rank()


@pytest.mark.parametrize(
    "others", [1, pytest.param(len(LAYOUTS) - 1, marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(("layout", "world"), LAYOUTS)
def test_sources_resume_under(layout, world, others, sources):
    sources = {name: sources[name] for name in partners(layout, sources, others)}
    share_reads = layout in ("ddp", "tp", "hsdp")
    assert run(world, _load_all, layout, sources, share_reads) == list(range(world))


def test_open_gives_whole_arrays(sources):
    for root, saved, *_ in sources.values():
        assert_same(dict(anyshard.open(root / "checkpoint-3")), saved)


def test_every_file_is_safetensors_and_model_files_hold_whole_weights(sources):
    for root, saved, *_ in sources.values():
        files = {path: load_file(path) for path in root.rglob("*.safetensors")}
        weights = {
            f"model/{key}": tensor
            for path, tensors in files.items()
            if path.name.startswith("model-")
            for key, tensor in tensors.items()
        }
        expected = {k: v for k, v in saved.items() if k.startswith("model/")}
        del expected["model/head.weight"]  # tied
        assert_same(weights, expected)


def _load_into_a_gathered_wrapper(path):
    def wrapped(seed):
        torch.manual_seed(seed)
        block = checkpoint_wrapper(torch.nn.Linear(4, 4))
        mesh = dist.init_device_mesh("cpu", (2,))
        return fully_shard(block, mesh=mesh, reshard_after_forward=False)

    anyshard.save(path, {"model": wrapped(seed=1)})
    model = wrapped(seed=2)
    with torch.no_grad():
        model(torch.ones(4))  # leaves it holding gathered copies of its weights
        anyshard.load(path, {"model": model})
        model.reshard()
        return model(torch.ones(4))


def test_a_load_reaches_the_shards_of_a_module_that_is_both_a_wrapper_and_fsdp(tmp_path):
    torch.manual_seed(1)
    expected = torch.nn.Linear(4, 4)(torch.ones(4))
    for output in run(2, _load_into_a_gathered_wrapper, tmp_path):
        assert torch.equal(output, expected)
