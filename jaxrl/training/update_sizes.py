"""The update's static shapes, chosen from the work and from device memory."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxrl.config.sections import UpdateConfig
from jaxrl.data.packing import PackShape
from jaxrl.kernels.attention import SCORE_BUDGET, block_sizes
from jaxrl.models.decoder import Decoder, parameter_count
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import AnyMesh, batch_shards


class Workload(NamedTuple):
    """The most that one minibatch holds."""

    prompts: int
    group_size: int
    prompt_width: int
    completion_width: int
    is_sampled: bool
    is_even: bool = False
    """Whether all completions have the whole width."""
    segments: int = 1
    """How many times that width the segments of an episode take together."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateSizes:
    shapes: tuple[PackShape, ...]
    """The full size first, then any smaller ones for the last micro-batch."""
    remat: bool
    piece: int
    """Tokens whose logits exist at once."""
    work_bytes: int


def choose_update_sizes(
    model: Decoder,
    config: UpdateConfig,
    workload: Workload,
    mesh: AnyMesh,
    device: Device,
    reserved: int,
) -> UpdateSizes:
    """`reserved` is the memory that stays in use on each device during the update, the gradient included."""
    packs, prompt_width, limit = batch_shards(mesh), workload.prompt_width, workload.completion_width
    row = prompt_width + workload.segments * limit - 1
    group = prompt_width + workload.group_size * (row - prompt_width)
    everything = math.ceil(workload.prompts / packs) * group
    piece = 256 if device.is_cpu else 1024
    memory = _Memory(model, mesh, prompt_width, limit, piece)

    def fitting(remat: bool) -> int:
        """The largest pack that is worth having and fits, but no less than a row."""
        tokens = max(min(768 if device.is_cpu else 8192, everything), row)
        while tokens > row and memory.needed(tokens, remat) > 0.9 * (device.memory - reserved):
            tokens = max(tokens * 7 // 8, row)
        return tokens

    # Recomputing costs a third more arithmetic, so it is only for when packs would be too small to keep a device busy.
    worth_having = max(config.pack_tokens or min(256 if device.is_cpu else 2048, everything), row)
    short_of_memory = memory.needed(worth_having, remat=False) > 0.9 * (device.memory - reserved)
    remat = short_of_memory if config.remat is None else config.remat
    tokens = min(worth_having, everything) if config.pack_tokens else fitting(remat)
    if config.pack_tokens is None and workload.is_even and tokens >= group:
        tokens -= tokens % group

    def shape(length: int) -> PackShape:
        # The losses see [episodes, actions], which this keeps within a fixed multiple of the pack's length.
        episodes = min(workload.prompts * workload.group_size, max(16 * tokens // limit, 1))
        # cuDNN refuses odd lengths.
        return PackShape(math.ceil(length / 8) * 8, packs, episodes, prompt_width, limit)

    # A CPU gets through few packs in a step, so padding in the last one counts, unless the model is very small.
    has_tail = device.is_cpu and not workload.is_even and parameter_count(model.spec) * tokens > 1e10
    shapes = tuple(shape(tokens * thirds // 3) for thirds in ((3, 2, 1) if has_tail else (3,)))
    even_piece = math.ceil(shapes[0].targets / math.ceil(shapes[0].targets / piece))
    return UpdateSizes(shapes=shapes, remat=remat, piece=even_piece, work_bytes=memory.needed(tokens, remat))


@dataclasses.dataclass(frozen=True)
class _Memory:
    """An estimate of the bytes that one micro-batch works in, on one device."""

    model: Decoder
    mesh: AnyMesh
    prompt_width: int
    completion_width: int
    piece: int

    def needed(self, tokens: int, remat: bool) -> int:
        spec, tensor, itemsize = self.model.spec, self.mesh.shape["tensor"], jnp.dtype(self.model.dtype).itemsize
        layers = [self._layer(layer, tokens) for layer in self.model.layers_in_a_pass()]
        kept = len(layers) * tokens * spec.hidden_size * itemsize + max(layers) if remat else sum(layers)
        head = (3 * min(self.piece, tokens) + 3 * spec.hidden_size) * spec.vocab_size * 4 // tensor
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
        return layer.heads * tokens * block_sizes(self.prompt_width, self.completion_width - 1, tokens)[1]

    def _layer(self, layer: LayerSpec, tokens: int) -> int:
        """What one layer keeps for the backward pass."""
        heads = (2 + layer.qk_norm) * (layer.heads + layer.kv_heads) * layer.head_size
        attention = 0
        if (scores := self._scores(layer, tokens)) <= SCORE_BUDGET:
            block, reach = block_sizes(self.prompt_width, self.completion_width - 1, tokens)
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
