"""Samples one token from one row of logits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl.kernels.top_k import places_of_largest
from jaxrl.rollout.config import RolloutConfig

Result = TypeVar("Result")

MAX_TOP_LOG_PROBS = 20
# A token is drawn in two parts, a block of the vocabulary and then a token within it. That is exact, and needs about
# a thousand random numbers instead of one for each token.
_BLOCK = 128
# Tokens tried against the nucleus in one pass over the vocabulary.
_PROPOSALS = 4


class Support(NamedTuple):
    """The tokens that the filters left to draw from, as mask replay records them."""

    ids: Int[Array, "*tokens width"]
    """Padded with -1. All are -1 if they were too many to record, and the whole vocabulary then stands for them."""
    log_mass: Float[Array, "*tokens"]
    """The logarithm of their probability together, on the terms of `SampledToken.log_prob`."""


class SampledToken(NamedTuple):
    token: Array
    log_prob: Array
    """After the temperature, but before any filter or penalty."""
    entropy: Array
    support: Support | None = None


class SamplingContext(NamedTuple):
    """What a draw depends on, beside its logits."""

    seen: Int[Array, "tokens"]
    """The ids of the prompt and of the completion so far, in any order and with any repeats."""
    place: Int[Array, ""]
    """The index of the new token in its turn."""
    is_stop: Bool[Array, "vocab"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """The sampling settings of `RolloutConfig`. They act in the order that transformers gives them.

    Numbers are compiled in. Where each request has its own, the fields are arrays, and a filter costs time only in the
    steps where some row uses it.
    """

    temperature: float = 1.0
    """0 takes the likeliest token, and reports log-probs at temperature 1."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    first_token_temperature: float | None = None
    min_new_tokens: int = 0

    @classmethod
    def of(cls, config: RolloutConfig) -> "SamplingParams":
        return cls(**{field.name: getattr(config, field.name) for field in dataclasses.fields(cls)})

    def draw(self, logits: Float[Array, "vocab"], key: PRNGKeyArray, context: SamplingContext) -> SampledToken:
        penalised = self._penalised(logits, context)
        weights = self._weights(penalised, context)
        is_random = self.temperature > 0
        has_top_k = self._has_top_k(weights)
        is_nucleus = is_random & (self.top_p < 1) & _negated(has_top_k)
        is_filtered = is_random & _negated(is_nucleus)
        token = _only_if(_negated(is_random), penalised.argmax, jnp.int32(0))
        token = _only_if(is_nucleus, lambda: _draw_from_nucleus(weights, self.top_p, self.min_p, key), token)
        floor = _only_if(is_filtered & has_top_k, lambda: self._top_k_floor(weights), jnp.float32(0))
        token = _only_if(is_filtered, lambda: categorical(self._above(floor, weights), key), token)
        return self.describe(logits, token)

    def probabilities(self, logits: Float[Array, "vocab"], context: SamplingContext) -> Float[Array, "vocab"]:
        """Returns the distribution that `draw` follows. The fields have to be numbers."""
        penalised = self._penalised(logits, context)
        if not self.temperature:
            return jax.nn.one_hot(penalised.argmax(), len(logits))
        weights = self._weights(penalised, context)
        floor = jnp.float32(0)
        if self._has_top_k(weights):
            floor = self._top_k_floor(weights)
        elif self.top_p < 1:
            floor = _floor(weights, weights, self.top_p * weights.sum())
        weights = self._above(floor, weights)
        return weights / weights.sum()

    def describe(self, logits: Float[Array, "vocab"], token: Array) -> SampledToken:
        """Returns `token` with its log-prob and the entropy, at the temperature but without filters or penalties."""
        logits = (logits - logits.max()) / self._divisor
        weights = jnp.exp(logits)
        total = weights.sum()
        log_prob = logits[token] - jnp.log(total)
        entropy = jnp.log(total) - (weights * logits).sum() / total
        return SampledToken(token, log_prob, entropy)

    def with_support(
        self, sampled: SampledToken, logits: Float[Array, "vocab"], context: SamplingContext, width: int
    ) -> SampledToken:
        """Adds the set that a token was drawn from, in `width` ids; nothing for 0. The fields have to be numbers."""
        if not width:
            return sampled
        weights = self._weights(self._penalised(logits, context), context)
        ids = places_of_largest(weights, min(width + 1, len(weights)))
        likeliest = weights[ids]
        floor = self._top_k_floor(weights) if self._has_top_k(weights) else jnp.float32(0)
        if self.top_p < 1 and not self._has_top_k(weights):
            mass_above = jnp.cumsum(likeliest) - likeliest
            floor = jnp.min(likeliest, where=mass_above < self.top_p * weights.sum(), initial=1)
        # The draw sums the nucleus in another order, so at its very edge it may take a token more.
        is_kept = self._above(jnp.minimum(floor, weights[sampled.token]), likeliest) > 0
        fits = is_kept.sum() <= width
        log_mass = jax.nn.logsumexp(self.describe(logits, ids).log_prob, where=is_kept)
        recorded = jnp.pad(jnp.where(is_kept & fits, ids, -1), (0, width + 1 - len(ids)), constant_values=-1)
        return sampled._replace(support=Support(recorded[:width], jnp.where(fits, log_mass, 0)))

    def likeliest(self, logits: Float[Array, "vocab"], is_wanted: Array) -> tuple[Array, Array]:
        """Returns the `MAX_TOP_LOG_PROBS` likeliest ids in order, and their log-probs as `describe` gives them."""

        def find() -> tuple[Array, Array]:
            ids = places_of_largest(logits, MAX_TOP_LOG_PROBS)
            return ids, self.describe(logits, ids).log_prob

        return _only_if(is_wanted, find, (jnp.zeros(MAX_TOP_LOG_PROBS, jnp.int32), jnp.zeros(MAX_TOP_LOG_PROBS)))

    @property
    def _divisor(self) -> float:
        """The temperature, or 1 for greedy decoding."""
        return self.temperature + (self.temperature == 0)

    def _weights(self, penalised: Float[Array, "vocab"], context: SamplingContext) -> Float[Array, "vocab"]:
        """Returns unnormalised probabilities before top-k, top-p and min-p. The likeliest token weighs 1."""
        first = self.first_token_temperature
        temperature = jnp.where(context.place == 0, first, self._divisor) if first else self._divisor
        return jnp.exp((penalised - penalised.max()) / temperature)

    def _penalised(self, logits: Float[Array, "vocab"], context: SamplingContext) -> Float[Array, "vocab"]:
        """Applies the repetition penalty, and rules out stop tokens before `min_new_tokens`."""
        penalty = self.repetition_penalty

        def without_repeats() -> Array:
            seen = logits[context.seen]
            return logits.at[context.seen].set(jnp.where(seen > 0, seen / penalty, seen * penalty))

        penalised = _only_if(penalty != 1, without_repeats, logits)
        if isinstance(self.min_new_tokens, int) and not self.min_new_tokens:
            return penalised
        return jnp.where(context.is_stop & (context.place < self.min_new_tokens), -jnp.inf, penalised)

    def _top_k_floor(self, weights: Float[Array, "vocab"]) -> Float[Array, ""]:
        """Returns the least weight that passes top-k, and then top-p."""
        if isinstance(self.top_k, int):
            likeliest = weights[places_of_largest(weights, self.top_k)]
            mass_above = jnp.cumsum(likeliest) - likeliest
            is_kept = mass_above < self.top_p * likeliest.sum() if self.top_p < 1 else True
            return jnp.min(likeliest, where=jnp.asarray(is_kept), initial=1)
        floor = _floor(weights, jnp.ones_like(weights), self.top_k)
        kept = jnp.where(weights >= floor, weights, 0)
        return _only_if(self.top_p < 1, lambda: _floor(kept, kept, self.top_p * kept.sum()), floor)

    def _above(self, floor: Array, weights: Float[Array, "vocab"]) -> Float[Array, "vocab"]:
        """Zeroes the tokens that may not be drawn; the likeliest weighs 1. One that ties with a kept one is kept."""
        return jnp.where(weights >= jnp.maximum(floor, self.min_p), weights, 0)

    def _has_top_k(self, weights: Float[Array, "vocab"]) -> bool:
        return (self.top_k > 0) & (self.top_k < len(weights))


def _only_if(condition: bool | Array, compute: Callable[[], Result], otherwise: Result) -> Result:
    """Returns `compute()` if `condition` holds. Under `vmap`, it runs only if that is so for some row."""
    if isinstance(condition, bool):
        return compute() if condition else otherwise

    def where_it_holds() -> Result:
        return jax.tree.map(functools.partial(jnp.where, condition), compute(), otherwise)

    return jax.lax.cond(_in_any_row(condition), where_it_holds, lambda: otherwise)


@jax.custom_batching.custom_vmap
def _in_any_row(condition: Array) -> Array:
    """Returns one answer for all rows of every `vmap` around it. With one for each, `lax.cond` would run both ways."""
    return condition


@_in_any_row.def_vmap
def _over_rows(rows: int, is_batched: Sequence[bool], conditions: Array) -> tuple[Array, bool]:
    return _in_any_row(conditions.any()), False


def _negated(condition: Any) -> Any:
    return condition ^ True


def _draw_from_nucleus(weights: Float[Array, "vocab"], top_p: float, min_p: float, key: PRNGKeyArray) -> Array:
    """Draws among the fewest likeliest tokens that hold `top_p` of the total, and weigh at least `min_p`.

    Tokens are proposed by their weight, and the first that lies in the nucleus is taken, which is exact. Nearly always
    one round is enough. Otherwise the next proposes only tokens likelier than those that failed.
    """
    needed = top_p * weights.sum()

    def try_round(state: tuple) -> tuple:
        _, _, too_light, round_key = state
        round_key, *keys = jax.random.split(round_key, 1 + _PROPOSALS)
        allowed = jnp.where((weights > too_light) & (weights >= min_p), weights, 0)
        tokens = jax.vmap(categorical, (None, 0))(allowed, jnp.stack(keys))
        mass_above = jnp.stack([weights.sum(where=weights > weight) for weight in weights[tokens]])
        # Written so that NaN is accepted, and ends the loop.
        is_outside = (mass_above >= needed) & (mass_above > 0)
        return is_outside.all(), tokens[is_outside.argmin()], weights[tokens].max(), round_key

    # The keys of `split` are those of `fold_in` with small numbers, which a step uses for its other draws.
    first_key = jax.random.fold_in(key, 2**20)
    # Whether to try again, the token, the greatest weight that has failed, and the key.
    initial = True, jnp.int32(0), jnp.float32(0), first_key
    _, token, _, _ = jax.lax.while_loop(lambda state: state[0], try_round, initial)
    return token


def _floor(weights: Float[Array, "vocab"], measure: Float[Array, "vocab"], needed: ArrayLike) -> Float[Array, ""]:
    """Returns the greatest weight such that the tokens at or above it have `needed` of `measure` together.

    Floats between 0 and 1 are ordered as their 30 low bits are, so it is found a few bits at a time, without a sort.
    """
    # On an accelerator a pass costs its reading, however many candidates it tries. A CPU pays for each.
    digit_bits = 1 if jax.default_backend() == "cpu" else 5

    def find_digit(index: Array, bits: Array) -> Array:
        candidates = bits | jnp.arange(1, 2**digit_bits) << (30 - digit_bits * (index + 1))
        mass = jnp.where(weights >= candidates.view(jnp.float32)[:, None], measure, 0).sum(1)
        return jnp.max(candidates, where=(mass >= needed) & (mass > 0), initial=bits)

    return jax.lax.fori_loop(0, 30 // digit_bits, find_digit, jnp.int32(0)).view(jnp.float32)


def categorical(weights: Float[Array, "vocab"], key: PRNGKeyArray) -> Array:
    """Draws an index with a probability in proportion to its weight."""
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + _BLOCK,))
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + noise[_BLOCK:])
    return block * _BLOCK + jnp.argmax(jnp.log(blocks[block]) + noise[:_BLOCK])
