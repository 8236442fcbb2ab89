"""Whether two splits share samples."""

from __future__ import annotations

from pipeline_checks.checks import sampled
from pipeline_checks.checks.leakage import message, references
from pipeline_checks.checks.leakage.matches import Match, comparable, matches_of
from pipeline_checks.checks.observed import KEY, MORE_TIME, Observed, Result, Results, blamed
from pipeline_checks.core.display import listing
from pipeline_checks.core.findings import Finding, Unchecked

_CODE = "leakage"


def leakage(a: Observed, b: Observed, names: tuple[str, str]) -> Results:
    """`b` is the split whose samples are counted."""
    result = _observe(a, b, names)
    splits = [s for s in a.structure.suspects if s.shared and _CODE in s.codes]
    others = {s.shared for s in b.structure.suspects if s.shared and _CODE in s.codes}
    common = next((suspect for suspect in splits if suspect.shared in others), None)
    if isinstance(result, Finding):
        suspects = [(a, s) for s in (common, *splits) if s]
        suspects += [(b, s) for s in b.structure.suspects if _CODE in s.codes]
        yield blamed(result, suspects[0][0].structure, suspects[0][1]) if suspects else result
    elif common:
        what = f"{listing(names)} are cut from one shuffle that is redone for each pass."
        yield blamed(Finding(_CODE, what), a.structure, common)
    elif result:
        yield result


def _best(matches: list[Match]) -> Match | None:
    found = (match for match in matches if match.count)
    return max(found, key=lambda match: (match.is_sure, match.count), default=None)


def _observe(a: Observed, b: Observed, names: tuple[str, str]) -> Result | None:
    if not (a.all_ids.readable and b.all_ids.readable):
        needs = MORE_TIME if a.recording.cut or b.recording.cut else ""
        return Unchecked(_CODE, "one of the two was not read.", needs)
    if a.recording.shortcut or b.recording.shortcut:
        return _observe_ids(a, b, names)
    matches = list(matches_of(a, b))
    if best := _best(matches):
        return message.finding(a, b, names, best)
    if a.recording.cut or b.recording.cut:
        return Unchecked(_CODE, "the part that was read shares nothing.", MORE_TIME)
    if any(match.is_decisive for match in matches):
        return None
    reason = "augmentation changes every sample, so none can match."
    if not comparable(a, b):
        reason = "the two have no inputs of the same name and type."
    return b.unchecked(_CODE, reason, KEY)


def _observe_ids(a: Observed, b: Observed, names: tuple[str, str]) -> Result | None:
    """Of one split or both, only some samples have been loaded."""
    matches = list(references.matches_of(a, b))
    if best := _best(matches):
        return message.finding(a.all_ids, b.all_ids, names, best)
    if a.readable and b.readable and (best := _best(list(matches_of(a, b)))):
        found = message.finding(a, b, names, best)
        return next(sampled.in_the_sample(a if a.recording.shortcut else b, [found]))
    is_whole = all(len(x.all_ids.recording.epochs) > x.all_ids.recording.cut for x in (a, b))
    if is_whole and any(match.is_decisive for match in matches):
        return None
    reason = "nothing but their values tells the samples apart, and those loaded share nothing."
    return Unchecked(_CODE, reason, MORE_TIME)
