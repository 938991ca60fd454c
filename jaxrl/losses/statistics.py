"""Keeps running statistics of rewards and of returns, as plain floats that a checkpoint stores."""

import dataclasses
import math
from typing import Literal

import numpy as np

ValueNorm = Literal["exp", "ma"]


@dataclasses.dataclass(frozen=True)
class RewardMoments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared deviations from the mean."""

    def including(self, rewards: np.ndarray) -> "RewardMoments":
        if not rewards.size:
            return self
        count = self.count + rewards.size
        shift = float(rewards.mean()) - self.mean
        squares = self.squares + rewards.size * (float(rewards.var()) + shift**2 * self.count / count)
        return RewardMoments(count, self.mean + shift * rewards.size / count, squares)

    @property
    def std(self) -> float:
        """The standard deviation with Bessel's correction, or 1 while there is no spread to divide by."""
        std = math.sqrt(self.squares / max(self.count - 1, 1))
        return std if std >= 1e-8 else 1.0


@dataclasses.dataclass(frozen=True)
class ValueMoments:
    """Weighted sums of 1, of returns and of their squares. A critic predicts in units of their mean and std."""

    weight: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    eps: float = 1e-5
    """The least weight that the sums are divided by."""

    def including(self, returns: np.ndarray, kind: ValueNorm, decay: float) -> "ValueMoments":
        """Returns the moments with one more batch of returns.

        `exp` forgets earlier batches by `decay`; `ma` weighs every token ever seen alike.
        """
        if not returns.size:
            return self
        kept, added = (decay, 1 - decay) if kind == "exp" else (1, returns.size)
        return dataclasses.replace(
            self,
            weight=kept * self.weight + added,
            total=kept * self.total + added * float(returns.mean()),
            squares=kept * self.squares + added * float(np.square(returns).mean()),
        )

    @property
    def mean(self) -> float:
        return self.total / max(self.weight, self.eps)

    @property
    def std(self) -> float:
        return math.sqrt(max(self.squares / max(self.weight, self.eps) - self.mean**2, 0.01))

    def normalise(self, returns: np.ndarray) -> np.ndarray:
        return np.clip((returns - self.mean) / self.std, -5, 5)

    def denormalise(self, values: np.ndarray) -> np.ndarray:
        return values * self.std + self.mean
