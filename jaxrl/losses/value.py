"""The critic's loss, per token."""

import jax.numpy as jnp

from jaxrl.losses.policy import Loss, PerToken


def value_loss(values: PerToken, old_values: PerToken, returns: PerToken, clip: float | None) -> Loss:
    """Half the squared error, which stops falling once a value has moved `clip` towards its return."""
    plain = jnp.square(values - returns)
    if clip is None:
        return plain / 2, {}
    bounded = jnp.square(old_values + jnp.clip(values - old_values, -clip, clip) - returns)
    # Within the clip the two differ only by rounding.
    is_clipped = (bounded > plain) & (jnp.abs(values - old_values) > clip)
    return jnp.where(is_clipped, bounded, plain) / 2, {"clip_fraction": is_clipped}
