"""An estimate of the bytes that one micro-batch of the update works in, on one device."""

import dataclasses

import jax.numpy as jnp

from jaxrl.kernels.attention import SCORE_BUDGET, Kernel, band_sizes, sparse_block_size
from jaxrl.models.decoder import Decoder
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.mesh import AnyMesh


@dataclasses.dataclass(frozen=True)
class UpdateMemory:
    model: Decoder
    kernel: Kernel
    mesh: AnyMesh
    is_cpu: bool
    prompt_width: int
    completion_width: int
    logit_tokens: int
    local_axes: tuple[str, ...] = ()

    def needed(self, tokens: int, remat: bool, packs: int = 1) -> int:
        """For `tokens` on each shard, in so many `packs`."""
        spec, tensor, itemsize = self.model.spec, self.mesh.shape["tensor"], jnp.dtype(self.model.dtype).itemsize
        layers = [self._layer(layer, tokens) for layer in self.model.layers_in_a_pass()]
        kept = len(layers) * tokens * spec.hidden_size * itemsize + max(layers) if remat else sum(layers)
        head = (3 * min(self.logit_tokens, tokens) + 3 * spec.hidden_size) * spec.vocab_size * 4 // tensor
        # Features, their gradient, and the next micro-batch's.
        head += self._mixing(tokens) + (
            3 * tokens * spec.vision.levels * spec.hidden_size * itemsize if spec.vision else 0
        )
        return kept + max(layers) + head + 3 * 4 * min(self._scores(spec.layers[0], tokens), SCORE_BUDGET) // tensor

    def _mixing(self, tokens: int) -> int:
        """One mixture's gathered experts and their gradient, a round of tiles, and the pooled tokens' sums."""
        spec, mesh = self.model.spec, self.mesh.shape
        if not spec.mixtures:
            return 0
        experts = spec.mixtures[0]
        weights = 3 * experts.count * experts.width * spec.hidden_size // (mesh["expert"] * mesh["tensor"])
        rows = min(tokens * experts.top_k, 2**14) + tokens * mesh["expert"]
        return 16 * weights + 12 * rows * spec.hidden_size + 8 * tokens * experts.count * len(spec.mixtures)

    def _scores(self, layer: LayerSpec, tokens: int) -> int:
        if self.kernel != "plain" or sparse_block_size(
            self.prompt_width + self.completion_width - 1, is_cpu=self.is_cpu
        ):
            return 0
        return layer.heads * tokens * band_sizes(self.prompt_width, self.completion_width - 1, tokens)[1]

    def _layer(self, layer: LayerSpec, tokens: int) -> int:
        """What one layer keeps for the backward pass."""
        heads = (2 + layer.qk_norm) * (layer.heads + layer.kv_heads) * layer.head_size
        attention = 0
        if 0 < (scores := self._scores(layer, tokens)) <= SCORE_BUDGET:
            block, reach = band_sizes(self.prompt_width, self.completion_width - 1, tokens)
            attention = 2 * 4 * scores + 2 * 4 * tokens * reach // block * layer.kv_heads * layer.head_size
        # Experts keep only the tokens of all the devices that share them, and the router's scores.
        experts = layer.experts
        routed = layer.hidden_size * self.mesh.shape["expert"] + 8 * experts.count if experts else 0
        values = (
            4 * layer.hidden_size
            + routed
            + (heads + 4 * (experts.shared_width if experts else layer.mlp_size)) // self.mesh.shape["tensor"]
        )
        return tokens * values * jnp.dtype(self.model.dtype).itemsize + attention // self.mesh.shape["tensor"]
