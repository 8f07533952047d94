"""What the ranks of test_verl.py run, in verl's environment. No Ray cluster is started."""

import asyncio
import gc
import os
import random
import signal
import sys
import threading
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import Qwen2Config, Qwen2ForCausalLM

from anyshard import CheckpointError
from support import faults

os.environ["VERL_USE_EXTERNAL_MODULES"] = "anyshard.integrations.verl.plugin"

from verl.trainer.config import CheckpointConfig
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.checkpoint.checkpoint_handler import CheckpointHandler
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager as Stock
from verl.utils.fsdp_utils import get_fsdp_wrap_policy
from verl.workers.engine.fsdp import transformer_impl

TRACKER = "latest_checkpointed_iteration.txt"


class Tokenizer:
    def save_pretrained(self, folder):
        Path(folder, "tokenizer_config.json").write_text("{}")


class Custom(Qwen2ForCausalLM):
    """As a model whose code came with its weights."""


def _model(layout, seed):
    """31 and 21 rows are uneven on 2 ranks, and LoRA's one row leaves a rank without a shard."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen2Config(**sizes, **heads, tie_word_embeddings="tied" in layout)
    config.architectures = ["Qwen2ForCausalLM"]
    if "custom" in layout:
        config.auto_map = {"AutoModelForCausalLM": "verl_jobs.Custom"}
        return Custom(config)
    if "lora" not in layout:
        return Qwen2ForCausalLM(config)
    torch.manual_seed(0)  # the same base in every run
    base = Qwen2ForCausalLM(config)
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=1, lora_alpha=3, target_modules=["q_proj", "up_proj"]))


def _sharded(model, layout):
    world, hybrid = dist.get_world_size(), "hybrid" in layout
    shape, names = ((2, world // 2), ("ddp", "fsdp")) if hybrid else ((world,), ("fsdp",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    if "fsdp2" in layout:
        for layer in model.modules():
            if type(layer).__name__ == "Qwen2DecoderLayer":
                fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=get_fsdp_wrap_policy(model, is_lora="lora" in layout),
        device_id=torch.device("cpu"),
        device_mesh=None if "meshless" in layout else mesh,  # then it saves ShardedTensors
        sharding_strategy=ShardingStrategy["HYBRID_SHARD" if hybrid else "FULL_SHARD"],
        use_orig_params="orig" in layout,
    )


def engine(layout, seed=0, stock=False, total=-1, **config):
    """verl's `FSDPEngine`, with what its `initialize` would have built on a GPU."""
    self = object.__new__(transformer_impl.FSDPEngine)
    self.module = _sharded(_model(layout, seed), layout)
    self.optimizer = torch.optim.AdamW(self.module.parameters(), lr=0.01)
    self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (n + 1))
    self.optimizer_config = SimpleNamespace(total_training_steps=total)
    self._is_offload_param = self._is_offload_optimizer = False
    self._uses_fsdp2_cpu_offload_policy = True  # or it would move the model to a GPU
    self.is_mp_src_rank_with_outputs, self.get_data_parallel_rank = lambda: True, dist.get_rank
    self.checkpoint_manager = (Stock if stock else transformer_impl.FSDPCheckpointManager)(
        model=self.module,
        optimizer=self.optimizer,
        lr_scheduler=self.lr_scheduler,
        processing_class=Tokenizer(),
        checkpoint_config=CheckpointConfig(**config),
    )
    return self


def train(engine, steps=1):
    for _ in range(steps):
        seed = 100 * engine.lr_scheduler.last_epoch + dist.get_rank()
        tokens = torch.randint(31, (2, 6), generator=torch.Generator().manual_seed(seed))
        engine.module(input_ids=tokens, labels=tokens).loss.backward()
        engine.optimizer.step()
        engine.optimizer.zero_grad()
        engine.lr_scheduler.step()


def gathered(engine):
    """The whole state, by PyTorch's own means."""
    options = StateDictOptions(full_state_dict=True)
    weights, optimizer = get_state_dict(engine.module, engine.optimizer, options=options)
    state = {f"model/{key}": value.clone() for key, value in weights.items()}
    for key, fields in optimizer["state"].items():
        state |= {f"optimizer/model/{key}/{name}": value.clone() for name, value in fields.items()}
    rate = engine.optimizer.param_groups[0]["lr"]
    return state | {"lr": rate, "last_epoch": engine.lr_scheduler.last_epoch}


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


@contextmanager
def stalled(folder):
    """Within the block, no save can create a data file under the folder.

    Gives an event that is set once one tries to.
    """
    reached, released = threading.Event(), threading.Event()

    def around(name, path, proceed):
        if name == "create" and path.endswith(".safetensors"):
            reached.set()
            assert released.wait(120)
        return proceed()

    with faults.intercept(folder, around):
        try:
            yield reached
        finally:
            released.set()


def die():
    try:
        dist.barrier()  # which may raise, if the other rank is already dead
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def save_each(root, cases):
    """For each (layout, stock, config): the state that was saved, and how the run went on."""
    results = {}
    for name, (layout, stock, config) in cases.items():
        options = {"compress": "lossless"} if name == "ours-fsdp1" else None
        with mock.patch.object(
            transformer_impl.FSDPCheckpointManager, "checkpoint_options", options
        ):
            one, path = engine(layout, stock=stock, **config), f"{root}/{name}/global_step_2/actor"
        train(one, 2)
        torch.manual_seed(dist.get_rank())
        results[name] = {"saved": gathered(one)}
        if stock or "hf_model" in config.get("save_contents", ()):
            one.save_checkpoint(path, global_step=2)
            results[name]["draws"] = draws()
            train(one)
        else:
            with stalled(path):  # training goes on under the save
                one.save_checkpoint(path, global_step=2)
                results[name]["draws"] = draws()
                train(one)
                assert not os.path.exists(f"{path}/anyshard.json")
        if not stock:
            one.checkpoint_manager.wait()
        results[name]["next"] = gathered(one)
    return results


def offload(engine):
    """Move the state to new memory, as verl does to free the GPU. Returns the old storages."""
    moved = []

    def move(tensor):
        local = getattr(tensor, "_local_tensor", tensor)
        moved.append(StorageWeakRef(local.untyped_storage()))
        return tensor.clone()

    if isinstance(engine.module, FullyShardedDataParallel):
        for flat in (handle.flat_param for handle in engine.module._all_handles):
            flat.data = move(flat.data)
            flat._local_shard = flat.data
    else:
        engine.module._apply(move)
    for fields in engine.optimizer.state.values():
        fields.update({name: move(value) for name, value in fields.items()})
    return moved


def offloads_after_each_save(root, layout):
    """Returns the last state, and at each save how much of the old memory was still in use."""
    one, kept = engine(layout), []
    gc.disable()  # or chance would decide what a cycle keeps
    for step in (1, 2, 3):
        train(one)
        with stalled(root) as writing:
            one.save_checkpoint(f"{root}/global_step_{step}/actor", global_step=step)
            storages = offload(one)
            assert writing.wait(120)
            kept.append(sum(not old.expired() for old in storages))
        one.checkpoint_manager.wait()
    return gathered(one), kept


def resume_each(root, cases, go_on=False):
    """For each (folder, layout, config): the state after the load, and perhaps a step later."""
    results = {}
    for name, layout, config in cases:
        one = engine(layout, seed=1, **config)
        one.load_checkpoint(f"{root}/{name}/global_step_2/actor")
        results[name, layout] = {"draws": draws(), "stepped": bool(one.optimizer.state)}
        results[name, layout]["saved"] = gathered(one)
        if go_on:
            train(one)
            results[name, layout]["next"] = gathered(one)
    return results


class Loader:
    position = 0

    def __len__(self):
        return 1000

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Ppo:
    """The real PPO trainer's saving and resuming. Each rank plays the driver too."""

    def __init__(self, root, seed=0, total=-1, **config):
        self.engines = [engine("fsdp2", seed + i, total=total, **config) for i in (0, 10)]
        self.actor_rollout_wg, self.critic_wg = self.engines
        self.use_critic, self.global_steps, self.train_dataloader = True, 0, Loader()
        trainer = {"default_local_dir": str(root), "default_hdfs_dir": None, "resume_mode": "auto"}
        trainer |= {"max_actor_ckpt_to_keep": 1, "max_critic_ckpt_to_keep": 1}
        trainer["del_local_ckpt_after_load"] = True
        role = {"checkpoint": config, "strategy": "fsdp2"}
        self.config = OmegaConf.create(
            {"trainer": trainer, "actor_rollout_ref": {"actor": role}, "critic": role}
        )

    def step_and_save(self):
        self.global_steps = self.train_dataloader.position = self.global_steps + 1
        for one in self.engines:
            train(one)
        if dist.get_rank() == 0:
            RayPPOTrainer._save_checkpoint(self)
        else:
            root, step = self.config.trainer.default_local_dir, self.global_steps
            for one, role in zip(self.engines, ("actor", "critic"), strict=True):
                one.save_checkpoint(f"{root}/global_step_{step}/{role}", None, step, 1)
        dist.barrier()

    def resume(self):
        RayPPOTrainer._load_checkpoint(self)
        return self.global_steps, self.train_dataloader.position, list(map(gathered, self.engines))


def ppo_killed_in_the_critics_save(root, **config):
    trainer = Ppo(root, **config)
    trainer.step_and_save()
    for one in trainer.engines:
        one.checkpoint_manager.wait()
    torch.save(list(map(gathered, trainer.engines)), f"{root}/expected-{dist.get_rank()}")
    with stalled(f"{root}/global_step_2/critic"):
        trainer.step_and_save()
        trainer.actor_rollout_wg.checkpoint_manager.wait()
        die()


def ppo_resumes_and_ends(root, **config):
    trainer = Ppo(root, seed=1, total=3, **config)
    resumed = trainer.resume()
    assert Path(root, TRACKER).read_text() == str(trainer.global_steps)
    trainer.step_and_save()
    trainer.step_and_save()
    last = [Path(root, "global_step_3", role, "anyshard.json") for role in ("actor", "critic")]
    was_durable = all(path.exists() for path in last)
    for one in trainer.engines:
        one.checkpoint_manager.wait()
    return resumed, was_durable


class Recipe(Ppo, RayPPOTrainer):
    """A trainer with a loop of its own, whose data runs out before `total_training_steps`."""

    def fit(self):
        self.step_and_save()


class AsyncRecipe(Ppo, RayPPOTrainer):
    async def fit(self):
        self.step_and_save()


def fit_ends_early(root):
    """Only a trainer that waits for its last save can raise that save's error."""
    trainer = Recipe(root, total=100)
    trainer.fit()
    assert all(Path(root, f"global_step_1/{r}/anyshard.json").exists() for r in ("actor", "critic"))
    for kind, role in [(Recipe, "critic"), (AsyncRecipe, "actor")]:
        trainer.__class__, folder = kind, f"{root}/global_step_{trainer.global_steps + 1}/{role}"
        with faults.intercept(folder, _full_disk()), pytest.raises(CheckpointError, match="space"):
            asyncio.run(trainer.fit()) if kind is AsyncRecipe else trainer.fit()
        for one in trainer.engines:
            one.checkpoint_manager.wait()
        dist.barrier()
    return trainer.resume()[:2]


def default_trainer_is_patched():
    """It needs a Ray cluster and TransferQueue to run."""
    sys.modules["transfer_queue"] = MagicMock()
    base = import_module("verl.trainer.ppo.v1.trainer_base")
    files = (
        base.PPOTrainer.fit.__code__.co_filename,
        base.find_latest_ckpt_path.__code__.co_filename,
    )
    return [Path(file).name for file in files]


def _full_disk():
    return faults.After(0, ("write",), faults.failing(28))


def _sft(root, seed):
    one = engine("fsdp1", seed)
    return one, CheckpointHandler(one, Loader(), default_local_dir=str(root), max_ckpt_to_keep=1)


def sft_killed(root, steps):
    one, handler = _sft(root, 0)
    for step in range(1, steps):
        train(one)
        handler.save_checkpoint(step)
        one.checkpoint_manager.wait()
        torch.save(gathered(one), f"{root}/expected-{dist.get_rank()}")
    train(one)
    with stalled(root):
        handler.save_checkpoint(steps)
        die()


def sft_resumes_without_the_plugins_search(root):
    """Returns the first start's error, and the second start's step and state."""
    one, handler = _sft(root, 1)
    named = f"{root}/global_step_{Path(root, TRACKER).read_text()}"
    dist.barrier()
    with pytest.raises(CheckpointError) as first:
        one.load_checkpoint(named)
    dist.barrier()
    if "afresh" in str(first.value):
        with pytest.raises(CheckpointError, match="afresh"):
            handler.load_checkpoint()
        return str(first.value), None, None, None
    tracked, step = Path(root, TRACKER).read_text(), handler.load_checkpoint()
    state = gathered(one)
    train(one)
    handler.save_checkpoint(step + 1)  # into the killed save's folder
    one.checkpoint_manager.wait()
    return str(first.value), tracked, step, state


def sft_copies(root):
    one = engine("fsdp2")
    folders = {"default_local_dir": f"{root}/run", "default_hdfs_dir": f"{root}/copy"}
    CheckpointHandler(one, Loader(), **folders).save_checkpoint(1)
    return gathered(one)


def options(root):
    """Retention, replacing verl's own folder, and what is refused."""
    stock, ours = engine("fsdp2", stock=True), engine("fsdp2 custom")
    train(stock)
    stock.save_checkpoint(f"{root}/global_step_3/actor", global_step=3)
    for step in (1, 2, 3):
        train(ours)
        ours.save_checkpoint(f"{root}/global_step_{step}/actor", None, step, max_ckpt_to_keep=2)
    assert os.path.exists(f"{root}/global_step_3/actor/anyshard.json")  # a replacement blocks
    with pytest.raises(ValueError, match="does not know weights in save_contents"):
        engine("fsdp2", save_contents=["weights"])
    with pytest.raises(ValueError, match="optimizer without model"):
        engine("fsdp2", save_contents=["optimizer"]).save_checkpoint(f"{root}/none")
    with pytest.raises(ValueError, match="not the URL"):
        ours.save_checkpoint("hdfs://127.0.0.1/run")
    with pytest.raises(CheckpointError, match="cannot save to"):
        ours.save_checkpoint(f"{root}/global_step_3/actor/config.json/actor")
    with faults.intercept(f"{root}/global_step_4", _full_disk()), pytest.raises(CheckpointError):
        ours.save_checkpoint(f"{root}/global_step_4/actor", None, 4, max_ckpt_to_keep=1)
        ours.checkpoint_manager.wait()
    ours.checkpoint_manager.wait()
    return gathered(ours)
