"""What ranks send each other about their states does not grow with ranks x tensors."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import anyshard
from anyshard.engine.shards import EntrySpec, SaveRequest, WriteItem
from anyshard.format.names import master_name
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.sources import resolve
from anyshard.state.categories import shard_of
from anyshard.state.rounding import omit_rounded_weights
from support import threads

RANKS, LAYERS = (3, 7), (10, 110)


def size_of(arguments):
    if isinstance(arguments, dict):
        return size_of(list(arguments.values()))
    if isinstance(arguments, list | tuple):
        return sum(map(size_of, arguments))
    return len(arguments) if isinstance(arguments, bytes) else 0


def bytes_sent(size, function):
    """All that the ranks put in the key-value store. Rank 0's reducers get no more than that."""

    def together(team):
        with team.together("test"):
            function(team)

    job = threads.Job(size)
    job.results(together)
    return sum(size_of(arguments) for _, name, arguments in job.calls if name.startswith("kv."))


def load(team, path, state, strict=True):
    options = LoadOptions(
        strict=strict, cast=False, rename=None, transpose=None, share_reads=False, only=None
    )
    return load_newest(team, resolve(team, path), state, options)


def model_of(layers, experts=(), value=0.0):
    """Dense layers, with the given experts in their midst."""
    parts = {f"layer{i}": nn.Linear(2, 3, bias=False) for i in range(layers // 2)}
    parts |= {f"expert{i}": nn.Linear(2, 3, bias=False) for i in experts}
    parts |= {f"layer{i}": nn.Linear(2, 3, bias=False) for i in range(layers // 2, layers)}
    model = nn.ModuleDict(parts)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def is_loaded(module):
    return all(bool((parameter == 1).all()) for parameter in module.parameters())


def experts_with_missing_layers(path, size, layers):
    anyshard.save(path, {"model": model_of(2, range(size), 1.0)})

    def run(team):
        model = model_of(layers, [team.rank])
        report = load(team, path, {"model": model}, strict=False)
        assert report.missing == sorted(f"model/layer{i}.weight" for i in range(2, layers))
        assert not report.unexpected and is_loaded(model[f"expert{team.rank}"])

    return run


def modules_with_loading_code(path, size, layers):
    anyshard.save(path, {"model": model_of(1, value=1.0)})

    def run(team):
        state, calls = {f"part{i}": nn.Identity() for i in range(layers)}, []
        for part in state.values():
            part.register_load_state_dict_pre_hook(lambda *_: calls.append(None))
        load(team, path, state | {"model": model_of(1)})
        assert len(calls) == layers

    return run


def generators_saved_by_one_rank(path, size, layers):
    anyshard.save(path, {"rngs": [np.random.default_rng(0) for _ in range(layers)]})

    def run(team):  # only the first is meant to be shared
        rngs = [np.random.default_rng(1 + team.rank * i) for i in range(layers)]
        load(team, path, {"rngs": rngs})
        resumed = [rng.random() == np.random.default_rng(0).random() for rng in rngs]
        assert resumed == [True] + [False] * (layers - 1)

    return run


def experts_from_torch_save(path, size, layers):
    whole = model_of(layers, range(size), 1.0)
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.25)
    torch.save({"model": whole.state_dict(), "optimizer": optimizer.state_dict()}, path)

    def run(team):
        model = model_of(layers, [team.rank])
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        load(team, path, {"model": model, "optimizer": optimizer})
        assert is_loaded(model) and optimizer.param_groups[0]["lr"] == 0.25

    return run


def experts_from_paddle(path, size, layers):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    path.mkdir()
    names = model_of(layers, range(size)).state_dict()
    save_file(dict.fromkeys(names, weight), path / "model.safetensors", {"format": "np"})
    (path / "config.json").write_text('{"paddlenlp_version": "3.0.0"}')

    def run(team):
        model = model_of(layers, [team.rank])
        load(team, path, {"model": model})
        assert all(np.array_equal(p.detach(), weight.T) for p in model.parameters())

    return run


def omitting_weights(path, size, layers):
    def run(team):
        names = [f"model/layer{i}" for i in range(layers)] + [f"model/expert{team.rank}"]
        arrays = {name: np.ones(2, np.float16) for name in names}
        arrays |= {master_name(name): np.ones(2, np.float32) for name in names}
        arrays[f"model/layer{team.rank}"][0] = 2
        request = SaveRequest()
        request.items = [
            WriteItem(EntrySpec(name, array.dtype.name, "parameter"), shard_of(array, name))
            for name, array in arrays.items()
        ]
        omit_rounded_weights(team, request)
        assert [spec.name for spec, _ in request.items if spec.rounded] == names[size:]

    return run


@pytest.mark.parametrize(
    "case",
    [
        experts_with_missing_layers,
        modules_with_loading_code,
        generators_saved_by_one_rank,
        experts_from_torch_save,
        experts_from_paddle,
        omitting_weights,
    ],
)
def test_a_further_tensor_costs_a_further_rank_next_to_nothing(case, tmp_path):
    def cost_of_more_layers(size):
        few, many = (bytes_sent(size, case(tmp_path / f"{size}-{n}", size, n)) for n in LAYERS)
        return many - few

    few, many = map(cost_of_more_layers, RANKS)
    assert few > 0
    assert (many - few) / (RANKS[1] - RANKS[0]) / (LAYERS[1] - LAYERS[0]) < 0.5  # bytes
