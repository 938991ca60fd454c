"""Estimates the bytes that one micro-batch of the update works in, on one device.

`make h100` compares it with what XLA allocates for a GPU.
"""

import dataclasses
import functools

import jax.numpy as jnp

from jaxrl.kernels.attention import SCORE_BUDGET, Kernel, band_sizes, kernel_for, sparse_block_size
from jaxrl.kernels.grouped_experts import round_size
from jaxrl.kernels.recurrent.packed import ROOTS, chunk_size
from jaxrl.models.decoder import Decoder, placed_weights
from jaxrl.models.spec import GatedDeltaSpec, LayerSpec
from jaxrl.models.trainable import PER_LAYER
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device, gathered_along, placed, stacked_along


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
    candidates: int = 0

    def needed(self, tokens: int, remat: bool, packs: int = 1) -> int:
        """Returns the peak for `tokens` on each shard, in so many `packs`. It comes as the backward pass starts."""
        spec = self.model.spec
        layers = [self._activation_bytes(layer, tokens) for layer in self.model.layers_in_a_pass()]
        gathered_layers, gathered_tables = self._gathered_bytes
        if remat:
            inputs = len(layers) * tokens * spec.hidden_size * self._itemsize
            # The layer that is recomputed, and the weights of the next, which are gathered meanwhile.
            kept = inputs + max(layers) + 2 * max(gathered_layers, default=0)
        else:
            kept = sum(layers) + sum(gathered_layers)
        table_values = spec.vocab_size * spec.hidden_size
        if inputs_spec := spec.per_layer_inputs:
            width = len(spec.layers) * inputs_spec.size
            kept += 4 * tokens * width * self._itemsize
            table_values += 0 if self.model.tuning.adapted else inputs_spec.vocab_size * width
        table_gradient = 4 * table_values // self.mesh.shape["tensor"]
        mixing = max(self._mixing_bytes(layer, tokens, packs) for layer in set(spec.layers))
        in_layer = max(layers) + mixing + self._expert_bytes(tokens)
        # Features, their gradient, and the next micro-batch's.
        features = 3 * tokens * spec.vision.levels * spec.hidden_size * self._itemsize if spec.vision else 0
        logits = self._logit_bytes(tokens)
        return kept + gathered_tables + table_gradient + logits + in_layer + features + self._local_sum_bytes

    @property
    def _itemsize(self) -> int:
        return jnp.dtype(self.model.dtype).itemsize

    @functools.cached_property
    def _gathered_bytes(self) -> tuple[list[int], int]:
        """What a micro-batch gathers of each layer's weights, and of the embedding and the head together."""
        trained = placed_weights(self.model, self.mesh).trained
        local = gathered_along(trained, self.local_axes)
        in_use = placed(trained, self.mesh, for_sampling=True)
        sizes = {name: (bytes_per_device(local[name]), bytes_per_device(in_use[name])) for name in trained}
        added = {name: used if used > held else 0 for name, (held, used) in sizes.items()}
        tables = sum(added.get(name, 0) for name in ("embed", "head", PER_LAYER))
        return [size for name, size in added.items() if name.startswith("layer")], tables

    @functools.cached_property
    def _local_sum_bytes(self) -> int:
        """The weights that are gathered once for all micro-batches, and the device's own sum of their gradient."""
        if not self.local_axes:
            return 0
        weights = placed_weights(self.model, self.mesh).trained
        sums = stacked_along(placed(weights, self.mesh, "float32"), self.local_axes)
        return bytes_per_device((gathered_along(weights, self.local_axes), sums))

    def _logit_bytes(self, tokens: int) -> int:
        """Counts a piece of the logits and its gradient. A CPU also holds the head's gradient from that piece."""
        spec = self.model.spec
        rows = min(self.logit_tokens, tokens) * (4 + self._itemsize) + (8 * spec.hidden_size if self.is_cpu else 0)
        if self.candidates:  # Their gradient is scattered into a piece of its own.
            rows += 4 * min(self.logit_tokens, tokens)
        return rows * spec.vocab_size // self.mesh.shape["tensor"] + 20 * tokens * self.candidates

    def _mixing_bytes(self, layer: LayerSpec, tokens: int, packs: int) -> int:
        """Counts the mask, once each way, for a library's kernel, some scores for the plain one, or a scan's chunks."""
        if layer.gated_delta:
            return tokens * self._scan_bytes(layer.gated_delta)[1] // self.mesh.shape["tensor"]
        if kernel_for(self.kernel, layer.head_size) != "plain":
            return 2 * tokens**2 // packs
        block = self._block_size
        scores = layer.heads * block**2 if block else min(self._band_scores(layer, tokens), SCORE_BUDGET)
        return 3 * 4 * scores // self.mesh.shape["tensor"]

    def _scan_bytes(self, net: GatedDeltaSpec) -> tuple[int, int]:
        """Counts, for each token, what a gated delta net's scan keeps, and what its backward pass works in."""
        chunk = chunk_size(is_cpu=self.is_cpu)
        itemsize = 4 if self.is_cpu else self._itemsize
        roots = ROOTS * net.key_size * net.value_size // chunk
        kept = itemsize * (roots + chunk + net.value_size)
        work = itemsize * (2 * roots + 6 * ROOTS * net.key_size + 6 * net.value_size) + 4 * 6 * chunk
        return net.value_heads * kept, net.value_heads * work

    def _expert_bytes(self, tokens: int) -> int:
        """Counts one mixture's experts and their gradient, a round of choices, and the pooled tokens' sums."""
        spec = self.model.spec
        mesh = self.mesh.shape
        if not spec.mixtures:
            return 0
        experts = spec.mixtures[0]
        width = experts.width // mesh["tensor"]
        weights = 3 * experts.count * width * spec.hidden_size // mesh["expert"]
        pooled = tokens * mesh["expert"]
        routers = 8 * tokens * experts.count * len(spec.mixtures)
        if self.model.expert_kernel == "plain":
            return 16 * weights + 12 * (min(tokens * experts.top_k, 2**14) + pooled) * spec.hidden_size + routers
        choices = round_size(pooled * experts.top_k, 1, mesh["expert"])
        return 6 * weights + 10 * pooled * spec.hidden_size + choices * (6 * spec.hidden_size + 8 * width) + routers

    @property
    def _block_size(self) -> int | None:
        return sparse_block_size(self.prompt_width + self.completion_width - 1, is_cpu=self.is_cpu)

    def _band_scores(self, layer: LayerSpec, tokens: int) -> int:
        return layer.heads * tokens * band_sizes(self.prompt_width, self.completion_width - 1, tokens)[1]

    def _activation_bytes(self, layer: LayerSpec, tokens: int) -> int:
        """Counts what one layer keeps for the backward pass."""
        heads = (2 + layer.qk_norm) * (layer.heads + layer.kv_heads) * layer.head_size
        # A gate has its own activations, and a library's kernel takes heads twice as wide to give them a sink.
        is_plain = kernel_for(self.kernel, layer.head_size) == "plain"
        heads *= 2 if layer.gated_attention or (layer.has_sinks and not is_plain) else 1
        attention = 0
        if net := layer.gated_delta:
            heads = 2 * net.conv_channels + net.value_heads * (2 * net.key_size + 5 * net.value_size)
            attention = tokens * self._scan_bytes(net)[0]
        elif is_plain and self._block_size:
            # Its result, in the order of its blocks.
            heads += layer.heads * layer.head_size
        elif is_plain and self._band_scores(layer, tokens) <= SCORE_BUDGET:
            scores = self._band_scores(layer, tokens)
            block, reach = band_sizes(self.prompt_width, self.completion_width - 1, tokens)
            attention = 2 * 4 * scores + 2 * 4 * tokens * reach // block * layer.kv_heads * layer.head_size
        # Experts keep only the tokens of all the devices that share them, and the router's scores.
        experts = layer.experts
        routed = layer.hidden_size * self.mesh.shape["expert"] + 8 * experts.count if experts else 0
        split = heads + 3 * (experts.shared_width if experts else layer.mlp_size)
        norms = 2 * (layer.input_norms + layer.output_norms)
        values = 2 * norms * layer.hidden_size + routed + split // self.mesh.shape["tensor"]
        return tokens * values * self._itemsize + attention // self.mesh.shape["tensor"]
