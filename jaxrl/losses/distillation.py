"""Computes the divergence between a teacher and a student, over the teacher's likeliest tokens."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Divergence = Literal["forward", "reverse", "jensen_shannon"]
LogProbs = Float[Array, "*tokens outcomes"]

# In float32, a smaller remainder of 1 is rounding.
_LEAST_REST = 1e-7


def top_k_divergence(student: LogProbs, teacher: LogProbs, divergence: Divergence) -> Float[Array, "*tokens"]:
    """Takes both models' log-probs of the same k tokens. All other tokens together count as one more outcome."""
    student = _with_rest(student)
    teacher = _with_rest(teacher)
    if divergence == "forward":
        return _kl(teacher, student)
    if divergence == "reverse":
        return _kl(student, teacher)
    mixture = jnp.logaddexp(student, teacher) - math.log(2)
    return (_kl(teacher, mixture) + _kl(student, mixture)) / 2


def _with_rest(log_probs: LogProbs) -> LogProbs:
    log_mass = jnp.minimum(jax.nn.logsumexp(log_probs, -1, keepdims=True), -_LEAST_REST)
    return jnp.concatenate([log_probs, jnp.log(-jnp.expm1(log_mass))], -1)


def _kl(first: LogProbs, second: LogProbs) -> Float[Array, "*tokens"]:
    return (jnp.exp(first) * (first - second)).sum(-1)
