"""What the training loop needs of a model: a way to sample, and the log-probs of what was sampled."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.data.packing import Packs
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.log_probs import token_log_probs
from jaxrl.models.decoder import Decoder, Params
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.step import PlainStep


@dataclasses.dataclass(frozen=True)
class Policy:
    model: Decoder
    sampling: Sampling
    kernel: Kernel = "plain"

    @property
    def decode_step(self) -> PlainStep:
        return PlainStep(self.model, self.sampling, self.kernel)

    def log_probs(
        self, params: Params, packs: Packs, *, piece: int, remat: bool = False
    ) -> Float[Array, "episodes actions"]:
        """Returns a row for each place in `packs.episode`, flattened. Past its length, a row holds anything."""
        model, shape = self.model, packs.shape
        # A common token's gradient is a sum of thousands of terms, which bfloat16 would round away.
        embeddings = model.embed({"embed": jax.tree.map(jnp.float32, params["embed"])}, packs.ids)
        hidden, _ = model.apply(
            {"params": params}, embeddings, packs.positions, packs.attention(self.kernel), remat=remat
        )
        log_probs, _ = token_log_probs(
            _gather(hidden, packs.target_source),
            model.head(params),
            packs.target_ids,
            (packs.first_target + packs.length).max(),
            temperature=self.sampling.temperature,
            piece=piece,
        )
        return jax.lax.collapse(
            _gather(log_probs, packs.first_target[..., None] + jnp.arange(shape.completion_width)), 0, 2
        )


def _gather(packs: Array, places: Array) -> Array:
    return jax.vmap(lambda pack, at: pack.at[at].get(mode="clip"))(packs, places)
