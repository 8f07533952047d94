"""A small decoder whose sizes divide by nothing, with hand-written tensor and expert parallelism.

Every rank sees the same batch, so each layout computes what the whole model does.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional

from anyshard import Numbered, Split, declare

VOCABULARY, WIDTH, HIDDEN, EXPERTS = 13, 7, 11, 5
HEADS, KV_HEADS, HEAD = 6, 2, 2


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, backwards):
        ctx.group, ctx.backwards = group, backwards
        x = x.clone(memory_format=torch.contiguous_format)
        if not backwards:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        if ctx.backwards:
            dist.all_reduce(grad, group=ctx.group)
        return grad, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, receive, send, group):
        ctx.back = send, receive, group
        result = x.new_empty(sum(receive), x.shape[1])
        dist.all_to_all_single(result, x.contiguous(), receive, send, group)
        return result

    @staticmethod
    def backward(ctx, grad):
        return _AllToAll.apply(grad, *ctx.back), None, None, None


def enter(x, group):
    return x if group is None else _Sum.apply(x, group, True)


def leave(x, group):
    return x if group is None else _Sum.apply(x, group, False)


def _keep(module, name, dim, indices):
    kept = getattr(module, name).detach().index_select(dim, torch.as_tensor(indices))
    setattr(module, name, nn.Parameter(kept))


def _rows(heads):
    return (heads[:, None] * HEAD + torch.arange(HEAD)).flatten()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD)
        self.out = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.tp = self.twins = None
        self.kv_width = KV_HEADS * HEAD
        self.kv_of = [head * KV_HEADS // HEADS for head in range(HEADS)]

    def forward(self, x):
        kv = self.kv_width
        q, rest = self.qkv(enter(x, self.tp)).split([len(self.kv_of) * HEAD, 2 * kv], -1)
        if self.twins is not None:  # ranks that share a KV head sum its gradient
            weight, bias = (enter(p[-2 * kv :], self.twins) for p in self.qkv.parameters())
            rest = functional.linear(enter(x, self.tp), weight, bias)
        q, k, v = (t.unflatten(-1, (-1, HEAD)).transpose(1, 2) for t in (q, *rest.chunk(2, -1)))
        mixed = (q @ k[:, self.kv_of].mT).softmax(-1) @ v[:, self.kv_of]
        return x + leave(self.out(mixed.transpose(1, 2).flatten(2)), self.tp)

    def split(self, mesh):
        size, rank, self.tp = mesh.size(), mesh.get_local_rank(), mesh.get_group()
        copies = {2: 1, 3: 3, 4: 2}[size]  # ranks that hold each KV head
        counts = {2: [3, 3], 3: [2, 2, 2], 4: [2, 1, 2, 1]}[size]
        heads = torch.arange(HEADS).split(counts)[rank]
        kv = (heads * KV_HEADS // HEADS).unique() if size != 3 else torch.arange(KV_HEADS)
        self.kv_of = (heads * KV_HEADS // HEADS - kv[0]).tolist()
        self.kv_width = len(kv) * HEAD
        if copies > 1:
            self.twins, _ = dist.new_subgroups(copies)
        rows = _rows(torch.cat([heads, HEADS + kv, HEADS + KV_HEADS + kv]))
        _keep(self.qkv, "weight", 0, rows)
        _keep(self.qkv, "bias", 0, rows)
        _keep(self.out, "weight", 1, _rows(heads))
        queries = [count * HEAD for count in counts] if size == 4 else HEADS * HEAD
        parts = [queries, KV_HEADS * HEAD, KV_HEADS * HEAD]
        fused = Split(0, group=mesh, parts=parts, replicas=[1, copies, copies])
        declare(self.qkv, weight=fused, bias=fused)
        declare(self.out, weight=Split(1, group=self.tp))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.tp = None

    def forward(self, x):
        gate, up = self.gate_up(enter(x, self.tp)).chunk(2, -1)
        return x + leave(self.down(functional.silu(gate) * up), self.tp)

    def split(self, mesh):
        self.tp = mesh.get_group()
        mine = torch.arange(HIDDEN).tensor_split(mesh.size())[mesh.get_local_rank()]
        _keep(self.gate_up, "weight", 0, torch.cat([mine, HIDDEN + mine]))
        _keep(self.down, "weight", 1, mine)
        declare(self.gate_up, weight=Split(0, group=mesh, parts=[HIDDEN, HIDDEN]))
        declare(self.down, weight=Split(-1, group=mesh))


class Mixture(nn.Module):
    """Each token goes to one expert. `owners` says which rank holds each."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.ep, self.owners, self.mine = None, None, list(range(EXPERTS))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        share, choice = self.router(tokens).softmax(-1).max(-1)
        result = (self.serve if self.ep is None else self.exchange)(tokens, choice)
        return x + (share[:, None] * result).view_as(x)

    def serve(self, tokens, choice):
        result = tokens * 0
        for at, number in enumerate(self.mine):
            (rows,) = torch.where(choice == number)
            result = result.index_add(0, rows, self.expert(at, tokens[rows]))
        return result

    def exchange(self, tokens, choice):
        """A rank sends its share of the tokens to their experts, and gets the results back."""
        size, rank = self.ep.size(), self.ep.rank()
        rows = torch.arange(rank, len(tokens), size)
        destination, order = torch.tensor(self.owners)[choice[rows]].sort(stable=True)
        rows, send = rows[order], destination.bincount(minlength=size)
        receive = _AllToAll.apply(send[:, None], [1] * size, [1] * size, self.ep)
        send, receive = send.tolist(), receive.flatten().tolist()
        wanted = _AllToAll.apply(choice[rows, None], receive, send, self.ep).flatten()
        arrived = _AllToAll.apply(enter(tokens, self.ep)[rows], receive, send, self.ep)
        back = _AllToAll.apply(self.serve(arrived, wanted), send, receive, self.ep)
        return leave(torch.zeros_like(tokens).index_add(0, rows, back), self.ep)

    def place(self, mesh, owners):
        self.ep, self.owners = mesh.get_group(), owners
        self.mine = [n for n, owner in enumerate(owners) if owner == mesh.get_local_rank()]


class Listed(Mixture):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(EXPERTS))

    def expert(self, at, tokens):
        return self.experts[at](tokens).tanh()

    def scatter(self, mesh):
        self.place(mesh, [number % mesh.size() for number in range(EXPERTS)])
        self.experts = nn.ModuleList(self.experts[number] for number in self.mine)
        declare(self, experts=Numbered(self.mine))


class Stacked(Mixture):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 3) / 3)
        self.down = nn.Parameter(torch.randn(EXPERTS, 3, WIDTH) / 3)
        self.tp = None

    def expert(self, at, tokens):
        up, down = (p.to_local() if isinstance(p, DTensor) else p for p in (self.up, self.down))
        return leave((enter(tokens, self.tp) @ up[at]).tanh() @ down[at], self.tp)

    def scatter(self, mesh, tp=None):
        self.place(mesh, sorted(number % mesh.size() for number in range(EXPERTS)))
        for name, dim in (("up", 2), ("down", 1)):
            _keep(self, name, 0, self.mine)
            splits = Split(0, group=mesh)
            if tp is not None:
                self.tp, splits = tp.get_group(), [splits, Split(dim, group=tp)]
                _keep(self, name, dim, torch.arange(3).tensor_split(tp.size())[tp.get_local_rank()])
            declare(self, **{name: splits})

    def distribute(self, mesh):
        self.place(mesh, [number // -(-EXPERTS // mesh.size()) for number in range(EXPERTS)])
        for name in ("up", "down"):
            whole = getattr(self, name).detach()
            setattr(self, name, nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)])))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        blocks = [Attention(), Gated(), Listed(), Stacked()]
        self.blocks = nn.ModuleDict({str(i): block for i, block in enumerate(blocks)})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.tp, self.first, self.padded = None, 0, VOCABULARY

    def forward(self, x):
        if self.embed is not None:
            x, rows = x - self.first, self.padded // (self.tp.size() if self.tp else 1)
            held = (x >= 0) & (x < rows)
            x = leave(self.embed(x.clamp(0, rows - 1)) * held[..., None], self.tp)
        for block in self.blocks.values():
            x = block(x)
        if self.head is None:
            return x
        logits = self.head(enter(x, self.tp))
        after = self.padded - self.first - logits.shape[-1]
        return leave(functional.pad(logits, (self.first, after)), self.tp)[..., :VOCABULARY] / 4

    def split(self, mesh):
        """The vocabulary is padded to a multiple of four rows on each rank."""
        self.blocks["0"].split(mesh)
        self.blocks["1"].split(mesh)
        rows = 4 * -(-VOCABULARY // (4 * mesh.size()))
        self.tp, self.first = mesh.get_group(), rows * mesh.get_local_rank()
        self.padded = rows * mesh.size()
        table = functional.pad(self.embed.weight.detach(), (0, 0, 0, self.padded - VOCABULARY))
        mine = table[self.first : self.first + rows].clone()
        self.head.weight = self.embed.weight = nn.Parameter(mine)
        for layer in (self.embed, self.head):
            declare(layer, weight=Split(0, group=mesh, size=VOCABULARY))
        return self


def batch(step):
    tokens = torch.randint(VOCABULARY, (6, 4), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1].contiguous(), tokens[:, 1:]  # torch 2.11's stages check strides


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
