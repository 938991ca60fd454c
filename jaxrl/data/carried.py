"""Defines what one step hands to the next under `rollout.max_staleness`: rollouts that are begun but not trained on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from jaxrl.data.turns import Turn


class CarriedEpisode(NamedTuple):
    turns: tuple[Turn, ...]
    partial: Turn | None
    """What the next turn has sampled so far."""
    is_over: bool


class CarriedRollout(NamedTuple):
    """The episodes of one step's prompts. The prompts themselves follow from the data's position."""

    key: UInt32[np.ndarray, "2"]
    """The data of its random key."""
    episodes: tuple[CarriedEpisode, ...]


# In the order of the data.
Carried = tuple[CarriedRollout, ...]
