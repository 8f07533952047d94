"""torchtitan's real Trainer. The oracle is an unbroken run with torchtitan's own manager."""

import hashlib
import json
import re
import shutil
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import anyshard
from anyshard.tools.convert import convert
from support import needs, shell, stack_ranks
from support.oracle import codecs_in

pytestmark = pytest.mark.torchtitan
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "1F1B"}
INTERLEAVED = PIPELINE | {"pipeline_parallel_schedule": "Interleaved1F1B"}  # two stages a rank
OTHER_DATA = {"exclude_from_loading": ["dataloader"]}  # torchtitan's loader needs the same DP


def job(world, name, *args, **options):
    function = f"integrations.torchtitan_jobs.{name}"
    return stack_ranks.run("torchtitan", world, function, *args, **options)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    job(1, "write_assets", folder)
    return folder


@pytest.fixture(scope="module")
def train(home):
    def train(output, manager="ours", world=2, fails=False, **options):
        """Another seed than the oracle's by default, so that only a load can give its state."""
        name, options = "error_of_train" if fails else "train", {"seed": 1} | options
        return job(world, name, home, output, manager, **options)[0]

    return train


@pytest.fixture(scope="module")
def unbroken(home, train):
    states = train(home / "stock", "stock", seed=0)
    assert list(states) == list(range(9))
    assert states[7]["model/norm.weight"] != states[8]["model/norm.weight"]
    return states


@pytest.fixture(scope="module")
def ours(home, train, unbroken):
    """A run of our manager up to step 4."""
    assert train(home / "ours", seed=0, stop=4) == between(unbroken, 0, 4)
    return home / "ours"


def between(states, first, last=8):
    return {step: states[step] for step in range(first, last + 1)}


def part(state, *prefixes):
    return {name: value for name, value in state.items() if name.startswith(prefixes)}


def names(folder):
    return sorted(path.name for path in (folder / "checkpoint").iterdir())


def contents(folder):
    return {name: data for name, data in shell.files(folder / "checkpoint").items() if data}


def copy(source, folder, *steps):
    for step in steps:
        shutil.copytree(source / f"checkpoint/step-{step}", folder / f"checkpoint/step-{step}")


def digest(tensor):
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    return tuple(tensor.shape), str(tensor.dtype), hashlib.sha256(data).hexdigest()


def test_a_run_that_is_killed_in_a_save_resumes_bit_for_bit(train, unbroken, tmp_path):
    run = partial(train, tmp_path, async_mode="async", keep_latest_k=2)
    assert run(seed=0, kill=6, may_die=True).exit_code == -signal.SIGKILL
    assert names(tmp_path) == ["step-2", "step-4", "step-6"]
    assert list(tmp_path.glob("checkpoint/step-6/state/*.safetensors"))
    assert not (tmp_path / "checkpoint/step-6/anyshard.json").exists()

    assert run(checkpoint_options={"compress": "lossless"}) == between(unbroken, 4)
    assert names(tmp_path) == ["step-6", "step-8"]
    assert codecs_in(tmp_path / "checkpoint/step-6") == {"zstd"}
    assert json.loads((tmp_path / "checkpoint/step-8/anyshard.json").read_bytes())["step"] == 8


def test_the_state_moves_to_other_ranks_and_on_to_pipeline_stages(train, unbroken, ours, tmp_path):
    copy(ours, tmp_path, 4)
    assert "`exclude_from_loading`" in train(tmp_path, world=3, fails=True)
    assert "data-parallel degree" in train(tmp_path, world=1, fails=True)
    on_three = train(tmp_path, world=3, stop=6, **OTHER_DATA)
    assert on_three[4] == unbroken[4]
    run, expected = partial(train, tmp_path, stop=6, **OTHER_DATA), {6: on_three[6]}
    assert run(layout=PIPELINE, resave=7) == expected
    assert run(layout=INTERLEAVED, resave=8) == expected
    assert names(tmp_path) == ["step-4", "step-6", "step-7", "step-8"]
    assert run(world=1) == expected


def test_it_takes_over_a_run_of_the_stock_manager(home, train, unbroken, tmp_path):
    copy(home / "stock", tmp_path, 2, 4, 6)
    (tmp_path / "checkpoint/step-6/.metadata").unlink()  # as if it was killed there
    options = {"async_mode": "async_with_pinned_mem", "keep_latest_k": 2}
    assert train(tmp_path, **options) == between(unbroken, 4)
    assert names(tmp_path) == ["step-6", "step-8"]
    assert not list(tmp_path.rglob("*.distcp"))


def test_a_stock_checkpoint_loads_into_pipeline_stages(home, train, unbroken, tmp_path):
    copy(home / "stock", tmp_path, 4)
    assert train(tmp_path, layout=PIPELINE, stop=4, **OTHER_DATA) == {4: unbroken[4]}


@pytest.mark.exhaustive
def test_load_step_rolls_back_and_later_steps_stay(home, train, unbroken, tmp_path):
    copy(home / "stock", tmp_path, 2, 4, 8)
    options = {"load_step": 2, "interval": 1, "keep_latest_k": 2, "stop": 6}
    kept = ["step-5", "step-6", "step-8"]
    if job(1, "is_old") == [False]:
        options["purge_exempt"], kept = [3], ["step-3", *kept]
    assert train(tmp_path, **options) == between(unbroken, 2, 6)
    assert names(tmp_path) == kept


@pytest.mark.parametrize("mode", [pytest.param("disabled", marks=pytest.mark.exhaustive), "async"])
def test_a_failed_save_raises_and_deletes_nothing(train, ours, tmp_path, mode):
    copy(ours, tmp_path, 2, 4)
    before = contents(tmp_path)
    error = train(tmp_path, fails=True, full=6, stop=6, keep_latest_k=2, async_mode=mode)
    assert "No space left" in error
    assert contents(tmp_path) == before


def test_a_damaged_step_is_passed_over_but_never_for_a_fresh_run(train, unbroken, ours, tmp_path):
    def damage(step):
        for file in tmp_path.glob(f"checkpoint/step-{step}/state/*.safetensors"):
            data = file.read_bytes()
            file.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))

    copy(ours, tmp_path, 2, 4)
    damage(4)
    assert train(tmp_path, stop=3) == between(unbroken, 2, 3)
    damage(2)
    assert "checksum" in train(tmp_path, fails=True)
    assert names(tmp_path) == ["step-2", "step-4"]


def test_what_is_excluded_is_not_loaded(train, unbroken, ours):
    excluded = ["optimizer", "lr_scheduler"]
    states = train(ours, stop=6, exclude_from_loading=excluded, load_only=True)
    assert part(states[4], "model", "step") == part(unbroken[4], "model", "step")
    assert part(states[4], "optimizer", "epoch") == part(unbroken[0], "optimizer", "epoch")
    assert names(ours) == ["step-2", "step-4"]


@pytest.mark.exhaustive
def test_an_initial_load_of_the_whole_state(train, unbroken, ours, tmp_path):
    source = str(ours / "checkpoint/step-4")
    states = train(tmp_path, stop=5, initial_load_path=source, initial_load_model_only=False)
    assert states == between(unbroken, 4, 5)


@pytest.mark.parametrize("in_hf", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_the_last_save_is_a_model_that_starts_another_run(home, train, ours, tmp_path, in_hf):
    copy(ours, tmp_path, 4)
    options = {"export_dtype": "bfloat16", "last_save_in_hf": in_hf}
    expected, rounded = job(2, "export", home, tmp_path, **options)[0]
    folder = tmp_path / "checkpoint/step-9"
    if in_hf:
        saved = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        assert (folder / "tokenizer.json").exists()
    else:
        arrays = anyshard.open(folder)
        assert {str(array.dtype) for array in arrays.values()} == {"bfloat16"}
        saved = {name: torch.tensor(a.astype("float32")).bfloat16() for name, a in arrays.items()}
    assert {name: digest(tensor) for name, tensor in saved.items()} == expected

    options = {"initial_load_path": str(folder), "initial_load_in_hf": in_hf}
    (state,) = train(tmp_path / "next", stop=0, **options).values()
    assert state["step"] == 0 and part(state, "model") == rounded

    shutil.rmtree(tmp_path / "checkpoint/step-4")
    assert "`initial_load_path`" in train(tmp_path, fails=True)
    assert names(tmp_path) == ["step-9"]


def test_a_bare_swap_of_dcp_resumes_and_deletes_nothing_early(home, train, unbroken, tmp_path):
    copy(home / "stock", tmp_path, 2)
    swapped = partial(train, tmp_path, "swapped", keep_latest_k=3, async_mode="async")
    assert swapped(stop=4) == between(unbroken, 2, 4)
    assert (tmp_path / "checkpoint/step-4/anyshard.json").exists()
    assert swapped(stop=6) == between(unbroken, 4, 6)
    assert names(tmp_path) == ["step-2", "step-4", "step-6"]


@pytest.mark.exhaustive
def test_a_bare_swap_raises_after_a_kill_just_before_the_commit(train, unbroken, ours, tmp_path):
    copy(ours, tmp_path, 4)
    swapped = partial(train, tmp_path, "swapped", keep_latest_k=2)
    killed = swapped(kill=6, may_die=True, async_mode="async_with_pinned_mem")
    assert killed.exit_code == -signal.SIGKILL
    assert (tmp_path / "checkpoint/step-6/.metadata").exists()
    assert "its save never finished" in swapped(fails=True)
    assert swapped(load_step=4, stop=6) == between(unbroken, 4, 6)
    assert names(tmp_path) == ["step-4", "step-6"]
    assert train(tmp_path, stop=7) == between(unbroken, 6, 7)


@pytest.mark.exhaustive
def test_a_run_goes_on_from_a_converted_step(home, train, unbroken, tmp_path):
    convert(str(home / "stock/checkpoint/step-4"), str(tmp_path / "checkpoint/step-4"))
    assert "anyshard wrote this checkpoint" in train(tmp_path, "stock", fails=True)
    assert train(tmp_path, stop=5) == between(unbroken, 4, 5)


def test_the_stock_manager_fails_on_our_folders_and_deletes_nothing(train, ours, tmp_path):
    copy(ours, tmp_path, 2, 4)
    before = contents(tmp_path)
    assert "anyshard wrote this checkpoint" in train(tmp_path, "stock", fails=True, keep_latest_k=2)
    assert contents(tmp_path) == before


def test_the_first_step_can_be_saved(train, tmp_path):
    train(tmp_path, world=1, stop=2, enable_first_step_checkpoint=True)
    assert names(tmp_path) == ["step-1", "step-2"]


@pytest.mark.exhaustive
def test_the_way_back_to_the_stock_manager_is_exact(train, unbroken, ours, tmp_path, caplog):
    """From a step that two pipeline stages saved, each on two ranks with their own data."""
    staged, back = tmp_path / "staged", tmp_path / "back"
    copy(ours, staged, 4)
    assert train(staged, world=4, layout=PIPELINE, stop=4, resave=5) == {4: unbroken[4]}
    convert(str(staged / "checkpoint/step-5"), str(back / "checkpoint/step-4"), "dcp")
    assert "differed" not in caplog.text
    assert train(back, "stock", stop=6) == between(unbroken, 4, 6)


@pytest.mark.exhaustive
def test_a_run_in_a_bucket(train, unbroken, server, tmp_path):
    url, variables = server.url(), server.environment()
    run = partial(train, tmp_path, folder=url, variables=variables, keep_latest_k=2)
    assert run("stock", seed=0, stop=2) == between(unbroken, 0, 2)
    assert run(stop=4) == between(unbroken, 2, 4)
    assert run(stop=6, async_mode="async") == between(unbroken, 4, 6)
    assert {re.search(r"step-\d", key)[0] for key in server.keys(url)} == {"step-4", "step-6"}


def test_the_example_of_the_manual_chooses_our_manager():
    page = (needs.REPOSITORY / "docs/torchtitan.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    assert job(1, "run_example", code) == [True]
