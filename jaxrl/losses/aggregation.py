"""Aggregates per-token values into one number.

Every aggregation is a weighted sum with one weight an episode. The weights are worked out for the whole minibatch, so
the sums of its micro-batches add up to its loss however it is split.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def episode_weights(
    tokens: Int[np.ndarray, "episodes"], aggregation: Aggregation = "token-mean", *, limit: int = 1, shards: int = 1
) -> Float[np.ndarray, "episodes"]:
    """Returns each episode's weight in the sum that `aggregation` names.

    `tokens` counts each episode's unmasked tokens, and `limit` is the most that one may have. With `shards`, that many
    runs of episodes are each aggregated alone, and then averaged.
    """
    if shards > 1:
        parts = np.array_split(tokens, shards)
        return np.concatenate([episode_weights(part, aggregation, limit=limit) for part in parts]) / shards
    episodes = np.count_nonzero(tokens)
    denominator = {
        "token-mean": tokens.sum(),
        "seq-mean-token-sum": episodes,
        "seq-mean-token-mean": episodes * tokens,
        "seq-mean-token-sum-norm": episodes * limit,
    }[aggregation]
    return ((tokens > 0) / np.maximum(denominator, 1)).astype(np.float32)


def weighted_sum(values: ArrayLike, mask: ArrayLike, weights: ArrayLike) -> Float[Array, ""]:
    """Sums the unmasked `values` (`[episodes, actions]`), weighting each episode by `weights` (`[episodes]`)."""
    return jnp.sum(jnp.where(mask, values, 0.0).sum(1) * weights)
