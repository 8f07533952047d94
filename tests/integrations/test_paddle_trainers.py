"""The Trainers of PaddleNLP and PaddleFormers. The oracle is an unbroken run of the stock one."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

import anyshard
from support import paddle_ranks
from support.staging import WARMUP

pytestmark = pytest.mark.paddlenlp
BOTH = ["paddlenlp", pytest.param("paddleformers", marks=pytest.mark.paddleformers)]
STAGES = ["stage1", "stage2", "stage3"]
# What real runs add, and PaddleFormers' defaults.
REALISTIC = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "dropout": 0.3}
REALISTIC |= {"max_grad_norm": 0.5, "weight_decay": 0.1, "warmup_steps": 2}
REALISTIC |= {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 1}


def rare(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def formers(*values):
    return pytest.param("paddleformers", *values, marks=pytest.mark.paddleformers)


def train(ranks, out, library="paddlenlp", **options):
    job = "integrations.paddle_trainer_jobs.train"
    return paddle_ranks.run(ranks, job, library, str(out), environment=library, **options)


@cache
def unbroken(ranks, library="paddlenlp", **options):
    return train(ranks, "unused", library, stock=True, save_strategy="no", **options)


def assert_same_weights(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert np.array_equal(got[name], want[name]), name


def assert_continues(resumed, whole, after):
    """Bit for bit, on the same ranks."""
    for got, want in zip(resumed, whole, strict=True):
        assert got.losses == {step: loss for step, loss in want.losses.items() if step > after}
        assert_same_weights(got.weights, want.weights)


def assert_continues_elsewhere(resumed, whole, after):
    """Other ranks see the same samples in each step, but sum their gradients in another order."""
    assert list(resumed[0].losses) == list(range(after + 1, 9))
    for step in resumed[0].losses:
        got, want = ([rank.samples[step] for rank in run] for run in (resumed, whole))
        assert sorted(np.concatenate(got)) == sorted(np.concatenate(want))
        got, want = (np.mean([rank.losses[step] for rank in run]) for run in (resumed, whole))
        assert got == pytest.approx(want, abs=1e-5)
    assert len(resumed[0].weights) >= 4
    for name, got in resumed[0].weights.items():
        np.testing.assert_allclose(got, whole[0].weights[name], atol=1e-5, err_msg=name)


def steps_in(root):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in root.glob("checkpoint-*"))


@pytest.mark.parametrize("library", BOTH)
def test_one_process_resumes_anywhere_in_any_epoch(tmp_path, library):
    """With shuffling and dropout. Step 4 ends the first epoch."""
    whole = unbroken(1, library, dropout=0.3)
    assert_continues(train(1, tmp_path / "a", library, dropout=0.3), whole, after=0)
    for step in (2, 4, 6):
        path = tmp_path / f"a/checkpoint-{step}"
        assert_continues(train(1, tmp_path / "b", library, dropout=0.3, resume=path), whole, step)
    again = train(1, tmp_path / "c", library, dropout=0.3, resume=tmp_path / "b/checkpoint-7")
    assert_continues(again, whole, after=7)


@pytest.mark.parametrize("library", BOTH)
@pytest.mark.parametrize("sharding", [*map(rare, ["", "stage1", "stage2"]), "stage3"])
def test_the_same_ranks_continue_bit_for_bit(tmp_path, library, sharding):
    options = {"library": library, "sharding": sharding, "dropout": 0.3}
    whole = unbroken(2, **options)
    saving = train(2, tmp_path, save_steps=5, **options)
    assert_continues(saving, whole, after=0)
    assert (saving[0].sliced > 0) == (sharding == "stage3")
    assert saving[0].allocating_threads == [WARMUP]
    resumed = train(2, tmp_path, resume=tmp_path / "checkpoint-5", **options)
    assert_continues(resumed, whole, after=5)
    assert resumed[0].warnings == []
    saved = anyshard.open(tmp_path / "checkpoint-8")
    weights = {name: saved[f"model/{name}"] for name in whole[0].weights}
    assert_same_weights(weights, whole[0].weights)


@pytest.mark.parametrize(
    ("library", "sharding", "options"),
    [
        rare("paddlenlp", "stage2", {}),
        ("paddlenlp", "stage3", {"export_at": 5}),
        formers("stage1", {"split_param": True}),
    ],
)
def test_bf16_with_clipping_and_accumulation(tmp_path, library, sharding, options):
    options = REALISTIC | options | {"library": library, "sharding": sharding}
    whole = unbroken(2, **options)
    assert_continues(train(2, tmp_path, save_steps=5, **options), whole, after=0)
    resumed = train(2, tmp_path, resume=tmp_path / "checkpoint-5", **options)
    assert_continues(resumed, whole, 5)
    if "export_at" in options:
        assert [rank.own_state for rank in resumed] == ["state", "state"]


@pytest.mark.parametrize("library", BOTH)
def test_data_without_a_length_is_replayed_from_its_first_epoch(tmp_path, library):
    options = {"library": library, "stream": True, "dropout": 0.3}
    whole = unbroken(1, **options)
    train(1, tmp_path, **options)
    for step in (5, 7):  # the second is saved by the run that resumed
        resumed = train(1, tmp_path, resume=tmp_path / f"checkpoint-{step}", **options)
        assert_continues(resumed, whole, step)


def test_a_pipeline_with_split_param_and_overlap_resumes(tmp_path):
    (saved,) = train(1, tmp_path, bf16=True, fp16_opt_level="O2", save_steps=8)
    job = "integrations.paddle_trainer_jobs.resume_a_pipeline"
    stages = paddle_ranks.run(4, job, str(tmp_path), environment="paddlenlp")
    assert_same_weights({k: v for stage in stages for k, v in stage.items()}, saved.weights)


@pytest.mark.parametrize("sharding", [rare(""), "stage1", rare("stage2"), "stage3"])
def test_killed_in_a_save_under_stage_3_and_resumed_on_other_ranks(tmp_path, sharding):
    with pytest.raises(AssertionError, match="no result"):
        train(2, tmp_path, sharding="stage3", kill_at=6, save_total_limit=1)
    assert steps_in(tmp_path) == [5, 6]
    resumed = train(3, tmp_path, sharding=sharding, resume=True, save_total_limit=1)
    assert_continues_elsewhere(resumed, unbroken(2), after=5)
    assert not any("batch size" in warning for warning in resumed[0].warnings)
    assert steps_in(tmp_path) == [8]


@pytest.fixture(scope="module")
def unified(tmp_path_factory):
    root = tmp_path_factory.mktemp("unified")
    train(2, root, stock=True, sharding="stage1", unified_checkpoint=True, save_steps=5)
    shutil.rmtree(root / "checkpoint-8", ignore_errors=True)
    return root


@pytest.mark.parametrize("sharding", [rare("stage1"), rare("stage2"), "stage3"])
def test_a_unified_checkpoint_resumes_on_other_ranks(unified, tmp_path, sharding):
    root = shutil.copytree(unified, tmp_path / "run")
    resumed = train(3, root, sharding=sharding, resume=True, save_steps=4, save_total_limit=1)
    assert_continues_elsewhere(resumed, unbroken(2), after=5)
    assert steps_in(root) == [5, 8]  # the stock Trainer's own are never removed


def test_a_unified_checkpoint_brings_its_generators(tmp_path):
    options = {"dropout": 0.3, "unified_checkpoint": True}
    whole = train(1, tmp_path, stock=True, **options)
    resumed = train(1, tmp_path, resume=tmp_path / "checkpoint-2", **options)
    assert_continues(resumed, whole, after=2)


@pytest.mark.parametrize("library", BOTH)
def test_the_stock_trainers_other_checkpoints_are_left_to_it(tmp_path, library):
    options = {"save_steps": 5}
    if library == "paddleformers":
        options |= {"sharding": "stage1", "save_to_hf": False, "convert_from_hf": False}
    whole = train(2, tmp_path, library, stock=True, **options)
    shutil.rmtree(tmp_path / "checkpoint-8", ignore_errors=True)
    stock = train(
        2, tmp_path / "x", library, stock=True, resume=str(tmp_path / "checkpoint-5"), **options
    )
    resumed = train(2, tmp_path, library, resume=True, **options)
    assert_continues(resumed, stock, after=5)
    assert resumed[0].losses[6] == whole[0].losses[6]


@pytest.mark.parametrize("library", BOTH)
def test_training_goes_on_while_a_save_is_written(tmp_path, library):
    train(1, tmp_path, library, save_steps=2, stall_at=2)
    assert steps_in(tmp_path) == [2, 4, 6, 8]
    assert not list(tmp_path.rglob("*.bin")) + list(tmp_path.rglob("*.pdparams"))


@pytest.mark.parametrize("library", BOTH)
@pytest.mark.parametrize(("ranks", "sharding"), [(1, ""), (2, "stage3")])
def test_the_best_model_is_kept_and_loaded(tmp_path, library, ranks, sharding):
    options = {"library": library, "sharding": sharding, "save_total_limit": 2}
    options |= {"scores": [5, 4, 1, 3, 2, 6, 7, 8], "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": False}
    for resume in (None, True):  # the second run has no step left to train
        result, *_ = train(ranks, tmp_path, resume=resume, **options)
        assert steps_in(tmp_path) == [3, 8]
        assert result.best == str(tmp_path / "checkpoint-3") and result.loads_best
        best = anyshard.open(result.best)
        assert_same_weights(result.weights, {n: best[f"model/{n}"] for n in result.weights})
    arguments = json.loads((tmp_path / "checkpoint-8/training_args.json").read_text())
    assert arguments["load_best_model_at_end"] is True


@pytest.mark.parametrize("library", BOTH)
def test_lora_saves_its_adapters_alone(tmp_path, library):
    whole = train(2, tmp_path / "stock", library, stock=True, save_strategy="no", lora={})
    train(2, tmp_path, library, sharding="stage2", save_steps=5, lora={})
    saved = anyshard.open(tmp_path / "checkpoint-5")
    weights = [name for name in saved if name.startswith("model/")]
    assert len(weights) == 4 and all("lora_" in name for name in weights)
    resumed = train(
        3, tmp_path, library, sharding="stage3", resume=tmp_path / "checkpoint-5", lora={}
    )
    assert_continues_elsewhere(resumed, whole, after=5)


def test_lora_resumes_from_a_unified_checkpoint(tmp_path):
    whole = train(1, tmp_path, stock=True, unified_checkpoint=True, lora={})
    assert_continues(train(1, tmp_path, resume=tmp_path / "checkpoint-2", lora={}), whole, after=2)


def test_pissa_keeps_its_changed_base_and_its_adapters(tmp_path):
    options = {"lora": {"pissa": True}}
    whole = train(1, tmp_path, **options)
    assert_continues(
        train(1, tmp_path, resume=tmp_path / "checkpoint-2", **options), whole, after=2
    )


@pytest.mark.parametrize(
    ("ranks", "sharding"), [(1, ""), rare(2, "stage1"), rare(2, "stage2"), (2, "stage3")]
)
def test_offload_optim_restores_into_host_memory(tmp_path, ranks, sharding):
    options = {"sharding": sharding, "offload_optim": True}
    train(ranks, tmp_path, **options)
    resumed = train(ranks, tmp_path, resume=tmp_path / "checkpoint-5", **options)
    assert_continues(resumed, unbroken(ranks, sharding=sharding), after=5)
    untrained = train(ranks, tmp_path, resume=True, **options)
    for rank in (*resumed, *untrained):
        assert rank.offloaded and all(rank.offloaded) and rank.warnings == []


@pytest.mark.paddleformers
def test_tensorwise_offload_restores_into_host_memory(tmp_path):
    options = {"library": "paddleformers", "tensorwise_offload_optimizer": True}
    train(1, tmp_path, **options)
    resumed = train(1, tmp_path, resume=tmp_path / "checkpoint-5", **options)
    assert_continues(resumed, unbroken(1, "paddleformers"), after=5)
    assert resumed[0].offloaded and all(resumed[0].offloaded)


def test_shardings_own_offload_is_refused_before_training(tmp_path):
    with pytest.raises(AssertionError, match="Set `offload_optim` instead"):
        train(2, tmp_path, sharding="stage2 offload")


@pytest.mark.exhaustive
def test_adam_mini_resumes_under_stage_3(tmp_path):
    options = {"sharding": "stage3", "optim": "adamw_mini", "save_steps": 5}
    whole = train(2, tmp_path, **options)
    assert_continues(train(2, tmp_path, resume=tmp_path / "checkpoint-5", **options), whole, 5)


def test_16_bit_moments_stay_so():
    job = "integrations.paddle_trainer_jobs.moments_of_adamw_16_bit"
    assert paddle_ranks.run(1, job, environment="paddlenlp") == [["paddle.bfloat16"] * 6]


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    whole = train(1, tmp_path)
    file = next((tmp_path / "checkpoint-8").glob("model*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(AssertionError, match="CorruptCheckpointError"):
        train(1, tmp_path, resume=file.parent)
    resumed = train(1, tmp_path, resume=True)
    assert_continues(resumed, whole, after=7)
    assert "passed over" in resumed[0].warnings[0]


@pytest.mark.parametrize("stock", [False, True])
def test_a_checkpoint_without_an_optimizer_resumes_only_if_asked_to(tmp_path, stock):
    options = {"ignore_save_lr_and_optim": True, "unified_checkpoint": True, "max_steps": 2}
    saved = train(1, tmp_path, stock=stock, **options)
    with pytest.raises(AssertionError, match="Set ignore_load_lr_and_optim"):
        train(1, tmp_path, resume=True)
    options = {"ignore_load_lr_and_optim": True, "learning_rate": 0.0, "save_strategy": "no"}
    resumed = train(1, tmp_path, resume=True, **options)
    assert list(resumed[0].losses) == list(range(1, 9))
    assert_same_weights(resumed[0].weights, saved[0].weights)


def test_what_would_resume_wrongly_is_said(tmp_path):
    with pytest.raises(AssertionError, match="No valid checkpoint"):
        train(1, tmp_path, resume=True)
    train(1, tmp_path, max_steps=2)
    resumed = train(
        1, tmp_path / "other", resume=tmp_path / "checkpoint-2", per_device_train_batch_size=3
    )
    assert "the total batch size changed" in resumed[0].warnings[0]
    (tmp_path / "checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(AssertionError, match=r"trainer_state\.json"):
        train(1, tmp_path, resume=tmp_path / "checkpoint-2")


@pytest.mark.paddleformers
def test_an_option_that_saves_by_itself_is_refused(tmp_path):
    with pytest.raises(AssertionError, match="does not support `zcc_save_ema_coef`"):
        train(1, tmp_path, "paddleformers", zcc_save_ema_coef=0.9)


@pytest.mark.parametrize("library", BOTH)
def test_auto_with_options_and_metrics(tmp_path, library):
    root, whole = tmp_path / "saves", unbroken(1, library, dropout=0.3)
    options = {"resume": "auto", "seed_model": 0, "dropout": 0.3, "save_steps": 3}
    options["checkpoint_options"] = {"root": str(root), "overlap": True}
    with pytest.raises(AssertionError, match="no result"):
        train(1, tmp_path, library, kill_at=6, **options)
    with pytest.raises(AssertionError, match=r'CorruptCheckpointError: .*never finished.*="auto"'):
        train(1, tmp_path, library, resume=root / "checkpoint-6")
    resumed = train(1, tmp_path, library, **options)
    assert_continues(resumed, whole, after=3)
    assert (resumed[0].reported, steps_in(root), steps_in(tmp_path)) == ([6], [3, 6], [])
    assert train(1, tmp_path, library, max_steps=6, resume=root / "checkpoint-6")[0].losses == {}


def test_metrics_reach_the_manifest(tmp_path):
    train(1, tmp_path, max_steps=2, scores=(0.5, 0.25), metric_for_best_model="loss")
    manifest = json.loads((tmp_path / "checkpoint-2/anyshard.json").read_text())
    assert manifest["metrics"] == {"eval_loss": 0.25}
    assert manifest["best"] == {"metric": "eval_loss", "mode": "min"}
    with pytest.raises(AssertionError, match=r"remove `overlap`.*`offload_optim`"):
        train(1, tmp_path, offload_optim=True, checkpoint_options={"overlap": True})


def test_a_fast_tier_is_resumed_from(tmp_path):
    fast = anyshard.FastTier(tmp_path / "fast", durable_every=10)
    options = {"resume": "auto", "seed_model": 0}
    options["checkpoint_options"] = {"fast": fast, "root": tmp_path / "run"}
    with pytest.raises(AssertionError, match="no result"):
        train(1, tmp_path, kill_at=7, **options)
    assert_continues(train(1, tmp_path, **options), unbroken(1), after=6)
    assert steps_in(tmp_path / "run")[-2:] == [7, 8]


@pytest.mark.parametrize(
    ("library", "ranks", "options", "error"),
    [
        ("paddlenlp", 1, {}, "Can't find a valid checkpoint"),
        ("paddlenlp", 1, {"unified_checkpoint": True}, "Can't find a optimizer index"),
        formers(2, {"sharding": "stage1"}, "FileNotFoundError.*model_state"),
    ],
)
def test_the_stock_trainer_does_not_resume_our_folder(tmp_path, library, ranks, options, error):
    train(1, tmp_path, library, max_steps=1)
    with pytest.raises(AssertionError, match=error):
        train(
            ranks, tmp_path, library, stock=True, resume=str(tmp_path / "checkpoint-1"), **options
        )
