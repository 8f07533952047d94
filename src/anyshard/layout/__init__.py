"""Boxes, layouts and their intersections: pure arithmetic."""

from anyshard.layout.assembly import Assembly, AssemblyPiece
from anyshard.layout.box import Box, Shape, run_boxes
from anyshard.layout.cover import BoxIndex, refine, tiles
from anyshard.layout.parts import Layout, Part, Span

__all__ = [
    "Assembly",
    "AssemblyPiece",
    "Box",
    "BoxIndex",
    "Layout",
    "Part",
    "Shape",
    "Span",
    "refine",
    "run_boxes",
    "tiles",
]
