"""Estimates the KL divergence from the reference, per sampled token (joschu.net/blog/kl-approx.html)."""

from typing import Literal

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

KLEstimator = Literal["k1", "k2", "k3"]


def kl_estimate(
    log_probs: Array, reference_log_probs: ArrayLike, mask: ArrayLike, estimator: KLEstimator
) -> Float[Array, "episodes actions"]:
    """Returns k1 = d, k2 = d^2 / 2 or k3 = exp(-d) - 1 + d, where d is the log-ratio of policy to reference.

    k3 is capped at 10, so that one token which the policy has all but abandoned cannot swamp a batch.
    """
    log_ratio = jnp.where(mask, log_probs - reference_log_probs, 0.0)
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return jnp.square(log_ratio) / 2
    bounded = jnp.clip(-log_ratio, -20, 20)
    return jnp.minimum(jnp.expm1(bounded) - bounded, 10)


def adapted_kl_coef(coef: float, kl: float, *, target: float, episodes: int, horizon: int) -> float:
    """Moves the KL weight so as to bring the divergence to `target` (arXiv:1909.08593)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * episodes / horizon)
