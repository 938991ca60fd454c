"""From rewards to advantages."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def group_advantages(rewards: Float[Array, "prompts group"], *, eps: float = 1e-6) -> Float[Array, "prompts group"]:
    """Returns `(reward - mean) / (std + eps)` within each group, with Bessel's correction (GRPO, arXiv:2402.03300).

    A NaN reward is unscored: it is left out of its group's statistics and gets 0.
    """
    scored = ~jnp.isnan(rewards)
    count = scored.sum(-1, keepdims=True)
    # The float mean of equal rewards need not equal them, and dividing by the std would blow that error up.
    # Differences from one member of the group are exactly 0 instead.
    shifted = jnp.where(scored, rewards - jnp.nanmin(rewards, axis=-1, keepdims=True), 0.0)
    deviations = jnp.where(scored, shifted - shifted.sum(-1, keepdims=True) / jnp.maximum(count, 1), 0.0)
    variance = jnp.square(deviations).sum(-1, keepdims=True) / jnp.maximum(count - 1, 1)
    return deviations / (jnp.sqrt(variance) + eps)
