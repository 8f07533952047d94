"""transformers models, spread by transformers itself or cut into stages by hand."""

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run

TOKENS = torch.arange(12).reshape(2, 6)
SIZES = {"vocab_size": 36, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
MODELS = {
    "moe": ("MixtralConfig", {"num_local_experts": 4}),
    "fused": ("Phi3Config", {}),
    "tied": ("LlamaConfig", {"tie_word_embeddings": True}),
}
PACKED = {
    "model.layers.*.mlp.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
}


def tiny(kind, seed=0):
    torch.manual_seed(seed)
    config, settings = MODELS[kind]
    return AutoModelForCausalLM.from_config(
        getattr(transformers, config)(**SIZES, **HEADS, **settings)
    )


def opened(path):
    model, info = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(info.values())
    return model


def training(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=False)
    return {"model": model.train(), "optimizer": optimizer}


def step(state):
    state["model"](TOKENS, labels=TOKENS).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def _relay(root, settings):
    """Resume an unsharded run, save it at once, and save it again after a step."""
    config = DistributedConfig(**settings)
    # transformers' own loader cannot cut a packed weight for FSDP. The load below fills it in.
    options = {"distributed_config": config, "ignore_mismatched_sizes": True}
    model = AutoModelForCausalLM.from_pretrained(root / "other", **options)
    state = training(model)
    anyshard.load(root / "plain", state)
    anyshard.save(root / "relayed", state)
    step(state)
    anyshard.save(root / "stepped", state)
    return {repr(place) for p in model.parameters() for place in getattr(p, "placements", ())}


@pytest.mark.parametrize(
    ("kind", "world", "settings", "placement"),
    [
        ("moe", 2, {"tp_size": 2, "ep_size": 2}, "Shard(dim=0)"),
        pytest.param(
            "moe", 4, {"fsdp_size": 4, "ep_size": 4}, "Shard(dim=0)", marks=pytest.mark.slow
        ),
        pytest.param(
            "moe", 4, {"fsdp_size": 4, "ep_size": 2}, "StridedShard", marks=pytest.mark.slow
        ),
        ("fused", 2, {"tp_size": 2, "tp_plan": PACKED}, "StridedShard"),
        pytest.param(
            "fused",
            4,
            {"tp_size": 2, "fsdp_size": 2, "tp_plan": PACKED},
            "StridedShard",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_to_and_from_a_distributed_config(kind, world, settings, placement, tmp_path):
    other, state = tiny(kind, seed=1), training(tiny(kind))
    other.save_pretrained(tmp_path / "other")
    step(state)
    anyshard.save(tmp_path / "plain", state)
    assert placement in " ".join(run(world, _relay, tmp_path, settings)[0])
    assert_same(gathered(opened(tmp_path / "relayed")), gathered(state["model"]))
    assert_same(dict(anyshard.open(tmp_path / "relayed")), gathered(**state))
    step(state)
    resumed = training(opened(tmp_path / "stepped"))
    anyshard.load(tmp_path / "stepped", resumed)
    torch.testing.assert_close(gathered(**resumed), gathered(**state), rtol=1e-4, atol=1e-6)


def _cut_into_stages(root):
    by_hand, last = tiny("tied"), dist.get_rank() == 1
    by_hand.model.layers = nn.ModuleList([by_hand.model.layers[last]])
    anyshard.declare(by_hand.model, layers=anyshard.Numbered([dist.get_rank()]))
    if last:
        by_hand.model.embed_tokens = None
    else:
        by_hand.model.norm = by_hand.lm_head = None
    anyshard.save(root / "by-hand", {"model": by_hand})
    config = DistributedConfig(pp_size=2)
    theirs = AutoModelForCausalLM.from_pretrained(root / "other", distributed_config=config)
    anyshard.load(root / "by-hand", {"model": theirs})
    anyshard.save(root / "theirs", {"model": theirs})
    anyshard.load(root / "theirs", {"model": by_hand})
    return theirs(TOKENS).logits.detach()


def test_from_pretrained_opens_a_pipeline(tmp_path):
    tiny("tied", seed=1).save_pretrained(tmp_path / "other")
    expected = tiny("tied")
    torch.testing.assert_close(run(2, _cut_into_stages, tmp_path)[0], expected(TOKENS).logits)
    for folder in (tmp_path / "by-hand", tmp_path / "theirs"):
        model = opened(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same(dict(model.state_dict()), dict(expected.state_dict()))
        keys = [key for file in folder.glob("model-*") for key in load_file(file)]
        assert len(keys) == len(set(keys))
