"""`overflow`: values that wrapped round, or piled up at the end of a narrow type."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import evidence, leaf_kinds
from pipeline_checks.checks.observed import Observed, Results
from pipeline_checks.core.findings import Finding, finding_of
from pipeline_checks.recording.epochs import Leaf

_CODE = "overflow"
# As shares of the whole range. An edge in a photograph or a sound is spread over a few values, so
# it has more steps of middling size than steps from one end of the range to the other.
_LEAP = 0.8
_MIDDLING = (0.35, 0.7)
_FEWEST_LEAPS = 6
_WRAPPED_SAMPLES = 0.05
_FEWEST_WRAPPED = 3
_SHORTEST_SOUND = 256
_MOST_SAMPLES = 256
_SATURATED = 0.02  # a recording that clips this often is audibly distorted
_FEWEST_TOKENS = 20_000


def _as_signals(samples: list[np.ndarray]) -> list[np.ndarray]:
    """Pictures and sounds as height, width and channels, scaled to run from 0 to 1."""
    sounds = all(each.ndim == 1 and len(each) >= _SHORTEST_SOUND for each in samples)
    signals = (
        [each[None, :, None] for each in samples] if sounds else leaf_kinds.as_pictures(samples)
    )
    if not signals or signals[0].dtype.kind == "b":
        return []
    signals = [np.moveaxis(each, 2, 0).astype(np.float32, order="C") for each in signals]
    low = np.min([each.min((1, 2), keepdims=True) for each in signals], 0)
    span = np.max([each.max((1, 2), keepdims=True) for each in signals], 0) - low
    return [(each - low) / span for each in signals] if (span > 0).all() else []


def _wrapped_channels(signal: np.ndarray) -> np.ndarray:
    """Wrapping leaps between values near the two ends, and drawings between the very ends."""
    left, right = signal[..., :-1], signal[..., 1:]
    steps = np.abs(right - left)
    at_an_end = (np.minimum(left, right) == 0) | (np.maximum(left, right) == 1)
    leaps = (steps > _LEAP) & ~at_an_end
    if len(signal) >= 3:  # black on white leaps in all the channels at once
        leaps &= steps.min(0) < _MIDDLING[0]
    middling = ((steps > _MIDDLING[0]) & (steps < _MIDDLING[1])).sum((1, 2))
    return leaps.sum((1, 2)) >= np.maximum(_FEWEST_LEAPS, 2 * middling)


def _wrapped(samples: list[np.ndarray]) -> np.ndarray:
    """For each sample and channel, whether it wraps. Empty if too few do."""
    found = np.array([_wrapped_channels(signal) for signal in _as_signals(samples)])
    least = max(_FEWEST_WRAPPED, _WRAPPED_SAMPLES * len(samples))
    return found if found.size and found.any(1).sum() >= least else np.empty((0, 0), bool)


def _wraps_at_all(samples: list[np.ndarray]) -> bool:
    return any(_wrapped_channels(signal).any() for signal in _as_signals(samples))


def _wrapping(observed: Observed, leaf: Leaf) -> Finding | None:
    indices, rows = leaf_kinds.some_rows(leaf_kinds.kept(observed), leaf)
    indices, samples = indices[:_MOST_SAMPLES], list(rows[:_MOST_SAMPLES])
    if not all(isinstance(each, np.ndarray) for each in samples):
        return None
    if not (found := _wrapped(samples)).size:
        return None
    channels = int(found.any(0).sum())
    if channels == 1 < found.shape[1]:  # hue and phase go round by nature
        return None
    offenders = indices[found.any(1)]
    message = (
        f"in {len(offenders):,} of {len(samples):,} samples, {leaf.name} leaps from one end of its "
        f"range to the other between neighbouring values, as in "
        f"{evidence.name_of_kept(observed, offenders[0])}."
    )
    finding = finding_of(_CODE, message, is_warning=channels == 1)
    return evidence.shown(evidence.pinned(observed, finding, _wraps_at_all), observed, offenders)


def _saturation(observed: Observed, leaf: Leaf) -> Finding | None:
    if leaf.dtype not in ("float16", "int16", "int8") or not (
        samples := leaf_kinds.arrays(observed, leaf)
    ):
        return None
    limits = np.finfo(leaf.dtype) if leaf.real else np.iinfo(leaf.dtype)
    values = np.concatenate([np.ravel(each) for each in samples])
    top, bottom = float((values == limits.max).mean()), float((values <= -limits.max).mean())
    # The lowest integer also marks missing data, and the lowest float a masked position.
    if not (top > 0 if leaf.real else leaf.dtype == "int16" and min(top, bottom) > _SATURATED / 2):
        return None
    message = (
        f"{top + bottom:.1%} of the values of {leaf.name} are at the limit of {leaf.dtype}, "
        f"{limits.max:g}."
    )
    return Finding(
        _CODE,
        message,
        "scale the values down first, or use a wider type.",
        is_warning=not leaf.real,
    )


def _negative_ids(observed: Observed, leaf: Leaf) -> Finding | None:
    """Ids past the top of a signed type come back from its bottom, and fill it from there."""
    if not leaf.dtype.startswith("int") or not (samples := leaf_kinds.arrays(observed, leaf)):
        return None
    values = np.unique(np.concatenate([np.ravel(each) for each in samples]))
    for bits in (8, 16):
        half = 2 ** (bits - 1)
        negative = values[values < 0]
        fits = len(values) and -half <= values[0] and 0.8 * half < values[-1] < half
        from_the_bottom = len(negative) > 1 and negative[0] < -0.95 * half
        is_gap = from_the_bottom and (
            negative[-1] < -0.1 * half or leaf_kinds.is_named_tokens(leaf)
        )
        if fits and is_gap:
            message = (
                f"{leaf.name} holds {len(negative):,} negative ids, from {negative[0]} on, as if "
                f"ids above {half - 1:,} were stored as int{bits}."
            )
            return Finding(_CODE, message, "store the ids in a wider type.")
    return None


def _narrow_tokens(observed: Observed, leaf: Leaf) -> Finding | None:
    model, tokenizer = observed.hints.model, observed.tokenizer
    vocabulary = (model and model.vocabulary) or (len(tokenizer) if tokenizer else 0)
    if vocabulary < 1.1 * 2**16 or not (samples := leaf_kinds.arrays(observed, leaf)):
        return None
    values = np.concatenate(samples)
    if len(values) < _FEWEST_TOKENS or not 0.9 * 2**16 < values.max() < 2**16:
        return None
    message = (
        f"the vocabulary has {vocabulary:,} tokens, but the ids in {leaf.name} end at "
        f"{values.max():,}, as if they were stored as uint16."
    )
    return Finding(_CODE, message, "store the ids as uint32.")


def overflow(observed: Observed) -> Results:
    texts, pictures = leaf_kinds.tokens(observed), leaf_kinds.pictures(observed)
    signals = [
        leaf
        for leaf in observed.inputs
        if leaf in pictures
        or (len(leaf.shape) == 1 and (leaf.real or leaf.dtype == "int16") and leaf not in texts)
    ]
    ids = [*texts, *(leaf for leaf in observed.labels if leaf.scalar)]
    rules = (
        (_wrapping, signals),
        (_saturation, [leaf for leaf in observed.inputs if leaf not in texts]),
        (_negative_ids, ids),
        (_narrow_tokens, texts),
    )
    found = (rule(observed, leaf) for rule, leaves in rules for leaf in leaves)
    yield from filter(None, [next(filter(None, found), None)])
