"""Defines the vision tower that every vision-language family uses."""

import functools
import itertools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import Kernel, segment_attention
from jaxrl.kernels.matmul import project
from jaxrl.models.layers.linear import Hidden, Linear, matrix_init
from jaxrl.models.layers.mlp import MLP
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.layers.tracing import apply_once, weights_of
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.vision.inputs import Patches
from jaxrl.models.vision.spec import VisionBlockSpec, VisionSpec
from jaxrl.sharding.rules import BATCH, COLUMNS, HEADS, constrain

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "tanh_gelu": functools.partial(nn.gelu, approximate=True),
    "quick_gelu": lambda values: values * nn.sigmoid(1.702 * values),
}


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
        rotate = RotaryEmbedding.at(patches.place, spec.rope)
        longest_window = min((spec.window * spec.merge) ** 2, patches.longest)
        for index, block in enumerate(spec.blocks):
            segment, longest = (
                (patches.window, longest_window) if block.is_windowed else (patches.frame, patches.longest)
            )
            module = _Block(block, longest, self.kernel, parent=None)
            inputs = (hidden, rotate, segment)
            weights = weights_of(self, f"vision_block_{index}", module, *inputs)
            # Patches outnumber tokens, so a backward pass always recomputes each block.
            hidden = apply_once(module, True, weights, *inputs)
            if index in spec.deepstack:
                name = f"vision_deepstack_{spec.deepstack.index(index)}"
                deepstack_features.append(_Merger(spec, norms_first=False, name=name)(hidden))
        if spec.resampler_eps:
            return _Resampler(spec, name="vision_resampler")(hidden, patches.last_frame_token)[:, :, None]
        features = _Merger(spec, norms_first=True, name="vision_merger")(hidden)
        return jnp.stack([features, *deepstack_features], axis=2)


def _normed(hidden: Hidden, spec: VisionBlockSpec, name: str = "norm") -> Hidden:
    if spec.rms_norm:
        return RMSNorm(spec.norm_eps, name=name)(hidden)
    return nn.LayerNorm(spec.norm_eps, hidden.dtype, use_fast_variance=False, name=name)(hidden)


def _two_layer_mlp(inputs: Hidden, width: int, outputs: int, activation: str = "gelu") -> Hidden:
    """Applies an ungated MLP, whose `up` and `down` become submodules of the calling module."""
    wide = constrain(Linear(width, use_bias=True, name="up")(inputs), COLUMNS)
    return Linear(outputs, use_bias=True, name="down")(_ACTIVATIONS[activation](wide))


def _by_token(hidden: Hidden, spec: VisionSpec) -> Hidden:
    """Concatenates the patches that make up each token."""
    return hidden.reshape(len(hidden), -1, spec.merge**2 * hidden.shape[-1])


class _Input(nn.Module):
    """The patch embedding, with learned positions if the family has them."""

    spec: VisionSpec
    dtype: str

    @nn.compact
    def __call__(self, patches: Patches) -> Hidden:
        spec = self.spec
        width = self.spec.blocks[0].hidden_size
        # Files hold a convolution's kernel, unless the family has a resampler.
        patch_shape = (spec.patch_values,) if spec.resampler_eps else (3, spec.step_frames, *[spec.patch_size] * 2)
        kernel = self.param("kernel", matrix_init, (width, *patch_shape)).reshape(width, -1).astype(self.dtype)
        hidden = project(patches.pixels.astype(self.dtype), kernel, self.dtype)
        if spec.patch_bias:
            hidden += self.param("bias", nn.initializers.zeros, (width,)).astype(self.dtype)
        if spec.position_grid:
            table = self.param("table", matrix_init, (spec.position_grid**2, width))
            hidden += _interpolate_positions(table.astype(jnp.float32), patches).astype(self.dtype)
        return constrain(hidden, BATCH)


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


class _Block(nn.Module):
    spec: VisionBlockSpec
    longest: int
    kernel: Kernel

    @nn.compact
    def __call__(self, hidden: Hidden, rotate: RotaryEmbedding, segment: Int[Array, "packs patches"]) -> Hidden:
        spec = self.spec
        normed = _normed(hidden, spec, "attention_norm")
        fused = Linear(3 * spec.hidden_size, use_bias=True, name="qkv")(normed)
        query, key, value = (
            constrain(part.reshape(*segment.shape, spec.heads, -1), HEADS) for part in jnp.split(fused, 3, axis=-1)
        )
        attended = segment_attention(rotate(query), rotate(key), value, segment, self.longest, self.kernel)
        hidden += Linear(spec.hidden_size, use_bias=True, name="output")(jax.lax.collapse(attended, 2))
        normed = _normed(hidden, spec, "mlp_norm")
        if spec.activation == "swiglu":
            update = MLP(spec.mlp_size, use_bias=True, name="mlp")(normed)
        else:
            update = _two_layer_mlp(normed, spec.mlp_size, spec.hidden_size, spec.activation)
        return constrain(hidden + update, BATCH)


class _Merger(nn.Module):
    """Merges each token's patches, and projects them to the decoder's width."""

    spec: VisionSpec
    norms_first: bool

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        spec = self.spec
        norm = functools.partial(_normed, spec=self.spec.blocks[0])
        tokens = _by_token(norm(hidden), spec) if self.norms_first else norm(_by_token(hidden, spec))
        return _two_layer_mlp(tokens, tokens.shape[-1], spec.output_size)


class _Mixer(nn.Module):
    spec: VisionSpec

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        width = self.spec.merge**2 * self.spec.blocks[0].hidden_size
        return _normed(_two_layer_mlp(hidden, width, width), self.spec.blocks[0])


class _Resampler(nn.Module):
    """Merges each token's patches, and then the frames of its time step (ERNIE 4.5 VL)."""

    spec: VisionSpec

    @nn.compact
    def __call__(self, hidden: Hidden, last_frame_token: Int[Array, "packs tokens"]) -> Hidden:
        spec = self.spec
        assert spec.resampler_eps
        tokens = _by_token(_normed(hidden, spec.blocks[0]), spec)
        tokens = _Mixer(spec, name="spatial")(tokens)
        in_last_frame = jnp.take_along_axis(tokens, last_frame_token[..., None], axis=1)
        tokens = _Mixer(spec, name="temporal")(jnp.concatenate([tokens, in_last_frame], axis=-1))
        tokens = Linear(spec.output_size, use_bias=True, name="output")(tokens)
        return RMSNorm(spec.resampler_eps, name="output_norm")(tokens)
