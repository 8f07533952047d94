"""Our Trainer as a mixin, with classes that add to its checkpoints."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from anyshard.errors import log
from anyshard.tools.verify import verify
from support.oracle import assert_same, gathered

from .launch import as_if_launched
from .test_trainer import alone, build, folders

pytestmark = pytest.mark.slow


def _own_files(root):
    import transformers

    from anyshard.integrations.transformers import Trainer

    class Averaging(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            step = self.state.global_step
            (folder := Path(self.args.output_dir, f"checkpoint-{step}")).mkdir(exist_ok=True)
            torch.save(step, folder / "before.pt")
            super()._save_checkpoint(model, trial)
            torch.save(-step, folder / "after.pt")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.read = [torch.load(Path(checkpoint, name)) for name in ("before.pt", "after.pt")]

    def mixed(*bases, **options):
        trainer = build(root, save_total_limit=1, **options)
        trainer.__class__ = type("Mixed", bases, {})
        return trainer

    mixed(Averaging, Trainer, stop=4).train("auto")
    (resumed := mixed(Averaging, Trainer, stop=8, seed=5)).train("auto")
    assert (resumed.read, folders(root)) == ([4, -4], [8])
    assert verify(root / "checkpoint-8").ok

    with pytest.raises(ValueError, match=r"remove `root`.*files of its own"):
        mixed(Averaging, Trainer, checkpoint_options={"root": root / "other"}).train()
    with mock.patch.object(log, "warning") as warning:
        mixed(Trainer, Averaging, stop=9).train("auto")
    assert warning.call_args.args[1:] == ("Averaging._save_checkpoint",)


def test_a_subclass_gets_its_own_files_back(tmp_path):
    alone(_own_files, tmp_path)


def _trl(root, method, steps, stock=False, **options):
    import datasets
    import transformers
    import trl

    from anyshard.integrations.transformers import Trainer

    as_if_launched()
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 12, "intermediate_size": 18}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)

    def model():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config)

    options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    options |= {"max_steps": steps, "save_steps": 2, "per_device_train_batch_size": 2}
    options |= {"lr_scheduler_type": "constant", "learning_rate": 0.01}
    if method == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4}
        rows = [{"prompt": letter} for letter in "abcdefgh"]
        parts = {"reward_funcs": lambda completion_ids, **_: [sum(c) for c in completion_ids]}
    else:
        rows = [{"prompt": letter, "chosen": letter * 2, "rejected": "z"} for letter in "abcdefgh"]
        parts = {"ref_model": model()}
    theirs = getattr(trl, f"{method}Trainer")
    trainer = (theirs if stock else type("Mixed", (theirs, Trainer), {}))(
        model=model(),
        args=getattr(trl, f"{method}Config")(str(root), **options),
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
        **parts,
    )
    trainer.train(None if stock else "auto")
    return gathered(trainer.model, trainer.optimizer), getattr(trainer, "entropy_coef", None)


def _trl_resumes(root, method, options):
    unbroken = _trl(root / "stock", method, 4, stock=True, **options)
    stopped = _trl(root / "run", method, 2, **options)
    assert stopped[1] != unbroken[1] or not options
    assert_same(_trl(root / "run", method, 4, **options), unbroken)
    assert verify(root / "run/checkpoint-4").ok


@pytest.mark.trl
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GRPO", {"use_adaptive_entropy": True, "entropy_target": 10.0}),
        pytest.param("GRPO", {}, marks=pytest.mark.exhaustive),
        ("DPO", {}),
    ],
)
def test_trl_resumes_as_its_stock_trainer_trains(method, options, tmp_path):
    alone(_trl_resumes, tmp_path, method, options)
