"""PaddleNLP's own Trainer and models. Runs on the ranks, in .venv-paddlenlp."""

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments

import anyshard


def build(family, config, seed=0, lora=False):
    settings = getattr(transformers, f"{family}Config")(**config)
    for key, value in config.items():  # its constructor resets the fusion settings
        setattr(settings, key, value)
    paddle.seed(seed)
    model = getattr(transformers, f"{family}ForCausalLM")(settings)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.set_value(paddle.randn(parameter.shape) / 4)
    if lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=2))
        model.mark_only_lora_as_trainable()
    return model


class Recording(Trainer):
    """Feeds the given batch for each step, whatever its loader holds."""

    def compute_loss(self, model, inputs, return_outputs=False):
        words = paddle.to_tensor(self.batches[self.state.global_step])
        logits = model(input_ids=words[:, :-1], return_dict=True).logits
        loss = paddle.nn.functional.cross_entropy(logits, words[:, 1:])
        self.losses.append(float(loss))
        return loss


class Anything(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"input_ids": np.zeros(2, np.int64)}


def train(family, config, batches, out, save_at=0, resume=None, lora=False, **options):
    """The losses of the steps that it ran, and the final tensors and logits."""
    arguments = TrainingArguments(
        output_dir=out,
        device="cpu",
        max_steps=len(batches),
        per_device_train_batch_size=1,
        learning_rate=0.01,
        lr_scheduler_type="linear",
        weight_decay=0.01,
        adam_beta2=0.95,
        max_grad_norm=0,
        save_strategy="steps" if save_at else "no",
        save_steps=save_at or 500,
        unified_checkpoint=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    model = build(family, config, seed=int(resume is not None and not lora), lora=lora)
    trainer = Recording(model=model, args=arguments, train_dataset=Anything())
    trainer.batches, trainer.losses = batches, []
    trainer.train(resume_from_checkpoint=resume)
    tensors = {k.removeprefix("model."): t.numpy() for k, t in model.state_dict().items()}
    return trainer.losses, tensors, _logits(model, batches[0])


def _logits(model, words):
    model.eval()
    return model(input_ids=paddle.to_tensor(words), return_dict=True).logits.numpy()


def load_and_save(family, config, path, words, out, lora=False):
    """anyshard on PaddleNLP's model: the logits after a load, and the names of its moments."""
    model = build(family, config, seed=int(not lora), lora=lora)
    trained = [p for p in model.parameters() if not p.stop_gradient]
    optimizer = paddle.optimizer.AdamW(parameters=trained)
    state = {"model": model, "optimizer": optimizer}
    anyshard.load(path, state, strict=not lora)
    anyshard.save(out, state)
    assert len(optimizer.state_dict()) == 4 * len(trained)
    return _logits(model, words)


def pretrained_logits(family, path, words):
    model = getattr(transformers, f"{family}ForCausalLM").from_pretrained(path)
    return _logits(model, words)


def resume_bf16(config, path):
    """What PaddleNLP's loader makes of a folder. It cannot train bf16 on a CPU."""
    from paddlenlp.trainer.unified_checkpoint import UnifiedCheckpointHandler

    model = build("Llama", config)
    model.to(dtype="bfloat16")
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
    handler = UnifiedCheckpointHandler(TrainingArguments(output_dir="unused", device="cpu"))
    handler.load_unified_checkpoint(model, path)
    masters = handler.load_unified_optimizer(model, optimizer, path)["master_weights"]
    return {
        name: (parameter.astype("float32").numpy(), masters[parameter.name].numpy())
        for name, parameter in model.named_parameters()
    }


def fused_under_tensor_parallelism(whole, path):
    """Saves a fused matrix that PaddleNLP has cut, and returns this rank's slice."""
    from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear
    from paddle_layouts import start
    from paddlenlp.transformers.conversion_utils import naive_fuse_split_tp

    mine = naive_fuse_split_tp(whole, 2, start(mp=2).get_model_parallel_rank())
    first, second = (
        paddle.nn.LayerDict({"gate_up_fused_proj": ColumnParallelLinear(*whole.shape)})
        for _ in range(2)
    )
    first["gate_up_fused_proj"].weight.set_value(mine)
    anyshard.save(path, {"model": first})
    anyshard.load(path, {"model": second})
    assert np.array_equal(second["gate_up_fused_proj"].weight.numpy(), mine)
    return mine
