"""verl's real engine, trainers and manager, against states that PyTorch alone has gathered.

This process has no verl, so whatever it reads of verl's folders is read without it.
"""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

import anyshard
from support import shell, stack_ranks
from support.oracle import assert_same

pytestmark = pytest.mark.verl

TRACKER = "latest_checkpointed_iteration.txt"
ALL = ["model", "optimizer", "extra"]
LORA_ONLY = {"save_lora_only": True}
# By folder: the layout, whether verl's own manager saves it, and the checkpoint's config.
SAVES = {
    "ours-fsdp2": ("fsdp2 tied", False, {}),
    "ours-fsdp1": ("fsdp1", False, {}),
    "ours-orig": ("fsdp1 orig", False, {}),
    "ours-lora": ("fsdp1 lora", False, LORA_ONLY),
    "ours-hf": ("fsdp2", False, {"save_contents": [*ALL, "hf_model"]}),
    "verl-fsdp2": ("fsdp2 tied", True, {}),
    "verl-fsdp1": ("fsdp1 tied", True, {}),
    "verl-orig": ("fsdp1 orig", True, {}),
    "verl-meshless": ("fsdp1 meshless", True, {}),
    "verl-lora": ("fsdp1 lora", True, {}),
    "verl-lora-only": ("fsdp1 lora", True, LORA_ONLY),
    "verl-lora-fsdp2": ("fsdp2 lora", True, LORA_ONLY),
}
HYBRID = {"verl-hsdp2": ("fsdp2 hybrid", True, {}), "verl-hsdp1": ("fsdp1 hybrid", True, {})}
SAME = [(name, layout) for name, (layout, _, _) in SAVES.items()]
MOVES = [
    *SAME,
    ("ours-fsdp1", "fsdp2"),
    ("verl-fsdp2", "fsdp1 tied"),
    ("verl-fsdp1", "fsdp2 tied"),
    ("verl-orig", "fsdp1"),
    ("verl-hsdp2", "fsdp2"),
    ("verl-hsdp1", "fsdp1"),
]


def run(world, job, *args, **kwargs):
    return stack_ranks.run("verl", world, f"integrations.verl_jobs.{job}", *args, **kwargs)


def killed(job, *args, **kwargs):
    assert [rank.exit_code for rank in run(2, job, *args, may_die=True, **kwargs)] == [-9, -9]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("verl")


@pytest.fixture(scope="module")
def saved(root):
    """By rank and folder."""
    ranks = run(2, "save_each", root, SAVES)
    ranks[0] |= run(4, "save_each", root, HYBRID)[0]
    return ranks


@pytest.fixture(scope="module")
def on_three(root, saved):
    return run(3, "resume_each", root, [(*move, {}) for move in MOVES])


def actor(root, name):
    return root / name / "global_step_2/actor"


def weights(state):
    return {k.removeprefix("model/"): v for k, v in state.items() if k.startswith("model/")}


@pytest.mark.parametrize(("name", "layout"), MOVES)
def test_resumes_on_three_ranks(saved, on_three, name, layout):
    for rank in on_three:
        assert_same(rank[name, layout]["saved"], saved[0][name]["saved"])


def test_training_and_generators_continue_on_the_same_ranks(root, saved):
    cases = [(name, SAVES[name][0], {}) for name in SAVES if name.endswith(("fsdp1", "fsdp2"))]
    for before, after in zip(saved, run(2, "resume_each", root, cases), strict=True):
        for (name, _), resumed in after.items():
            assert_same(resumed["next"], before[name]["next"], name)
            assert resumed["draws"] == before[name]["draws"]


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_an_offload_right_after_a_save_frees_the_memory(tmp_path, layout):
    for state, kept in run(2, "offloads_after_each_save", tmp_path, layout):
        assert kept == [0, 0, 0]
        tensors = anyshard.open(tmp_path / "global_step_3/actor")
        for name in state.keys() - {"lr", "last_epoch"}:
            assert_same(tensors[name], state[name], name)


def test_load_contents_are_honoured(root, saved):
    cases = [
        ("verl-fsdp2", "fsdp2 tied", {"load_contents": ["model"]}),
        ("ours-fsdp1", "fsdp2", {"load_contents": ["model"]}),
        ("ours-hf", "fsdp2", {"load_contents": ["hf_model"]}),
    ]
    for (name, _), resumed in run(2, "resume_each", root, cases)[0].items():
        assert_same(weights(resumed["saved"]), weights(saved[0][name]["saved"]))
        assert not resumed["stepped"] and resumed["saved"]["last_epoch"] == 0


def test_our_folders_are_models(root, saved):
    for name, folder in [("ours-fsdp1", ""), ("ours-fsdp2", ""), ("ours-hf", "huggingface")]:
        path = actor(root, name)
        model = AutoModelForCausalLM.from_pretrained(path / folder)
        assert_same(dict(model.state_dict()), weights(saved[0][name]["saved"]))
        described = {"config.json", "generation_config.json", "tokenizer_config.json"}
        assert described <= set(os.listdir(path / "huggingface"))
        shell.cli("verify", path)
    kept = [name for name in anyshard.open(actor(root, "ours-lora")) if name.startswith("model/")]
    assert kept and all("lora_" in name for name in kept)


@pytest.mark.parametrize("name", [n for n in SAVES | HYBRID if "verl" in n and "lora" not in n])
def test_verls_files_convert_to_a_model(root, saved, name, tmp_path):
    shell.cli("convert", actor(root, name), tmp_path / "model", "--to", "hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same(dict(model.state_dict()), weights(saved[0][name]["saved"]))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("fsdp" in name)
    assert (tmp_path / "model/tokenizer_config.json").exists()


def test_a_lora_model_gets_no_config_that_would_leave_it_random(root, saved, tmp_path):
    result = shell.cli("convert", actor(root, "verl-lora"), tmp_path / "model", "--to", "hf")
    assert "no config.json" in result.output and not (tmp_path / "model/config.json").exists()


@pytest.mark.parametrize("config", [{}, {"async_save": True}], ids=["tracked", "async_save"])
def test_a_kill_in_the_critics_save_resumes_the_step_before(tmp_path, config):
    killed("ppo_killed_in_the_critics_save", tmp_path, **config)
    assert (tmp_path / TRACKER).read_text() == "2"
    for (step, position, states), was_durable in run(3, "ppo_resumes_and_ends", tmp_path, **config):
        assert (step, position, was_durable) == (1, 1, True)
        assert_same(states, torch.load(tmp_path / "expected-0"))
    assert (tmp_path / TRACKER).read_text() == "3"
    assert os.listdir(tmp_path / "global_step_2") == ["data.pt"]


def test_the_manager_refuses_an_unfinished_step_and_mends_the_tracker(tmp_path):
    killed("sft_killed", tmp_path, 3)
    assert not (tmp_path / "global_step_1").exists()
    for error, tracked, step, state in run(2, "sft_resumes_without_the_plugins_search", tmp_path):
        assert "global_step_3 never finished" in error and (tracked, step) == ("2", 2)
        assert_same(state, torch.load(tmp_path / "expected-0"))
    shell.cli("verify", tmp_path / "global_step_3")


def test_a_kill_in_the_first_save_is_no_fresh_start(tmp_path):
    killed("sft_killed", tmp_path, 1)
    for error, *_ in run(2, "sft_resumes_without_the_plugins_search", tmp_path):
        assert "no earlier step is whole" in error


def test_retention_replacement_and_refusals(tmp_path):
    state = run(2, "options", tmp_path)[0]
    kept = sorted(str(p.parent.relative_to(tmp_path)) for p in tmp_path.rglob("anyshard.json"))
    assert kept == ["global_step_2/actor", "global_step_3/actor"]
    assert not list(tmp_path.rglob("*.pt"))
    tensors = anyshard.open(tmp_path / "global_step_3/actor")
    assert_same(weights(tensors), weights(state))
