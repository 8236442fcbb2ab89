"""Whether each pass over the data holds every sample once."""

from __future__ import annotations

import math

import numpy as np

from pipeline_checks.checks import chance, offenders
from pipeline_checks.checks.labels import repeats_follow_labels
from pipeline_checks.checks.passes import Window, epochs_as_windows, names
from pipeline_checks.checks.subject import KEY, MoreEpochs, Results, Subject, suspect_for
from pipeline_checks.checks.tally import Tally, distinct, signature, tally
from pipeline_checks.display import count
from pipeline_checks.findings import Finding, Unchecked

_COLLAPSED = 0.1
_SEAM = 0.05
_FEW_TWINS = 0.1
_DRAW_ONCE = "draw each epoch from one permutation of the indices, without replacement."


def coverage(subject: Subject, allow_dropped: int = 0) -> Results:
    """`allow_dropped` is on top of what training may drop."""
    recording, identity = subject.recording, subject.identity
    if not subject.strict and (subject.structure.resampled or repeats_follow_labels(subject)):
        yield from _resampled(subject)
        return
    windows = epochs_as_windows(recording, identity) if subject.strict else subject.windows
    if subject.training and not subject.strict:
        sizes = np.unique(recording.epochs[0].sizes)
        allow_dropped += (int(sizes.sum()) if len(sizes) > 2 else subject.batch_size) - 1
        if found := _wrong_steps(subject, allow_dropped):
            yield found
            return
    notes: list[Unchecked] = []
    for window in windows:
        result = _Pass(subject, window, windows, allow_dropped).judge()
        if isinstance(result, Finding):
            yield result
            return
        notes += [result] if result else []
    yield from notes[:1]
    yield from _between_passes(subject, windows)


def _resampled(subject: Subject) -> Results:
    window = subject.windows[0]
    one = _Pass(subject, window, subject.windows, 0)
    if proofs := list(subject.proven("collapsed-sampler")):
        counts = tally(window.ids)
        yield one.duplicates(counts) if one.collapsed(counts) else proofs[0]
    elif subject.size and one.collapsed(counts := tally(window.ids)):
        yield one.duplicates(counts)
    else:
        reason = "samples are drawn by weight, so an epoch need not hold each once."
        yield Unchecked("missing-samples", reason, "the pipeline without its resampling")


def _wrong_steps(subject: Subject, slack: int) -> Finding | None:
    """The passes of a stream can be right while `steps_per_epoch` does not fit the stated size."""
    steps, size = subject.recording.steps_per_epoch, subject.size
    if not (steps and size and subject.stated) or subject.recording.cut:
        return None
    samples = subject.recording.epochs[0].samples
    if abs(samples - size) <= slack:
        return None
    return Finding(
        "missing-samples" if samples < size else "duplicate-samples",
        f"an epoch of {count(steps, 'step')} has {count(samples, 'sample')}, not {size:,}.",
        f"use steps_per_epoch={math.ceil(size / subject.batch_size)}; if epochs are meant to be "
        "of that length, leave out size= and source=.",
        epoch=1,
    )


class _Pass:
    def __init__(self, subject: Subject, window: Window, others: list[Window], drop: int) -> None:
        self.subject, self.window, self.others = subject, window, others
        self.size = subject.size
        stream = subject.recording.steps_per_epoch is not None or window.number is not None
        self.stream = stream and not subject.strict and not window.run[-1].complete
        if window.number is not None and window.whole and len(window.run) >= 1 and self.size:
            self.size = min(self.size, len(window) + subject.batch_size - 1)
            self.size = self.size if self.size == subject.size else len(window)
        # Buckets and parallel stages carry a few samples over a seam.
        self.blur = 0
        if self.stream:
            varied = len(np.unique(window.run[0].sizes)) > 2
            self.blur = int(_SEAM * (self.size or len(window))) + drop * varied
        self.drop = drop + self.blur

    def judge(self) -> Finding | Unchecked | None:
        subject, window = self.subject, self.window
        stated = subject.stated_source is not None
        counts = None if stated else tally(window.ids)
        if counts and not counts.repeated.count and len(window) == self.size:
            return self._blindness()
        if (rows := subject.source_ids) is not None and (self.size or 0) <= len(rows):
            against = tally(subject.as_in_source(window), rows)
            if not against.unknown.count or not self._content_changes():
                return self._with_source(against, rows)
        result = self._without_source(counts or tally(window.ids))
        if stated and not isinstance(result, Finding):
            reason = "the samples delivered are not the rows of source=, so only their number was checked."
            return Unchecked("missing-samples", reason, f"{KEY}, or size= in place of source=,")
        return result

    def _content_changes(self) -> bool:
        """Whether the samples that the source lacks are new in each pass, as augmented ones are."""
        subject, rows = self.subject, self.subject.source_ids
        if len(self.others) < 2 or subject.recording.keyed:
            return subject.augmented and not subject.recording.keyed
        unknown = []
        for window in self.others[:2]:
            ids = subject.as_in_source(window)
            found = tally(ids, rows).unknown
            unknown.append((found.count, set(ids[found.first].tolist())))
        (many, first), (_, second) = unknown
        return (
            many > subject.batch_size
            and many <= 1000
            and len(first & second) < 0.9 * len(first)
            or many > max(1000, len(self.window) / 10)
        )

    def _blindness(self) -> Unchecked | None:
        if self.subject.identity.blind and not self.subject.structure.once:
            reason = "every sample is new in each epoch, so repeats cannot be seen."
            return Unchecked("duplicate-samples", reason, KEY)
        return None

    def _with_source(self, counts: Tally, rows: np.ndarray) -> Finding | None:
        subject, window = self.subject, self.window
        ids = subject.as_in_source(window)
        lost = offenders.missing(counts.missing, len(rows)) if window.whole else ""
        if counts.repeated.count > self.blur:
            return self.duplicates(counts, ids, rows, lost)
        if counts.unknown.count:
            where = offenders.steps(window, counts.unknown)
            return self._finding(
                "extra-samples",
                f"has {count(counts.unknown.count, 'sample')} that the source does not, at {where}.{lost}",
                "remove filler rows, and keep each sample's fields together and unchanged; if the "
                "pipeline changes them on purpose, pass key=.",
                position=int(counts.unknown.first[0]),
            )
        wanted = self.size or len(rows)
        if window.whole and wanted - len(window) > self.drop:
            return self._missing(wanted, lost)
        return None

    def _without_source(self, counts: Tally) -> Finding | Unchecked | None:
        subject, window, size = self.subject, self.window, self.size
        identity, total = subject.identity, len(window)
        if size and total > size:
            if identity.blind and total % size == 0:
                message = (
                    f"has {total:,} samples, {total // size} times the {size:,} that it should."
                )
                return self._finding(
                    "duplicate-samples", message, _DRAW_ONCE, "duplicate-samples/copies"
                )
            if (
                identity.blind
                or counts.distinct > size
                or not (identity.telling or counts.copies > 1)
            ):
                message = f"has {count(total, 'sample')}, {total - size:,} more than {size:,}."
                fix = "remove filler rows and stray files, or correct size=."
                return self._finding("extra-samples", message, fix, position=size)
            return self.duplicates(counts)
        verdict = self._repeats(counts) if counts.repeated.count > self.blur else None
        if isinstance(verdict, Finding):
            return verdict
        if size and window.whole and size - total > self.drop:
            return self._missing(size, offenders.missing_numbers(window.ids, size))
        if not size:
            reason = "the number of samples is not known."
            return verdict or Unchecked("missing-samples", reason, "size= or source=")
        return verdict or self._blindness()

    def _repeats(self, counts: Tally) -> Finding | Unchecked | None:
        """Is a sample delivered twice, or does the data hold it twice?"""
        subject, window = self.subject, self.window
        identity, structure = subject.identity, subject.structure
        unknown = Unchecked(
            "duplicate-samples",
            f"{count(counts.repeated.count, 'sample')} of {window.name} equal an earlier one, "
            "which may be how the data is.",
            f"source= or {KEY}",
        )
        if identity.blind:
            return self._blindness()
        if offenders.are_views(subject, window, counts) and not subject.strict:
            return None
        if (blanks := offenders.blank_tail(subject, window)) and not self.size:
            message = f"ends in {blanks:,} blank samples that fill up its last batch."
            return self._finding(
                "extra-samples",
                message,
                "cut the last batch to its real length.",
                position=len(window) - 1,
            )
        if not window.whole and not self.size and window.run[0].samples == len(window):
            # An epoch of a stream of unknown length may simply span more than one pass.
            return (
                self.duplicates(counts)
                if self.collapsed(counts) and offenders.same_batches(window)
                else unknown
            )
        if subject.recording.keyed:
            return self.duplicates(counts)
        if self._source_has_as_many_twins(counts):
            return None
        whole = [other for other in self.others if len(other) == len(window)]
        steady = all(signature(other.ids) == signature(window.ids) for other in whole)
        exact = self.size in (None, len(window)) and window.whole
        if not identity.telling:
            doubled = counts.copies > 1 and counts.distinct > 30 and not self.size
            redrawn = subject.strict and exact and not steady and not structure.random
            if doubled or redrawn:
                return self.duplicates(counts)
            return None if structure.once or (steady and exact and subject.strict) else unknown
        if self.collapsed(counts) or offenders.same_batches(window):
            return (
                self.duplicates(counts)
                if identity.whole or not steady or self._copied(counts)
                else unknown
            )
        if structure.once and not suspect_for(structure, "duplicate-samples"):
            many = counts.repeated.count > _FEW_TWINS * len(window)
            if many and identity.whole and (subject.strict or counts.copies > 1):
                return self.duplicates(counts, sure=False)
            return unknown if many and identity.whole else None
        if not steady and self._redrawn(counts, exact, whole):
            return self.duplicates(counts)
        if subject.strict or (counts.copies > 1 and (identity.whole or self._copied(counts))):
            return self.duplicates(counts, sure=False)
        return unknown

    def _copied(self, counts: Tally) -> bool:
        return counts.copies > 1 and bool(
            suspect_for(self.subject.structure, "duplicate-samples/copies")
        )

    def _redrawn(self, counts: Tally, exact: bool, whole: list[Window]) -> bool:
        """Twins in the data are the same in every pass; repeats from drawing are not."""
        window = self.window
        other = next(each for each in whole if each is not window)
        if counts.repeated.count <= (0 if exact and self.size else self.subject.batch_size // 4):
            return False
        twice = window.ids[counts.repeated.first]
        values, times = np.unique(other.ids[np.isin(other.ids, twice)], return_counts=True)
        again = np.isin(np.unique(twice), values[times > 1]).mean()
        # Augmentation can blank a few samples, and the last batch may drop a twin.
        return bool(again < 0.6) and not offenders.are_blank(self.subject, window, counts)

    def _source_has_as_many_twins(self, counts: Tally) -> bool:
        """Maps change the rows, but not which of them are alike."""
        source = self.subject.own_source
        return source is not None and 0 <= tally(
            source.own_fingerprints()
        ).distinct - counts.distinct <= source.size - len(self.window)

    def collapsed(self, counts: Tally) -> bool:
        draws = min(len(self.window), self.size or len(self.window))
        return self.subject.identity.telling and counts.distinct <= _COLLAPSED * draws

    def duplicates(
        self,
        counts: Tally,
        ids: np.ndarray | None = None,
        rows: np.ndarray | None = None,
        lost: str = "",
        sure: bool = True,
    ) -> Finding:
        window, first = self.window, int(counts.repeated.first[0])
        ids = window.ids if ids is None else ids
        if rows is None and self.size and window.whole and counts.distinct < self.size:
            lost = offenders.missing_numbers(ids, self.size) or (
                f"\n{self.size - counts.distinct:,} of the {self.size:,} are missing." * sure
            )
        if self.collapsed(counts) and counts.copies == 1 and not offenders.same_batches(window):
            message = (
                f"draws its {len(window):,} samples from only {counts.distinct:,} different ones."
            )
            fix = "check the sampler's weights and the range of the indices that it draws."
            return self._finding("collapsed-sampler", message, fix, position=first)
        copied = counts.copies > 1
        extent = f", each sample coming {counts.most} times" if counts.most == counts.copies else ""
        message = (
            f"has {count(counts.repeated.count, 'repeat')} among {count(len(window), 'sample')}"
            f"{extent}.\nRepeated: {offenders.repeated(window, counts.repeated, ids, rows)}.{lost}"
        )
        fix = "read the data once per epoch, and use each batch's index." if copied else _DRAW_ONCE
        if (
            window.run[0].samples != self.size
            and self.subject.recording.steps_per_epoch
            and self.subject.strict
        ):
            fix = "make the steps fit one pass: batch before repeating, and round the steps up."
        fix += "" if sure else " If the data itself holds identical rows, pass source= or key=."
        topics = ["duplicate-samples/copies"] * (copied or len(window) > (self.size or math.inf))
        return self._finding(
            "duplicate-samples", message, fix, *topics, "duplicate-samples", position=first
        )

    def _missing(self, size: int, lost: str) -> Finding:
        subject, short = self.subject, size - len(self.window)
        tail = short < subject.batch_size
        fix = "check the slice bounds, filters and counts on the way from the source."
        if subject.recording.steps_per_epoch and not self.window.run[-1].complete:
            fix = f"use steps_per_epoch={math.ceil(size / subject.batch_size)}."
            topics = ["missing-samples/steps"]
        else:
            fix = (
                "keep the last, partial batch."
                if tail and len(set(self.window.run[0].sizes.tolist())) == 1
                else fix
            )
            topics = [*["missing-samples/tail"] * tail, "missing-samples"]
            topics += ["missing-samples/count"] * (len(self.window) * 2 <= size)
        fix += f" To allow this, pass allow_dropped={short}." if tail and subject.strict else ""
        message = (
            f"has {len(self.window):,} of the {count(size, 'sample')}; {short:,} never came.{lost}"
        )
        return self._finding("missing-samples", message, fix, *topics, position=len(self.window))

    def _finding(
        self, code: str, message: str, fix: str, *topics: str, position: int = 0
    ) -> Finding:
        epoch, step = self.window.place(position)
        message = f"{self.window.name} {message}"
        return self.subject.finding(code, message, fix, *topics, epoch=epoch, step=step)


def _between_passes(subject: Subject, windows: list[Window]) -> Results:
    size, identity = subject.size, subject.identity
    if not size or len(windows) < 2 or identity.blind:
        return
    same = len({signature(window.ids) for window in windows}) == 1
    if subject.strict:
        sure = not identity.whole or suspect_for(subject.structure, "missing-samples/changing")
        if not same and sure and not subject.stated_source:
            total = distinct(np.concatenate([window.ids for window in windows]))
            if total > size:
                message = (
                    f"{names(windows)} hold different samples: {total:,} in all, not {size:,}."
                )
                fix = "choose the samples once, and shuffle after that."
                yield subject.finding("missing-samples", message, fix, "missing-samples/changing")
    elif same and subject.training and 0 < (dropped := size - len(windows[0])) and identity.telling:
        if windows[0].number is not None and size >= 2 * len(windows[0]):
            return
        message = (
            f"the same {count(dropped, 'sample')} of {size:,} never came, in {names(windows)}."
        )
        choices = chance.log_arrangements(np.array([dropped, size - dropped]))
        if choices * (len(windows) - 1) < chance.CONVINCING:
            yield MoreEpochs("missing-samples", message)
            return
        if (rows := subject.source_ids) is not None:
            message += offenders.missing(
                tally(subject.as_in_source(windows[0]), rows).missing, size
            )
        fix = "shuffle all the samples before the epoch is cut, or keep the last, partial batch."
        yield subject.finding(
            "missing-samples", message, fix, "missing-samples", "missing-samples/tail"
        )
