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
