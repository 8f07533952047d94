"""Optimizers whose state does not go element by element, and a trial of them."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate

import anyshard
from support.engine_runs import build, train


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Codes(torch.Tensor):
    """Floats to look at, and 8-bit codes with their scales within."""

    def __new__(cls, codes, scales, block):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes, scales, block):
        self.codes, self.scales, self.block = codes, scales, block

    def __tensor_flatten__(self):
        return ["codes", "scales"], [self.block]

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Codes(inner["codes"], inner["scales"], *context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        aten = torch.ops.aten  # DTensor and DeepSpeed take views, which nothing here reads
        if function in (aten.view.default, aten.detach.default, aten.slice.Tensor):
            return Codes(function(args[0].codes, *args[1:]), args[0].scales, args[0].block)
        raise NotImplementedError(function)


class Blockwise(torch.optim.Optimizer):
    """Momentum as uint8 codes, with a scale for each block of the rank's own elements."""

    block = 4

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def scales_of(self, values):
        flat = torch.nn.functional.pad(values.abs().flatten(), (0, -values.numel() % self.block))
        return flat.view(-1, self.block).amax(1) + 1e-12

    def spread(self, scales, like):
        return scales.repeat_interleave(self.block)[: like.numel()].view(like.shape)

    def read(self, state):
        return state["codes"], state["scales"]

    def write(self, state, parameter, codes, scales):
        state.update(codes=codes, scales=scales)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, momentum = self.state[p], local(p.grad).clone()
                if state:
                    codes, scales = self.read(state)
                    momentum += 0.9 * (codes - 128.0) / 127 * self.spread(scales, codes)
                scales = self.scales_of(momentum)
                codes = (momentum / self.spread(scales, momentum) * 127 + 128).round()
                self.write(state, p, codes.to(torch.uint8), scales)
                local(p).sub_(group["lr"] * momentum)


class OneScale(Blockwise):
    def scales_of(self, values):
        return values.abs().sum() + 1e-12

    def spread(self, scales, like):
        return scales


class Subclassed(Blockwise):
    def read(self, state):
        momentum = local(state["momentum"])
        assert (type(momentum), momentum.block) == (Codes, self.block)
        assert isinstance(state["momentum"], DTensor) == self.sharded
        return momentum.codes, momentum.scales

    @property
    def sharded(self):
        return any(isinstance(p, DTensor) for p in self.param_groups[0]["params"])

    def write(self, state, parameter, codes, scales):
        state["momentum"] = Codes(codes, scales, self.block)
        if self.sharded:
            like = {"shape": parameter.shape, "stride": parameter.stride()}
            mesh, placements = parameter.device_mesh, parameter.placements
            state["momentum"] = DTensor.from_local(state["momentum"], mesh, placements, **like)


class Factored(torch.optim.Optimizer):
    """A second moment for each row and each column, which are DTensors if the parameter is."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state, square = self.state[p], p.grad.square()
            for field, dim in (("rows", -1), ("columns", 0)):
                total = square.sum(dim, keepdim=True)
                if isinstance(total, DTensor) and total.placements[0].is_partial():
                    total = total.redistribute(placements=[Replicate()])
                state[field] = total + state.get(field, 1e-6)
            update = 0.01 * p.grad / (state["rows"] * state["columns"]) ** 0.25
            p.sub_(
                update.redistribute(placements=p.placements) if hasattr(p, "to_local") else update
            )


def every_pair(optimizer, layouts, root):
    """Each layout into each, on the same ranks, where per-rank state could slip through."""
    outcomes, futures = {}, {}
    for layout in layouts:
        state = build(layout, optimizer=optimizer)
        train(state, range(2))
        anyshard.save(root / layout, state)
        futures[layout] = train(state, range(2, 5))
    for target in layouts:
        for source in layouts:
            state = build(target, seed=1, optimizer=optimizer)
            try:
                anyshard.load(root / source, state)
            except anyshard.StateMismatchError as error:
                assert source != target, error
                assert "optimizer/model/" in str(error)
                assert "nothing was loaded" in str(error)
                outcomes[source, target] = "refused"
                continue
            losses = train(state, range(2, 5))
            outcomes[source, target] = "loaded"
            if source == target:
                assert losses == futures[source], source
            else:  # the next update shows whether the state was right
                assert losses[:2] == pytest.approx(futures[source][:2], rel=1e-6), (source, target)
    return outcomes
