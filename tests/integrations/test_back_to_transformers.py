"""`convert --to trainer`: stock, then anyshard, then stock again, against an unbroken stock run."""

import json
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.tools.convert import trainer as target
from support.oracle import assert_same, gathered
from support.ranks import run
from support.shell import cli, error

from .launch import as_if_launched, backend_for, force_fsdp, is_sharded

pytestmark = pytest.mark.slow
RELEASED = Path(__file__).parents[1] / "compat" / "v1"
SIZES = {"vocab_size": 32, "hidden_size": 12, "intermediate_size": 18, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.2}


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**SIZES, tie_word_embeddings=True))


def mixtral(seed):
    """Its tensors have other names and shapes in `save_pretrained`'s files than in memory."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(seed)
    config = MixtralConfig(**SIZES, num_local_experts=3, experts_implementation="eager")
    return MixtralForCausalLM(config)


def lora(seed):
    from peft import LoraConfig, get_peft_model

    base = llama(0)
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], lora_dropout=0.1)
    return get_peft_model(base, config)


def added(seed):
    """An adapter in a model that is no `PeftModel`."""
    from peft import LoraConfig

    model = llama(0)
    torch.manual_seed(seed)
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def train(root, model=llama, *, ours=False, stop=None, resume=None, fsdp=None, **options):
    """Six steps are an epoch. A resumed model starts from other weights."""
    import transformers

    from anyshard.integrations.transformers import Trainer

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop

    as_if_launched()
    settings = {
        "use_cpu": True,
        "data_seed": 1,
        "disable_tqdm": True,
        "report_to": [],
        "learning_rate": 0.01,
    }
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"max_steps": 14, "save_steps": stop or 99, "logging_steps": 1, "weight_decay": 0.1}
    args = transformers.TrainingArguments(str(root), **settings | options)
    shape = 24 * args.world_size, 5
    tokens = torch.randint(32, shape, generator=torch.Generator().manual_seed(0)).tolist()
    data = [{"input_ids": row, "labels": row} for row in tokens]
    kind = Trainer if ours else transformers.Trainer
    trainer = kind(model(seed=1 if resume else 0), args, train_dataset=data, callbacks=[Stop()])
    trainer.remove_callback(transformers.PrinterCallback)
    if fsdp:
        force_fsdp(trainer.accelerator, state_dict_type=fsdp)
        # Accelerate's state falls back to the CPU's after `prepare`, and a full load asks it.
        trainer.is_fsdp_enabled = type(trainer.accelerator).is_fsdp2 = True
    else:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0, growth_interval=3)
    torch.manual_seed(args.process_index)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert is_sharded(trainer.model) == bool(fsdp)
    logged = [(e["loss"], e["learning_rate"]) for e in trainer.state.log_history if "loss" in e]
    scale = None if fsdp else trainer.accelerator.scaler.state_dict()
    return {"state": gathered(trainer.model, trainer.optimizer), "log": logged, "scale": scale}


def convert(source, destination, to="trainer", warning=""):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        warnings = cli("convert", source, destination, "--to", to).stderr
        assert warning in warnings if warning else not warnings
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def there_and_back(root, model, leave):
    unbroken = train(root / "unbroken", model)
    if model is mixtral:  # the stock Trainer need not resume its own files of such a model
        train(root / "ours", model, ours=True, stop=leave)
    else:
        train(root / "first", model, stop=3)
        train(root / "ours", model, ours=True, resume=root / "first/checkpoint-3", stop=leave)
    convert(root / "ours", root / f"last/checkpoint-{leave}")
    return unbroken, train(root / "last", model, resume=root / f"last/checkpoint-{leave}")


@pytest.mark.parametrize(
    ("world", "model", "leave"), [(1, llama, 6), (1, lora, 9), (1, mixtral, 9), (2, llama, 9)]
)
def test_stock_to_anyshard_to_stock_is_an_unbroken_run(world, model, leave, tmp_path):
    for unbroken, resumed in run(
        world, there_and_back, tmp_path, model, leave, backend=backend_for(world)
    ):
        assert len(resumed["log"]) == 14
        assert_same(resumed, unbroken)
    files = {path.name for path in (tmp_path / f"last/checkpoint-{leave}").iterdir()}
    stock = {path.name for path in (tmp_path / "unbroken/checkpoint-14").iterdir()}
    assert stock - files <= {"training_args.bin", "README.md"}
    assert files - stock <= {"training_args.json"}


def leave_unusual(root):
    unbroken = train(root / "ours", added, ours=True, save_steps=9, optim="adafactor")
    convert(root / "ours/checkpoint-9", root / "out")
    return unbroken, train(root / "last", added, resume=root / "out", optim="adafactor")


def test_an_added_adapter_and_an_optimizer_that_is_not_pytorchs(tmp_path):
    ((unbroken, resumed),) = run(1, leave_unusual, tmp_path, backend=None)
    assert_same(resumed, unbroken)


def leave_fsdp(root):
    """DDP's sums round otherwise, so the oracle is our own resume under DDP."""
    convert(root / "fsdp/checkpoint-9", root / "stock/checkpoint-9", warning="--to trainer-fsdp")
    ours = train(root / "ours", ours=True, resume=root / "fsdp/checkpoint-9")
    return ours, train(root / "stock", resume=root / "stock/checkpoint-9")


def stay_with_fsdp(root, model, kind):
    unbroken = train(root / "fsdp", model, ours=True, fsdp=kind, save_steps=9)
    convert(root / "fsdp/checkpoint-9", root / "sharded", to="trainer-fsdp")
    options = {"fsdp": kind, "save_strategy": "no"}  # its full save fails on CPUs
    return unbroken, train(root / "last", model, resume=root / "sharded", **options)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (llama, "SHARDED_STATE_DICT"),
        (llama, "FULL_STATE_DICT"),
        pytest.param(lora, "SHARDED_STATE_DICT", marks=pytest.mark.exhaustive),
        (lora, "FULL_STATE_DICT"),
    ],
)
def test_what_fsdp_saved_resumes_with_it_and_without(model, kind, tmp_path):
    for unbroken, resumed in run(2, stay_with_fsdp, tmp_path, model, kind):
        assert_same(resumed, unbroken)
    if (model, kind) == (llama, "FULL_STATE_DICT"):
        for ours, stock in run(2, leave_fsdp, tmp_path):
            assert_same(stock, ours)


def test_a_released_checkpoint_takes_the_kind_of_step_from_its_arguments(tmp_path):
    source = RELEASED / "transformers"
    result = cli("convert", source, tmp_path / "out", "--to", "trainer")
    assert json.loads((source / "training_args.json").read_text())["optim"] == "adamw_torch_fused"
    assert "a fused step is assumed" in result.stderr
    saved = torch.load(tmp_path / "out/optimizer.pt", weights_only=True)
    assert [(g["params"], g["fused"]) for g in saved["param_groups"]] == [([0], True), ([1], True)]
    original = anyshard.open(source)
    assert_same(saved["state"][1]["exp_avg"], original["optimizer/model/bias/exp_avg"])
    assert_same(anyshard.open(tmp_path / "out")["model/weight"], original["model/weight"])


def test_each_of_a_nodes_devices_gets_the_ranks_generator():
    saved = {"python": 1, "numpy": 2, "torch": 3, "cuda": "own", "cuda+1": "other"}
    assert target._generators(saved, distributed=True)["cuda"] == ["own", "own"]
    assert target._generators(saved, distributed=False)["cuda"] == "own"


def save_like_the_trainer(path, *, masters=False, without=(), **options):
    model = torch.nn.Linear(128, 64).to(torch.bfloat16 if masters else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    if masters:
        anyshard.offload(optimizer, master_weights=True)
    model(torch.ones(128, dtype=model.bias.dtype)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "rng": anyshard.RNG()}
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = {key: value for key, value in state.items() if key not in without}
    return anyshard.save(
        path, state, assets={"trainer_state.json": b'{"global_step": 1}'}, **options
    )


def test_what_would_not_resume_exactly_is_refused(tmp_path):
    def refused(source, *options):
        return error("convert", source, tmp_path / "out", "--to", "trainer", *options)

    whole = save_like_the_trainer(tmp_path / "whole")
    assert "Drop --dtype" in refused(whole, "--dtype", "bf16")
    assert "Drop --weights" in refused(whole, "--weights", "optimizer")
    assert "is lossy" in refused(save_like_the_trainer(tmp_path / "int8", compress="int8"))
    alone = save_like_the_trainer(tmp_path / "alone", without=("optimizer", "scheduler", "rng"))
    assert "has no optimizer" in refused(alone)
    cli("shrink", whole, "--force")
    assert "was shrunk to its weights" in refused(whole)
    assert "Use --to lightning" in refused(RELEASED / "lightning")
    assert "was not saved by" in refused(RELEASED / "lossless")
    masters = save_like_the_trainer(tmp_path / "masters", masters=True)
    assert "has master weights" in refused(masters)
    assert not (tmp_path / "out").exists()
    cli("convert", masters, tmp_path / "out", "--to", "trainer", "--dtype", "fp32")
    found = anyshard.open(tmp_path / "out")["model/weight"]
    assert_same(found, anyshard.open(masters)["master/model/weight"])
