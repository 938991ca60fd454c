"""Defines the vision tower that every vision-language family uses."""

import itertools
import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.matmul import project
from jaxrl.models.layers.linear import Hidden, matrix_init
from jaxrl.models.layers.tracing import apply_once, weights_of
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.vision.block import VisionBlock
from jaxrl.models.vision.inputs import Patches
from jaxrl.models.vision.mergers import MLPMerger, NormedPooler, Resampler, ScaledPooler
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.sharding.rules import BATCH, constrain

_POOLERS = {"normed": NormedPooler, "scaled": ScaledPooler}


class VisionTower(nn.Module):
    """Maps patches to the features of tokens.

    Its parameters lie beside the decoder's in one tree, under names that begin with `vision_`.
    """

    spec: VisionSpec
    dtype: str = "float32"
    kernel: Kernel = "plain"

    @nn.compact
    def __call__(self, patches: Patches) -> Float[Array, "packs tokens levels hidden"]:
        spec = self.spec
        deepstack_features = []
        hidden = _Input(spec, self.dtype, name="vision_input")(patches)
        rotate = RotaryEmbedding.at(patches.place, spec.rope) if spec.rope else None
        longest_window = min((spec.window * spec.merge) ** 2, patches.longest)
        for index, block in enumerate(spec.blocks):
            segment, longest = (
                (patches.window, longest_window) if block.is_windowed else (patches.frame, patches.longest)
            )
            module = VisionBlock(block, longest, self.kernel, parent=None)
            inputs = (hidden, rotate, segment)
            weights = weights_of(self, f"vision_block_{index}", module, *inputs)
            # Patches outnumber tokens, so a backward pass always recomputes each block.
            hidden = apply_once(module, True, weights, *inputs)
            if index in spec.deepstack:
                name = f"vision_deepstack_{spec.deepstack.index(index)}"
                deepstack_features.append(MLPMerger(spec, norms_first=False, name=name)(hidden))
        if spec.resampler_eps:
            return Resampler(spec, name="vision_resampler")(hidden, patches.last_frame_token)[:, :, None]
        if spec.pooling:
            return _POOLERS[spec.pooling](spec, name="vision_pooler")(hidden)[:, :, None]
        features = MLPMerger(spec, norms_first=True, name="vision_merger")(hidden)
        return jnp.stack([features, *deepstack_features], axis=2)


class _Input(nn.Module):
    """The patch embedding, with learned positions if the family has them."""

    spec: VisionSpec
    dtype: str

    @nn.compact
    def __call__(self, patches: Patches) -> Hidden:
        spec = self.spec
        width = self.spec.blocks[0].hidden_size
        pixels = 2 * patches.pixels - 1 if spec.centres_pixels else patches.pixels
        hidden = project(pixels.astype(self.dtype), self._kernel(width).astype(self.dtype), self.dtype)
        if spec.patch_bias:
            hidden += self.param("bias", nn.initializers.zeros, (width,)).astype(self.dtype)
        if spec.position_grid:
            table = self.param("table", matrix_init, (spec.position_grid**2, width))
            hidden += _interpolate_positions(table.astype(jnp.float32), patches).astype(self.dtype)
        if spec.axis_positions:
            by_column, by_row = self.param("axis_tables", matrix_init, (2, spec.axis_positions, width))
            hidden += (by_row[patches.place[..., 0]] + by_column[patches.place[..., 1]]).astype(self.dtype)
        return constrain(hidden, BATCH)

    @nn.nowrap
    def _kernel(self, width: int) -> Float[Array, "hidden values"]:
        """Returns the embedding as a matrix over a patch's values, which go channel by channel."""
        spec = self.spec
        square = (spec.patch_size, spec.patch_size)
        convolutions = {"conv2d": (3, *square), "conv3d": (3, spec.step_frames, *square)}
        kernel = self.param("kernel", matrix_init, (width, *convolutions.get(spec.patch_kernel, [spec.patch_values])))
        if spec.patch_kernel == "channels_last":
            kernel = kernel.reshape(width, -1, 3).swapaxes(1, 2)
        return kernel.reshape(width, -1)


def _interpolate_positions(table: Float[Array, "places hidden"], patches: Patches) -> Hidden:
    """Interpolates a square table of positions bilinearly, with its corners on those of each frame."""
    side = math.isqrt(len(table))
    point = patches.place * (side - 1) / jnp.maximum(patches.extent - 1, 1)
    total = jnp.zeros(())
    for corner in itertools.product((0, 1), repeat=2):
        neighbour = jnp.floor(point) + jnp.array(corner)
        row, column = jnp.moveaxis(jnp.minimum(neighbour, side - 1).astype(jnp.int32), -1, 0)
        total += (1 - jnp.abs(point - neighbour)).prod(-1, keepdims=True) * table[row * side + column]
    return total
