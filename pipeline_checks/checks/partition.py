"""Whether the ranks of one job divide the data among them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from pipeline_checks.checks import coverage
from pipeline_checks.checks.passes import Window, epochs_as_windows
from pipeline_checks.checks.subject import KEY, Results, Subject
from pipeline_checks.checks.tally import among, distinct, signature, tally
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Column, Epoch, Recording
from pipeline_checks.recording.source import Source

_FEW_TWINS = 0.02
_RANKS_SHOWN = 16


def partition(
    shards: Sequence[Subject],
    size: int | None,
    source: Source | None,
    allow_dropped: int = 0,
    allow_repeated: int = 0,
) -> Results:
    first, ranks = shards[0], len(shards)
    if any(shard.recording.cut for shard in shards):
        yield Unchecked("shard-overlap", "the ranks were not read to the end.", "more max_seconds=")
        return
    whole = dataclasses.replace(
        first,
        recording=_merged([shard.recording for shard in shards]),
        stated_size=size,
        stated_source=source,
        origin=None,
    )
    if first.training and not first.strict:
        # Samplers pad or cut the ranks to one length, and each rank may drop a partial batch.
        seams = (first.recording.steps_per_epoch is not None) * ranks * first.batch_size
        allow_repeated, allow_dropped = ranks - 1 + seams, (ranks - 1) * first.batch_size + seams
    shared = list(_overlap(shards, whole, allow_repeated))
    yield from shared
    yield from _same_length(shards)
    if not whole.size:
        if not first.strict:
            reason = "the number of samples is not known."
            yield Unchecked("missing-samples", reason, "size= or source=")
    elif not shared:
        yield from _covered(whole, whole.size, allow_dropped, allow_repeated)


def _repeated_and_missing(whole: Subject, window: Window, size: int) -> tuple[int, int]:
    """The second is negative if there are samples that should not be there at all."""
    if (rows := whole.source_ids) is not None:
        counts = tally(whole.as_in_source(window), rows)
        if not counts.unknown.count:
            return counts.repeated.count, counts.missing.count
    if whole.identity.telling:
        different = distinct(window.ids)
        return len(window) - different, size - different
    return max(len(window) - size, 0), max(size - len(window), 0)


def _covered(whole: Subject, size: int, allow_dropped: int, allow_repeated: int) -> Results:
    """Coverage by all ranks together, where a few repeats may pad them to one length."""
    counts = [_repeated_and_missing(whole, w, size) for w in whole.windows if allow_repeated]
    padded = 0 < max((repeated for repeated, _ in counts), default=0) <= allow_repeated
    if not padded or any(missing < 0 for _, missing in counts):
        yield from coverage.coverage(whole, allow_dropped)
        return
    allow_dropped += 0 if whole.strict else whole.batch_size - 1
    for window, (_, missing) in zip(whole.windows, counts):
        if missing > allow_dropped:
            yield whole.finding(
                "missing-samples",
                f"in {window.name}, {missing:,} of the {count(size, 'sample')} go to no rank.",
                f"check each rank's slice bounds. To allow this, pass allow_dropped={missing}.",
                *["missing-samples/tail"] * (missing < whole.batch_size),
                "missing-samples",
                epoch=window.first_epoch,
            )
            return


def _merged(recordings: Sequence[Recording]) -> Recording:
    """All ranks' samples as one pipeline's."""

    def join(epochs: Sequence[Epoch]) -> Epoch:
        columns = {
            path: Column(np.concatenate([epoch.columns[path].hashes for epoch in epochs]))
            for path in epochs[0].columns
        }
        keys = None if epochs[0].keys is None else np.concatenate([e.ids for e in epochs])
        return Epoch(np.concatenate([epoch.sizes for epoch in epochs]), columns, keys, True, True)

    first = recordings[0]
    if any(
        each.keyed != first.keyed or each.epochs[0].columns.keys() != first.epochs[0].columns.keys()
        for each in recordings
    ):
        raise ValueError("The shards' batches differ in their fields or key=; pass like pipelines.")
    structure = dataclasses.replace(first.structure, size=first.structure.total, passes=1)
    epochs = [join(each) for each in zip(*(recording.epochs for recording in recordings))]
    return dataclasses.replace(first, epochs=epochs, structure=structure, steps_per_epoch=None)


def _shared(whole: Subject, number: int, ids: list[np.ndarray]) -> int:
    """How many of one epoch's deliveries another rank also makes, less the data's own twins."""
    total, union = sum(map(len, ids)), distinct(np.concatenate(ids))
    shared, size = sum(map(distinct, ids)) - union, whole.size or total
    if (rows := whole.source_ids) is not None:
        window = epochs_as_windows(whole.recording, whole.identity)[number - 1]
        return min(shared, tally(whole.as_in_source(window), rows).repeated.count)
    if not whole.identity.telling:
        clones = len({signature(each) for each in ids}) < len(ids) and union > 16
        steady = len({signature(window.ids) for window in whole.windows}) == 1
        redrawn = total == whole.size and not steady
        return shared if clones or redrawn or total >= 1.5 * size else 0
    few_twins = not whole.recording.keyed and shared < _FEW_TWINS * total and total <= size
    return 0 if few_twins and not whole.strict else shared


def _overlap(shards: Sequence[Subject], whole: Subject, allowed: int) -> Results:
    """`whole` is the shards merged."""
    identity = whole.identity
    if identity.blind or whole.structure.resampled or _padded_differently(shards):
        yield Unchecked("shard-overlap", "the ranks' samples cannot be told apart.", KEY)
        return
    for number, epochs in enumerate(zip(*(shard.recording.epochs for shard in shards)), 1):
        ids = [identity.of(epoch) for epoch in epochs]
        if (shared := _shared(whole, number, ids)) <= allowed:
            continue
        pairs = [
            f"ranks {i} and {j} share {both:,}"
            for (i, ours), (j, theirs) in itertools.combinations(enumerate(ids[:_RANKS_SHOWN]), 2)
            if (both := distinct(ours[among(ours, theirs)]))
        ]
        lost = (whole.size or 0) - distinct(np.concatenate(ids)) if identity.telling else 0
        message = (
            f"in epoch {number} the ranks deliver {count(shared, 'sample')} that another rank also "
            f"does{': ' * bool(pairs)}{listing(pairs)}." + f" {lost:,} go to no rank." * (lost > 0)
        )
        if shared < len(shards):
            fix = f"if a sampler pads the ranks to one length, pass allow_repeated={shared}."
            yield Finding("shard-overlap", message, fix, epoch=number)
        else:
            fix = "give each rank its own shard, and shuffle after sharding or with one seed."
            yield shards[0].finding("shard-overlap", message, fix, epoch=number)
        return


def _padded_differently(shards: Sequence[Subject]) -> bool:
    """Ranks that record apart may take different values for padding, and so hash differently."""
    leaves = [leaf for shard in shards for leaf in shard.recording.leaves.values() if leaf.padding]
    differ = len({(leaf.path, leaf.padding) for leaf in leaves}) > len({x.path for x in leaves})
    return differ and not shards[0].recording.keyed


def _same_length(shards: Sequence[Subject]) -> Results:
    for number, epochs in enumerate(zip(*(shard.recording.epochs for shard in shards)), 1):
        steps = [epoch.steps for epoch in epochs]
        if len(set(steps)) > 1:
            yield Finding(
                "uneven-shards",
                f"in epoch {number} the ranks take {listing(f'{n:,}' for n in steps)} steps.",
                "shard by sample instead of by file, or give every rank the same number of steps.",
                f"Rank {steps.index(min(steps))} stops first, and the others then wait for it at "
                "the next reduction.",
                epoch=number,
                step=min(steps) + 1,
            )
            return
