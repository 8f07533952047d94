"""Whole tensors gathered by PyTorch itself, and comparison bit for bit."""

import json

import numpy as np
import torch
from torch.distributed.tensor import DTensor

_WRAPPERS = ("module.", "_orig_mod.", "_checkpoint_wrapped_module.")


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def plain_name(name):
    for wrapper in _WRAPPERS[::-1]:
        name = name.replace(wrapper, "")
    return name


def gathered(model, optimizer=None):
    """A plain, DDP or DTensor model's state, under the names that a checkpoint gives it."""
    state = {f"model/{plain_name(k)}": whole(v) for k, v in model.state_dict().items()}
    for name, parameter in model.named_parameters() if optimizer else ():
        for field, value in optimizer.state.get(parameter, {}).items():
            value = whole(value) if isinstance(value, torch.Tensor) else value
            state[f"optimizer/model/{plain_name(name)}/{field}"] = value
    return state


def _bits(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.to_dense() if value.is_sparse else value
        flat = value.reshape(-1).clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), data
    return value.dtype.name, value.shape, value.tobytes()


def codecs_in(folder):
    """The codecs that a checkpoint's sidecars name."""
    sidecars = (json.loads(file.read_bytes()) for file in folder.glob("state/*.sums.json"))
    return {shard.get("codec") for sidecar in sidecars for shard in sidecar.values()} - {None}


def assert_same(actual, expected, where="state"):
    """The same structure, types and bits. A tensor and an array count as the same type."""
    if isinstance(expected, torch.Tensor | np.ndarray):
        ours, theirs = _bits(actual), _bits(expected)
        assert ours[:2] == theirs[:2], f"{where}: {ours[:2]} is not {theirs[:2]}"
        assert ours[2] == theirs[2], f"{where} differs: {actual} is not {expected}"
        return
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {actual.keys() ^ expected.keys()}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {len(actual)} items, not {len(expected)}"
        for i, item in enumerate(expected):
            assert_same(actual[i], item, f"{where}[{i}]")
    else:
        assert actual == expected or repr(actual) == repr(expected), f"{where}: {actual!r}"


def mean(states, factors=None, dtype=None):
    """The weighted mean of state dicts, computed in float64."""
    factors, result = factors or [1] * len(states), {}
    for key, last in states[-1].items():
        terms = [f * state[key].double() for f, state in zip(factors, states, strict=True)]
        result[key] = (sum(terms) / sum(factors)).to(dtype or last.dtype)
    return result
