"""Estimates the bytes that the engine holds and works in, on one device.

`make h100` compares it with what XLA allocates for a GPU.
"""

import collections
import dataclasses
import functools
import math
import operator

import jax.numpy as jnp

from jaxrl.kernels.attention import SCORE_BUDGET, attention_type, sparse_block_size
from jaxrl.kernels.experts import decodes_densely
from jaxrl.kernels.recurrent.packed import ROOTS, chunk_size
from jaxrl.rollout.cache.layout import ByPool, block_bytes, entry_width, pool_of
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.sharding.mesh import AnyMesh


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineMemory:
    inference_model: InferenceModel
    mesh: AnyMesh
    is_cpu: bool
    prompt_width: int
    row_tokens: int
    """The most tokens after a prompt."""
    has_stream: bool
    page_size: int
    episode_pages: ByPool

    @property
    def cache_type(self) -> str:
        return attention_type(self.inference_model.model.dtype, is_cpu=self.is_cpu)

    @functools.cached_property
    def page(self) -> ByPool:
        """A page of each pool, over all layers."""
        totals = collections.Counter(full=0)
        for layer in self.inference_model.cached_layers:
            totals[pool_of(layer, self.episode_pages)] += block_bytes(layer, self.page_size, self.cache_type, self.mesh)
        return ByPool(**totals)

    @functools.cached_property
    def entry(self) -> int:
        """One prompt in the prompt pool."""
        layers = self.inference_model.cached_layers
        widths = (entry_width(layer, self.prompt_width, has_stream=self.has_stream) for layer in layers)
        return sum(
            block_bytes(layer, width, self.cache_type, self.mesh) for layer, width in zip(layers, widths, strict=True)
        )

    def pools(self, sizes: ByPool) -> int:
        return sum(map(operator.mul, sizes, self.page))

    def pool_work(self, sizes: ByPool) -> int:
        """Counts what a step, or a move to pools of other sizes, holds beside the pools."""
        heads, head_size = self._widest_heads
        # Attention holds a score for each cached token and new one, and a partial result for each page.
        scores = 8 * self.inference_model.tokens_per_slot * heads * (self.page_size + head_size)
        attended_pages = sizes.full if self.page.full else sizes.window
        # A move holds one more layer of a pool.
        return attended_pages * max(scores, self.page_size * self._layer_token) + sizes.state * self._layer_state

    def slot(self, group_size: int) -> float:
        """Counts what makes a slot worth having. Rows seldom all run long, so that is an eighth of a row."""
        usual_pages = max(self.episode_pages.full / 8, 1)
        keys = usual_pages * self.page.full + min(usual_pages, self.episode_pages.window) * self.page.window
        # The prompt pool holds twice the slots' episodes, and those with a stream all keep their states.
        states = (2 if self.has_stream else 1) * self.page.state
        return keys + states + 2 * self.entry / group_size + self._logits

    @functools.cached_property
    def prefill_token(self) -> int:
        """What prefill holds for each token: a second copy of its keys and values, and one layer's activations."""
        model = self.inference_model.model
        spec = model.spec
        with_keys = [layer for layer in self.inference_model.cached_layers if layer.caches_keys]
        total = sum(block_bytes(layer, 1, self.cache_type, self.mesh) for layer in with_keys)
        total += max(16 * layer.mlp_size + 12 * self._band_scores(layer.heads) for layer in spec.layers)
        # A recurrent layer holds the matrices of every chunk, and about as much again in their inputs.
        total += 2 * ROOTS * self._layer_state // chunk_size(is_cpu=self.is_cpu)
        if self.inference_model.fuses:
            # Each layer's values are a slice of its whole stacked product, which stays until they are stored.
            stacked = sum(
                (layer.heads + layer.kv_heads) * layer.head_size for layer in spec.layers if layer.caches_keys
            )
            total += stacked * jnp.dtype(model.dtype).itemsize
        if spec.mixtures:
            # It also holds the tokens of all devices along `expert`, their sums, and a row for each of its own choices.
            experts = spec.mixtures[0]
            total += 10 * spec.hidden_size * self.mesh.shape["expert"]
            total += experts.top_k * (6 * spec.hidden_size + 8 * experts.width)
        return total

    def prefill(self, tokens: int, prompts: int, slots: int) -> int:
        states = prompts * (self.page.state + (ROOTS + 1) * self._layer_state)
        return tokens * self.prefill_token + max(slots, prompts) * self._logits + states

    def read_scores(self, read_tokens: int) -> int:
        """Returns how many scores a slot has when it reads so many tokens."""
        heads, _ = self._widest_heads
        return read_tokens * heads * (self.prompt_width + self.row_tokens)

    def reading(self, slots: int, read_tokens: int) -> int:
        gathered_keys = 2 * (self.prompt_width + self.row_tokens) * self._layer_token
        return slots * (8 * self.read_scores(read_tokens) + gathered_keys + 3 * self.page.state)

    def decoding(self, slots: int) -> int:
        """Counts the logits, and the activations of an MoE layer if it takes every token through every expert."""
        spec = self.inference_model.model.spec
        tokens = slots * self.inference_model.tokens_per_slot
        total = slots * self._logits
        if spec.mixtures and decodes_densely("plain", tokens, is_cpu=self.is_cpu):
            experts = spec.mixtures[0]
            total += 6 * tokens * experts.count * (spec.hidden_size + experts.width // self.mesh.shape["tensor"])
        return total

    def records(self, episodes: int) -> int:
        token_bytes = 12 + 2 * math.prod(self.inference_model.routing_shape)
        width = self.inference_model.support_width
        support_bytes = 4 * (width + 1) * self.row_tokens if width else 0
        return episodes * ((self.prompt_width + self.row_tokens) * token_bytes + support_bytes)

    @property
    def _logits(self) -> int:
        inference_model = self.inference_model
        copies = 5 * inference_model.tokens_per_slot if inference_model.draft_tokens else 3
        return copies * 4 * inference_model.model.spec.vocab_size // self.mesh.shape["tensor"]

    @property
    def _widest_heads(self) -> tuple[int, int]:
        """A device's heads, and their size."""
        heads, head_size = max((layer.heads, layer.head_size) for layer in self.inference_model.model.spec.layers)
        return math.ceil(heads / self.mesh.shape["tensor"]), head_size

    @functools.cached_property
    def _layer_token(self) -> int:
        """A token's keys and values in the layer that has most."""
        layers = {layer for layer in self.inference_model.cached_layers if layer.caches_keys}
        return max((block_bytes(layer, 1, self.cache_type, self.mesh) for layer in layers), default=0)

    @functools.cached_property
    def _layer_state(self) -> int:
        layers = {layer for layer in self.inference_model.cached_layers if layer.gated_delta}
        return max((block_bytes(layer, 1, self.cache_type, self.mesh) for layer in layers), default=0)

    def _band_scores(self, heads: int) -> int:
        """Returns a prefilled token's scores, if the prompts are too short to go block by block."""
        if sparse_block_size(self.prompt_width, is_cpu=self.is_cpu):
            return 0
        return min(heads * 2 * self.prompt_width, SCORE_BUDGET // self.prompt_width)
