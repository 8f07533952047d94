"""verl's real engine, trainers and manager, against states that PyTorch alone has gathered.

This process has no verl, so whatever it reads of verl's folders is read without it.
"""

import json
import os

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2ForCausalLM

import anyshard
from support import shell, stack_ranks
from support.oracle import assert_same, codecs_in

pytestmark = pytest.mark.verl

TRACKER = "latest_checkpointed_iteration.txt"
ALL = ["model", "optimizer", "extra"]
LORA_ONLY = {"save_lora_only": True}
# By folder: the layout, whether verl's own manager saves it, and the checkpoint's config.
SAVES = {
    "ours-fsdp2": ("fsdp2 tied", False, {"save_contents": [*ALL, "hf_model"]}),
    "ours-fsdp1": ("fsdp1", False, {}),
    "ours-lora": ("fsdp1 lora", False, LORA_ONLY),
    "verl-fsdp2": ("fsdp2 tied", True, {}),
    "verl-fsdp1": ("fsdp1 tied", True, {}),
    "verl-lora": ("fsdp1 lora", True, {}),
}
MORE = {
    "ours-orig": ("fsdp1 orig", False, {}),
    "verl-orig": ("fsdp1 orig", True, {}),
    "verl-meshless": ("fsdp1 meshless", True, {}),
    "verl-lora-only": ("fsdp1 lora", True, LORA_ONLY),
    "verl-lora-fsdp2": ("fsdp2 lora", True, LORA_ONLY),
    "verl-hsdp2": ("fsdp2 hybrid", True, {}),
    "verl-hsdp1": ("fsdp1 hybrid", True, {}),
}
MOVES = [(name, layout) for name, (layout, _, _) in SAVES.items()]
MORE_MOVES = [
    *((name, layout.removesuffix(" hybrid")) for name, (layout, _, _) in MORE.items()),
    ("ours-fsdp1", "fsdp2"),
    ("verl-fsdp2", "fsdp1 tied"),
    ("verl-fsdp1", "fsdp2 tied"),
    ("verl-orig", "fsdp1"),
]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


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
    return run(2, "save_each", root, SAVES)


@pytest.fixture(scope="module")
def more_saved(root, saved):
    """By folder."""
    hybrid = {name: case for name, case in MORE.items() if "hybrid" in case[0]}
    others = {name: case for name, case in MORE.items() if name not in hybrid}
    return saved[0] | run(2, "save_each", root, others)[0] | run(4, "save_each", root, hybrid)[0]


def actor(root, name):
    return root / name / "global_step_2/actor"


def weights(state):
    return {k.removeprefix("model/"): v for k, v in state.items() if k.startswith("model/")}


def test_the_options_of_the_class_reach_the_save(root, saved):
    assert codecs_in(actor(root, "ours-fsdp1")) == {"zstd"}
    assert not codecs_in(actor(root, "ours-fsdp2"))


def assert_moves_to_three_ranks(root, saved, moves):
    for rank in run(3, "resume_each", root, [(*move, {}) for move in moves]):
        for name, layout in moves:
            assert_same(rank[name, layout]["saved"], saved[name]["saved"], f"{name} as {layout}")


def test_resumes_on_three_ranks(root, saved):
    assert_moves_to_three_ranks(root, saved[0], MOVES)


@pytest.mark.exhaustive
def test_other_layouts_resume_on_three_ranks(root, more_saved):
    assert_moves_to_three_ranks(root, more_saved, MORE_MOVES)


@pytest.mark.parametrize(
    "names", [("ours-fsdp2", "verl-fsdp1"), exhaustive(("ours-fsdp1", "verl-fsdp2"))], ids=" ".join
)
def test_training_and_generators_continue_on_the_same_ranks(root, saved, names):
    cases = [(name, SAVES[name][0], {}) for name in names]
    for before, after in zip(saved, run(2, "resume_each", root, cases, go_on=True), strict=True):
        for (name, _), resumed in after.items():
            assert_same(resumed["next"], before[name]["next"], name)
            assert resumed["draws"] == before[name]["draws"]


@pytest.mark.parametrize("layout", ["fsdp1", exhaustive("fsdp2")])
def test_an_offload_right_after_a_save_frees_the_memory(tmp_path, layout):
    for state, kept in run(2, "offloads_after_each_save", tmp_path, layout):
        assert kept == [0, 0, 0]
        tensors = anyshard.open(tmp_path / "global_step_3/actor")
        for name in state.keys() - {"lr", "last_epoch"}:
            assert_same(tensors[name], state[name], name)


def test_load_contents_are_honoured(root, saved):
    cases = [
        ("verl-fsdp2", "fsdp2 tied", {"load_contents": ["model"]}),
        ("ours-fsdp2", "fsdp2 tied", {"load_contents": ["hf_model"]}),
    ]
    for (name, _), resumed in run(2, "resume_each", root, cases)[0].items():
        assert_same(weights(resumed["saved"]), weights(saved[0][name]["saved"]))
        assert not resumed["stepped"] and resumed["saved"]["last_epoch"] == 0


def test_our_folders_are_models(root, saved):
    for name, folder in [("ours-fsdp1", ""), ("ours-fsdp2", ""), ("ours-fsdp2", "huggingface")]:
        path = actor(root, name)
        model = AutoModelForCausalLM.from_pretrained(path / folder)
        assert_same(dict(model.state_dict()), weights(saved[0][name]["saved"]))
        described = {"config.json", "generation_config.json", "tokenizer_config.json"}
        assert described <= set(os.listdir(path / "huggingface"))
        shell.cli("verify", path)
    kept = [name for name in anyshard.open(actor(root, "ours-lora")) if name.startswith("model/")]
    assert kept and all("lora_" in name for name in kept)


def assert_converts(root, name, state, out):
    shell.cli("convert", actor(root, name), out, "--to", "hf")
    model = AutoModelForCausalLM.from_pretrained(out)
    assert_same(dict(model.state_dict()), weights(state))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("fsdp" in name)
    assert (out / "tokenizer_config.json").exists()


@pytest.mark.parametrize("name", ["verl-fsdp1", "verl-fsdp2"])
def test_verls_files_convert_to_a_model(root, saved, name, tmp_path):
    assert_converts(root, name, saved[0][name]["saved"], tmp_path / "model")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in MORE if "verl" in name and "lora" not in name])
def test_other_layouts_convert_to_a_model(root, more_saved, name, tmp_path):
    assert_converts(root, name, more_saved[name]["saved"], tmp_path / "model")


@pytest.mark.parametrize("name", ["verl-lora", "ours-lora"])
def test_a_lora_run_converts_to_an_adapter(root, saved, name, tmp_path):
    shell.cli("convert", actor(root, name), tmp_path / "adapter", "--to", "hf")
    assert not (tmp_path / "adapter/config.json").exists()
    torch.manual_seed(0)
    base = Qwen2ForCausalLM(AutoConfig.from_pretrained(actor(root, name) / "huggingface"))
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_same(dict(model.state_dict()), weights(saved[0][name]["saved"]))
    assert base.model.layers[0].mlp.up_proj.scaling == {"default": 3}


def test_a_trainer_that_ends_early_waits_for_its_last_save(tmp_path):
    """The saves of steps 2 and 3 fail, each for one role, so a restart takes step 1."""
    assert run(2, "fit_ends_early", tmp_path) == [(1, 1), (1, 1)]


def test_the_default_trainer_is_patched_when_it_is_imported():
    assert run(1, "default_trainer_is_patched") == [["driver.py", "plugin.py"]]


@pytest.mark.parametrize(
    "config", [{}, exhaustive({"async_save": True})], ids=["tracked", "async_save"]
)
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


def test_the_sft_trainer_copies_a_finished_save(tmp_path):
    state = run(1, "sft_copies", tmp_path)[0]
    assert_same(weights(anyshard.open(tmp_path / "copy")), weights(state))


def test_retention_replacement_and_refusals(tmp_path):
    state = run(2, "options", tmp_path)[0]
    kept = sorted(str(p.parent.relative_to(tmp_path)) for p in tmp_path.rglob("anyshard.json"))
    assert kept == ["global_step_2/actor", "global_step_3/actor"]
    assert not list(tmp_path.rglob("*.pt"))
    tensors = anyshard.open(tmp_path / "global_step_3/actor")
    assert_same(weights(tensors), weights(state))
    for folder in (tmp_path / "global_step_3/actor", tmp_path / "global_step_3/actor/huggingface"):
        config = json.loads((folder / "config.json").read_text())
        assert config["auto_map"] == {"AutoModelForCausalLM": "verl_jobs.Custom"}
        assert [file.name for file in folder.glob("*.py")] == ["verl_jobs.py"]
