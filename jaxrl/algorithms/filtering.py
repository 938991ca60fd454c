"""Chooses which completions are trained on: best-of-n, then dynamic sampling (DAPO, arXiv:2503.14476)."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.scores import Scores
from jaxrl.losses.advantages import has_spread
from jaxrl.losses.shaping import best_of
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.scores import correctness_scores


def filter_groups(
    scored_round: Callable[[Sequence[RolloutBatch]], RolloutBatch], config: Config
) -> tuple[RolloutBatch, RolloutBatch]:
    """Draws rounds until enough groups do not tie. Returns the batch that is kept, and all that was generated.

    `scored_round` is given the earlier rounds, and returns the next.
    """
    shaping = config.shaping
    wanted_groups = config.rollout.prompts
    group_size = config.rollout.group_size
    rounds: list[RolloutBatch] = []
    while True:
        rounds.append(scored_round(rounds))
        generated = RolloutBatch.concat(rounds)
        episodes = generated.episodes_by_group
        if shaping.best_of:
            best = best_of(generated.scores.total[episodes], generated.lengths[episodes], group_size)
            episodes = np.take_along_axis(episodes, best, axis=1)
        if not shaping.dynamic_rounds:
            return generated.take(episodes), generated
        is_untied = has_spread(_deciding_scores(generated.scores, config)[episodes])
        if is_untied.sum() >= wanted_groups or len(rounds) == shaping.dynamic_rounds:
            break

    # Groups that tie fill any shortfall, so that every step has the same shape.
    groups = np.sort(np.argsort(~is_untied, kind="stable")[:wanted_groups])
    metrics = {
        "dynamic/rounds": len(rounds),
        "dynamic/tied": 1 - is_untied.mean(),
        "dynamic/filled": is_untied[groups].mean(),
    }
    kept = generated.take(episodes[groups])
    return dataclasses.replace(kept, valid=np.repeat(is_untied[groups], group_size), metrics=metrics), generated


def _deciding_scores(scores: Scores, config: Config) -> np.ndarray:
    """Returns the scores in which a group must not tie."""
    name = config.shaping.dynamic_reward
    if not name:
        return scores.total
    values, is_judged = correctness_scores(scores, config.rewards, RewardConfig(name=name).label)
    return np.where(is_judged, values, scores.total)
