"""Defines `Scores`, the rewards' scores for a batch of episodes. NaN stands for "not scored"."""

import collections
import dataclasses
import statistics
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int


@dataclasses.dataclass(frozen=True)
class Scores:
    total: Float[np.ndarray, "episodes"]
    """The weighted sum of the rewards."""
    parts: dict[str, Float[np.ndarray, "episodes"]] = dataclasses.field(default_factory=dict)
    """Each reward's own values, before its weight."""
    in_recipe: dict[str, Bool[np.ndarray, "episodes"]] = dataclasses.field(default_factory=dict)
    """The episodes that each reward was asked about. A row's recipe is the set of rewards that apply to it."""
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """The means of what rewards gave `log_metric`."""
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """What rewards gave `log_extra`."""
    dense: Float[np.ndarray, "episodes actions+1"] | None = None
    """The total for the bare prompt and after each token. A reward that gives one score adds to the last."""

    def take(self, episodes: Int[np.ndarray, "episodes"]) -> "Scores":
        """Returns the scores of some episodes. `metrics` and `extras` stay those of all."""
        arrays = jax.tree.map(lambda array: array[episodes], self._arrays)
        return dataclasses.replace(self, **arrays)

    @staticmethod
    def concat(pieces: Sequence["Scores"]) -> "Scores":
        """Joins the scores of several batches. `metrics` become means over all their episodes."""
        metrics = collections.defaultdict[str, list](list)
        extras = collections.defaultdict[str, list](list)
        for piece in pieces:
            for name, value in piece.metrics.items():
                metrics[name] += [value] * len(piece.total)
            for name, values in piece.extras.items():
                extras[name] += values
        arrays = jax.tree.map(lambda *arrays: np.concatenate(arrays), *(piece._arrays for piece in pieces))
        # The tree's keys come back sorted.
        arrays["parts"] = {label: arrays["parts"][label] for label in pieces[0].parts}
        means = {name: statistics.mean(values) for name, values in metrics.items()}
        return Scores(**arrays, metrics=means, extras=dict(extras))

    def with_unscored(self, recipes: Sequence[Collection[str]]) -> "Scores":
        """Appends an episode without any score for each of `recipes`."""
        blank = np.full(len(recipes), np.nan)
        parts = {label: np.append(part, blank) for label, part in self.parts.items()}
        in_recipe = {
            label: np.array([*asked, *(label in recipe for recipe in recipes)])
            for label, asked in self.in_recipe.items()
        }
        return Scores(np.append(self.total, blank), parts, in_recipe, self.metrics, self.extras)

    @property
    def _arrays(self) -> dict[str, Any]:
        return {"total": self.total, "parts": self.parts, "in_recipe": self.in_recipe, "dense": self.dense}


def mean_score(scores: np.ndarray) -> float:
    """Returns the mean of those that are scored; NaN if none is."""
    scored = scores[~np.isnan(scores)]
    return float(scored.mean()) if len(scored) else np.nan
