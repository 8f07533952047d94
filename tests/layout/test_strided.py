"""Strided boxes, against NumPy's views of an `arange`."""

import random

import numpy as np
import pytest

from anyshard.layout import Box
from anyshard.layout.strided import StridedBox, coalesce


def random_place(rng):
    """A sliced and permuted view of a flat array, as a strided box and as the positions."""
    shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]
    flat = np.arange(np.prod(shape, dtype=int))
    steps = [slice(rng.randrange(n), None, rng.randint(1, 2)) for n in shape]
    view = flat.reshape(shape)[(*steps, ...)].transpose(rng.sample(range(len(shape)), len(shape)))
    box = Box(tuple(rng.randint(0, 3) for _ in shape), view.shape)
    strides = tuple(stride // flat.itemsize for stride in view.strides)
    return StridedBox(box, int(view.min()), strides), flat, view


@pytest.mark.parametrize("seed", range(20))
def test_between_gives_each_element_in_the_range_once(seed):
    rng = random.Random(seed)
    for _ in range(20):
        place, flat, view = random_place(rng)
        assert place.is_ordered
        assert place.stop == view.max() + 1
        assert place.is_contiguous == view.flags.c_contiguous
        low, high = sorted(rng.randint(0, len(flat)) for _ in range(2))
        found = np.zeros(view.shape, int)
        for part in place.between(low, high):
            index = part.box.within(place.box).slices()
            np.testing.assert_array_equal(part.view(flat[low:high], flat.dtype), view[index])
            found[index] += 1
        np.testing.assert_array_equal(found, (low <= view) & (view < high))


@pytest.mark.parametrize("seed", range(20))
def test_single_elements_coalesce_into_their_box(seed):
    rng = random.Random(seed)
    place, flat, view = random_place(rng)
    elements = [place.part(box) for box in place.box.chunks(1)]
    (joined,) = coalesce(rng.sample(elements, len(elements)))
    assert joined.box == place.box
    np.testing.assert_array_equal(joined.view(flat, flat.dtype), view)


def test_rows_in_no_even_order_stay_apart():
    starts = [6, 4, 0, 2]
    rows = [StridedBox(Box((i, 0), (1, 2)), start, (0, 1)) for i, start in enumerate(starts)]
    assert coalesce(rows) == [*rows[:2], StridedBox(Box((2, 0), (2, 2)), 0, (2, 1))]


@pytest.mark.parametrize("strides", [(1, 1), (2, 1), (0, 1), (3, 0)])
def test_a_box_whose_elements_collide_is_not_ordered(strides):
    assert not StridedBox(Box((0, 0), (2, 3)), 0, strides).is_ordered
