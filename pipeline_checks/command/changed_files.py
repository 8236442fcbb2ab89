"""What the report says about the files that the script touched."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from pipeline_checks.core.display import listing, one_line
from pipeline_checks.undo.keeper import is_own_output
from pipeline_checks.undo.restore import Undone
from pipeline_checks.undo.unseen import Snapshot
from pipeline_checks.writes.change import with_folders


def shown(path: str) -> str:
    try:
        return one_line(path.removeprefix(os.getcwd() + os.sep))
    except FileNotFoundError:  # the script has removed the working folder, and it was made anew
        return one_line(path)


def _names(paths: Iterable[str]) -> str:
    return listing(map(shown, paths))


class ChangedFiles(NamedTuple):
    undone: Undone
    unseen: list[str] | None = None
    """What has changed though no write to it was seen. None where every write is seen."""
    searched_all: bool = True
    had_earlier_trouble: bool = False
    """Whether something that a killed run had changed could not be put back."""

    @classmethod
    def of(cls, undone: Undone, snapshot: Snapshot | None) -> Self:
        if snapshot is None:
            return cls(undone)
        known = {*undone.stayed, *undone.shared, *undone.failed}
        known |= {*undone.changed_by_another, *itertools.chain(*undone.changed_by_another.values())}
        known = {each for path in known for each in with_folders(path)}
        unseen = [p for p in snapshot.changes() if p not in known and not is_own_output(p)]
        return cls(undone, unseen, snapshot.is_whole)

    def troubles(self) -> Iterator[str]:
        """Each thing that is not as it was before the run."""
        for path, reason in self.undone.failed.items():
            yield f"{shown(path)} could not be put back: {one_line(reason)}."
        for path, beside in self.undone.changed_by_another.items():
            earlier = f" What it held before is in {_names(beside)}." if beside else ""
            yield f"Another program has also written to {shown(path)}, so it is left.{earlier}"
        if self.unseen:
            yield (
                "These changed during the run, by a writer that cannot be seen on this system, "
                f"and were not put back: {_names(self.unseen)}."
            )

    def sentences(self) -> Iterator[str]:
        undone, troubles = self.undone, list(self.troubles())
        yield from troubles
        if undone.restored:
            yield f"Put back: {_names(undone.restored)}."
        if undone.removed:
            yield f"Removed, since the script made them: {_names(undone.removed)}."
        if undone.shared:
            yield f"Another run of the command uses {_names(undone.shared)}, and will undo that."
        if not self.searched_all:
            yield "This folder is too big to search for writes that cannot be seen on this system."
        elif not (troubles or undone.shared or self.had_earlier_trouble):
            yield f"Your files{'' if self.unseen is None else ' in this folder'} are as they were."
        if undone.stayed:
            yield f"New, and kept since no training had begun: {_names(undone.stayed)}."

    def record(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self.undone), "unseen": self.unseen or []}
