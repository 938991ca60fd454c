"""Describes a model's architecture, in terms that are the same for every family."""

import dataclasses
from typing import Literal

from jaxrl.errors import DataError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    """Radians per position for each pair of channels, after any scaling. Further channels are not rotated."""
    amplitude: float = 1.0
    """The factor on both cosine and sine (YaRN)."""
    adjacent_pairs: bool = False
    """Whether channels pair up as (2j, 2j + 1) instead of (j, j + half)."""
    axes: tuple[int, ...] = ()
    """The coordinate that rotates each pair of channels, where a position has several (multimodal RoPE)."""
    query_growth: float = 0.0
    """The β of 1 + β ln(1 + ⌊position / `growth_period`⌋), which multiplies the rotated queries (Ministral 3)."""
    growth_period: int = 1
    max_length: int | None = None
    """The longest sequence that these frequencies are for, if the model has others for longer ones (LongRoPE)."""

    def check_length(self, tokens: int, what: str) -> None:
        """Raises if a sequence of this many tokens would need other frequencies. `what` names it in the error."""
        if self.max_length and tokens > self.max_length:
            raise DataError(
                f"{what} can be {tokens} tokens long, but longrope scaling changes this model's frequencies after "
                f"{self.max_length}. Use fewer tokens, or set short_factor to long_factor in its config.json."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int
    shared_width: int = 0
    """The width of the shared MLP that every token also goes through."""
    sigmoid: bool = False
    """Whether each expert is scored alone by a sigmoid, rather than by a softmax over all."""
    corrected: bool = False
    """Whether a bias, which gradients do not train, shifts the choice but not the gates."""
    norm_floor: float | None = None
    """The lower bound on the sum that the gates are divided by; None leaves them unnormalised."""
    groups: int = 1
    top_groups: int = 1
    """How many of the groups a token may choose its experts from."""
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer. Layers with equal specs are traced only once."""

    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    """Whether QK-norm takes all of a token's heads as one vector, rather than each head apart."""
    input_norms: bool = True
    """Whether the inputs of attention and of the MLP are normed."""
    output_norms: bool = False
    """Whether their outputs are normed, before they join the residual stream."""
    fused_projections: bool = False
    """Whether queries, keys and values come from one matrix, and the MLP's gate and up from another."""
    has_rope: bool = True
    window: int | None = None
    """How many tokens a query sees, itself included; None for all."""
    experts: ExpertsSpec | None = None
    visual_experts: ExpertsSpec | None = None
    """A second set of experts, for image and video tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionBlockSpec:
    """One layer of a vision tower."""

    hidden_size: int
    mlp_size: int
    heads: int
    activation: Literal["swiglu", "tanh_gelu", "quick_gelu"]
    norm_eps: float = 1e-6
    rms_norm: bool = False
    is_windowed: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MediaTokenIds:
    """The special token ids that stand for an image, or for a video, in a text."""

    start: int
    placeholder: int
    end: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSpec:
    blocks: tuple[VisionBlockSpec, ...]
    rope: RopeSpec
    output_size: int
    image: MediaTokenIds
    video: MediaTokenIds
    patch_size: int
    merge: int
    """The side, in patches, of the square that is merged into one token."""
    step_frames: int
    """Frames of a video that make one time step. A still image counts as one step."""
    patch_bias: bool = False
    position_grid: int = 0
    """The side of the table of learned positions, if there is one."""
    window: int = 0
    """The side of an attention window, in tokens."""
    deepstack: tuple[int, ...] = ()
    """The blocks whose outputs are also added after the decoder's first layers."""
    resampler_eps: float | None = None
    """The epsilon of the resampler's last norm, if there is a resampler.

    With one, a step's frames are joined after the blocks, not before.
    """
    time: Literal["steps", "seconds", "captions"] = "steps"
    """How a video's steps are told apart: by positions that count steps or seconds, or by a caption before each."""
    positions_per_second: float = 0.0

    @property
    def patch_frames(self) -> int:
        return 1 if self.resampler_eps else self.step_frames

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_frames * self.patch_size**2

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.merge * self.patch_size

    @property
    def levels(self) -> int:
        """How many vectors the tower gives for each token."""
        return 1 + len(self.deepstack)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied_head: bool
    rope: RopeSpec
    sliding_rope: RopeSpec | None = None
    """The RoPE of the layers that have a window, if it differs from the others'."""
    layers: tuple[LayerSpec, ...]
    scalar_head: bool = False
    """Whether the head gives one number for each token, as a critic's does, instead of logits."""
    draft: LayerSpec | None = None
    """The layer of a multi-token-prediction head."""
    vision: VisionSpec | None = None
    carried: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name and shape of each tensor that is loaded and saved with the model, but never computed with."""

    @property
    def mixtures(self) -> list[ExpertsSpec]:
        """The experts of each layer that has any."""
        return [layer.experts for layer in self.layers if layer.experts]
