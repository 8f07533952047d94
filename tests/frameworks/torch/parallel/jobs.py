"""The decoder in training under each layout, and an oracle that knows nothing of boxes.

A job is built from a model whose every element is its own serial number. Whatever PyTorch or the
hand-written code then does to it, each local element still says which element of the model it is.
"""

import copy
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from support import engines

from .decoder import Attention, Decoder, Gated, Listed, Stacked, batch, loss_of

# A large `eps` keeps Adam from magnifying rounding errors in gradients that should be zero.
SETTINGS = {"lr": 0.01, "eps": 1e-3, "foreach": False}
FIELDS = ("weight", "exp_avg", "exp_avg_sq", "step")


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def numbered():
    """Numbers start at 1, since padding is 0."""
    model, first = Decoder(), 1
    for parameter in model.parameters():
        parameter.data = torch.arange(first, first + parameter.numel()).float().view_as(parameter)
        first += parameter.numel()
    return model


@cache
def initial_weights():
    torch.manual_seed(0)
    return torch.cat([torch.zeros(1), parameters_to_vector(Decoder().parameters()).detach()])


class Job:
    def __init__(self, model, optimizer=torch.optim.AdamW):
        self.models, self.optimizers = [model], [optimizer(model.parameters(), **SETTINGS)]
        self.finish()

    def finish(self):
        self.schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.9) for o in self.optimizers]
        self.numbers = [local(parameter).flatten().long() for parameter, _ in self.slots()]
        parts = {"model": self.models, "optimizer": self.optimizers, "scheduler": self.schedulers}
        self.state = {key: part if len(part) > 1 else part[0] for key, part in parts.items()}

    def slots(self):
        """Each parameter, and the optimizer state that this rank has for it."""
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            state = getattr(optimizer, "optim", optimizer).state
            yield from ((parameter, state.get(parameter, {})) for parameter in model.parameters())

    def assign(self, weights):
        for numbers, (parameter, _) in zip(self.numbers, self.slots(), strict=True):
            local(parameter).copy_(weights[numbers].view_as(local(parameter)))

    def forget(self):
        for optimizer in self.optimizers:
            getattr(optimizer, "optim", optimizer).state.clear()

    def held(self):
        """For each field, the numbers of the elements that this rank holds, and their values."""
        found = {field: ([], []) for field in FIELDS}
        for numbers, (parameter, state) in zip(self.numbers, self.slots(), strict=True):
            for field, tensor in {"weight": parameter, **state}.items():
                found[field][0].append(numbers)
                found[field][1].append(local(tensor).flatten().expand(len(numbers)))
        return {field: tuple(map(torch.cat, pair)) for field, pair in found.items() if pair[0]}

    def backward(self, inputs, targets):
        loss_of(self.models[0](inputs), targets).backward()

    def step(self):
        self.backward(*batch(self.schedulers[0].last_epoch))
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


class Pipeline(Job):
    """The first and the last stage each have a copy of the tied weight, and sum its gradient."""

    def __init__(self, model, mesh, per_rank=1, spread=lambda stage: stage):
        self.mesh, count, self.models, stages = mesh, mesh.size() * per_rank, [], []
        for index in range(mesh.get_local_rank(), count, mesh.size()):
            part, mine = copy.deepcopy(model), torch.arange(4).tensor_split(count)[index]
            part.embed = part.embed if index == 0 else None
            part.head = part.head if index == count - 1 else None
            for key in [key for key in part.blocks if int(key) not in mine]:
                del part.blocks[key]
            self.models.append(spread(part))
            cpu, group = torch.device("cpu"), mesh.get_group()
            stages.append(pipelining.PipelineStage(part, index, count, cpu, group=group))
        if per_rank == 1:
            self.schedule = pipelining.Schedule1F1B(stages[0], count, loss_fn=loss_of)
        else:
            self.schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_fn=loss_of)
        self.optimizers = [torch.optim.AdamW(m.parameters(), **SETTINGS) for m in self.models]
        self.finish()
        self.state["model"] = stages if per_rank > 1 else self.models[0]  # both are accepted

    def backward(self, inputs, targets):
        embed, head = self.models[0].embed, self.models[-1].head
        self.schedule.step(*([inputs] if embed else []), target=targets if head else None)
        tied = local((embed or head).weight.grad) if embed or head else torch.zeros(13, 7)
        dist.all_reduce(tied, group=self.mesh.get_group())


class DeepSpeed(Job):
    """Its flat buffers cannot be read by serial number, so DeepSpeed itself gathers them."""

    def __init__(self, stage, model, mesh):
        self.named = {name: p.detach().flatten().long() for name, p in model.named_parameters()}
        vector_to_parameters(initial_weights()[1:].clone(), model.parameters())
        self.state = engines.wrap(model, f"deepspeed-{stage}", **SETTINGS)
        inner = self.state["optimizer"].optimizer
        self.state["scheduler"] = torch.optim.lr_scheduler.StepLR(inner, 1, 0.9)

    def assign(self, weights):
        """It starts from the initial weights, and any step takes it away from the saved ones."""

    def forget(self):
        self.state["optimizer"].optimizer.state.clear()

    def held(self):
        whole, found = engines.gathered(self.state), {}
        for field in FIELDS:
            key = "model/{}" if field == "weight" else f"optimizer/model/{{}}/{field}"
            values = [whole[key.format(k)].flatten().expand(len(n)) for k, n in self.named.items()]
            found[field] = torch.cat(list(self.named.values())), torch.cat(values)
        return found

    def step(self):
        inputs, targets = batch(self.state["scheduler"].last_epoch)
        engines.step(self.state, loss_of(self.state["model"](inputs), targets))
        self.state["scheduler"].step()


def grid(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp2(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, strategy="FULL_SHARD", **options):
    return FullyShardedDataParallel(
        model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([Attention, Gated, Listed, Stacked]),
        device_id=torch.device("cpu"),
        **{"use_orig_params": True, **options},
    )


def zero(model, group=None):
    optimizer = partial(
        ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, process_group=group
    )
    return Job(DistributedDataParallel(model, process_group=group), optimizer)


def dtensor_tp(model, mesh):
    for key, (first, second) in {"0": ("qkv", "out"), "1": ("gate_up", "down")}.items():
        if key in model.blocks:
            plan = {
                first: ColwiseParallel(output_layouts=Replicate()),
                second: RowwiseParallel(input_layouts=Replicate()),
            }
            parallelize_module(model.blocks[key], mesh, plan)
    return model


def experts(model, mesh, tp=None):
    model.blocks["2"].scatter(mesh)
    model.blocks["3"].scatter(mesh, tp)
    return model


def dtensor_experts(model, mesh):
    model.blocks["3"].distribute(mesh)
    return model


class Row(NamedTuple):
    sizes: dict[str, int]
    build: object

    @property
    def world(self):
        return int(torch.tensor(list(self.sizes.values())).prod())


SQUARE = {"dp": 2, "tp": 2}

# The support table in docs/layouts.md has these rows.
LAYOUTS = {
    "One process": Row({"dp": 1}, lambda m, g: Job(m)),
    "DDP": Row({"dp": 2}, lambda m, g: Job(DistributedDataParallel(m))),
    "ZeroRedundancyOptimizer": Row({"dp": 3}, lambda m, g: zero(m)),
    "FSDP1": Row({"dp": 3}, lambda m, g: Job(fsdp1(m))),
    "FSDP1, flat parameters": Row(
        {"dp": 2}, lambda m, g: Job(fsdp1(m, "SHARD_GRAD_OP", use_orig_params=False))
    ),
    "FSDP2": Row({"dp": 3}, lambda m, g: Job(fsdp2(m, g))),
    "HSDP": Row(SQUARE, lambda m, g: Job(fsdp2(m, g))),
    "DTensor TP": Row({"tp": 3}, lambda m, g: Job(dtensor_tp(m, g))),
    "FSDP2 + DTensor TP": Row(SQUARE, lambda m, g: Job(fsdp2(dtensor_tp(m, g["tp"]), g["dp"]))),
    "Declared TP": Row({"tp": 3}, lambda m, g: Job(m.split(g))),
    "Declared TP, more ranks than KV heads": Row({"tp": 4}, lambda m, g: Job(m.split(g))),
    "FSDP2 + declared TP": Row(SQUARE, lambda m, g: Job(fsdp2(m.split(g["tp"]), g["dp"]))),
    "FSDP1 + declared TP": Row(
        SQUARE, lambda m, g: Job(fsdp1(m.split(g["tp"]), process_group=g.get_group("dp")))
    ),
    "ZeroRedundancyOptimizer + declared TP": Row(
        SQUARE, lambda m, g: zero(m.split(g["tp"]), g.get_group("dp"))
    ),
    "Declared experts": Row({"ep": 3}, lambda m, g: Job(experts(m, g))),
    "DTensor experts": Row({"ep": 2}, lambda m, g: Job(dtensor_experts(m, g))),
    "FSDP2 + declared experts": Row(
        {"dp": 2, "ep": 2}, lambda m, g: Job(fsdp2(experts(m, g["ep"]), g["dp"]))
    ),
    "Declared experts + declared TP": Row(
        {"ep": 2, "tp": 2}, lambda m, g: Job(experts(m.split(g["tp"]), g["ep"], g["tp"]))
    ),
    "Pipeline": Row({"pp": 3}, Pipeline),
    "Pipeline, two stages on a rank": Row({"pp": 2}, lambda m, g: Pipeline(m, g, 2)),
    "Pipeline + FSDP2 + DTensor TP": Row(
        {"pp": 2, **SQUARE},
        lambda m, g: Pipeline(m, g["pp"], 1, lambda s: fsdp2(dtensor_tp(s, g["tp"]), g["dp"])),
    ),
    "DeepSpeed ZeRO-1": Row({"dp": 2}, partial(DeepSpeed, 1)),
    "DeepSpeed ZeRO-2": Row({"dp": 3}, partial(DeepSpeed, 2)),
    "DeepSpeed ZeRO-3": Row({"dp": 3}, partial(DeepSpeed, 3)),
}


def build(name):
    return LAYOUTS[name].build(numbered(), grid(**LAYOUTS[name].sizes))
