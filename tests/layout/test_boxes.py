"""Box arithmetic against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.layout import Box, BoxIndex, Layout, Span, refine, run_boxes, tiles

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)


def numbered(shape):
    return np.arange(int(np.prod(shape))).reshape(shape)


def draw_box(data, shape):
    ends = [sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    return Box(tuple(a for a, _ in ends), tuple(b - a for a, b in ends))


def elements(shape, boxes):
    return [x for box in boxes for x in numbered(shape)[box.slices()].ravel().tolist()]


@quick
@given(shapes, st.data())
def test_intersection_and_extent(shape, data):
    a, b = draw_box(data, shape), draw_box(data, shape)
    expected = sorted(set(elements(shape, [a])) & set(elements(shape, [b])))
    common = a.intersect(b)
    assert (common is None) == (not expected)
    if common is not None:
        assert elements(shape, [common]) == expected
        assert common.extent(shape) == (expected[0], expected[-1] + 1)


@quick
@given(shapes, st.data())
def test_a_run_is_few_boxes(shape, data):
    (start,), (length,) = draw_box(data, (numbered(shape).size,))
    boxes = run_boxes(shape, start, start + length)
    assert elements(shape, boxes) == list(range(start, start + length))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@quick
@given(shapes, st.integers(1, 30), st.data())
def test_chunks_are_consecutive_and_bounded(shape, limit, data):
    box = draw_box(data, shape)
    chunks = list(box.chunks(limit))
    assert elements(shape, chunks) == elements(shape, [box])
    assert all(0 < chunk.size <= limit for chunk in chunks)


@quick
@given(shapes, st.integers(1, 30), st.data())
def test_tiling_counts_every_element_once(shape, limit, data):
    boxes = list(Box.whole(shape).chunks(limit))
    assert tiles(boxes, shape)
    if boxes:  # moving a box keeps the volume, so only the corners can tell
        i = data.draw(st.integers(0, len(boxes) - 1))
        room = tuple(n - m for n, m in zip(shape, boxes[i].shape, strict=True))
        boxes[i] = Box(draw_box(data, room).offset, boxes[i].shape)
    assert tiles(boxes, shape) == (
        sorted(elements(shape, boxes)) == elements(shape, [Box.whole(shape)])
    )


@quick
@given(shapes, st.data())
def test_index_and_refinement(shape, data):
    boxes = [draw_box(data, shape) for _ in range(data.draw(st.integers(0, 12)))]
    probe = draw_box(data, shape)
    wanted = set(elements(shape, [probe]))
    hits = [i for i, box in enumerate(boxes) if wanted & set(elements(shape, [box]))]
    assert [i for i, _ in BoxIndex(boxes).meeting(probe)] == hits
    refined = refine(boxes)
    for box, cells in zip(boxes, refined, strict=True):
        assert sorted(elements(shape, cells)) == elements(shape, [box])
    distinct = elements(shape, {cell for cells in refined for cell in cells})
    assert len(distinct) == len(set(distinct))


@quick
@given(st.integers(2, 6), st.integers(1, 4), st.booleans(), st.data())
def test_a_shard_of_a_fused_shard(rows, columns, flat, data):
    shape = (2 * rows, columns)
    (top,), (height,) = draw_box(data, (rows,))
    spans = [[Span(top, height, 0), Span(rows + top, height, height)], [Span(0, columns, 0)]]
    outer = Layout.grid(shape, (2 * height, columns), spans)
    middle = numbered(shape)[[*range(top, top + height), *range(rows + top, rows + top + height)]]
    if flat:
        (start,), (length,) = draw_box(data, (middle.size,))
        inner, local = Layout.flat(middle.shape, start, length), middle.ravel()[start:][:length]
    else:
        box = draw_box(data, middle.shape)
        inner, local = Layout.box(middle.shape, box), middle[box.slices()]
    layout = outer.then(inner)
    assert not layout.padded
    for box in layout.boxes:
        assert np.array_equal(layout.view(local, box), numbered(shape)[box.slices()])
