"""Checks what rewards return, and reads forfeits and correctness from their scores. NaN stands for "not scored"."""

import dataclasses
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxrl.data.scores import Scores
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.errors import RewardError
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.correctness import correctness_rewards
from jaxrl.rewards.reward import RewardInput

# Losses are float32, and a critic's squares the scores.
_LARGEST = 1e15


def with_forfeits(scores: Scores, results: Iterable[EpisodeResult] | None, zero_reward_total: float) -> Scores:
    """Gives a lost episode the lowest score of all, and at most that of earning nothing. A void one gets none.

    Were lost ones left out, a model would gain by making its environment hang.
    """
    if results is None:
        return scores
    is_lost, is_void = np.array([(result.is_lost, result.is_void) for result in results]).T

    def forfeited(values: np.ndarray, ceiling: float = 0.0, applies: Any = True) -> np.ndarray:
        values = np.where(is_void, np.nan, values)
        return np.where(is_lost & applies, np.nanmin(values, initial=ceiling), values)

    parts = {label: forfeited(part, applies=scores.in_recipe[label]) for label, part in scores.parts.items()}
    return dataclasses.replace(scores, total=forfeited(scores.total, zero_reward_total), parts=parts)


def correctness_scores(
    scores: Scores, rewards: Sequence[RewardConfig], chosen: str | None
) -> tuple[Float[np.ndarray, "episodes"], Bool[np.ndarray, "episodes"]]:
    """Returns each episode's score by the reward that judges it, and whether its recipe has such a reward.

    Of several checkers, the first that gave a score counts.
    """
    values = np.full(len(scores.total), np.nan)
    is_judged = np.zeros(len(scores.total), bool)
    for episode in range(len(values)):
        recipe = [reward for reward in rewards if scores.in_recipe[reward.label][episode]]
        verdicts = [scores.parts[reward.label][episode] for reward in correctness_rewards(recipe, chosen)]
        values[episode] = next((score for score in verdicts if not np.isnan(score)), np.nan)
        is_judged[episode] = bool(verdicts)
    return values, is_judged


def read_result(
    result: Any, episodes: Sequence[RewardInput], title: str, dense_width: int
) -> tuple[Float[np.ndarray, "episodes"], Float[np.ndarray, "episodes dense_width"]]:
    """Returns each episode's score, and its list of scores if it has one, which a width of 0 does not allow."""
    dense = np.zeros((len(episodes), dense_width))
    if dense_width and isinstance(result, list | tuple | np.ndarray) and len(result) == len(episodes):
        entries = zip(result, episodes, dense, strict=True)
        result = [_last_score(value, episode, dense_row, title) for value, episode, dense_row in entries]
    complaint = f"{title} returned {reprlib.repr(result)}; it should return a list with a number or None for each"
    try:
        scores = np.array([np.nan if score is None else score.__float__() for score in result])
    except (TypeError, AttributeError, OverflowError):
        raise RewardError(f"{complaint} completion.") from None
    if len(scores) != len(episodes) or isinstance(result, dict | set):
        raise RewardError(f"{complaint} of the {len(episodes)} completions, and this has {len(scores)} entries.")
    too_large = np.flatnonzero(np.abs(scores) > _LARGEST)
    if too_large.size:
        raise RewardError(
            f"{title} returned {scores[too_large[0]]} for {episodes[too_large[0]].row.place}. "
            "A score must be finite and within 1e15 of zero; None means not scored."
        )
    return scores, dense


def _last_score(value: Any, episode: RewardInput, dense: np.ndarray, title: str) -> Any:
    """Writes a completion's list of scores into `dense`, and returns its last. A single score is passed on."""
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        return value
    try:
        scores = np.array(value, float)
    except (TypeError, ValueError):
        scores = np.empty(0)
    length = len(episode.ids)
    if scores.shape != (length + 1,) or not (np.abs(scores) <= _LARGEST).all():
        raise RewardError(
            f"{title} returned {reprlib.repr(value)} for {episode.row.place}. A dense reward is {length + 1} finite "
            f"numbers here: one for the bare prompt, and one after each of the {length} completion_ids."
        )
    dense[: len(scores)] = scores
    return scores[-1]
