"""Whether random draws differ by epoch, by sample and by worker."""

from __future__ import annotations

import itertools
import math

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.echoes import Echoes
from pipeline_checks.checks.passes import Window, names
from pipeline_checks.checks.subject import KEY, MoreEpochs, Results, Subject, suspect_for
from pipeline_checks.checks.tally import among, distinct, matched
from pipeline_checks.display import count
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Leaf

_CODE = "frozen-augmentation"
_RAREST = 0.05  # a transform applied at least this often is told from none
_MOST_TO_MATCH = 5000
_NEW_SEED = "seed the generator anew for each epoch and each worker, or let it run on."


def augmentation(subject: Subject) -> Results:
    proofs = list(subject.proven(_CODE))
    observed = list(_observe(subject))
    found = [result for result in observed if isinstance(result, Finding)]
    yield from found or proofs[:1] or observed


def _observe(subject: Subject) -> Results:
    windows, identity = subject.windows, subject.identity
    meant = subject.augmented or (
        subject.structure.random and suspect_for(subject.structure, _CODE)
    )
    if len(windows) < 2 or (subject.recording.cut and not windows[1].whole):
        if subject.augmented:
            yield Unchecked(_CODE, "no two whole passes were read.", "more epochs= or max_seconds=")
        return
    followed = not identity.whole and not identity.blind
    if not meant and not followed and not identity.blind:
        return
    met, changed = 0, 0
    for a, b in itertools.pairwise(windows):
        seen = among(b.ids, a.ids) if followed else np.ones(len(b), bool)
        new = int((seen & ~among(b.content, a.content)).sum())
        if not followed:  # what one pass dropped is new in the next, augmented or not
            dropped = subject.size - len(a) if subject.size else subject.batch_size - 1
            new -= min(new, dropped) if len(set(a.run[0].sizes.tolist())) == 1 else 0
        met, changed = met + int(seen.sum()), changed + new
    if not changed:
        if meant:
            yield _by_sample(subject, windows, met)
    elif not followed and subject.structure.resampled and not identity.blind:
        yield Unchecked(_CODE, "each epoch draws other samples, augmented or not.", KEY)
    else:
        yield from _by_position(subject, windows, followed)


def _by_sample(subject: Subject, windows: list[Window], met: int) -> Finding | Unchecked:
    message = (
        f"each of the {count(len(windows[0]), 'sample')} is exactly the same in {names(windows)}."
    )
    if -met * math.log(1 - _RAREST) < chance.CONVINCING:
        return MoreEpochs(_CODE, "too few samples came twice to tell a rare transform from none.")
    fix = "check that this data gets the transform, after any cache, with new draws each epoch."
    return subject.finding(_CODE, message, fix, epoch=windows[1].place(0).epoch)


def _probes(leaf: Leaf, window: Window) -> np.ndarray:
    values = window.probes(leaf.path)
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _nearest(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Lightly perturbed samples can be followed by their values alone."""
    if not 16 <= len(a) <= _MOST_TO_MATCH or len(b) < 16 or a.shape[1] < 4:
        return None
    from scipy.spatial import KDTree

    distance, index = KDTree(b).query(a, k=2)
    clear = np.flatnonzero(distance[:, 0] < 0.6 * distance[:, 1])
    if len(clear) < 0.8 * len(a) or distinct(index[clear, 0]) < len(clear):
        return None
    return clear, index[clear, 0]


def _by_position(subject: Subject, windows: list[Window], followed: bool) -> Results:
    """Behind a working shuffle, draws that repeat meet other samples each time."""
    decided = False
    for leaf in subject.recording.per_sample:
        if not leaf.numeric or None in leaf.shape or not len(windows[0].probes(leaf.path)):
            continue
        if leaf.scalar and not leaf.real:
            continue  # a class or an id
        probes = [_probes(leaf, window) for window in windows[:4]]
        evidence = Echoes()
        for (a, ours), (b, theirs) in itertools.pairwise(zip(windows, probes)):
            pair = (
                matched(a.ids[: len(ours)], b.ids[: len(theirs)])
                if followed
                else _nearest(ours, theirs)
            )
            if pair is not None and len(pair[0]) > 1:
                evidence.add(a, b, *pair, ours[pair[0]] - theirs[pair[1]])
        decided |= evidence.moved
        if message := evidence.verdict(leaf.name):
            yield subject.finding(_CODE, message, _NEW_SEED, f"{_CODE}/position")
            return
    if followed:
        yield from _same_place_same_draw(subject, windows)
    elif not decided and (subject.augmented or subject.structure.random):
        suspect = suspect_for(subject.structure, f"{_CODE}/position")
        if suspect or not subject.strict:
            yield Unchecked(_CODE, "the samples change, but draws may repeat by position.", KEY)


def _same_place_same_draw(subject: Subject, windows: list[Window]) -> Results:
    """For any transform: a sample that happens to land where it was before looks as it did."""
    stayed = stayed_same = met = met_same = 0
    contents = [window.content for window in windows]
    for (a, ours), (b, theirs) in itertools.combinations(zip(windows, contents), 2):
        shared = min(len(a), len(b))
        same_place = a.ids[:shared] == b.ids[:shared]
        stayed += int(same_place.sum())
        stayed_same += int((ours[:shared] == theirs[:shared])[same_place].sum())
        if not met:
            old, new = matched(a.ids, b.ids)
            met, met_same = (
                int((old != new).sum()),
                int((ours[old] == theirs[new])[old != new].sum()),
            )
    usual = (met_same + 3) / (met + 3)
    usual = min(1.0, usual + 2 * math.sqrt(usual * (1 - usual) / (met + 3)))
    if stayed_same < stayed or usual > 0.75:
        return
    message = (
        f"{count(stayed, 'time')} a sample came at the same position as in an earlier epoch, and "
        "each time it got the same draw; elsewhere it gets others."
    )
    if -stayed * math.log(usual) > chance.CONVINCING:
        yield subject.finding(_CODE, message, _NEW_SEED, f"{_CODE}/position")
    elif (
        subject.strict
        or suspect_for(subject.structure, f"{_CODE}/position")
        or (stayed and usual < 0.1)
    ):
        yield MoreEpochs(
            _CODE, "too few samples kept their position to show whether draws repeat by position."
        )
