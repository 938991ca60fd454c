"""What rewards return, checked and added up. NaN stands for "not scored"."""

import collections
import dataclasses
import reprlib
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.errors import RewardError
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.correctness import correctness_rewards
from jaxrl.rewards.reward import RewardInput

# Losses are float32, and a critic's squares the scores.
_LARGEST = 1e15


@dataclasses.dataclass(frozen=True)
class Scores:
    total: Float[np.ndarray, "episodes"]
    parts: dict[str, Float[np.ndarray, "episodes"]]
    """Each reward's own values, before its weight."""
    in_recipe: dict[str, Bool[np.ndarray, "episodes"]]
    """The episodes that each reward was asked about."""
    metrics: dict[str, float]
    """The means of what rewards gave `log_metric`."""
    extras: dict[str, list[Any]]
    """What rewards gave `log_extra`."""
    dense: Float[np.ndarray, "episodes actions+1"] | None = None
    """The total for the bare prompt and after each token. A reward that gives one score adds to the last."""

    @property
    def arrays(self) -> dict[str, Any]:
        """The fields that have a row for each episode."""
        return {name: getattr(self, name) for name in ("total", "parts", "in_recipe", "dense")}

    @staticmethod
    def join(pieces: Sequence["Scores"]) -> "Scores":
        metrics = collections.defaultdict[str, list](list)
        extras = collections.defaultdict[str, list](list)
        for piece in pieces:
            for name, value in piece.metrics.items():
                metrics[name] += [value] * len(piece.total)
            for name, values in piece.extras.items():
                extras[name] += values
        arrays = jax.tree.map(lambda *arrays: np.concatenate(arrays), *(piece.arrays for piece in pieces))
        # The tree's keys come back sorted.
        arrays["parts"] = {label: arrays["parts"][label] for label in pieces[0].parts}
        return Scores(**arrays, metrics={name: statistics.mean(it) for name, it in metrics.items()}, extras={**extras})

    def with_forfeits(self, episode_results: Iterable[EpisodeResult] | None, total_of_nothing: float) -> "Scores":
        """A lost episode gets the lowest score of all, and at most that of earning nothing. A void one gets none.

        Were lost ones left out, a model would gain by making its environment hang.
        """
        if episode_results is None:
            return self
        lost, void = np.array(
            [(episode_result.is_lost, episode_result.is_void) for episode_result in episode_results]
        ).T

        def forfeited(values: np.ndarray, ceiling: float = 0.0, applies: Any = True) -> np.ndarray:
            values = np.where(void, np.nan, values)
            return np.where(lost & applies, np.nanmin(values, initial=ceiling), values)

        parts = {label: forfeited(part, applies=self.in_recipe[label]) for label, part in self.parts.items()}
        total = forfeited(self.total, total_of_nothing)
        return dataclasses.replace(self, total=total, parts=parts)

    def with_unscored(self, recipes: Sequence[Collection[str]]) -> "Scores":
        """Appends an episode without any score for each of `recipes`."""
        blank = np.full(len(recipes), np.nan)
        parts = {label: np.append(part, blank) for label, part in self.parts.items()}
        in_recipe = {
            label: np.array([*asked, *(label in recipe for recipe in recipes)])
            for label, asked in self.in_recipe.items()
        }
        return Scores(np.append(self.total, blank), parts, in_recipe, self.metrics, self.extras)

    def correctness(
        self, rewards: Sequence[RewardConfig], chosen: str | None
    ) -> tuple[Float[np.ndarray, "episodes"], Bool[np.ndarray, "episodes"]]:
        """Returns each episode's score by the reward that judges it, and whether its recipe has such a reward.

        Of several checkers, the first that gave a score counts.
        """
        values = np.full(len(self.total), np.nan)
        is_judged = np.zeros(len(self.total), bool)
        for episode in range(len(values)):
            recipe = [reward for reward in rewards if self.in_recipe[reward.label][episode]]
            given = [self.parts[reward.label][episode] for reward in correctness_rewards(recipe, chosen)]
            values[episode] = next((score for score in given if not np.isnan(score)), np.nan)
            is_judged[episode] = bool(given)
        return values, is_judged


def mean_score(scores: np.ndarray) -> float:
    """Returns the mean of those that are scored; NaN if none is."""
    scored = scores[~np.isnan(scores)]
    return float(scored.mean()) if len(scored) else np.nan


def read_result(
    result: Any, episodes: Sequence[RewardInput], title: str, dense_width: int
) -> tuple[Float[np.ndarray, "episodes"], Float[np.ndarray, "episodes dense_width"]]:
    """Returns each episode's score, and its list of scores if it has one, which a width of 0 does not allow."""
    dense = np.zeros((len(episodes), dense_width))
    if dense_width and isinstance(result, list | tuple | np.ndarray) and len(result) == len(episodes):
        result = [_last_score(*entry, title) for entry in zip(result, episodes, dense, strict=True)]
    wrong = f"{title} returned {reprlib.repr(result)}; it should return a list with a number or None for each"
    try:
        scores = np.array([np.nan if score is None else score.__float__() for score in result])
    except (TypeError, AttributeError, OverflowError):
        raise RewardError(f"{wrong} completion.") from None
    if len(scores) != len(episodes) or isinstance(result, dict | set):
        raise RewardError(f"{wrong} of the {len(episodes)} completions, and this has {len(scores)} entries.")
    if (too_large := np.flatnonzero(np.abs(scores) > _LARGEST)).size:
        raise RewardError(
            f"{title} returned {scores[too_large[0]]} for {episodes[too_large[0]].row.place}. "
            "A score must be finite and within 1e15 of zero; None means not scored."
        )
    return scores, dense


def _last_score(given: Any, episode: RewardInput, dense: np.ndarray, title: str) -> Any:
    """Writes a completion's list of scores into `dense`, and returns its last. A single score is passed on."""
    if not (isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0):
        return given
    try:
        scores = np.array(given, float)
    except (TypeError, ValueError):
        scores = np.empty(0)
    length = len(episode.ids)
    if scores.shape != (length + 1,) or not (np.abs(scores) <= _LARGEST).all():
        raise RewardError(
            f"{title} returned {reprlib.repr(given)} for {episode.row.place}. A dense reward is {length + 1} finite "
            f"numbers here: one for the bare prompt, and one after each of the {length} completion_ids."
        )
    dense[: len(scores)] = scores
    return scores[-1]
