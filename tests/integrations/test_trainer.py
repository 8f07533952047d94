"""The transformers Trainer, against the stock one and against an unbroken run."""

import json
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run
from support.staging import WARMUP, allocating_threads

from .launch import as_if_launched, backend_for, force_fsdp, is_sharded, joined

pytestmark = pytest.mark.slow
SIZE = 48


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 12, "intermediate_size": 18, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.1))


def t5(seed):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))


def mixtral(seed):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 12, "intermediate_size": 18, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(**sizes, **heads, num_local_experts=3, experts_implementation="eager")
    return MixtralForCausalLM(config)


def lora(seed):
    from peft import LoraConfig, get_peft_model

    base = llama(0)
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def rows():
    """The first token of each is its index."""
    tokens = torch.randint(3, 64, (SIZE, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": [i, *row]} for i, row in enumerate(tokens.tolist())]


def collate(batch, noisy=True):
    tokens = torch.tensor([row["input_ids"] for row in batch])
    if noisy:  # as a masked-language collator does
        tokens[:, -1] = torch.randint(64, (len(batch),))
    return {"input_ids": tokens, "labels": tokens}


def build(root, *, kind="ours", model=llama, seed=0, stop=None, fsdp=False, noisy=True, **options):
    import transformers

    from anyshard.integrations.transformers import Trainer

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop

    as_if_launched()
    settings = {"output_dir": str(root), "use_cpu": True, "disable_tqdm": True, "report_to": []}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"num_train_epochs": 3, "learning_rate": 0.01, "save_steps": 4, "logging_steps": 4}
    parts = {"train_dataset": rows(), "eval_dataset": rows()[:4]}
    parts["data_collator"] = lambda batch: collate(batch, noisy)
    parts["processing_class"] = transformers.ByT5Tokenizer(extra_ids=0)
    if "checkpoint_options" in options:
        parts["checkpoint_options"] = options.pop("checkpoint_options")
    base, arguments = Trainer, transformers.TrainingArguments
    if kind == "stock":
        base = transformers.Trainer
    elif kind == "seq2seq":
        base = type("Mixed", (Trainer, transformers.Seq2SeqTrainer), {})
        arguments = transformers.Seq2SeqTrainingArguments
    elif kind == "trl":
        import datasets
        import trl

        base, arguments = type("Mixed", (trl.SFTTrainer, Trainer), {}), trl.SFTConfig
        settings |= {"bf16": False}
        parts = {"processing_class": parts["processing_class"]}
        parts["train_dataset"] = datasets.Dataset.from_list(rows())

    class Recording(base):
        def training_step(self, model, inputs, *args, **kwargs):
            self.seen += inputs["input_ids"][:, 0].tolist()
            return super().training_step(model, inputs, *args, **kwargs)

    trainer = Recording(model=model(seed), args=arguments(**settings | options), **parts)
    trainer.seen = []
    trainer.add_callback(Stop())
    trainer.remove_callback(transformers.PrinterCallback)
    if fsdp:
        force_fsdp(trainer.accelerator)
        trainer.is_fsdp_enabled = True
    return trainer


def _train(root, resume=None, **options):
    from transformers import TrainerCallback

    trainer, found = build(root, **options), {}

    class Start(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            found["start"] = state.global_step
            found["restored"] = gathered(trainer.model, trainer.optimizer)

    trainer.add_callback(Start())
    trainer.train(resume_from_checkpoint=resume)
    assert is_sharded(trainer.model) == options.get("fsdp", False)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    state = gathered(trainer.model, trainer.optimizer)
    return found | {"state": state, "seen": trainer.seen, "losses": losses}


def train(world, root, resume=None, **options):
    return run(world, _train, root, resume, backend=backend_for(world), **options)


def alone(function, *args):
    """Trainers change a process's global state, so even one rank gets a process of its own."""
    return run(1, function, *args, backend=None)[0]


def folders(root):
    return sorted(int(path.name.partition("-")[2]) for path in root.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("world", "stop", "options"),
    [
        pytest.param(1, 16, {}, id="one"),
        pytest.param(2, 8, {}, id="ddp"),
        pytest.param(2, 8, {"fsdp": True}, id="fsdp"),
        pytest.param(2, 8, {"fsdp": True, "model": mixtral, "save_total_limit": 1}, id="experts"),
        pytest.param(1, 12, {}, id="between-epochs"),
        pytest.param(1, 16, {"model": lora}, id="peft"),
        pytest.param(1, 16, {"model": t5, "kind": "seq2seq"}, id="seq2seq"),
        pytest.param(1, 16, {"kind": "trl"}, id="trl", marks=pytest.mark.trl),
    ],
)
def test_a_run_stopped_in_its_second_epoch_resumes_exactly(world, stop, options, tmp_path):
    unbroken = train(world, tmp_path / "unbroken", save_strategy="no", **options)
    stopped = train(world, tmp_path / "run", stop=stop, **options)
    assert (tmp_path / f"run/checkpoint-{stop}/anyshard.json").exists()
    resumed = train(world, tmp_path / "run", True, seed=5, **options)
    for everything, first, second in zip(unbroken, stopped, resumed, strict=True):
        assert first["seen"] + second["seen"] == everything["seen"]
        assert_same(second["state"], everything["state"])
        assert second["losses"] == everything["losses"]


def test_a_checkpoint_that_lost_its_manifest_is_not_resumed_as_a_model(tmp_path):
    train(1, tmp_path, stop=8)
    (tmp_path / "checkpoint-8/anyshard.json").unlink()
    assert train(1, tmp_path, True, stop=5)[0]["start"] == 4


def test_ddp_on_two_ranks_resumes_as_fsdp_on_three(tmp_path):
    stopped = train(2, tmp_path, stop=6, save_steps=6, gradient_accumulation_steps=3)
    resumed = train(3, tmp_path, True, seed=5, fsdp=True)
    assert_same(resumed[0]["restored"], stopped[0]["state"])
    assert sorted(joined(stopped) + joined(resumed)) == sorted([*range(SIZE)] * 3)


def test_a_stock_checkpoint_resumes_as_with_the_stock_trainer(tmp_path):
    (unbroken,) = train(1, tmp_path, kind="stock", noisy=False)
    (resumed,) = train(1, tmp_path, tmp_path / "checkpoint-16", seed=5, noisy=False)
    assert_same(resumed["state"], unbroken["state"])
    assert (tmp_path / "checkpoint-16/optimizer.pt").exists()
    assert (tmp_path / "checkpoint-20/anyshard.json").exists()  # replaced, as stock would
    assert not list(tmp_path.glob("replaced-*"))


def test_a_stock_checkpoint_resumes_sharded(tmp_path):
    (stopped,) = train(1, tmp_path, kind="stock", stop=8)
    resumed = train(2, tmp_path, True, seed=5, stop=9, fsdp=True, gradient_accumulation_steps=1)
    assert_same(resumed[0]["restored"], stopped["state"])


def flip_a_bit(checkpoint):
    weights = min(checkpoint.glob("model-*.safetensors"))
    data = bytearray(weights.read_bytes())
    data[-1] ^= 1
    weights.write_bytes(data)


@pytest.mark.parametrize("fsdp", [False, True])
def test_ranks_fall_back_together_from_a_damaged_checkpoint(fsdp, tmp_path):
    unbroken = train(2, tmp_path, stop=9, fsdp=fsdp)
    flip_a_bit(tmp_path / "checkpoint-8")
    resumed = train(2, tmp_path, True, seed=5, stop=9, fsdp=fsdp)
    assert [result["start"] for result in resumed] == [4, 4]
    assert_same(resumed[0]["state"], unbroken[0]["state"])


def _unfinished(root):
    _train(root, stop=12)
    # The newest lost its manifest to a kill, the next has a flipped bit, and a stock save was cut.
    (root / "checkpoint-12/anyshard.json").rename(
        root / "checkpoint-12/.anyshard-unfinished-0123456789ab"
    )
    flip_a_bit(root / "checkpoint-8")
    (root / "checkpoint-16").mkdir()
    (root / "checkpoint-16/model.safetensors").touch()
    with pytest.raises(anyshard.CorruptCheckpointError, match="never finished"):
        _train(root, root / "checkpoint-12")
    with pytest.raises(ValueError, match="No valid checkpoint"):
        _train(root / "elsewhere", True)
    resumed = _train(root, True, seed=5, stop=16)
    assert resumed["start"] == 4
    assert_same(resumed["state"], _train(root / "unbroken", stop=16)["state"])
    assert (root / "checkpoint-16/anyshard.json").exists()


def test_half_written_and_damaged_folders_are_never_resumed(tmp_path):
    alone(_unfinished, tmp_path)


def _best(root, kind, limit):
    scores = iter([3.0, 1.0, 2.0, 4.0, 5.0])
    trainer = build(
        root,
        kind=kind,
        max_steps=10,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        save_total_limit=limit,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        greater_is_better=False,
    )
    trainer.compute_metrics = lambda _: {"score": next(scores)}
    trainer.train()
    return folders(root), Path(trainer.state.best_model_checkpoint).name, gathered(trainer.model)


def _best_in_both(root):
    for limit, kept in {1: [4], 2: [4, 10], 3: [4, 8, 10], None: [2, 4, 6, 8, 10]}.items():
        ours = _best(root / f"ours-{limit}", "ours", limit)
        assert ours[:2] == (kept, "checkpoint-4")
        assert_same(ours, _best(root / f"stock-{limit}", "stock", limit))


def test_the_limit_and_the_best_model_mean_what_they_do_in_the_stock_trainer(tmp_path):
    alone(_best_in_both, tmp_path)


def _only_the_model(root):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    trainer = build(root, stop=4, save_only_model=True)
    trainer.train()
    path = root / "checkpoint-4"
    assert {name.partition("/")[0] for name in anyshard.open(path)} == {"model"}
    assert_same(gathered(AutoModelForCausalLM.from_pretrained(path)), gathered(trainer.model))
    assert AutoTokenizer.from_pretrained(path).encode("a") == trainer.processing_class.encode("a")
    assert json.loads((path / "trainer_state.json").read_text())["global_step"] == 4
    assert_same(_train(root, True, seed=5, stop=5)["restored"], gathered(trainer.model))
    other = build(root, seed=5)
    other._load_from_checkpoint(path)  # private, but scripts call it
    assert_same(gathered(other.model), gathered(trainer.model))


def test_save_only_model_leaves_a_folder_that_transformers_opens(tmp_path):
    alone(_only_the_model, tmp_path)


def _adapter(root):
    from peft import PeftModel

    trainer = build(root, model=lora, stop=4)
    trainer.train()
    path = root / "checkpoint-4"
    assert all("lora_" in name for name in anyshard.open(path) if name.startswith("model/"))
    assert_same(gathered(PeftModel.from_pretrained(llama(0), path)), gathered(trainer.model))


def test_a_peft_checkpoint_is_the_adapter_alone(tmp_path):
    alone(_adapter, tmp_path)


def _in_the_background(root):
    from transformers import TrainerCallback

    from anyshard.engine.commit import folder

    stepped, publish, seen = threading.Event(), folder.publish, []

    def held(*args):
        assert stepped.wait(60), "training waited for the save"
        publish(*args)

    class Step(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 6:
                stepped.set()

    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            path = Path(args.output_dir, f"checkpoint-{state.global_step}")
            seen.append((path / "anyshard.json").exists())
            (path / "notes.txt").touch()

    with mock.patch.object(folder, "publish", held):
        trainer = build(root, stop=7)
        trainer.add_callback(Step())
        trainer.train()
    assert json.loads((root / "checkpoint-4/trainer_state.json").read_text())["global_step"] == 4

    trainer = build(root / "read", stop=9, save_total_limit=1)
    trainer.add_callback(Reader())
    trainer.train()
    assert (seen, folders(root / "read")) == ([True, True], [8])

    with (
        mock.patch.object(folder, "publish", side_effect=OSError(28, "No space left on device")),
        pytest.raises(anyshard.CheckpointError, match="No space left"),
    ):
        build(root / "full", stop=5).train()


def test_training_goes_on_during_a_save_unless_a_callback_reads_it(tmp_path):
    alone(_in_the_background, tmp_path)


def _pushing(root):
    import transformers.trainer

    with mock.patch.object(transformers.trainer, "hf_api") as api:
        trainer = build(root, stop=4)
        trainer.args.push_to_hub, trainer.hub_model_id = True, "nobody/nothing"
        trainer.push_in_progress = None
        trainer.train()
    assert api().upload_folder.call_args.kwargs["folder_path"] == str(root)
    assert [path.name for path in root.glob("*.safetensors")] == ["model.safetensors"]


def test_pushing_uploads_the_model_under_its_usual_name(tmp_path):
    alone(_pushing, tmp_path)


def _with_deepspeed(root, stage, resume, **options):
    from support.engines import deepspeed
    from support.engines import gathered as from_engine

    deepspeed()
    config = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    config |= {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    trainer = build(root, deepspeed=config, use_cpu=False, optim="adamw_torch", **options)
    trainer.train(resume)
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    return from_engine({"model": trainer.model_wrapped, "optimizer": None})


@pytest.mark.deepspeed
def test_deepspeed_resumes_exactly(tmp_path):
    unbroken = run(2, _with_deepspeed, tmp_path, 2, None, stop=10)
    resumed = run(2, _with_deepspeed, tmp_path, 2, True, seed=5, stop=10)
    assert_same(resumed, unbroken)


def _allocations(root):
    found = []
    for resume, options in (
        (None, {"stop": 4}),
        (True, {"stop": 8}),
        (True, {"save_strategy": "no"}),
    ):
        with allocating_threads() as threads:
            build(root, **options).train(resume_from_checkpoint=resume)
        found.append(threads)
    return found


def test_the_first_save_is_prepared_if_there_will_be_one(tmp_path):
    found = run(2, _allocations, tmp_path, backend=backend_for(2))
    assert found == [[[WARMUP], [WARMUP], []]] * 2
