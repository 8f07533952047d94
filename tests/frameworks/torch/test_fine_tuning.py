"""Saving a part of a model, PEFT's files, and loading under other names."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import anyshard
from support.models import Net, build, train
from support.oracle import assert_same, gathered
from support.ranks import run

TOKENS = torch.arange(12).reshape(2, 6)
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
METHODS = {
    "lora": ("LoraConfig", LORA),
    "dora": ("LoraConfig", {**LORA, "use_dora": True}),
    "head": ("LoraConfig", {**LORA, "modules_to_save": ["lm_head"], "task_type": None}),
    "embedding": ("LoraConfig", {**LORA, "target_modules": ["embed_tokens", "v_proj"]}),
    "ia3": ("IA3Config", {"task_type": "CAUSAL_LM"}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}),
    "prefix": ("PrefixTuningConfig", {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def base():
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 12, "intermediate_size": 14, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=3))


def trained(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model


def adapted(method="lora", model=None, name="default"):
    import peft

    kind, settings = METHODS[method]
    return trained(peft.get_peft_model(model or base(), getattr(peft, kind)(**settings), name))


def assert_opens(path, expected, onto=None):
    from peft import PeftModel

    opened = PeftModel.from_pretrained(onto or base(), path)
    assert_same(opened(TOKENS).logits, expected.eval()(TOKENS).logits)


@pytest.mark.parametrize("method", METHODS)
def test_adapter_files_equal_those_of_peft(method, tmp_path):
    model = adapted(method)
    model.save_pretrained(tmp_path / "theirs")
    anyshard.save(tmp_path / "ours", {"model": model})
    ours, theirs = (tmp_path / folder for folder in ("ours", "theirs"))
    assert_same(*(load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)))
    configs = [json.loads((f / "adapter_config.json").read_text()) for f in (ours, theirs)]
    for config in configs:
        config["target_modules"] = sorted(config.get("target_modules") or ())
        config["feedforward_modules"] = sorted(config.get("feedforward_modules") or ())
    assert configs[0] == configs[1]
    assert_opens(ours, model)
    assert_same(dict(anyshard.open(ours)), {f"model/{k}": v for k, v in model.state_dict().items()})


def _lora_state(wrap):
    model = adapted()
    if wrap:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        layers = model.get_base_model().model.layers
        for i, layer in enumerate(layers):
            layers[i] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
        fully_shard(model, mesh=mesh)
    trainable = [p for p in model.parameters() if p.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trainable, lr=0.01)}


def _save_sharded(root):
    state = _lora_state(wrap=True)
    state["model"](TOKENS, labels=TOKENS).loss.backward()
    state["optimizer"].step()
    for folder, only in (("part", "trainable"), ("all", None)):
        with anyshard.Checkpointer(root / folder, only=only) as checkpoints:
            checkpoints.save(1, state)
    with pytest.raises(anyshard.CheckpointError, match="selects no parameter"):
        anyshard.save(root / "none", state, only="lora_C")
    return gathered(state["model"], state["optimizer"])


def test_an_adapter_over_a_sharded_base(tmp_path):
    """Rank 2 holds no row of `lora_A`."""
    saved = run(3, _save_sharded, tmp_path)[0]
    assert not list((tmp_path / "none").rglob("*.safetensors"))
    adapter = {name: tensor for name, tensor in saved.items() if "lora_" in name}
    assert_same(dict(anyshard.open(tmp_path / "part")), adapter)
    for folder, only in (("part", "trainable"), ("all", None)):
        state = _lora_state(wrap=False)
        with anyshard.Checkpointer(tmp_path / folder, only=only) as checkpoints:
            report = checkpoints.restore(state)
        assert (report.missing, report.unexpected) == ([], [])
        assert_same(gathered(state["model"], state["optimizer"]), saved)
        assert_opens(report.path, state["model"])
    report = anyshard.load(tmp_path / "part", state, strict=False)
    assert report.missing == sorted(saved.keys() - adapter.keys())


def test_the_active_adapter_is_exported_with_base_weights_that_were_trained(tmp_path):
    from peft import LoraConfig

    model = adapted(name="policy")
    model.add_adapter("reference", LoraConfig(**LORA, init_lora_weights=False))
    model.get_base_model().model.norm.requires_grad_()
    anyshard.save(tmp_path, {"model": trained(model)})
    assert not any("reference" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert_opens(tmp_path, model)


def test_an_adapter_that_transformers_put_in(tmp_path):
    from peft import LoraConfig

    model = base()
    model.add_adapter(LoraConfig(**LORA))
    anyshard.save(tmp_path, {"model": trained(model)}, only="trainable")
    assert_opens(tmp_path, model)


def test_resized_embeddings_go_with_the_adapter(tmp_path):
    def resized(seed):
        model = LlamaForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    base().save_pretrained(tmp_path / "base")
    model = adapted(model=resized(1))
    anyshard.save(tmp_path / "ours", {"model": model})
    assert_opens(tmp_path / "ours", model, resized(2))


def test_an_adapter_that_must_be_computed_is_saved_but_not_exported(tmp_path, caplog):
    from peft import PromptEncoderConfig, get_peft_model

    config = PromptEncoderConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    model = get_peft_model(base(), config)
    anyshard.save(tmp_path, {"model": model})
    assert "no adapter files" in caplog.text
    assert not list(tmp_path.glob("adapter_*"))
    assert_same(dict(anyshard.open(tmp_path)), gathered(model))


@pytest.mark.parametrize("only", ["q_proj.lora_A", "embed_tokens"])
def test_less_than_the_adapter_does_not_pass_for_it(only, tmp_path):
    anyshard.save(tmp_path, {"model": adapted()}, only=only)
    assert not (tmp_path / "adapter_config.json").exists()


@pytest.mark.parametrize("only", [r"\.up\.", ["up.weight", "up.bias"], lambda name: ".up." in name])
def test_only_takes_patterns_or_a_function(only, tmp_path):
    model = Net()
    anyshard.save(tmp_path, {"model": model}, only=only)
    expected = {name: tensor for name, tensor in gathered(model).items() if ".up." in name}
    assert_same(dict(anyshard.open(tmp_path)), expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    state, path = build(), tmp_path_factory.mktemp("saved")
    train(state, 3)
    anyshard.save(path, state)
    return path, gathered(state["model"], state["optimizer"])


def fresh(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.parametrize(
    "rename",
    [{r"^model/": "model/backbone."}, lambda name: name.replace("model/", "model/backbone.")],
)
def test_moments_and_schedules_follow_a_renamed_parameter(rename, saved):
    path, expected = saved
    state = fresh(nn.ModuleDict({"backbone": Net()}))
    with pytest.raises(anyshard.StateMismatchError, match="no name matches"):
        anyshard.load(path, state, strict=False)
    report = anyshard.load(path, state, rename=rename)
    assert (report.missing, report.unexpected) == ([], [])
    assert_same(gathered(state["model"]["backbone"], state["optimizer"]), expected)
    assert state["scheduler"].last_epoch == 3
    assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(0.001)


def test_top_level_keys_can_be_renamed(saved):
    path, expected = saved
    net, opt, schedule = fresh(Net()).values()
    rename = {"^model/": "net/", "^optimizer/": "opt/", "^scheduler/": "schedule/"}
    anyshard.load(path, {"net": net, "opt": opt, "schedule": schedule}, rename=rename)
    assert_same(gathered(net, opt), expected)
    assert schedule.last_epoch == 3


def test_a_report_lists_all_that_was_left_out(saved):
    path, expected = saved
    model = Net()
    model.gate, model.extra = nn.Linear(7, 2, bias=False), nn.Linear(1, 1, bias=False)
    del model.blocks[1].norm.bias
    state, before = fresh(model), gathered(model)
    with pytest.raises(anyshard.StateMismatchError, match=r"gate\.weight has shape"):
        anyshard.load(path, state, strict=False)
    with pytest.raises(anyshard.StateMismatchError, match=r"lacks model/extra\.weight"):
        anyshard.load(path, state, rename={r"gate\.": None})
    assert_same(gathered(model), before)

    report = anyshard.load(path, state, strict=False, rename={r"gate\.": None})
    new = ["model/extra.weight", "model/gate.weight"]
    assert report.missing == new + [f"optimizer/{name}" for name in new]
    left = {name for name in expected if "gate." in name or "blocks.1.norm.bias" in name}
    assert report.unexpected == sorted(left)
    kept = {name: tensor for name, tensor in expected.items() if name not in left}
    assert_same(gathered(model, state["optimizer"]), kept | {name: before[name] for name in new})


def test_one_name_of_a_tie_can_be_dropped(saved):
    path, expected = saved
    model = Net(tied=False)
    before = gathered(model)
    report = anyshard.load(path, {"model": model}, strict=False, rename={"embed": None})
    assert report.missing == ["model/embed.weight"]
    assert_same(model.embed.weight, before["model/embed.weight"])
    assert_same(model.head.weight, expected["model/head.weight"])


@pytest.mark.parametrize(
    ("rename", "error", "words"),
    [
        ({"typo": "x"}, anyshard.StateMismatchError, "match nothing: typo"),
        ({r"blocks\.1": "blocks.0"}, anyshard.StateMismatchError, "turns both"),
        ({"(": "x"}, ValueError, "bad regular expression"),
        ({"gate": r"\3"}, ValueError, "bad regular expression"),
        ({"gate": 3}, TypeError, "`rename` is a function"),
        (["gate"], TypeError, "`rename` is a function"),
        (lambda name: 3, anyshard.CheckpointError, "`rename` must return"),
    ],
)
def test_a_bad_rename_changes_nothing(rename, error, words, saved):
    model = Net()
    before = gathered(model)
    with pytest.raises(error, match=words):
        anyshard.load(saved[0], {"model": model}, rename=rename)
    assert_same(gathered(model), before)
