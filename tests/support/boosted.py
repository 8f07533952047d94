"""A small model, trained under each of ColossalAI's plugins."""

import logging
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from support import colossal

VOCABULARY, WIDTH = 13, 6
_plugins = []  # a plugin that is collected destroys its process groups, on one rank at a time


def _apply(layer, x, probes):
    """With `probes`, a term whose gradients are small multiples of 12 whatever the weights are.

    Every dtype holds those, and every order of summing or averaging over ranks gives the same.
    """
    if probes is None:
        return layer(x)
    y = layer(probes[:, : x.shape[-1]] if x.is_floating_point() else x)
    return (y * 12 * probes[:, -y.shape[-1] :]).sum(-1, keepdim=True)


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = nn.Linear(WIDTH, 4, bias=False), nn.Linear(WIDTH, 4, bias=False)
        self.w2, self.act_fn = nn.Linear(4, WIDTH, bias=False), nn.SiLU()


class Experts(nn.Module):
    """Has the attributes of Mixtral's block in transformers 4, which ColossalAI shards."""

    def __init__(self):
        super().__init__()
        self.num_experts = self.top_k = 2
        self.gate = nn.Linear(WIDTH, 2, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(2))

    def forward(self, x):
        outputs = [e.w2(e.act_fn(e.w1(x)) * e.w3(x)) for e in self.experts]
        return (torch.stack(outputs, -1) * self.gate(x).softmax(-1).unsqueeze(-2)).sum(-1), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))  # on most ranks, its shard is all padding
        self.qkv, self.out = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.moe = Experts()

    def forward(self, x, probes):
        if probes is None:
            x = x + torch.mul(self.out(self.qkv(x).tanh()), self.gain)
            return x + self.moe(x[None])[0][0]
        terms = [(self.qkv, WIDTH), (self.out, 8), (self.moe.gate, WIDTH)]
        for expert in self.moe.experts:
            if expert.w1.weight is not None:  # this rank has it
                terms += [(expert.w1, WIDTH), (expert.w3, WIDTH), (expert.w2, 4)]
        terms.append((lambda y: torch.mul(y, self.gain), 1))
        return x + sum(_apply(layer, probes[:, :width], probes) for layer, width in terms)


class Net(nn.Module):
    """It has a tie across pipeline stages, a fused layer, experts, and a frozen layer."""

    def __init__(self, seed=0, simple=False):
        """`simple` has no tie and needs no padding, which ColossalAI's own saver may fail on."""
        size = 16 if simple else VOCABULARY
        super().__init__()
        self.embed, self.frozen = nn.Embedding(size, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, size, bias=False)
        if not simple:
            self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():  # values that half precision holds exactly
            parameter.data = torch.randint(-32, 32, parameter.shape, generator=generator) / 64

    def forward(self, tokens, probes=None, x=None):
        if x is None:
            x = _apply(self.embed, tokens, probes)
            x = self.frozen(x) if probes is None else x
        for block in self.blocks:
            if block.gain is not None:  # it is in this stage
                x = block(x, probes)
        if self.head.weight is None:
            return {"x": x}
        if probes is None:
            return {"x": self.head(x).float().pow(2)}
        return {"x": x + _apply(self.head, probes[:, :WIDTH], probes)}


def policy():
    """How ShardFormer is to cut `Net`, with ColossalAI's own layers."""
    from colossalai.shardformer import layer
    from colossalai.shardformer.policies import base_policy as base

    def replacing(**layers):
        new = [base.SubModuleReplacementDescription(k, *v) for k, v in layers.items()]
        return base.ModulePolicyDescription(sub_module_replacement=new)

    class Policy(base.Policy):
        def config_sanity_check(self):
            pass

        def preprocess(self):
            return self.model

        postprocess = preprocess

        def module_policy(self):
            config, net, block = self.shard_config, {}, {}
            if config.enable_tensor_parallelism:
                padded = {"make_vocab_size_divisible_by": 4}
                net["embed"] = layer.VocabParallelEmbedding1D, padded
                net["head"] = layer.VocabParallelLMHead1D, {"gather_output": True, **padded}
                fused = {"split_sizes": [4, 2, 2], "gather_output": True}
                block["qkv"] = layer.FusedLinear1D_Col, fused
                block["out"] = layer.Linear1D_Row, {"parallel_input": False}
            if config.ep_group is not None:
                from colossalai.shardformer.modeling.mixtral import EPMixtralSparseMoeBlock

                groups = {"ep_group": config.ep_group, "moe_dp_group": config.moe_dp_group}
                groups["tp_group"] = config.tensor_parallel_process_group
                block["moe"] = EPMixtralSparseMoeBlock, groups
            return {Net: replacing(**net), Block: replacing(**block)}

        def get_held_layers(self):
            net = self.model
            if self.pipeline_stage_manager.is_first_stage():
                return [net.embed, net.frozen, net.blocks[0]]
            return [net.blocks[1], net.head]

        def get_shared_params(self):
            embed, head = self.model.embed.weight, self.model.head.weight
            return [{0: embed, 1: head}] if self.pipeline_stage_manager and embed is head else []

    return Policy()


@dataclass(frozen=True)
class Setup:
    """A number of ranks, a plugin, and its arguments. "plain" and "fsdp2" use no ColossalAI."""

    ranks: int
    plugin: str
    precision: str = "fp32"
    options: dict = field(default_factory=dict)

    def make_plugin(self, net):
        from colossalai.booster import plugin

        options = {"precision": self.precision, "initial_scale": 4, **self.options}
        match self.plugin:
            case "ddp":
                return plugin.TorchDDPPlugin()
            case "fsdp":
                units = ModuleWrapPolicy([Block])
                return plugin.TorchFSDPPlugin(auto_wrap_policy=units, ignored_modules=[net.frozen])
            case "zero":
                return plugin.LowLevelZeroPlugin(overlap_communication=False, **options)
            case "gemini":
                chunks = {"chunk_size": 72, "keep_gathered": options.pop("keep_gathered", False)}
                return plugin.GeminiPlugin(
                    chunk_config_dict={self.ranks: chunks},
                    offload_optim_frac=1,
                    offload_param_frac=1,
                    enable_async_reduce=False,
                    **options,
                )
        options = {"tp_size": 1, "pp_size": 1, "num_microbatches": 2, **options}
        kind = (
            plugin.MoeHybridParallelPlugin if "ep_size" in options else plugin.HybridParallelPlugin
        )
        return kind(custom_policy=policy(), overlap_communication=False, **options)


SETUPS = {
    "fsdp2": Setup(2, "fsdp2"),
    "ddp": Setup(2, "ddp"),
    "fsdp": Setup(4, "fsdp"),
    "zero1-fp32": Setup(2, "zero", "fp32", {"stage": 1}),
    "zero1-fp16": Setup(4, "zero", "fp16", {"stage": 1, "extra_dp_size": 2}),
    "zero2-bf16": Setup(4, "zero", "bf16", {"stage": 2, "overlap_allgather": True}),
    "tp": Setup(2, "hybrid", "fp32", {"tp_size": 2}),
    "pp-fp16": Setup(2, "hybrid", "fp16", {"pp_size": 2}),
    "tp-pp-bf16": Setup(4, "hybrid", "bf16", {"tp_size": 2, "pp_size": 2}),
    "tp-zero2": Setup(4, "hybrid", "bf16", {"tp_size": 2, "zero_stage": 2}),
    "pp-zero1": Setup(4, "hybrid", "bf16", {"pp_size": 2, "zero_stage": 1}),
    "moe-zero1": Setup(4, "hybrid", "bf16", {"ep_size": 2, "zero_stage": 1}),
    "gemini": Setup(2, "gemini", "fp16"),
    "gemini-gathered": Setup(2, "gemini", "fp16", {"keep_gathered": True}),
}


class Job:
    """A rank's model, optimizer and scheduler under a setup.

    If `exact`, all setups compute the same gradients, bit for bit. If not, the model is an ordinary
    one, and each data-parallel rank has its own batch.
    """

    def __init__(self, setup, seed=0, exact=True, optimizer=None, lora=False, simple=False):
        self.setup, self.exact, self.booster = setup, exact, None
        model, kind = Net(seed, simple), torch.optim.AdamW
        if setup.plugin == "fsdp2":
            for module in (*model.blocks, model):
                fully_shard(module)
        elif setup.plugin != "plain":
            colossal.install()
            logging.getLogger("colossalai").disabled = True
            from colossalai.booster import Booster
            from colossalai.nn.optimizer import HybridAdam

            _plugins.append(setup.make_plugin(model))
            self.booster = Booster(plugin=_plugins[-1])
            kind = HybridAdam if setup.plugin == "gemini" else kind
        if lora:
            from peft import LoraConfig

            torch.manual_seed(seed)
            config = LoraConfig(r=2, target_modules=["qkv", "out"], init_lora_weights=False)
            model = self.booster.enable_lora(model, lora_config=config)
        make = optimizer or (lambda parameters: kind(parameters, lr=0.01, weight_decay=0.1))
        parameters = [p for p in model.parameters() if p.requires_grad or not simple]
        self.net, self.model, self.optimizer = model, model, make(parameters)
        if setup.plugin == "fsdp":  # it passes the defaults to `__init__`, which lacks this one
            del self.optimizer.defaults["decoupled_weight_decay"]
        if self.booster is not None:
            self.model, self.optimizer, *_ = self.booster.boost(model, self.optimizer)
        self.inner = getattr(self.optimizer, "optim", self.optimizer)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.inner, 0.5)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def batch(self, step):
        group = getattr(self.booster and self.booster.plugin, "dp_group", None)
        seed = step if self.exact else 100 * step + dist.get_rank(group)
        generator = torch.Generator().manual_seed(seed)
        batch = {"tokens": torch.randint(VOCABULARY, (2,), generator=generator)}
        if self.exact:
            batch["probes"] = torch.randint(-1, 2, (2, 16), generator=generator).float()
        return batch

    def train(self, *steps):
        for step in steps:
            if self.setup.options.get("pp_size", 1) > 1:
                batches = iter([self.batch(step)])
                self.booster.execute_pipeline(batches, self.model, _loss, self.optimizer)
            elif self.booster is not None:
                self.booster.backward(_loss(self.model(**self.batch(step))), self.optimizer)
            else:
                _loss(self.model(**self.batch(step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def weights(self):
        """Copies of this rank's weights and masters, as they lie in its memory."""
        if self.setup.plugin == "gemini":
            model = self.model
            chunks = model.chunk_manager.get_chunks(model.fp32_params or model.fp16_params)
            found = [*(chunk.payload for chunk in chunks), *self.net.frozen.parameters()]
        else:
            getattr(self.model, "_force_wait_all_gather", lambda: None)()
            found = [*self.model.parameters(), *self.inner.param_groups[0]["params"]]
        return {f"weight {i}": _copy(tensor) for i, tensor in enumerate(found)}

    def memory(self):
        """The same for all of the training state, but for the loss scale."""
        group = self.inner.param_groups[0]
        found = {"lr": torch.tensor(group["lr"]), "epoch": torch.tensor(self.scheduler.last_epoch)}
        for i, parameter in enumerate(group["params"]):
            state = self.inner.state.get(parameter, {})
            found |= {f"{key} {i}": _copy(torch.as_tensor(value)) for key, value in state.items()}
        return found | self.weights()


def _loss(output, _batch=None):
    return output["x"].float().mean()


def _copy(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data.clone()


def differences(got, want):
    """The names of the tensors that are not the same in both, bit for bit."""
    both = got.keys() & want.keys()
    unequal = {k for k in both if got[k].dtype != want[k].dtype or not got[k].equal(want[k])}
    return sorted(unequal | (got.keys() ^ want.keys()))
