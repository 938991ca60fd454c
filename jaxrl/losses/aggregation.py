"""From per-token values to one number."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, ScalarLike


def token_mean(
    values: Float[Array, "episodes actions"], mask: Bool[Array, "episodes actions"], token_count: ScalarLike
) -> Float[Array, ""]:
    """Returns these tokens' share of a mean over `token_count` tokens; a mean over nothing is 0.

    The count covers the whole optimiser batch, so the shares of its micro-batches add up to the mean.
    """
    return jnp.sum(values, where=mask) / jnp.maximum(token_count, 1)
