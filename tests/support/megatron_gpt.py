"""A small GPT of real Megatron-Core on a CPU, and its whole state gathered without anyshard."""

import queue
import random
import re
import warnings
from argparse import Namespace
from collections import defaultdict
from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import (
    DistributedOptimizer,
    OptimizerConfig,
    get_megatron_optimizer,
)
from megatron.core.rerun_state_machine import RerunState
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend


def pretend_cuda():
    """Megatron names CUDA wherever it allocates."""

    def on_cpu(make):
        return lambda *args, device=None, **kwargs: make(
            *args, device="cpu" if device == "cuda" else device, **kwargs
        )

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.tensor, torch.zeros = on_cpu(torch.tensor), on_cpu(torch.zeros)
    torch.Tensor.cuda = lambda self, *_, **__: self
    cpu_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: (
        cpu_type(self, *to) if to else cpu_type(self).replace("torch.", "torch.cuda.")
    )
    DistributedOptimizer._set_main_param_and_optimizer_states = _set_all_but_step
    filesystem_async._results_queue = queue.Queue()  # its own is a process that outlives the rank
    warnings.simplefilter("ignore")


def _set_all_but_step(optimizer, parameter, tensors):
    """Megatron expects a fused Adam, whose step is in its groups. With PyTorch's it fails."""
    for field, live in optimizer._get_main_param_and_optimizer_states(parameter).items():
        if field != "step":
            live.detach().copy_(tensors[field])


@lru_cache(maxsize=1)  # it makes dozens of process groups
def _arrange_ranks(tp, pp, ep):
    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=tp // ep
    )


class Job:
    """A model with a `DistributedOptimizer`, after `steps` steps on gradients from `seed`.

    With `experts`, the ranks of a tensor parallel group either cut each one, or are `ep` ranks
    that have whole ones.
    """

    def __init__(
        self,
        tp=1,
        pp=1,
        *,
        seed,
        steps=1,
        vocabulary=32,
        sharding="fully_reshardable",
        experts=None,
        ep=1,
    ):
        _arrange_ranks(tp, pp, ep)
        torch.manual_seed(seed)
        config = TransformerConfig(
            num_layers=4,
            hidden_size=16,
            ffn_hidden_size=24,
            num_attention_heads=4,
            num_query_groups=2,
            gated_linear_unit=True,  # which makes linear_fc1 a factory
            activation_func=torch.nn.functional.silu,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            num_moe_experts=experts,
            add_bias_linear=not experts,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=tp // ep,
            use_cpu_initialization=True,
            bf16=True,
            params_dtype=torch.bfloat16,
            pipeline_dtype=torch.bfloat16,
        )
        self.model = GPTModel(
            config,
            get_gpt_layer_local_spec(experts),
            vocabulary,
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
        ).bfloat16()
        for name, parameter in self.model.named_parameters():
            # Experts get their own optimizer, as they would if further ranks made `ep` above 1.
            parameter.allreduce = "local_experts" not in name
        buffers = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        settings = OptimizerConfig(
            lr=0.01, bf16=True, use_distributed_optimizer=True, clip_grad=0.0
        )
        wrapped = DistributedDataParallel(config, buffers, self.model)
        self.optimizer = get_megatron_optimizer(settings, [wrapped])
        self.metadata = {"distrib_optim_sharding_type": sharding}
        self.seed, self.iteration = seed, 0
        self.stream = stream_of(seed)
        for _ in range(steps):
            self.step()

    def step(self):
        """Replicas of a parameter get equal gradients, as after the all-reduce."""
        self.iteration += 1
        for name, parameter in self._parameters():
            part = _part(name, parameter)
            seed = random.Random(f"{self.seed} {self.iteration} {name} {part}").getrandbits(60)
            parameter.main_grad.normal_(generator=torch.Generator().manual_seed(seed))
        self.optimizer.step()

    def sharded_state_dict(self, is_loading=False, optimizer=True):
        """With the kinds of things that Megatron-LM adds to the model and the optimizer."""
        state = {"model": self.model.sharded_state_dict(), "iteration": self.iteration}
        state["args"] = Namespace(
            seed=self.seed, model_type=ModelType.encoder_or_decoder, backend=AttnBackend.auto
        )
        replica = (0, 0, dist.get_rank())
        state["stream"] = ShardedObject("stream", self.stream, (1,), (0,), replica_id=replica)
        if optimizer:
            state["optimizer"] = self.optimizer.sharded_state_dict(
                state["model"], is_loading=is_loading, metadata=self.metadata
            )
        return state

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for fields in self._adam_states():  # Megatron gives them all one
            fields["step"] = fields["step"].clone()
        self.iteration, self.stream = state["iteration"], state["stream"]
        self.seed = state["args"].seed

    def _adam_states(self):
        inner = [one.optimizer for one in self.optimizer.chained_optimizers]
        return [fields for adam in inner for fields in adam.state.values()]

    def _parameters(self):
        """Under their names in a model of one stage that has all experts."""
        config = self.model.config
        local = (config.num_moe_experts or 0) // config.expert_model_parallel_size
        first = local * parallel_state.get_expert_model_parallel_rank()
        numbers = [layer.layer_number - 1 for layer in self.model.decoder.layers]
        for name, parameter in self.model.named_parameters():
            name = re.sub(r"(?<=local_experts\.)\d+", lambda n: str(first + int(n[0])), name)
            yield re.sub(r"(?<=layers\.)\d+", lambda n: str(numbers[int(n[0])]), name), parameter

    def gathered(self):
        """Collective: the whole weights, and `<name>/param` and the moments of the optimizer."""
        runs = []
        for name, parameter in self._parameters():
            fields = {name: (0, parameter.detach().flatten())}
            for optimizer in self.optimizer.chained_optimizers:
                if parameter not in optimizer.model_param_gbuf_map:
                    continue
                start = optimizer._get_model_param_range_map(parameter)["param"].start
                state = optimizer._get_main_param_and_optimizer_states(parameter)
                for field in ("param", "exp_avg", "exp_avg_sq"):
                    fields[f"{name}/{field}"] = start, state[field].detach()
            axis = parameter.partition_dim if _is_cut(parameter) else None
            part = _part(name, parameter)
            for key, (start, run) in fields.items():  # arrays pickle far faster than tensors
                runs.append(
                    (key, axis, part, parameter.shape, start, run.dtype, run.float().numpy())
                )
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, runs)
        whole = _assemble(run for theirs in everyone for run in theirs)
        whole["steps"] = torch.tensor(sorted({int(s["step"]) for s in self._adam_states()}))
        whole["iteration"] = torch.tensor(self.iteration)
        return whole


def _is_cut(parameter):
    return getattr(parameter, "tensor_model_parallel", False)


def _part(name, parameter):
    if "local_experts" in name:
        return parallel_state.get_expert_tensor_parallel_rank()
    return parallel_state.get_tensor_model_parallel_rank() if _is_cut(parameter) else 0


def stream_of(seed):
    """An object like Megatron-LM's RNG and rerun state. Its structure depends on the seed."""
    return {
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed).get_state(),
        "torch": [torch.Generator().manual_seed(seed).get_state()] * (seed % 2 + 1),
        "rerun": list(RerunState)[seed % 2],
    }


def _assemble(runs):
    parts, axes = defaultdict(dict), {}
    for name, axis, part, shape, start, dtype, run in runs:
        local = parts[name].setdefault(part, torch.full(shape, torch.nan, dtype=dtype))
        local.view(-1)[start : start + len(run)] = torch.from_numpy(run)
        axes[name] = axis or 0
    whole = {}
    for name, by_rank in parts.items():
        ordered = [by_rank[rank] for rank in sorted(by_rank)]
        if "linear_fc1" in name:  # each rank has its gate's rows, and then its other rows
            ordered = [local.chunk(2)[half] for half in (0, 1) for local in ordered]
        whole[name] = torch.cat(ordered, axes[name])
    return whole
