"""Stand-ins against real tensors: the pieces, copied out, must give what torch computes."""

import random
from math import prod

import pytest
import torch

from anyshard.frameworks.torch.tracing import UntraceableError, trace
from anyshard.layout import Assembly, tiles


def assembled(assembly, tensors):
    assert tiles([piece.box for piece in assembly.pieces], assembly.shape)
    result = torch.empty(assembly.shape)
    for piece in assembly.pieces:
        part = tensors[piece.source][piece.source_box.slices()]
        if piece.transposed:
            used = [axis for axis in piece.axes if axis is not None]
            part = part.permute(*used, *(dim for dim in range(part.ndim) if dim not in used))
        result[piece.box.slices()] = part.reshape(piece.box.shape)
    return result


def rearranged(tensors, seed):
    draw, x = random.Random(seed), torch.cat([tensors["a"], tensors["b"].transpose(0, -1)], 1)
    for _ in range(6):
        dim, size = draw.randrange(x.ndim), x.numel()
        factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
        positions = [draw.randrange(-x.shape[dim], x.shape[dim]) for _ in range(2)]
        before = (slice(None),) * dim
        x = draw.choice(
            [
                x.reshape(factor, -1).t().contiguous(),
                x.permute(draw.sample(range(x.ndim), x.ndim)).clone(),
                x.unsqueeze(-1).squeeze(dim).to(torch.float64).float(),
                x.chunk(2, dim)[-1],
                x.split([0, x.shape[dim]], dim)[1].detach(),
                x[(*before, slice(None, None, 2))],
                x[(*before, positions)],
                torch.stack(x.unbind(dim)[::-1], -1),
                x.flatten(dim),
            ]
        )
    return {"x": x}


def test_random_rearrangements_equal_torch():
    shapes = {"a": (4, 2, 6), "b": (6, 1, 4)}
    tensors = {
        name: torch.arange(prod(shape)).reshape(shape) + 100.0 * i
        for i, (name, shape) in enumerate(shapes.items())
    }
    for seed in range(25):
        traced = trace(lambda inputs, seed=seed: rearranged(inputs, seed), shapes)
        assert torch.equal(assembled(traced["x"], tensors), rearranged(tensors, seed)["x"]), seed


def test_what_is_passed_through_is_whole():
    assert trace(lambda t: {"y": t["x"]}, {"x": (2, 3)}) == {"y": Assembly.whole("x", (2, 3))}


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x * 2,
        lambda x: torch.cat([x, torch.zeros(1, 3)]),
        lambda x: x.view(torch.int32),
        lambda x: x[[0], [1]],
        lambda x: torch.ones(3),
    ],
)
def test_computed_values_are_refused(compute):
    with pytest.raises(UntraceableError):
        trace(lambda tensors: {"y": compute(tensors["x"])}, {"x": (2, 3)})
