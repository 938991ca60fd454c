"""Scored rollouts: choosing among them, and the figures that describe them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxrl.config.sections import Config
from jaxrl.data.rows import Row
from jaxrl.losses.advantages import has_spread
from jaxrl.losses.shaping import best_of
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.scores import Scores, mean_score
from jaxrl.rollout.episodes import episode_metrics
from jaxrl.rollout.requests import Rollout


@dataclasses.dataclass(frozen=True)
class Samples:
    rows: Sequence[Row]
    """One for each group."""
    rollout: Rollout
    texts: Sequence[str]
    scores: Scores

    @property
    def episodes(self) -> Int[np.ndarray, "prompts group"]:
        return np.arange(len(self.texts)).reshape(len(self.rows), -1)

    def take(self, episodes: Int[np.ndarray, "prompts group"]) -> "Samples":
        """Each row of `episodes` becomes a group, and has to come from one."""
        groups = episodes[:, 0] // self.rollout.group_size
        flat = episodes.ravel()
        return Samples(
            [self.rows[group] for group in groups],
            self.rollout.take(episodes),
            [self.texts[episode] for episode in flat],
            dataclasses.replace(self.scores, **jax.tree.map(lambda array: array[flat], self.scores.arrays)),
        )

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        return Samples(
            [row for part in parts for row in part.rows],
            Rollout.join([part.rollout for part in parts]),
            [text for part in parts for text in part.texts],
            Scores.join([part.scores for part in parts]),
        )


@dataclasses.dataclass(frozen=True)
class Selection:
    kept: Samples
    counts: Bool[np.ndarray, "episodes"]
    """False for groups that tie, and are there only to fill the rollout."""
    drawn: Samples
    metrics: dict[str, float]


def select(draw: Callable[[int], Samples], config: Config) -> Selection:
    """Best-of-n, then dynamic sampling (DAPO, arXiv:2503.14476). `draw` gives each round's samples."""
    shaping = config.shaping
    wanted = config.rollout.prompts
    size = config.rollout.group_size
    rounds: list[Samples] = []
    while True:
        rounds.append(draw(len(rounds)))
        drawn = Samples.join(rounds)
        episodes = drawn.episodes
        scores = drawn.scores
        if shaping.best_of:
            best = best_of(scores.total[episodes], drawn.rollout.length[episodes], size)
            episodes = np.take_along_axis(episodes, best, axis=1)
        if not shaping.dynamic_rounds:
            return Selection(drawn.take(episodes), np.ones(episodes.size, bool), drawn, {})
        teaches = has_spread(_deciding_scores(scores, config)[episodes])
        if teaches.sum() >= wanted or len(rounds) == shaping.dynamic_rounds:
            groups = np.sort(np.argsort(~teaches, kind="stable")[:wanted])
            metrics = {
                "dynamic/rounds": len(rounds),
                "dynamic/tied": 1 - teaches.mean(),
                "dynamic/filled": teaches[groups].mean(),
            }
            return Selection(drawn.take(episodes[groups]), np.repeat(teaches[groups], size), drawn, metrics)


def _deciding_scores(scores: Scores, config: Config) -> np.ndarray:
    if not (name := config.shaping.dynamic_reward):
        return scores.total
    values, is_judged = scores.correctness(config.rewards, RewardConfig(name=name).label)
    return np.where(is_judged, values, scores.total)


def sample_metrics(samples: Samples, config: Config) -> dict[str, float]:
    rollout = samples.rollout
    scores = samples.scores
    mean = mean_score(scores.total)
    metrics = (
        scores.metrics
        | episode_metrics(rollout)
        | {
            "reward/mean": mean,
            "reward/std": mean_score((scores.total - mean) ** 2) ** 0.5,
            **{
                f"reward/{label}": mean_score(part)
                for label, part in scores.parts.items()
                if scores.in_recipe[label].any()
            },
            "reward/unscored": int(np.isnan(scores.total).sum()),
            "entropy": float(rollout.entropy.sum() / rollout.length.sum()),
            "completion/length": float(rollout.length.mean()),
        }
    )
    if drafted := rollout.drafts[:, 0].sum():
        metrics["draft/acceptance"] = float(rollout.drafts[:, 1].sum() / drafted)
    if rollout.group_size > 1 and config.algorithm.uses_scores:
        metrics["reward/tied_groups"] = float(1 - has_spread(scores.total[samples.episodes]).mean())
    return metrics if config.rollout.ignore_eos else metrics | {"completion/truncated": float(rollout.truncated.mean())}
