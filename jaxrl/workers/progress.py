"""Tracks how far a run has come, and what is due there, in steps or in epochs."""

import dataclasses
import enum
import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.config.sections import Config
from jaxrl.losses.statistics import RewardMoments, ValueMoments


class RngStream(enum.IntEnum):
    """Keeps apart the random draws of one step. A stored run depends on these numbers."""

    ROLLOUT = 0
    REFILL = 1
    SHUFFLE = 2
    POLICY_DROPOUT = 3
    CRITIC_DROPOUT = 4
    ADAPTERS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progress:
    """All of a run's state that is not an array. A checkpoint stores these fields by name."""

    seed: int
    step: int = 0
    data_position: int = 0
    previous_position: int = 0
    """Where in the data the last step began."""
    pretrain_position: int = 0
    policy_updates: int = 0
    critic_updates: int = 0
    kl_coef: float
    reward_moments: RewardMoments
    value_moments: ValueMoments

    @classmethod
    def start(cls, config: Config) -> "Progress":
        return cls(
            seed=config.run.seed,
            kl_coef=config.algorithm.kl_coef,
            reward_moments=RewardMoments(),
            value_moments=ValueMoments(eps=config.critic.value_norm_eps),
        )

    def advanced(self, data_position: int) -> "Progress":
        """Returns the progress after one more step, which has read the data up to `data_position`."""
        return dataclasses.replace(
            self, step=self.step + 1, previous_position=self.data_position, data_position=data_position
        )

    def key(self, stream: RngStream) -> PRNGKeyArray:
        step_key = jax.random.fold_in(jax.random.key(self.seed), self.step)
        return jax.random.fold_in(step_key, stream)

    def rng(self, stream: RngStream) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.step, stream])


@dataclasses.dataclass(frozen=True)
class StepSchedule:
    """A run's length and intervals, which a config gives in steps or in epochs.

    Epochs are counted in rows drawn, those that are dropped or replaced included.
    """

    config: Config
    rows: int

    def epoch(self, progress: Progress) -> float:
        return progress.data_position / self.rows

    def total_steps(self, progress: Progress) -> int:
        """Returns the run's length in steps.

        A length in epochs gives an estimate, from the rows that steps have taken so far. It is exact at the end.
        """
        steps = self.config.run.steps
        prompts = self.config.rollout.prompts
        if isinstance(steps, int):
            return steps
        rows_left = self._rows_in(steps) - progress.data_position
        if rows_left < prompts:
            return max(progress.step, 1)
        rows_per_step = progress.data_position / progress.step if progress.step else prompts
        return progress.step + max(math.floor(rows_left / rows_per_step), 1)

    def is_finished(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps(progress)

    def is_due(self, every: int | str, progress: Progress) -> bool:
        """Returns whether an interval of `every` steps, or epochs, has just ended.

        Everything is due before the first step and after the last.
        """
        if progress.step == 0 or self.is_finished(progress):
            return True
        if isinstance(every, int):
            return every > 0 and progress.step % every == 0
        return progress.data_position // self._rows_in(every) > progress.previous_position // self._rows_in(every)

    def _rows_in(self, epochs: str) -> int:
        return max(round(float(epochs.split()[0]) * self.rows), 1)
