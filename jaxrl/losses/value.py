"""Computes the critic's loss, per token."""

import jax.numpy as jnp

from jaxrl.losses.policy import Loss, PerToken


def value_loss(values: PerToken, old_values: PerToken, returns: PerToken, clip: float | None) -> Loss:
    """Returns half the squared error, which stops falling once a value has moved `clip` towards its return."""
    unclipped = jnp.square(values - returns)
    if clip is None:
        return unclipped / 2, {}
    clipped = jnp.square(old_values + jnp.clip(values - old_values, -clip, clip) - returns)
    # Within the clip the two differ only by rounding.
    is_clipped = (clipped > unclipped) & (jnp.abs(values - old_values) > clip)
    return jnp.where(is_clipped, clipped, unclipped) / 2, {"clip_fraction": is_clipped}
