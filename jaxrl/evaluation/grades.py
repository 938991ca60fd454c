"""Decides which of an evaluation's answers are right."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Float

from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.scores import Scores
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.correctness import CHECKERS
from jaxrl.rewards.scores import correctness_scores


@dataclasses.dataclass(frozen=True)
class Grades:
    """The scores of each answer and, after those, of each that is missing because its prompt was left out."""

    scores: Scores
    accuracy: Float[np.ndarray, "episodes"]
    """The score by the reward that judges correctness."""
    is_judged: Bool[np.ndarray, "episodes"]
    """Whether there is such a reward."""

    @functools.cached_property
    def score(self) -> Float[np.ndarray, "episodes"]:
        """The accuracy or, where there is none, the whole reward."""
        return np.where(self.is_judged, self.accuracy, self.scores.total)


def grade(batch: RolloutBatch, left_out: Sequence[Collection[str]], config: Config) -> Grades:
    """Grades a scored batch. `left_out` has the recipe of each prompt that was not answered."""
    scores = batch.scores.with_unscored([recipe for recipe in left_out for _ in range(batch.group_size)])

    def is_believed(reward: RewardConfig) -> bool:
        """Returns False for a reward that was only guessed to judge correctness, and scores outside 0 to 1."""
        part = scores.parts[reward.label]
        is_known = reward.name in CHECKERS or reward.label == config.eval_reward or config.run.keeps_most_accurate
        return is_known or not ((part < 0) | (part > 1)).any()

    accuracy, is_judged = correctness_scores(scores, config.rewards, config.eval_reward)
    _, has_believed = correctness_scores(scores, list(filter(is_believed, config.rewards)), config.eval_reward)
    is_judged &= has_believed
    return Grades(scores, np.where(is_judged, accuracy, np.nan), is_judged)
