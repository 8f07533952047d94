"""The operations on lazy tensors give what NumPy's give."""

import random

import numpy as np
import pytest

from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery
from anyshard.interop.files import Folder
from anyshard.interop.source import ForeignSource
from anyshard.interop.tensors import LazyTensor, concat, stack
from anyshard.ranks.team import Team
from anyshard.storage import open_store


def _changed(lazy, array, chance):
    dim = chance.randrange(array.ndim)
    start = chance.randrange(array.shape[dim])
    length = chance.randint(1, array.shape[dim] - start)
    part = lazy.narrow(dim, start, length), array.take(range(start, start + length), dim)
    joined = concat([part[0], lazy], dim), np.concatenate([part[1], array], dim)
    transposed = lazy.transposed(), array.swapaxes(-1, -2)
    return chance.choice([part, joined, transposed, (stack([lazy] * 2), np.stack([array] * 2))])


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_operations(seed, tmp_path):
    chance, team = random.Random(seed), Team()
    arrays = np.arange(60, dtype=np.uint32).reshape(3, 4, 5)
    lazy, array = LazyTensor.of_array(arrays[0]), arrays[0]
    if seed % 2:
        lazy, array = stack([LazyTensor.of_array(one) for one in arrays]), arrays
    for _ in range(6):
        lazy, array = _changed(lazy, array, chance)
    source = ForeignSource("test", Folder(team, open_store(tmp_path)))
    source.add("x", lazy, "numpy")
    ((_, found),) = read_whole(team, source, [ShardQuery("x")])
    assert np.array_equal(found, array)
