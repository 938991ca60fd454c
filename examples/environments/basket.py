"""An environment in the form that TRL's `environment_factory` takes. `configs/trl-environment.yaml` trains on it."""

import random


class Basket:
    def reset(self, **row) -> str:
        self.apples = random.randint(0, 9)
        self.wanted = self.apples + random.randint(1, 9)
        return f"The basket holds {self.apples} apples. Add apples until it holds {self.wanted}."

    def add_apples(self, count: int) -> str:
        """Puts apples in the basket.

        Args:
            count: How many to add.
        """
        self.apples += count
        return f"The basket now holds {self.apples} apples."

    def get_reward(self) -> float:
        return float(self.apples == self.wanted)
