"""Squarified treemap layout: rectangles whose areas follow the sizes and whose shapes are near square."""

from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def layout(sizes: Sequence[int], space: Box) -> list[Box]:
    """One box for each size, in order. Sizes are positive; largest first gives the best shapes."""
    boxes: list[Box] = []
    x, y, width, height = space
    while rest := sizes[len(boxes) :]:
        # Fill a strip along the shorter side, for as long as that improves its worst box.
        side, scale = min(width, height), width * height / sum(rest)
        strip = [rest[0] * scale]
        for size in rest[1:]:
            if _worst_ratio([*strip, size * scale], side) > _worst_ratio(strip, side):
                break
            strip.append(size * scale)
        depth, along = sum(strip) / side, 0.0
        upright = width >= height
        for area in strip:
            length = area / depth
            boxes.append(Box(x, y + along, depth, length) if upright else Box(x + along, y, length, depth))
            along += length
        if upright:
            x, width = x + depth, width - depth
        else:
            y, height = y + depth, height - depth
    return boxes


def _worst_ratio(areas: list[float], side: float) -> float:
    depth_squared = (sum(areas) / side) ** 2
    return max(max(areas) / depth_squared, depth_squared / min(areas))
