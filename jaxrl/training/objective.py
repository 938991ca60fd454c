"""The loss of one micro-batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from jaxrl.config.sections import AlgorithmConfig
from jaxrl.losses.aggregation import token_mean
from jaxrl.losses.kl import kl_estimate
from jaxrl.losses.policy import ppo_loss
from jaxrl.training.experience import Experience


def objective(
    algorithm: AlgorithmConfig, log_probs: Float[Array, "episodes actions"], batch: Experience, token_count: ScalarLike
) -> tuple[Array, dict[str, Array]]:
    """Returns the micro-batch's share of the loss and of each metric, as means over `token_count` tokens."""
    mask = jnp.asarray(batch.mask)
    # With one update for each rollout, these are the weights that sampled, so the old log-probs need no pass.
    old_log_probs = jax.lax.stop_gradient(log_probs)
    terms = {
        "loss": ppo_loss(log_probs, old_log_probs, jnp.asarray(batch.advantages), mask),
        "sampler_gap": jnp.abs(old_log_probs - batch.sampler_log_probs),
    }
    if batch.reference_log_probs is not None:
        terms["kl"] = kl_estimate(log_probs, jnp.asarray(batch.reference_log_probs), mask, algorithm.kl_estimator)
        terms["loss"] += algorithm.kl_coef * terms["kl"]
    metrics = {name: token_mean(values, mask, token_count) for name, values in terms.items()}
    return metrics["loss"], metrics
