"""Describes a vision tower, in terms that are the same for every family."""

import dataclasses
from typing import Literal

from jaxrl.models.rope import RopeSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionBlockSpec:
    """One layer of a vision tower."""

    hidden_size: int
    mlp_size: int
    heads: int
    activation: Literal["swiglu", "geglu", "tanh_gelu", "quick_gelu"]
    norm_eps: float = 1e-6
    rms_norm: bool = False
    is_windowed: bool = False
    fused_qkv: bool = True
    has_biases: bool = True
    head_norms: bool = False
    """Whether each head's query, key and value are normed, the last without a weight, and scores are not scaled."""
    output_norms: bool = False
    """Whether the outputs of attention and of the MLP are normed, before they join the residual stream."""
    pairs_within_halves: bool = False
    """Whether RoPE pairs channels within each half of a head, rather than across the whole."""
    clips_projections: bool = False
    """Whether each projection's inputs and outputs are clipped to stored bounds, which are not trained."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MediaTokenIds:
    """The special token ids that stand for an image, or for a video, in a text."""

    start: int
    placeholder: int
    end: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionSpec:
    blocks: tuple[VisionBlockSpec, ...]
    rope: RopeSpec | None
    output_size: int
    image: MediaTokenIds
    video: MediaTokenIds | None
    """None if jaxrl gives the family no video."""
    patch_size: int
    merge: int
    """The side, in patches, of the square that is merged into one token."""
    step_frames: int
    """Frames of a video that make one time step. A still image counts as one step."""
    patch_kernel: Literal["conv3d", "conv2d", "channels_first", "channels_last"] = "conv3d"
    """How files hold the patch embedding: as a convolution's kernel, or as a matrix with its inputs in this order."""
    patch_bias: bool = False
    centres_pixels: bool = False
    """Whether the tower itself maps pixels from [0, 1] to [-1, 1]."""
    position_grid: int = 0
    """The side of the table of learned positions, if there is one."""
    axis_positions: int = 0
    """The length of the two tables of learned positions, for columns and for rows, if there are such."""
    window: int = 0
    """The side of an attention window, in tokens."""
    deepstack: tuple[int, ...] = ()
    """The blocks whose outputs are also added after the decoder's first layers."""
    resampler_eps: float | None = None
    """The epsilon of the resampler's last norm, if there is a resampler.

    With one, a step's frames are joined after the blocks, not before.
    """
    pooling: Literal["normed", "scaled"] | None = None
    """If set, a token's patches are averaged, rather than concatenated: as in Gemma 3, or as in Gemma 4."""
    standardises: bool = False
    """Whether a scaled average is shifted and scaled by stored vectors, which are not trained."""
    sizing: Literal["area", "square", "budget"] = "area"
    """How an image is resized: to an area between two bounds, to one square, or to fill a budget of tokens."""
    has_coordinates: bool = True
    """Whether the decoder places an image's tokens by row and column, rather than one after another."""
    template_writes: Literal["all", "start", "placeholder"] = "all"
    """Which of an image's three tokens a chat template writes. The processor adds the others."""
    margin: str = ""
    """The text that the processor puts on both sides of an image."""
    time: Literal["steps", "seconds", "captions"] = "steps"
    """How a video's steps are told apart: by positions that count steps or seconds, or by a caption before each."""
    positions_per_second: float = 0.0

    @property
    def media_ids(self) -> tuple[MediaTokenIds, ...]:
        return (self.image, self.video) if self.video else (self.image,)

    @property
    def square_side(self) -> int:
        """The side, in tokens, of every image if `sizing` is "square": there is one learned position for each patch."""
        return self.position_grid // self.merge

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
