"""Assemblies of tensors in files, read through the engine and compared with NumPy."""

import random

import numpy as np
from safetensors.numpy import save_file

from anyshard.engine.read.plan import ReadRequest, array_target, plan_load
from anyshard.interop.assembling import assembled
from anyshard.interop.files import Folder
from anyshard.interop.formats.tensorfiles import read_tensors
from anyshard.interop.source import ForeignSource
from anyshard.layout import Assembly, Box
from anyshard.ranks.team import Team
from anyshard.storage import open_store


def step(draw, assembly, array):
    """The same random operation on both."""
    dim, kind = draw.randrange(array.ndim), draw.randrange(4)
    if kind == 0:
        order = draw.sample(range(array.ndim), array.ndim)
        return assembly.permute(order), array.transpose(order)
    if kind == 1:
        start = draw.randrange(array.shape[dim])
        kept = range(start, draw.randint(start + 1, array.shape[dim]))
        return assembly.narrow(dim, start, len(kept)), array.take(kept, dim)
    if kind == 2:
        return Assembly.concat([assembly] * 2, dim), np.concatenate([array] * 2, dim)
    factor = draw.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
    array = array.reshape(draw.choice([(-1,), (factor, -1), (-1, 1, factor)]))
    return assembly.reshape(array.shape), array


def test_any_box_of_a_random_assembly(tmp_path):
    arrays = {
        "a": np.arange(72, dtype=np.float32).reshape(4, 3, 6),
        "b": -np.arange(72, dtype=np.float16).reshape(6, 3, 4),
    }
    save_file(arrays, tmp_path / "file")
    team = Team()
    folder = Folder(team, open_store(tmp_path))
    stored = read_tensors(folder, "file").value
    stored["b"], arrays["b"] = stored["b"].transposed(), arrays["b"].swapaxes(1, 2)
    for seed in range(100):
        draw = random.Random(seed)
        a, b = (Assembly.whole(name, array.shape) for name, array in arrays.items())
        assembly = Assembly.concat([a, b.permute([1, 2, 0])], 1)
        array = np.concatenate([arrays["a"], arrays["b"].transpose(1, 2, 0)], 1)
        for _ in range(draw.randrange(5)):
            assembly, array = step(draw, assembly, array)
        source = ForeignSource("test", folder)
        source.add("x", assembled(assembly, stored), "numpy")
        offset = tuple(draw.choice([0, draw.randrange(n)]) for n in array.shape)
        box = Box(offset, tuple(n - at for n, at in zip(array.shape, offset, strict=True)))
        result, target = array_target(box, "float32")
        plan_load(team, source, [ReadRequest("x", [target])]).run(team)
        assert np.array_equal(result.view(np.float32), array[box.slices()]), seed
