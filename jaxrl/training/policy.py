"""What the training loop needs of a model: a way to sample, and what it makes of each sampled token.

Both kinds return a row for each place in `packs.episode`, flattened. Past its length, a row holds anything.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.data.packing import Packs
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.log_probs import token_log_probs
from jaxrl.models.decoder import Decoder, Params
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.step import PlainStep


class Predictions(NamedTuple):
    log_probs: Float[Array, "episodes actions"]
    entropy: Float[Array, "episodes actions"]


@dataclasses.dataclass(frozen=True)
class Policy:
    model: Decoder
    sampling: Sampling
    kernel: Kernel = "plain"

    @property
    def decode_step(self) -> PlainStep:
        return PlainStep(self.model, self.sampling, self.kernel)

    def __call__(self, params: Params, packs: Packs, *, piece: int, remat: bool = False) -> Predictions:
        per_target = token_log_probs(
            _states_before_targets(self.model, params, packs, self.kernel, remat),
            self.model.head(params),
            packs.target_ids,
            (packs.first_target + packs.length).max(),
            temperature=self.sampling.temperature,
            piece=piece,
        )
        return Predictions(*(_by_episode(values, packs) for values in per_target))


@dataclasses.dataclass(frozen=True)
class Critic:
    model: Decoder
    kernel: Kernel = "plain"

    def __call__(
        self, params: Params, packs: Packs, *, piece: int, remat: bool = False
    ) -> Float[Array, "episodes actions"]:
        """Returns the value of the text before each token."""
        states = _states_before_targets(self.model, params, packs, self.kernel, remat)
        return _by_episode(self.model.logits(params, states)[..., 0], packs)


def _states_before_targets(
    model: Decoder, params: Params, packs: Packs, kernel: Kernel, remat: bool
) -> Float[Array, "packs targets hidden"]:
    # A common token's gradient is a sum of thousands of terms, which bfloat16 would round away.
    embeddings = model.embed({"embed": jax.tree.map(jnp.float32, params["embed"])}, packs.ids)
    hidden, _ = model.apply({"params": params}, embeddings, packs.positions, packs.attention(kernel), remat=remat)
    return _gather(hidden, packs.target_source)


def _by_episode(values: Float[Array, "packs targets"], packs: Packs) -> Float[Array, "episodes actions"]:
    places = packs.first_target[..., None] + jnp.arange(packs.shape.completion_width)
    return jax.lax.collapse(_gather(values, places), 0, 2)


def _gather(packs: Array, places: Array) -> Array:
    return jax.vmap(lambda pack, at: pack.at[at].get(mode="clip"))(packs, places)
