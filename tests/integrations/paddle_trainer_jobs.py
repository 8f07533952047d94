"""The real Trainers of PaddleNLP and PaddleFormers, stock and ours. Runs on the ranks."""

import logging
import os
import signal
import threading
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle

import anyshard
from support import faults, paddle_stubs
from support.staging import allocating_threads

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "fuse_rms_norm": False,  # it has no kernel for a CPU
}
TOTAL_BATCH = 6


class Words(paddle.io.Dataset):
    """Four steps to an epoch. A sample's first word is its number."""

    def __len__(self):
        return 4 * TOTAL_BATCH

    def __getitem__(self, index):
        return {"input_ids": np.append(index, np.random.default_rng(index).integers(40, size=4))}


class Stream(paddle.io.IterableDataset):
    """It has no length, and is shuffled anew every three steps."""

    def __iter__(self):
        return (Words()[int(index)] for index in np.random.permutation(3 * TOTAL_BATCH))


class Narrow(paddle.nn.Sequential):
    """A model of the layers for which the stubs have bf16 kernels."""

    def __init__(self, seed):
        paddle.seed(seed)
        paddle_stubs.allow_bfloat16()
        super().__init__(paddle.nn.Embedding(40, 16), paddle.nn.Linear(16, 40))
        self.to(dtype="bfloat16")

    def forward(self, input_ids, return_dict):
        return (super().forward(input_ids),)


def _model(library, seed, lora):
    transformers = import_module(f"{library}.transformers")
    paddle.seed(0 if lora is not None else seed)  # LoRA's base is not in a checkpoint
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    if lora is not None:
        peft = import_module(f"{library}.peft")
        paddle.seed(seed)
        config = peft.LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=2, **lora)
        model = peft.LoRAModel(model, config)
        model.mark_only_lora_as_trainable()
    return model


def _arguments(library, out, sharding, options):
    ranks = paddle.distributed.get_world_size()
    settings = {
        "device": "cpu",
        "max_steps": 8,
        "save_steps": 1,
        "per_device_train_batch_size": TOTAL_BATCH // ranks,
        "learning_rate": 0.01,
        "max_grad_norm": 0,
        "sharding": sharding,
        "amp_master_grad": False,
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }
    if library == "paddleformers":
        settings["split_param"] = False
        paddle.Tensor.cuda = lambda tensor, *_, **__: tensor  # its own loader wants a GPU
    return import_module(f"{library}.trainer").TrainingArguments(out, **settings | options)


def _whole_weights(trainer):
    """By Paddle's own gathering, which under stage 3 leaves out frozen weights."""
    if hasattr(trainer.model_wrapped, "get_all_parameters"):
        trainer.model_wrapped.get_all_parameters()
    return {name: p.numpy() for name, p in trainer.model.named_parameters() if p._is_initialized()}


def train(
    library,
    out,
    *,
    stock=False,
    sharding="",
    resume=None,
    lora=None,
    dropout=0.0,
    scores=(),
    kill_at=None,
    stall_at=None,
    export_at=None,
    stream=False,
    seed_model=None,
    checkpoint_options=None,
    **options,
):
    """Each step's samples and loss, the weights at the end, and anyshard's warnings.

    `scores` are the evaluation losses, by step. The save of step `kill_at` dies while it writes.
    The save of step `stall_at` cannot write until the next step has been trained.
    `save_model` is called just before the save of step `export_at`, by a subclass that also keeps
    a file of its own in each checkpoint.
    """
    paddle.distributed.parallel._global_parallel_env = None  # cached by an import before the fork
    paddle.device.synchronize = lambda *_: None  # it refuses a CPU
    if sharding:
        paddle_stubs.allow_sharding()
        # By default stage 3 leaves whole what has fewer than a million elements.
        sharded = partial(paddle.distributed.sharding.group_sharded_parallel, segment_size=20)
        paddle.distributed.sharding.group_sharded_parallel = sharded
    result = SimpleNamespace(samples={}, losses={}, warnings=[], reported=[])
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: result.warnings.append(record.getMessage())
    logging.getLogger("anyshard").addHandler(handler)
    trained_on = threading.Event()
    home = f"{library}.trainer" if stock else f"anyshard.integrations.{library}"

    class Recording(import_module(home).Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            words, step = inputs["input_ids"], self.state.global_step + 1
            logits = model(input_ids=words[:, :-1], return_dict=True)[0]
            logits = paddle.nn.functional.dropout(logits, dropout)
            loss = paddle.nn.functional.cross_entropy(logits, words[:, 1:])
            result.samples[step], result.losses[step] = words[:, 0].tolist(), float(loss)
            if stall_at is not None and step > stall_at:
                trained_on.set()
            return loss

        def evaluate(self, *_, **__):
            return {"eval_loss": scores[self.state.global_step - 1]}

    class Extending(Recording):
        def _save_checkpoint(self, model, metrics=None):
            if self.state.global_step == export_at:
                self.save_model("exported")
            super()._save_checkpoint(model, metrics)
            if self.args.should_save:
                Path(out, f"checkpoint-{self.state.global_step}/own.txt").write_text("state")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            if checkpoint is not None:
                result.own_state = Path(checkpoint, "own.txt").read_text()

    def interfere(name, path, proceed):
        if name == "write" and f"checkpoint-{kill_at}/" in path and "safetensors" in path:
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "write" and f"checkpoint-{stall_at}/" in path:
            assert trained_on.wait(60), "training waits for the save"
        return proceed()

    if scores:
        options |= {"evaluation_strategy": "steps", "eval_steps": 1}
    arguments = _arguments(library, str(out), sharding, options)
    seed, data = 1 if resume else 0, Stream() if stream else Words()
    seed = seed if seed_model is None else seed_model
    model = Narrow(seed) if arguments.bf16 else _model(library, seed, lora)
    own = {} if checkpoint_options is None else {"checkpoint_options": checkpoint_options}
    kind = Recording if export_at is None else Extending
    trainer = kind(model=model, args=arguments, train_dataset=data, eval_dataset=Words(), **own)

    class Logger(import_module(f"{library}.trainer").TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "checkpoint/step" in logs:
                result.reported.append(logs["checkpoint/step"])

    trainer.add_callback(Logger())
    with ExitStack() as stack:
        result.allocating_threads = stack.enter_context(allocating_threads())
        if kill_at or stall_at:
            stack.enter_context(faults.intercept(out, interfere))
        trainer.train(resume_from_checkpoint=resume)
    result.best = trainer.state.best_model_checkpoint
    result.loads_best = arguments.load_best_model_at_end
    result.offloaded = _offloaded(trainer.optimizer)
    result.sliced = sum(not p._is_initialized() for p in model.parameters())
    result.weights = _whole_weights(trainer)
    return result


def resume_a_pipeline(out):
    """A CPU cannot run a pipeline, so the checkpoint must leave no step to train."""
    paddle.distributed.parallel._global_parallel_env = None
    paddle_stubs.allow_sharding()
    paddle.distributed.ParallelEnv._device_id = 0  # which a CPU build does not set
    options = {
        "pipeline_parallel_degree": 2,
        "pipeline_parallel_config": "enable_sharding_comm_overlap",
        "sharding_parallel_config": "split_param",
        "amp_master_grad": True,
        "bf16": True,
        "fp16_opt_level": "O2",
        "per_device_train_batch_size": TOTAL_BATCH // 2,
    }
    arguments = _arguments("paddlenlp", out, "stage1", options)
    parallel = paddle.distributed.fleet.meta_parallel
    layers = [
        parallel.LayerDesc(paddle.nn.Embedding, 40, 16),
        parallel.LayerDesc(paddle.nn.Linear, 16, 40),
    ]
    topology = paddle.distributed.fleet.get_hybrid_communicate_group().topology()
    model = parallel.PipelineLayer(layers, topology=topology)
    model.to(dtype="bfloat16")
    home = import_module("anyshard.integrations.paddlenlp")
    home.Trainer(model=model, args=arguments, train_dataset=Words()).train(True)
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


def moments_of_adamw_16_bit():
    """Their dtypes after a load. Its step needs a GPU, so the state is made by hand."""
    kind, models = import_module("paddlenlp.utils.optimizer").AdamW_16Bit, [Narrow(0), Narrow(1)]
    first, second = (kind(parameters=m.parameters(), multi_precision=True) for m in models)
    block = paddle.base.framework.default_main_program().global_block()
    first._create_accumulators(block, models[0].parameters())
    anyshard.save("saved", {"model": models[0], "optimizer": first})
    anyshard.load("saved", {"model": models[1], "optimizer": second})
    return [str(t.dtype) for name, t in second.state_dict().items() if "moment" in name]


def _offloaded(optimizer):
    """Whether each moment lies in offload's memory."""
    from anyshard.frameworks.paddle.offload import offloaded_shard

    state = optimizer.state_dict()
    return [offloaded_shard(state[name]) is not None for name in state if "moment" in name]
