"""A dict of tensors under the `weights` key becomes model files."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import anyshard
from anyshard.tools.convert import convert
from support import ranks
from support.oracle import assert_same, whole

CONFIG = {
    "vocab_size": 33,
    "hidden_size": 8,
    "intermediate_size": 10,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


def _llama(seed):
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**CONFIG))


def _model_files(path):
    found = {}
    for file in Path(path).glob("model-*.safetensors"):
        found |= load_file(file)
    return found


def _save_sharded(root):
    model = fully_shard(_llama(0))
    assets = {"config.json": model.config.to_json_string().encode()}
    with anyshard.Checkpointer(root, assets=assets) as checkpoints:
        checkpoints.restore({"model": get_model_state_dict(model)})
        for step in (1, 2):
            checkpoints.save(step, {"model": get_model_state_dict(model)})


def _load_sharded(root):
    as_dict, as_module = fully_shard(_llama(1)), fully_shard(_llama(2))
    anyshard.load(root, {"model": get_model_state_dict(as_dict)})
    anyshard.load(root, {"model": as_module})
    return [{k: whole(t) for k, t in m.state_dict().items()} for m in (as_dict, as_module)]


def test_a_sharded_state_dict_is_a_model_and_loads_on_other_ranks(tmp_path):
    root, expected = tmp_path / "run", dict(_llama(0).state_dict())
    ranks.run(2, _save_sharded, root)
    convert(str(root), str(tmp_path / "hf"), to="hf")
    for folder in (root / "checkpoint-2", tmp_path / "hf"):
        opened, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        assert_same(dict(opened.state_dict()), expected)
    for loaded in ranks.run(3, _load_sharded, root)[0]:
        assert_same(loaded, expected)


def _save_stages(path):
    rank = dist.get_rank()
    stage = {f"layers.{rank}.weight": torch.full((2,), 1.0 * rank), "mean": torch.tensor(rank)}
    anyshard.save(path, {"model": stage if rank else {}})
    if rank:
        stage["mean"].zero_()
    anyshard.load(path, {"model": stage if rank else {}})
    return int(stage["mean"])


def test_stages_with_their_own_keys_make_one_model(tmp_path):
    assert ranks.run(3, _save_stages, tmp_path) == [0, 1, 2]
    expected = {f"layers.{rank}.weight": torch.full((2,), 1.0 * rank) for rank in (1, 2)}
    assert_same(_model_files(tmp_path), expected | {"mean": torch.tensor(1)})
    assert json.loads((tmp_path / "anyshard.json").read_text())["weights"] == "model"


class _Wrapper:
    def __init__(self, module):
        self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict


def test_an_object_with_a_state_dict_under_another_key(tmp_path):
    old, new = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    old(torch.rand(4, 3))
    anyshard.save(tmp_path, {"net": _Wrapper(old), "model": {"x": torch.ones(1)}}, weights="net")
    assert_same(_model_files(tmp_path), dict(old.state_dict()))
    anyshard.load(tmp_path, {"net": _Wrapper(new), "model": {"x": torch.ones(1)}})
    assert_same(new.state_dict(), old.state_dict())


def test_values_and_extra_state_stay_out_of_the_model_files(tmp_path):
    def state(value):
        extra = {"scale": torch.tensor(value)}
        return {"model": {"a/b": torch.full((2,), value), "n": value, "c._extra_state": extra}}

    anyshard.save(tmp_path, state(1.0))
    assert list(_model_files(tmp_path)) == ["a/b"]
    anyshard.load(tmp_path, loaded := state(0.0))
    assert_same(loaded, state(1.0))


@pytest.mark.parametrize("extra", [torch.ones(1), 7])
@pytest.mark.parametrize("layers", [1, 130])  # the values of a long dict have no entries
def test_a_module_reports_what_only_the_saved_dict_has(tmp_path, extra, layers):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(layers)))
    anyshard.save(tmp_path, {"model": model.state_dict() | {"more": extra}})
    assert list(anyshard.load(tmp_path, {"model": model}, strict=False).unexpected) == [
        "model/more"
    ]


@pytest.mark.parametrize(
    "weights",
    [
        lambda x: {"scale": x, "net": {"weight": x + 1}},
        lambda x: {0: x},
        lambda x: {"__metadata__": x},
        lambda x: [x],
    ],
    ids=["nested", "numbered", "reserved", "list"],
)
def test_other_containers_are_no_model(tmp_path, weights):
    anyshard.save(tmp_path, {"model": weights(torch.ones(2))})
    assert not _model_files(tmp_path)
    anyshard.load(tmp_path, loaded := {"model": weights(torch.zeros(2))})
    assert_same(loaded["model"], weights(torch.ones(2)))
