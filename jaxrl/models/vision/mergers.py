"""Defines the ways in which a vision tower turns each square of patches into a token of the decoder's width."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.kernels.matmul import project
from jaxrl.models.layers.linear import Hidden, Linear, matrix_init
from jaxrl.models.layers.norm import RMSNorm, rms_normed
from jaxrl.models.vision.block import normed, stored_constant, two_layer_mlp
from jaxrl.models.vision.spec import VisionSpec


def _by_token(hidden: Hidden, spec: VisionSpec) -> Hidden:
    """Concatenates the patches that make up each token."""
    return hidden.reshape(len(hidden), -1, spec.merge**2 * hidden.shape[-1])


def _averaged(hidden: Hidden, spec: VisionSpec) -> Hidden:
    """Averages the patches that make up each token."""
    return hidden.reshape(len(hidden), -1, spec.merge**2, hidden.shape[-1]).mean(2)


class MLPMerger(nn.Module):
    """Passes each token's patches through an MLP together (Qwen)."""

    spec: VisionSpec
    norms_first: bool

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        spec = self.spec
        norm = functools.partial(normed, spec=self.spec.blocks[0])
        tokens = _by_token(norm(hidden), spec) if self.norms_first else norm(_by_token(hidden, spec))
        return two_layer_mlp(tokens, tokens.shape[-1], spec.output_size)


class NormedPooler(nn.Module):
    """Averages each token's patches between two norms, and projects the result (Gemma 3)."""

    spec: VisionSpec

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        spec = self.spec
        block = spec.blocks[0]
        tokens = _averaged(normed(hidden, block), spec)
        tokens = RMSNorm(block.norm_eps, zero_centred=True, name="pooled_norm")(tokens)
        # It is `[in, out]`, and no linear layer in transformers, so PEFT could not load an adapter for it.
        matrix = self.param("matrix", matrix_init, (block.hidden_size, spec.output_size))
        return project(tokens, matrix.T.astype(tokens.dtype), tokens.dtype)


class ScaledPooler(nn.Module):
    """Averages each token's patches, scales and norms the result, and projects it (Gemma 4)."""

    spec: VisionSpec

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        spec = self.spec
        block = spec.blocks[0]
        # The stored bias cancels large values, which needs float32.
        tokens = _averaged(hidden, spec).astype(jnp.float32) * block.hidden_size**0.5
        if spec.standardises:
            tokens -= stored_constant(self, "std_bias", 0.0, (block.hidden_size,))
            tokens *= stored_constant(self, "std_scale", 1.0, (block.hidden_size,))
        tokens = rms_normed(tokens, block.norm_eps).astype(hidden.dtype)
        return Linear(spec.output_size, name="output")(tokens)


class _Mixer(nn.Module):
    spec: VisionSpec

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        width = self.spec.merge**2 * self.spec.blocks[0].hidden_size
        return normed(two_layer_mlp(hidden, width, width), self.spec.blocks[0])


class Resampler(nn.Module):
    """Merges each token's patches, and then the frames of its time step (ERNIE 4.5 VL)."""

    spec: VisionSpec

    @nn.compact
    def __call__(self, hidden: Hidden, last_frame_token: Int[Array, "packs tokens"]) -> Hidden:
        spec = self.spec
        assert spec.resampler_eps
        tokens = _by_token(normed(hidden, spec.blocks[0]), spec)
        tokens = _Mixer(spec, name="spatial")(tokens)
        in_last_frame = jnp.take_along_axis(tokens, last_frame_token[..., None], axis=1)
        tokens = _Mixer(spec, name="temporal")(jnp.concatenate([tokens, in_last_frame], axis=-1))
        tokens = Linear(spec.output_size, use_bias=True, name="output")(tokens)
        return RMSNorm(spec.resampler_eps, name="output_norm")(tokens)
