"""Policy losses, per token."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def ppo_loss(
    log_probs: Float[Array, "episodes actions"],
    old_log_probs: Float[Array, "episodes actions"],
    advantages: Float[Array, "episodes actions"],
    mask: Bool[Array, "episodes actions"],
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Float[Array, "episodes actions"]:
    """Returns PPO's clipped surrogate (arXiv:1707.06347), and 0 at masked tokens, whatever they hold."""
    ratio = jnp.exp(jnp.clip(jnp.where(mask, log_probs - old_log_probs, 0.0), -20, 20))
    advantages = jnp.where(mask, advantages, 0.0)
    return jnp.maximum(-advantages * ratio, -advantages * jnp.clip(ratio, 1 - clip_low, 1 + clip_high))
