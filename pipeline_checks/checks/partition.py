"""Whether the ranks of one job divide the data among them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from pipeline_checks.checks import coverage, length
from pipeline_checks.checks.subject import KEY, Results, Subject
from pipeline_checks.checks.tally import among, distinct, signature, tally
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Unchecked
from pipeline_checks.recording.data import Column, Epoch, Recording
from pipeline_checks.recording.source import Source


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
    yield from length.same_length(shards)
    samples = whole.recording.epochs[0].samples
    padded = (
        allow_repeated
        and distinct(whole.windows[0].ids) < samples <= (whole.size or 0) + allow_repeated
    )
    if whole.size and not shared and not padded:
        yield from coverage.coverage(whole, allow_dropped)
    elif not whole.size and not first.strict:
        yield Unchecked(
            "missing-samples", "the number of samples is not known.", "size= or source="
        )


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


def _overlap(shards: Sequence[Subject], whole: Subject, allowed: int) -> Results:
    """`whole` is the shards merged."""
    identity, rows = whole.identity, whole.source_ids
    if identity.blind or whole.structure.resampled:
        yield Unchecked("shard-overlap", "the ranks' samples cannot be told apart.", KEY)
        return
    for number, epochs in enumerate(zip(*(shard.recording.epochs for shard in shards)), 1):
        ids = [identity.of(epoch) for epoch in epochs]
        total, union = sum(map(len, ids)), distinct(np.concatenate(ids))
        shared = sum(map(distinct, ids)) - union
        if rows is not None:
            shared = min(
                shared, tally(whole.as_in_source(whole.windows[number - 1]), rows).repeated.count
            )
        elif not identity.telling:
            clones = len({signature(each) for each in ids}) < len(ids) and union > 16
            steady = len({signature(window.ids) for window in whole.windows}) == 1
            redrawn = total == whole.size and not steady
            shared *= clones or redrawn or total >= 1.5 * (whole.size or total)
        elif not whole.strict and not whole.recording.keyed and shared < 0.02 * total:
            shared *= total > (whole.size or total)  # a few identical rows fall to different ranks
        if shared > allowed:
            pairs = [
                f"ranks {i} and {j} share {both:,}"
                for (i, ours), (j, theirs) in itertools.combinations(enumerate(ids[:16]), 2)
                if (both := distinct(ours[among(ours, theirs)]))
            ]
            lost = (
                f" {whole.size - union:,} go to no rank."
                if identity.telling and (whole.size or 0) > union
                else ""
            )
            padding = shared < len(shards)
            finding = shards[0].finding(
                "shard-overlap",
                f"in epoch {number} the ranks deliver {count(shared, 'sample')} that another rank "
                f"also does: {listing(pairs)}.{lost}",
                "give each rank its own shard, and shuffle after sharding or with one seed for all.",
                *["shard-overlap/padding"] * padding,
                epoch=number,
            )
            if padding:
                fix = f"if a sampler pads the ranks to one length, pass allow_repeated={len(shards) - 1}."
                finding = dataclasses.replace(finding, fix=fix)
            yield finding
            return
