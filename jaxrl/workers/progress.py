"""How far a run has come, and what is due there, in steps or in epochs."""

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
        return dataclasses.replace(
            self, step=self.step + 1, previous_position=self.data_position, data_position=data_position
        )

    def key(self, purpose: RngStream) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), self.step), purpose)

    def rng(self, purpose: RngStream) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.step, purpose])


@dataclasses.dataclass(frozen=True)
class StepSchedule:
    """Epochs are counted in rows drawn, those that are dropped or replaced included."""

    config: Config
    rows: int

    def epoch(self, progress: Progress) -> float:
        return progress.data_position / self.rows

    def total_steps(self, progress: Progress) -> int:
        """A length in epochs gives an estimate, from the rows that steps have taken so far. It is exact at the end."""
        steps = self.config.run.steps
        prompts = self.config.rollout.prompts
        if isinstance(steps, int):
            return steps
        left = self._rows_in(steps) - progress.data_position
        if left < prompts:
            return max(progress.step, 1)
        per_step = progress.data_position / progress.step if progress.step else prompts
        return progress.step + max(math.floor(left / per_step), 1)

    def is_finished(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps(progress)

    def is_due(self, every: int | str, progress: Progress) -> bool:
        """Everything is due before the first step and after the last."""
        if progress.step == 0 or self.is_finished(progress):
            return True
        if isinstance(every, int):
            return every > 0 and progress.step % every == 0
        return progress.data_position // self._rows_in(every) > progress.previous_position // self._rows_in(every)

    def _rows_in(self, epochs: str) -> int:
        return max(round(float(epochs.split()[0]) * self.rows), 1)
