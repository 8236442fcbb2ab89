"""Whether two functions agree on a batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline_checks.core.display import listing
from pipeline_checks.loaders.fingerprint import as_array, fingerprints
from pipeline_checks.recording.layout import name_of, output_leaves


def disagreement(
    f: Callable[[Any], Any], g: Callable[[Any], Any], batch: Any, rtol: float, atol: float
) -> str | None:
    """How the outputs of two functions differ, if they do."""
    # Copied, since the second call may write into what the first returned.
    a = {path: copy.deepcopy(as_array(leaf)) for path, leaf in output_leaves(f(batch)).items()}
    b = output_leaves(g(batch))
    if all(value is None for value in (*a.values(), *b.values())):
        raise TypeError("f and g returned nothing; pass functions that return their outputs.")
    if a.keys() != b.keys():
        ours, theirs = (listing(name_of(path, "output") for path in each) for each in (a, b))
        return f"f returns {ours}, but g returns {theirs}"
    for path in a:
        name, x, y = name_of(path, "output"), a[path], as_array(b[path])
        x, y = (np.asarray(v) if isinstance(v, int | float | np.number) else v for v in (x, y))
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            if fingerprints([x]) != fingerprints([y]):
                return f"{name} differs"
        elif x.shape != y.shape:
            return f"{name} has shape {x.shape} from f and {y.shape} from g"
        elif (wrong := ~np.isclose(x, y, rtol, atol)).any():
            gaps = np.where(wrong, np.nan_to_num(np.abs(x * 1.0 - y), nan=np.inf), -1)
            worst = tuple(int(i) for i in np.unravel_index(gaps.argmax(), x.shape))
            return (
                f"{int(wrong.sum()):,} of the {x.size:,} values of {name} differ, most at {worst}: "
                f"{x[worst]:.6g} from f and {y[worst]:.6g} from g"
            )
    return None
