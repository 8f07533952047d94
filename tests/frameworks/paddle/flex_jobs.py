"""Paddle's own `save_state_dict` and `load_state_dict`, and anyshard's load. Runs on the ranks."""

import sys
from importlib import import_module
from types import SimpleNamespace

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle_layouts import start

import anyshard
from support import paddle_stubs


def _tensor(array, dtype):
    return paddle.to_tensor(array).astype(dtype)


def save_pieces(path, arrays, **options):
    """Each array in another way, on 2 ranks."""
    dist.init_parallel_env()
    rank, mesh = dist.get_rank(), dist.ProcessMesh([0, 1])

    def flat(key, dtype, ranges):
        array, (begin, end) = arrays[key], ranges[rank]
        local, shape = _tensor(array.ravel()[begin:end], dtype), array.shape
        return dist.ShardedWeight(
            key, local, shape, shape, (0,) * len(shape), True, slice(begin, end)
        )

    columns = arrays["columns"]
    width = columns.shape[1] // 2
    mine = _tensor(columns[:, rank * width : (rank + 1) * width], "float16")
    state = {
        "rows": dist.shard_tensor(_tensor(arrays["rows"], "float32"), mesh, [dist.Shard(0)]),
        "columns": dist.ShardedWeight(
            "columns", mine, mine.shape, columns.shape, (0, rank * width)
        ),
        "flat": flat("flat", "float32", [(0, 17), (17, arrays["flat"].size)]),
        "half": flat("half", "bfloat16", [(0, 7), (7, arrays["half"].size)]),
        "short": flat("short", "float32", [(0, 2), (2, arrays["short"].size)]),
        "whole": _tensor(arrays["whole"], "int64"),
        "scalar": _tensor(arrays["scalar"], "float32"),
    }
    dist.save_state_dict(state, path, **options)
    dist.barrier()


def load_by_paddle(path, specs, **options):
    paddle.Tensor.cuda = lambda tensor, *_, **__: tensor  # its loader wants a GPU
    tensors = {
        key: paddle.zeros(shape, "float32").astype(dtype) for key, (shape, dtype) in specs.items()
    }
    state = {
        key: dist.ShardedWeight(key, t, tuple(t.shape), tuple(t.shape), (0,) * t.ndim)
        for key, t in tensors.items()
    }
    dist.load_state_dict(state, path, **options)
    return {key: tensor.astype("float32").numpy() for key, tensor in tensors.items()}


def _build(seed, half=False):
    paddle.seed(seed)
    for _ in range(seed):  # shifts the generated names
        nn.Linear(1, 1)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7))
    model[3].weight = model[2].weight
    if half:
        paddle_stubs.allow_bfloat16()
        for parameter in model.parameters():
            narrow = parameter.astype("bfloat16")  # amp.decorate does this, but not on a CPU
            parameter.get_tensor()._share_data_with(narrow.get_tensor())
    return model, paddle.optimizer.AdamW(0.01, parameters=model.parameters(), multi_precision=half)


def _advance(model, optimizer):
    for _ in range(2):
        inputs = paddle.linspace(-1, 1, 10).reshape([2, 5]).astype(model[0].weight.dtype)
        model(inputs).astype("float32").square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return {key: value.astype("float32").numpy() for key, value in model.state_dict().items()}


def save_training(path, form, half=False, **options):
    """Returns the weights after two more steps."""
    model, optimizer = _build(0, half)
    if form == "split":
        paddle_stubs.allow_sharding()
        start({"split_param": True}, sharding=dist.get_world_size())
        dist.fleet.distributed_model(model)
        optimizer = dist.fleet.distributed_optimizer(optimizer)
    _advance(model, optimizer)
    if form == "plain":
        state = {"model": model.state_dict(), "opt": optimizer.state_dict()}
    else:
        weights = model.sharded_state_dict()
        moments = optimizer.sharded_state_dict(weights)
        state = {"model": weights, "optimizer": moments} if form == "nested" else weights | moments
    dist.save_state_dict(state, path, **options)
    return _advance(model, optimizer)


def resume(path, half=False):
    model, optimizer = _build(3, half)
    anyshard.load(path, {"model": model, "optimizer": optimizer})
    return _advance(model, optimizer)


def save_large(path, rows):
    tensors = {f"w{i}": paddle.full([rows, 1024], i, "float32") for i in range(2)}
    dist.save_state_dict(tensors | {"turned": paddle.arange(6.0).reshape([2, 3]).T}, path)


def _decoder(family, config, seed):
    from paddleformers import transformers

    # Qwen's modules import PaddleFleet, which is not installed. Their older classes do not use it.
    sys.modules[f"{transformers.__name__}.gpt_provider"] = SimpleNamespace(GPTModelProvider=object)
    modeling = import_module(f"{transformers.__name__}.{family.lower()}.modeling")
    paddle.seed(seed)
    settings = getattr(transformers, f"{family}Config")(**config, fuse_rms_norm=False)
    older = "" if family == "Llama" else "Deprecated"
    return getattr(modeling, f"{family}ForCausalLM{older}")(settings)


def _logits(model, words):
    model.eval()
    return model(input_ids=paddle.to_tensor(words), return_dict=True).logits.numpy()


def _loss(model, words):
    logits = model(input_ids=words[:, :-1], return_dict=True).logits
    return nn.functional.cross_entropy(logits, words[:, 1:])


def train_formers(family, config, words, out, **options):
    """PaddleFormers' Trainer, which saves after 2 steps and after 3. The logits at the end."""
    from paddleformers.trainer import Trainer, TrainingArguments

    class Words(paddle.io.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return {"input_ids": words[0]}

    class Plain(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return _loss(model, inputs["input_ids"])

    paddle.distributed.parallel._global_parallel_env = None  # cached by an import before the fork
    if options.get("sharding"):
        paddle_stubs.allow_sharding()
    settings = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 1}
    settings |= {"learning_rate": 0.01, "adam_beta2": 0.95, "max_grad_norm": 0, "weight_decay": 0.0}
    settings |= {"split_param": False}  # it needs amp_master_grad, and so a GPU
    settings |= {"report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    arguments = TrainingArguments(out, device="cpu", amp_master_grad=False, **settings | options)
    model = _decoder(family, config, seed=0)
    Plain(model=model, args=arguments, train_dataset=Words()).train()
    return _logits(model, words)


def resume_formers(family, config, words, path):
    """The logits after one more step."""
    from paddleformers.trainer.trainer_utils import get_scheduler

    model, scheduler = _decoder(family, config, seed=1), get_scheduler("linear", 0.01, 0, 3)
    optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters(), weight_decay=0.0)
    anyshard.load(path, {"model": model, "optimizer": optimizer, "scheduler": scheduler})
    _loss(model, paddle.to_tensor(words)).backward()
    optimizer.step()
    return _logits(model, words)


class _Mixture(nn.Layer):
    """Two blocks, each with a gate and the experts that have these global numbers."""

    def __init__(self, numbers, declared):
        super().__init__()
        self.blocks = nn.LayerList()
        for _ in range(2):
            experts = nn.LayerList([nn.Linear(3, 2) for _ in numbers])
            block = nn.LayerDict({"gate": nn.Linear(3, 6), "experts": experts})
            for parameter in experts.parameters():
                parameter.no_sync = True
            if declared:
                anyshard.declare(block, experts=anyshard.Numbered(numbers))
            self.blocks.append(block)
        self.stack = self.create_parameter([len(numbers), 2])  # a row for each expert
        self.stack.no_sync = True
        if declared:
            anyshard.declare(self, stack=anyshard.Split(0))


def _by_global_name(model, optimizer, numbers):
    found, state = {}, optimizer.state_dict()
    for path, parameter in model.named_parameters():
        if ".experts." in path:
            segments = path.split(".")
            path = ".".join([*segments[:3], str(numbers[int(segments[3])]), segments[4]])
        arrays = [parameter.numpy(), state[f"{parameter.name}_moment2_0"].numpy()]
        if path == "stack":
            found |= {f"row {n}": [array[i] for array in arrays] for i, n in enumerate(numbers)}
        else:
            found[path] = arrays
    return found


def save_experts(path, numbers, **options):
    """By PaddleNLP's own saver. `numbers` has those of each rank's experts."""
    from paddlenlp.trainer import TrainingArguments
    from paddlenlp.trainer.unified_checkpoint import UnifiedCheckpointHandler
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel

    class Model(PretrainedModel):
        config_class = PretrainedConfig

    paddle.distributed.parallel._global_parallel_env = None  # cached by an import before the fork
    arguments = TrainingArguments(
        path, device="cpu", unified_checkpoint=True, use_expert_parallel=True, **options
    )
    mine = numbers[dist.get_rank()]
    paddle.seed(0)
    model = Model(PretrainedConfig(dtype="float32"))
    mixture = _Mixture(mine, declared=False)
    model.blocks, model.stack = mixture.blocks, mixture.stack
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    for parameter in model.parameters():
        own = 1 + dist.get_rank() * getattr(parameter, "no_sync", False)
        (parameter + own).square().sum().backward()
        if own > 1:
            parameter.set_value(parameter * own)
    optimizer.step()
    handler = UnifiedCheckpointHandler(arguments)
    handler.save_unified_checkpoint(model, optimizer, path, path)
    handler.save_unified_optimizer(model, optimizer, path, path)
    if dist.get_rank() == 0:
        paddle.save(arguments, f"{path}/training_args.bin")
    dist.barrier()
    return _by_global_name(model, optimizer, mine)


def load_experts(path, numbers, declared=True):
    if len(numbers) > 1:
        dist.init_parallel_env()
    mine = numbers[dist.get_rank()]
    model = _Mixture(mine, declared)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    try:
        anyshard.load(path, {"model": model, "optimizer": optimizer})
    except anyshard.StateMismatchError as error:
        return str(error)
    return _by_global_name(model, optimizer, mine)
