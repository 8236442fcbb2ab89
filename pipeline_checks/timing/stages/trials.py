"""Tries the rewrites of a tf.data pipeline on the first samples of its data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from pipeline_checks.loaders.tensorflow import functions, stages
from pipeline_checks.loaders.tensorflow.recipe import Recipe, Step
from pipeline_checks.timing.stages import advice
from pipeline_checks.timing.stages.rewrites import REWRITES

_CHECKED_SAMPLES = 256


def _limited(recipe: Recipe, samples: int) -> Recipe:
    """One pass over the first samples, which are taken as early as their number is settled."""
    recipe = recipe.without("repeat")
    kinds = recipe.kinds
    batching = next((at for at, kind in enumerate(kinds) if kind in stages.BATCHING), len(kinds))
    settling = ("flat_map", "interleave", "filter", "skip", "shard")
    at = max((at + 1 for at in range(batching) if kinds[at] in settling), default=0)
    at = min(at, kinds.index("cache")) if "cache" in kinds and "skip" not in kinds else at
    take = Step("take", "", lambda data: data.take(samples))
    return recipe.with_steps(recipe.steps[:at], [take], recipe.steps[at:])


class Trials:
    def __init__(self, recipe: Recipe, samples: int) -> None:
        self._recipe, self._samples = recipe, samples
        self._checked = min(samples, _CHECKED_SAMPLES)
        source = recipe.source
        assert source.node is not None
        self._source_is_fixed = stages.has_fixed_order(source.node) and not any(
            functions.draws(node.function) or functions.calls_python(node.function)
            for node in stages.upstream(source.node)
        )
        held = source.node.dataset.take(self._checked).cache()
        self._held = Step(source.kind, "", lambda _: held)
        """What the data is checked on where the source itself changes from pass to pass."""
        self._fixed = {source.node: self._source_is_fixed}
        for at, step in enumerate(recipe.steps, 1):
            if step.node is None or functions.draws(step.node.function):
                break
            if functions.calls_python(step.node.function) and not self._repeats(at):
                break
            self._fixed[step.node] = (
                functions.is_repeatable(step.node.function) or step.kind == "map"
            )

    def _is_fixed(self, step: Step) -> bool:
        return step.node is not None and self._fixed.get(step.node, False)

    def _in_order(self, recipe: Recipe) -> Any:
        if not self._source_is_fixed:
            recipe = dataclasses.replace(recipe, source=self._held)
        return _limited(recipe.without("shuffle", "cache"), self._checked).build()

    def _repeats(self, steps: int) -> bool:
        """Python code can only be seen to be random by running it twice."""
        dataset = self._in_order(self._recipe.with_steps(self._recipe.steps[:steps]))
        with contextlib.suppress(Exception):
            return advice.have_same_data(advice.observed(dataset), advice.observed(dataset))
        return False

    def _up_to_chance(self, recipe: Recipe) -> Any:
        """No rewrite moves or changes a random step, so the data is compared before the first."""
        is_random = (s.node is not None and s.node not in self._fixed for s in recipe.steps)
        at = next((at for at, random in enumerate(is_random) if random), None)
        return advice.observed(self._in_order(recipe.with_steps(recipe.steps[:at])))

    @functools.cached_property
    def _original(self) -> Any:
        return self._up_to_chance(self._recipe)

    def _rewritten(self, code: str, recipe: Recipe) -> tuple[Recipe, str] | None:
        with contextlib.suppress(Exception):  # a function that cannot take batches, for one
            found = REWRITES[code](recipe, self._is_fixed)
            if found and advice.have_same_data(self._up_to_chance(found[0]), self._original):
                _limited(found[0], self._samples).build()
                return found
        return None

    def _gains(
        self,
        recipes: Collection[Recipe],
        seconds: float,
        pause: float = 0,
        over: Recipe | None = None,
    ) -> list[float]:
        over = over or self._recipe
        built = [_limited(each, self._samples).build() for each in (over, *recipes)]
        runs = [advice.timer(each, pause) for each in built]
        if "cache" in over.kinds:
            runs[0]()
        return advice.gains(runs, seconds) if recipes else []

    def suggestions(self, codes: Collection[str], seconds: float, pause: float) -> dict[str, str]:
        """The advice that paid alone, with the largest gain first, and then what paid on top."""
        found = {code: each for code in codes if (each := self._rewritten(code, self._recipe))}
        stepped = found.pop("prefetch", None)
        gains = dict(zip(found, self._gains([each for each, _ in found.values()], seconds / 2)))
        if stepped:
            found["prefetch"], (gains["prefetch"],) = stepped, self._gains(stepped[:1], 0, pause)
        good = [code for code in found if gains[code] >= advice.WORTH_CHANGING]
        good.sort(key=lambda code: -gains[code])
        alone = {code: advice.worded(found[code][1], gains[code], found[code][0]) for code in good}
        if "parallel-map" in codes and "parallel-map" not in good:
            return alone | self._parallel_behind_a_cache(good, seconds / 4)
        return alone

    def _parallel_behind_a_cache(self, good: Collection[str], seconds: float) -> dict[str, str]:
        """A cheap map, such as augmentation, only matters once the costly ones are cached."""
        cached, _ = self.followed(good)
        kinds = cached.kinds
        if "cache" in self._recipe.kinds or "cache" not in kinds:
            return {}
        found = self._rewritten("parallel-map", cached)
        if not found or "map" not in kinds[kinds.index("cache") :]:
            return {}
        (gain,) = self._gains(found[:1], seconds, over=cached)
        worded = advice.worded(f"with the cache in place, {found[1]}", gain, found[0])
        return {"parallel-map": worded} if gain >= advice.WORTH_CHANGING else {}

    def followed(self, codes: Collection[str]) -> tuple[Recipe, int]:
        """The pipeline with this advice taken, and how many pieces of it applied."""
        recipe, applied = self._recipe, 0
        # Larger batches change the training, so that is left to the user.
        for code in (code for code in REWRITES if code in codes and code != "larger-batches"):
            if new := self._rewritten(code, recipe):
                recipe, applied = new[0], applied + 1
        return recipe, applied

    def together(self, codes: Collection[str], seconds: float) -> str | None:
        recipe, applied = self.followed(codes)
        if applied < 2 or (gain := self._gains([recipe], seconds)[0]) < advice.WORTH_CHANGING:
            return None
        return f"Together: {gain:.1f} times as fast, as {recipe}"
