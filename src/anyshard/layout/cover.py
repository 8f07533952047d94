"""Questions about many boxes at once: which overlap a box, and whether they tile a tensor."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np

from anyshard.layout.box import Box, Shape

_FEW = 8  # up to here a loop beats NumPy's call overhead
_CORNER_DIMS = 6  # a box has 2**dims corners


class BoxIndex:
    """A fixed list of boxes, prepared for asking which of them overlap another box."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        if len(boxes) > _FEW:
            self._low = np.array([b.offset for b in boxes], np.int64).T.copy()
            self._high = self._low + np.array([b.shape for b in boxes], np.int64).T

    def overlaps(self, box: Box) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """As `meeting`, in arrays: the positions, and the number of elements of each overlap."""
        if len(self.boxes) <= _FEW:
            found = np.array([(i, common.size) for i, common in self.meeting(box)], np.int64)
            return found.reshape(-1, 2)[:, 0], found.reshape(-1, 2)[:, 1]
        sizes = np.ones(len(self.boxes), np.int64)
        for low, high, a, n in zip(self._low, self._high, *box, strict=True):
            sizes *= np.maximum(np.minimum(high, a + n) - np.maximum(low, a), 0)
        positions = np.flatnonzero(sizes)
        return positions, sizes[positions]

    def meeting(self, box: Box) -> list[tuple[int, Box]]:
        """For each box that overlaps `box`: its position in the list, and the intersection."""
        near: Sequence[int] = range(len(self.boxes))
        if len(near) > _FEW:
            mask = np.ones(len(near), bool)
            for low, high, a, n in zip(self._low, self._high, *box, strict=True):
                mask &= (low < a + n) & (high > a)
            near = np.flatnonzero(mask).tolist()
        return [(i, common) for i in near if (common := self.boxes[i].intersect(box)) is not None]


def tiles(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether every element of a tensor of `shape` lies in exactly one of the boxes."""
    whole = Box.whole(shape)
    boxes = [b for b in boxes if b.size]
    if boxes == [whole]:
        return True
    if any(len(b.offset) != len(shape) or len(b.shape) != len(shape) for b in boxes):
        return False
    if sum(b.size for b in boxes) != whole.size or any(b.intersect(whole) != b for b in boxes):
        return False
    cut = [d for d, n in enumerate(shape) if any(b.shape[d] != n for b in boxes)]
    if len(cut) > _CORNER_DIMS:
        index = BoxIndex(boxes)
        return all(len(index.meeting(b)) == 1 for b in boxes)
    # A box is a signed sum of the orthants at its corners, and orthants are independent. So the
    # boxes tile the tensor exactly when their corners cancel down to the tensor's own.
    corners: Counter[Shape] = Counter()
    signs = [(-1) ** sum(ends) for ends in product((0, 1), repeat=len(cut))]
    for weight, group in ((1, boxes), (-1, [whole] if boxes else [])):
        for offset, size in group:
            ends = product(*((offset[d], offset[d] + size[d]) for d in cut))
            for corner, sign in zip(ends, signs, strict=True):
                corners[corner] += weight * sign
    return not any(corners.values())


def refine(boxes: Sequence[Box]) -> list[list[Box]]:
    """Cut each box at the others' edges, so that any two results are equal or disjoint."""
    edges = [
        sorted({e for b in boxes for e in (b.offset[d], b.offset[d] + b.shape[d])})
        for d in range(len(boxes[0].shape) if boxes else 0)
    ]
    refined = []
    for box in boxes:
        steps = [
            list(pairwise(along[bisect_left(along, a) : bisect_left(along, a + n) + 1]))
            for along, a, n in zip(edges, *box, strict=True)
        ]
        refined.append(
            [Box(tuple(a for a, _ in c), tuple(b - a for a, b in c)) for c in product(*steps)]
        )
    return refined
