"""The Paddle front end's features, and a plain model that crosses to PyTorch and back."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import anyshard
from anyshard.tools.convert import convert
from support.paddle_ranks import ROOT, SAMPLES, run

pytestmark = pytest.mark.paddle


@pytest.mark.parametrize(
    ("case", "world"),
    [
        ("every_optimizer", 1),
        ("groups_follow_names", 1),
        ("state_that_set_state_dict_put_aside", 1),
        ("state_put_aside_under_other_names", 1),
        ("warm_restarts", 1),
        ("masters_that_a_multi_tensor_step_has_listed", 1),
        ("scaler_tensors_and_generators", 1),
        ("masters", 1),
        ("refusals", 1),
        ("the_accelerator_path", 1),
        ("a_sample_on_an_accelerator", 1),
        ("a_disk_that_fails_in_a_step", 1),
        ("a_disk_that_fills_in_a_later_group", 1),
        ("an_offload_that_fails", 1),
        ("private_api", 1),
        ("tensors_of_any_shape_on_an_accelerator", 2),
        ("ranks_that_differ", 2),
        ("shared_layers", 2),
    ],
)
def test_case(case, world):
    run(world, f"paddle_cases.{case}")


@pytest.mark.parametrize(
    "case", ["transfers", "the_stores_get_no_new_keys", "the_stores_reuse_their_memory"]
)
def test_the_stores(case):
    run(2, f"paddle_stores.{case}")


@pytest.mark.parametrize("need", ["weights", "replicas", "nothing"])
def test_no_store_is_made_beside_training(need):
    run(2, "paddle_stores.no_store_is_made_beside_training", need)


def test_a_trainer_makes_its_stores_before_training():
    run(2, "paddle_stores.a_trainer_makes_its_stores_before_training")


def test_the_docs_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/paddle.md").read_text(), re.DOTALL)
    assert blocks
    run(1, "paddle_cases.documentation", blocks)


def test_the_docs_commands_run(tmp_path):
    shutil.copytree(SAMPLES / "fp32/checkpoint", tmp_path / "paddlenlp-run/checkpoint-500")
    lines = re.findall(r"^\$ (anyshard .*)", (ROOT / "docs/paddle.md").read_text(), re.M)
    for line in lines:
        subprocess.run([sys.executable, "-m", *line.split()], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "resume-from/scheduler.pdparams").exists()


def torch_state(seed, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    optimizer = optimizer(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = (state["model"](torch.arange(4)) - torch.arange(12.0).reshape(4, 3)).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def test_a_run_crosses_to_paddle_and_back(tmp_path):
    there, back, first, last = str(tmp_path / "a"), str(tmp_path / "b"), *map(torch_state, (0, 1))
    losses = train(first, 3)
    anyshard.save(there, first)
    losses += run(1, "paddle_cases.train_crossing", there, back, 3)[0]
    anyshard.load(back, last)
    assert all(state["step"] == 6 for state in last["optimizer"].state.values())
    np.testing.assert_allclose(losses + train(last, 3), train(torch_state(0), 9), rtol=1e-5)


def test_other_optimizers_do_not_cross(tmp_path):
    state = torch_state(0, torch.optim.Adagrad)
    anyshard.save(tmp_path / "a", state)
    with pytest.raises(AssertionError, match="only the state of Adam and AdamW crosses"):
        run(1, "paddle_cases.train_crossing", str(tmp_path / "a"), "unused", 1)


def test_groups_with_different_rates_do_not_cross(tmp_path):
    def grouped(parameters, lr):
        first, *others = parameters
        return torch.optim.AdamW([{"params": [first], "lr": lr / 10}, {"params": others}], lr=lr)

    state, path = torch_state(0, grouped), str(tmp_path / "a")
    train(state, 1)
    anyshard.save(path, state)
    with pytest.raises(AssertionError, match="groups different rates"):
        run(1, "paddle_cases.train_crossing", path, "unused", 1)
    with pytest.raises(anyshard.CheckpointError, match="different learning rates"):
        convert(path, str(tmp_path / "b"), "paddlenlp", transpose=[r"[13]\.weight"])


def test_a_schedule_that_stays_behind_is_warned_of(tmp_path):
    state = torch_state(0)
    train(state, 1)
    anyshard.save(tmp_path / "a", state)
    assert run(1, "paddle_cases.warnings_without_a_scheduler", str(tmp_path / "a")) == [[0, 1]]


def test_a_bare_numpy_file_is_not_transposed(tmp_path):
    weight, path = np.arange(9, dtype=np.float32).reshape(3, 3), str(tmp_path / "a.safetensors")
    save_file({"weight": weight}, path, {"format": "np"})
    run(1, "paddle_cases.a_bare_numpy_file", path, weight)


def test_a_second_model_is_not_split_by_the_config_of_the_first(tmp_path, caplog):
    from transformers import LlamaConfig, LlamaForCausalLM

    def config(width, heads, groups):
        return {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": groups}

    path, name = tmp_path / "a", "llama.layers.0.self_attn.qkv_proj.weight"
    run(1, "paddle_cases.save_by_shapes", str(path), model={name: (32, 64)}, draft={name: (48, 64)})
    (path / "config.json").write_text(json.dumps(config(32, 4, 2)))
    with pytest.raises(anyshard.StateMismatchError, match="another model's"):
        anyshard.load(path, {"draft": torch.nn.Linear(1, 1)}, strict=False)
    convert(str(path), str(tmp_path / "b"), "torch")
    assert "draft is left out" in caplog.text

    sizes = {"vocab_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    draft = LlamaForCausalLM(LlamaConfig(**config(48, 6, 1), **sizes))
    anyshard.load(path, {"draft": draft}, strict=False)
    keys = draft.model.layers[0].self_attn.k_proj.weight.detach()
    assert np.array_equal(keys, anyshard.open(path)[f"draft/{name}"][:, 48:56].T)
