"""Drawing one token from one row of logits."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

# A token is drawn in two stages, a block of the vocabulary and then a token within it. That is exact, and needs about
# a thousand random numbers instead of one for each token.
_BLOCK = 128


class Draw(NamedTuple):
    token: Array
    log_prob: Array
    """After the temperature, but before top-k and top-p."""
    entropy: Array


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 takes the likeliest token, and reports log-probs at temperature 1."""
    top_k: int = 0
    top_p: float = 1.0

    def draw(self, logits: Float[Array, "vocab"], key: PRNGKeyArray) -> Draw:
        logits = (logits - logits.max()) / (self.temperature or 1.0)
        weights = jnp.exp(logits)
        total = weights.sum()
        token = _categorical(self._filter(weights), key) if self.temperature else logits.argmax()
        entropy = jnp.log(total) - (weights * logits).sum() / total
        return Draw(token, logits[token] - jnp.log(total), entropy)

    def _filter(self, weights: Float[Array, "vocab"]) -> Float[Array, "vocab"]:
        """Zeroes the tokens that may not be drawn. A token that ties with one that is kept is kept too."""
        if not 0 < self.top_k < len(weights):
            return weights if self.top_p == 1 else jnp.where(weights >= _nucleus_floor(weights, self.top_p), weights, 0)
        likeliest, _ = jax.lax.top_k(weights, self.top_k)
        floor = likeliest.min() if self.top_p == 1 else _nucleus_floor(likeliest, self.top_p)
        return jnp.where(weights >= floor, weights, 0)


def _nucleus_floor(weights: Float[Array, "vocab"], share: float) -> Float[Array, ""]:
    """Returns the greatest weight such that those at or above it hold `share` of the total.

    Floats between 0 and 1 are ordered as their 30 low bits are, so it is found bit by bit, without a sort.
    """
    needed = share * weights.sum()

    def try_bit(index: Array, bits: Array) -> Array:
        candidate = bits | (1 << (29 - index))
        return jnp.where(jnp.sum(weights, where=weights >= candidate.view(jnp.float32)) >= needed, candidate, bits)

    return jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0)).view(jnp.float32)


def _categorical(weights: Float[Array, "vocab"], key: PRNGKeyArray) -> Array:
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + _BLOCK,))
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + noise[_BLOCK:])
    return block * _BLOCK + jnp.argmax(jnp.log(blocks[block]) + noise[:_BLOCK])
