"""Boxes and points, in any of the conventions that are in use."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from pipeline_checks.values import warps
from pipeline_checks.values.warps import SIDE, Warp

Shapes = tuple[tuple[int, ...], tuple[int, ...]]
_NEAR = 0.09 * SIDE  # a found warp is off by a pixel or two of the square
_LARGEST_SHARE = 1.5  # larger coordinates are pixels
_SYMMETRIC = 0.25  # of the points' spread


@dataclass(frozen=True)
class Convention:
    form: str
    """"corners", "corner and size", "centre and size" or "points"."""
    x_first: bool
    in_pixels: bool
    columns: slice

    def corners(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Two opposite corners of each box but the padding, as shares of the height and width."""
        is_flat_list = values.ndim == 1 and self.form == "points"
        rows = values.reshape(-1, 2 if is_flat_list else values.shape[-1]).astype(float)
        rows = rows[:, self.columns]
        rows = rows[(rows > 0).any(1)]
        first, second = rows[:, :2], rows[:, -2:]
        if self.form == "corner and size":
            second = first + second
        elif self.form == "centre and size":
            first, second = first - second / 2, first + second / 2
        corners = np.stack([first, second], 1)[..., :: -1 if self.x_first else 1]
        return corners / shape[:2] if self.in_pixels else corners

    def centres(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return warps.points_in_square(self.corners(values, shape).mean(1), shape)


def conventions(samples: list[np.ndarray], strictly: bool) -> list[Convention]:
    """Those that the values allow, the commonest first. `strictly` is for an unnamed leaf."""
    filled = [each for each in samples if each.size]
    if not filled:
        return []
    width, values = filled[0].shape[-1], np.concatenate([each.ravel() for each in filled])
    are_shares = np.allclose([each.sum(-1).mean() for each in filled], 1, atol=1e-3)
    if strictly and (values.min() < -1 or are_shares or len(np.unique(values)) < len(filled) / 2):
        return []
    forms = ("corners", "corner and size", "centre and size") if width in (4, 5) else ("points",)
    columns = [slice(4), slice(1, 5)][: width - 3] if width in (4, 5) else [slice(2)]
    found = []
    for part, form, x_first in itertools.product(columns, forms, (True, False)):
        table = np.concatenate([each.reshape(-1, width)[:, part] for each in filled])
        if not (strictly and form == "corners" and (table[:, 2:] < table[:, :2]).any()):
            found.append(Convention(form, x_first, bool(table.max() > _LARGEST_SHARE), part))
    return found


def follows(
    way: Convention, values: tuple[np.ndarray, np.ndarray], shapes: Shapes, moves: list[Warp]
) -> bool | None:
    """Whether the second view's centres are where one of `moves` takes the first's."""
    if not all(each.size for each in values):
        return None
    old, new = map(way.centres, values, shapes)
    corners = np.concatenate([*map(way.corners, values, shapes)])
    is_cut = way.form != "points" and bool(((corners < 0.01) | (corners > 0.99)).any())
    if not (len(old) and len(new)) or (is_cut and not moves[0].is_flip):
        return None  # a box that the crop has cut has another centre
    errors = []
    for move in moves:
        expected = move.points(old)
        if len(inside := expected[((expected > 0) & (expected < SIDE - 1)).all(1)]):
            errors.append(np.median(np.linalg.norm(inside[:, None] - new, axis=2).min(1)))
    return bool(min(errors) < _NEAR) if errors else None


def keep_their_slots(
    way: Convention, values: tuple[np.ndarray, np.ndarray], shapes: Shapes, move: Warp
) -> bool:
    """Whether points that come in mirror pairs were mirrored without being exchanged."""
    from scipy.optimize import linear_sum_assignment

    old, new = map(way.centres, values, shapes)
    if len(old) != len(new) or len(old) < 3:
        return False
    if np.linalg.norm(move.points(old) - new, axis=1).max() > _NEAR / 2:
        return False
    centred = (old - old.mean(0)) @ np.array([1j, 1])
    errors = []
    for degrees in range(-40, 41, 10):  # the axis of symmetry may be tilted
        mirrored = -centred.conj() * np.exp(1j * np.radians(degrees))
        distances = np.abs(mirrored[:, None] - centred)
        slots, partners = linear_sum_assignment(distances)
        if (slots != partners).mean() >= 0.5:
            errors.append(distances[slots, partners].mean())
    return bool(errors) and min(errors) < _SYMMETRIC * np.abs(centred).mean()
