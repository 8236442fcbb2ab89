"""Finds the flip, shift, turn and zoom that takes one view of a picture to another."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline_checks.recording.pictures import resized

SIDE = 32
"""Pictures are compared with their longer side at this length."""
_CENTRE = (SIDE - 1) / 2
_CONFIDENT = 0.75  # the detail of two different pictures correlates by less at any shift
_AS_GOOD = 0.08
_LEAST_OVERLAP = 0.35
_ZOOMS = (0.7, 0.8, 0.9, 1.0, 1.11, 1.25, 1.43)
_DEGREES = range(-48, 49, 6)
_SHORTLIST = 6
FLIPS = {
    "as it is": np.eye(2),
    "flipped left to right": np.diag([1.0, -1.0]),
    "flipped upside down": np.diag([-1.0, 1.0]),
    "turned half round": -np.eye(2),
    "transposed": np.array([[0.0, 1], [1, 0]]),
    "turned left": np.array([[0.0, -1], [1, 0]]),
    "turned right": np.array([[0.0, 1], [-1, 0]]),
    "transposed and turned": np.array([[0.0, -1], [-1, 0]]),
}


@dataclass(frozen=True)
class Warp:
    """Takes a point, as row and column, from the first view to the second."""

    matrix: np.ndarray
    shift: np.ndarray

    @property
    def mirrors(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    @property
    def is_flip(self) -> bool:
        """It keeps the whole picture in view."""
        return not self.shift.any() and bool(np.isin(self.matrix, (0, 1, -1)).all())

    def points(self, points: np.ndarray) -> np.ndarray:
        return (points - _CENTRE) @ self.matrix.T + _CENTRE + self.shift

    def plane(self, plane: np.ndarray) -> np.ndarray:
        """NaN where the first view has nothing to show."""
        from scipy import ndimage

        back = np.linalg.inv(self.matrix)
        offset = _CENTRE - back @ (_CENTRE + self.shift)
        known = ~np.isnan(plane)
        values, weight = (
            ndimage.affine_transform(each, back, offset, order=1)
            for each in (np.where(known, plane, 0), known.astype(np.float32))
        )
        return np.where(weight > 0.99, values, np.nan)


def _fitted(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A picture's height and width in the square, and its top left corner there."""
    sides = np.maximum(np.rint(np.array(shape[:2]) * SIDE / max(shape[:2])), 2).astype(int)
    sides += (SIDE - sides) % 2
    return sides, (SIDE - sides) // 2


def in_square(plane: np.ndarray, blur: float, background: float = 0) -> np.ndarray:
    """A plane in the middle of the square, less its shading if `background` gives that a width."""
    from scipy import ndimage

    (height, width), (top, left) = _fitted(plane.shape)
    small = resized(plane, height, width)
    shading = ndimage.gaussian_filter(small, background) if background else 0
    square = np.full((SIDE, SIDE), np.nan, np.float32)
    square[top : top + height, left : left + width] = ndimage.gaussian_filter(small, blur) - shading
    return square


def points_in_square(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """From shares of a picture's height and width."""
    sides, corner = _fitted(shape)
    return points * sides + corner - 0.5


def detail(picture: np.ndarray) -> np.ndarray:
    return in_square(picture.mean(2), 0.7, 3)


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Where both are known. NaN if that is too little, or if one is flat there."""
    both = ~np.isnan(a + b)
    if (
        both.sum() < _LEAST_OVERLAP * min((~np.isnan(each)).sum() for each in (a, b))
        or both.sum() < 16
    ):
        return np.nan
    x, y = a[both] - a[both].mean(), b[both] - b[both].mean()
    spread = float(np.sqrt((x @ x) * (y @ y)))
    return (
        float(x @ y) / spread
        if spread > 1e-6 * np.nanmax(np.abs(a)) * np.nanmax(np.abs(b))
        else np.nan
    )


def _best_shifts(a: np.ndarray, b: np.ndarray, matrices: Iterable[np.ndarray]) -> list[Warp]:
    """The few matrices that fit best, each with its best shift."""
    from scipy import fft

    warps = [Warp(matrix, np.zeros(2)) for matrix in matrices]
    planes = np.nan_to_num([warp.plane(a) for warp in warps])
    padded = (3 * SIDE // 2,) * 2
    spectra = fft.rfft2(np.nan_to_num(b), padded) * fft.rfft2(planes, padded).conj()
    scores = fft.irfft2(spectra, padded).reshape(len(warps), -1)
    peaks = scores.max(1) / (np.linalg.norm(planes, axis=(1, 2)) + 1e-30)
    shifts = np.stack(np.unravel_index(scores.argmax(1), padded), 1)
    shifts = (shifts + padded[0] // 2) % padded[0] - padded[0] // 2
    return [Warp(warps[at].matrix, shifts[at]) for at in np.argsort(-peaks)[:_SHORTLIST]]


def _turns() -> Iterable[np.ndarray]:
    for degrees, zoom, flip in itertools.product(_DEGREES, _ZOOMS, list(FLIPS.values())[:2]):
        # Zoom is only tried with small turns, which keeps the search short.
        if zoom == 1 or abs(degrees) <= 12:
            cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
            yield zoom * np.array([[cosine, -sine], [sine, cosine]]) @ flip


def warps_between(a: np.ndarray, b: np.ndarray) -> list[Warp]:
    """Of two `detail`s. Empty if none fits, and several if the picture is symmetric."""
    tried: list[tuple[float, Warp]] = []
    searches = (
        lambda: [Warp(matrix, np.zeros(2)) for matrix in FLIPS.values()],
        lambda: _best_shifts(a, b, FLIPS.values()),
        lambda: _best_shifts(a, b, _turns()),
    )
    for search in searches:
        tried += [(float(np.nan_to_num(correlation(w.plane(a), b))), w) for w in search()]
        if (best := max(score for score, _ in tried)) > 1 - _AS_GOOD / 2:
            break
    tried.sort(key=lambda each: -each[0])
    return [warp for score, warp in tried if score > best - _AS_GOOD] if best > _CONFIDENT else []
