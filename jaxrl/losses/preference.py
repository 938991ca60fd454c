"""Computes losses on pairs of a chosen and a rejected completion. Each returns one loss a pair."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

PerPair = Float[Array, "pairs"]


class PairScores(NamedTuple):
    """Each side's score: a reward model's output or, in DPO, its tokens' sum of log-prob less the reference's."""

    chosen: PerPair
    rejected: PerPair
    chosen_tokens: Int[Array, "pairs"]
    rejected_tokens: Int[Array, "pairs"]
    margin: PerPair
    """By how much the chosen side should win."""


def sigmoid_loss(pairs: PairScores, beta: float) -> PerPair:
    """Computes the Bradley-Terry loss of reward models, which on log-ratios is DPO's (arXiv:2305.18290)."""
    return -jax.nn.log_sigmoid(beta * (pairs.chosen - pairs.rejected) - pairs.margin)


def ipo_loss(pairs: PairScores, beta: float) -> PerPair:
    """Computes IPO's loss (arXiv:2310.12036), on each side's mean over its tokens."""
    chosen = pairs.chosen / jnp.maximum(pairs.chosen_tokens, 1)
    rejected = pairs.rejected / jnp.maximum(pairs.rejected_tokens, 1)
    return jnp.square(chosen - rejected - 1 / (2 * beta))


def centering_loss(pairs: PairScores) -> PerPair:
    """Pulls scores towards a mean of 0, which a loss on differences leaves open (arXiv:2312.09244)."""
    return jnp.square(pairs.chosen + pairs.rejected)


PAIR_LOSSES = {"sigmoid": sigmoid_loss, "ipo": ipo_loss}
