"""`bad-range`: inputs that are scaled twice, not as the model expects, or constant."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline_checks.checks import evidence, leaf_kinds
from pipeline_checks.checks.observed import Observed, Results
from pipeline_checks.core.findings import Finding, finding_of
from pipeline_checks.recording.epochs import Leaf

_CODE = "bad-range"
_GREY_LEVEL = 1 / 255
_BRIGHTEST = 0.5  # some pixel of a few photographs is at least this bright
_FLAT = 0.02  # of its level; scaling twice leaves a channel a 255th of its range
_RAW_NORMALISED = (400, 1400)  # 255 divided by the usual deviations, which are 0.2 to 0.5
_MOST_SCALED = 30  # normalised pixels stay within a few deviations, and raw ones go far beyond
_FEWEST_SAMPLES = 20
_BLANK = 0.9


@dataclass(frozen=True)
class _Range:
    """Of each channel of some pictures."""

    low: np.ndarray
    high: np.ndarray

    def __str__(self) -> str:
        return f"{self.low.min():.4g} to {self.high.max():.4g}"


def _range_of(samples: list[np.ndarray]) -> _Range | None:
    if not (pictures := leaf_kinds.as_pictures(samples)):
        return None
    planes = [picture.reshape(-1, picture.shape[2]).T for picture in pictures]
    low = np.min([[plane.min() for plane in each] for each in planes], 0).astype(float)
    high = np.max([[plane.max() for plane in each] for each in planes], 0).astype(float)
    return _Range(low, high) if np.isfinite([low, high]).all() else None


def _is_divided_twice(found: _Range) -> bool:
    top = found.high.max() / _GREY_LEVEL
    return bool(found.low.min() >= 0 and _BRIGHTEST < top < 1.01)


def _is_centred_too_late(found: _Range) -> bool:
    """A mean that is meant for larger values was subtracted, so every pixel lies just above it."""
    spread = found.high - found.low
    return bool(
        (found.high < 0).all() and (spread > 0).all() and (spread < -_FLAT * found.high).all()
    )


def _is_normalised_raw(found: _Range) -> bool:
    least, most = _RAW_NORMALISED
    return bool(-3 < found.low.min() < 0 and least < found.high.max() < most)


_MISTAKES: tuple[tuple[Callable[[_Range], bool], str, str], ...] = (
    (
        _is_divided_twice,
        "as if its pixels were divided by 255 twice",
        "divide once; ToTensor() and convert_image_dtype() already do.",
    ),
    (
        _is_centred_too_late,
        "so all its pictures look alike, as if they were scaled down before they were normalised",
        "scale once; preprocess_input() wants pixels of 0 to 255, and Normalize() of 0 to 1.",
    ),
    (
        _is_normalised_raw,
        "as if pixels of 0 to 255 were normalised with statistics for 0 to 1",
        "divide by 255 before normalising.",
    ),
)


def ranges(observed: Observed) -> Results:
    for leaf in leaf_kinds.pictures(observed):
        samples = leaf_kinds.arrays(observed, leaf)
        if found := _range_of(samples):
            result = _blank(observed, leaf, samples) or _against_model(observed, leaf, found)
            if result := result or _scaled_wrongly(observed, leaf, found):
                yield evidence.shown(result, observed, range(min(len(samples), 4)))
                return
    yield from _constant_inputs(observed)


def _pinned(observed: Observed, finding: Finding, test: Callable[[_Range], bool]) -> Finding:
    return evidence.pinned(observed, finding, lambda leaf: (r := _range_of(leaf)) and test(r))


def _scaled_wrongly(observed: Observed, leaf: Leaf, found: _Range) -> Finding | None:
    model = observed.hints.model
    if not leaf.real or (model and (model.rescales_by or 0) > 1):
        return None
    # One channel may be a measurement in its own units, unless it tops out at one grey level.
    is_photograph = len(found.low) == 3 or np.isclose(found.high.max(), _GREY_LEVEL, rtol=1e-3)
    for test, looks, fix in _MISTAKES:
        if test(found) and (
            is_photograph or (len(leaf.shape) == 3 and test is not _is_normalised_raw)
        ):
            message = f"{leaf.name} runs from {found}, {looks}."
            return _pinned(
                observed, Finding(_CODE, message, fix, is_warning=not is_photograph), test
            )
    return None


def _against_model(observed: Observed, leaf: Leaf, found: _Range) -> Finding | None:
    if (model := observed.hints.model) is None:
        return None

    def is_scaled(found: _Range) -> bool:
        return bool(0 < max(found.high.max(), -found.low.min()) < _MOST_SCALED / 6)

    if model.rescales_by and model.rescales_by < 0.01 and leaf.real and is_scaled(found):
        message = (
            f"{leaf.name} runs from {found}, and the model divides it by "
            f"{1 / model.rescales_by:.4g} once more."
        )
        fix = "give this model pixels of 0 to 255, since it has its own Rescaling layer."
        return _pinned(observed, Finding(_CODE, message, fix), is_scaled)
    if model.expects_scaled_pixels and found.high.max() > _MOST_SCALED:
        message = f"{leaf.name} runs from {found}, but the model expects normalised pixels."
        return Finding(_CODE, message, "apply the model's own preprocessing to the pictures.")
    return None


def _are_blank(samples: list[np.ndarray]) -> bool:
    """A cast to integers after scaling leaves only a few pixels that were pure white."""
    pictures = leaf_kinds.as_pictures(samples)
    if not pictures or (
        any(p.max() > 1 for p in pictures) and any(p.min() != p.max() for p in pictures)
    ):
        return False
    return bool(np.mean([picture.min() == picture.max() for picture in pictures]) >= _BLANK)


def _blank(observed: Observed, leaf: Leaf, samples: list[np.ndarray]) -> Finding | None:
    levels = {float(sample.flat[0]) for sample in samples}
    if len(samples) < _FEWEST_SAMPLES or len(levels) > 2 or not _are_blank(samples):
        return None
    finding = finding_of(
        _CODE,
        f"nearly all the pictures in {leaf.name} are blank.",
        "look for a cast to integers after scaling, or for a fallback that hides failed decoding.",
    )
    return evidence.pinned(observed, finding, _are_blank)


def _constant_inputs(observed: Observed) -> Results:
    """With labels that vary, `collapsed-sampler` says the same."""
    first, inputs = observed.recording.epochs[0], observed.inputs
    floats = [leaf for leaf in inputs if leaf.real and not leaf.scalar]
    if first.samples < _FEWEST_SAMPLES or not floats:
        return
    largest = max(floats, key=lambda leaf: np.prod([length or 1 for length in leaf.shape]))
    varied = [leaf for leaf in inputs if np.ptp(first.columns[leaf.path].hashes)]
    if (
        largest not in varied
        and all(leaf.scalar for leaf in varied)
        and (varied or not observed.labels)
    ):
        message = f"{largest.name} is the same in all {first.samples:,} samples."
        fix = "check the stages that decode and scale it."
        yield Finding(_CODE, message, fix, is_warning=bool(varied))
