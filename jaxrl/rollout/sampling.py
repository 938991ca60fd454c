"""Drawing one token from one row of logits."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl.rollout.config import RolloutConfig

# A token is drawn in two stages, a block of the vocabulary and then a token within it. That is exact, and needs about
# a thousand random numbers instead of one for each token.
_BLOCK = 128


class Draw(NamedTuple):
    token: Array
    log_prob: Array
    """After the temperature, but before any filter or penalty."""
    entropy: Array


class Context(NamedTuple):
    """What a draw depends on, beside its logits."""

    seen: Int[Array, "tokens"]
    """The ids of the prompt and of the completion so far, in any order and with any repeats."""
    place: Int[Array, ""]
    stops: Bool[Array, "vocab"]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The fields are those of `RolloutConfig`, and act in the order that transformers gives them."""

    temperature: float = 1.0
    """0 takes the likeliest token, and reports log-probs at temperature 1."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    first_token_temperature: float | None = None
    min_new_tokens: int = 0

    @classmethod
    def of(cls, config: RolloutConfig) -> "Sampling":
        return cls(**{field.name: getattr(config, field.name) for field in dataclasses.fields(cls)})

    def draw(self, logits: Float[Array, "vocab"], key: PRNGKeyArray, context: Context) -> Draw:
        token = (
            categorical(self._weights(logits, context), key)
            if self.temperature
            else self._steer(logits, context).argmax()
        )
        return self.describe(logits, token)

    def probabilities(self, logits: Float[Array, "vocab"], context: Context) -> Float[Array, "vocab"]:
        """Returns the distribution that `draw` follows."""
        if not self.temperature:
            return jax.nn.one_hot(self._steer(logits, context).argmax(), len(logits))
        weights = self._weights(logits, context)
        return weights / weights.sum()

    def describe(self, logits: Float[Array, "vocab"], token: Array) -> Draw:
        logits = (logits - logits.max()) / (self.temperature or 1.0)
        weights = jnp.exp(logits)
        total = weights.sum()
        return Draw(token, logits[token] - jnp.log(total), jnp.log(total) - (weights * logits).sum() / total)

    def _weights(self, logits: Float[Array, "vocab"], context: Context) -> Float[Array, "vocab"]:
        steered, first = self._steer(logits, context), self.first_token_temperature
        temperature = jnp.where(context.place == 0, first, self.temperature) if first else self.temperature
        return self._filter(jnp.exp((steered - steered.max()) / temperature))

    def _steer(self, logits: Float[Array, "vocab"], context: Context) -> Float[Array, "vocab"]:
        if (penalty := self.repetition_penalty) != 1:
            seen = logits[context.seen]
            logits = logits.at[context.seen].set(jnp.where(seen > 0, seen / penalty, seen * penalty))
        if self.min_new_tokens:
            logits = jnp.where(context.stops & (context.place < self.min_new_tokens), -jnp.inf, logits)
        return logits

    def _filter(self, weights: Float[Array, "vocab"]) -> Float[Array, "vocab"]:
        """Zeroes the tokens that may not be drawn; the likeliest weighs 1. One that ties with a kept one is kept."""
        has_top_k = 0 < self.top_k < len(weights)
        likeliest = jax.lax.top_k(weights, self.top_k)[0] if has_top_k else weights
        floor = _nucleus_floor(likeliest, self.top_p) if self.top_p < 1 else likeliest.min() if has_top_k else 0.0
        return jnp.where(weights >= jnp.maximum(floor, self.min_p), weights, 0)


def _nucleus_floor(weights: Float[Array, "vocab"], share: float) -> Float[Array, ""]:
    """Returns the greatest weight such that those at or above it hold `share` of the total.

    Floats between 0 and 1 are ordered as their 30 low bits are, so it is found bit by bit, without a sort.
    """
    needed = share * weights.sum()

    def try_bit(index: Array, bits: Array) -> Array:
        candidate = bits | (1 << (29 - index))
        return jnp.where(jnp.sum(weights, where=weights >= candidate.view(jnp.float32)) >= needed, candidate, bits)

    return jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0)).view(jnp.float32)


def categorical(weights: Float[Array, "vocab"], key: PRNGKeyArray) -> Array:
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + _BLOCK,))
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + noise[_BLOCK:])
    return block * _BLOCK + jnp.argmax(jnp.log(blocks[block]) + noise[:_BLOCK])
