"""Configures where a row's images and videos are, how large they become, and the vision tower that reads them."""

from typing import Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from jaxrl.errors import ConfigError
from jaxrl.settings import BaseConfig, OneOrMany


class VisionConfig(BaseConfig):
    """Images and video, for a vision-language model. See docs/vision.md."""

    image_columns: OneOrMany[str] | None = None
    """The columns that hold images; by default the first of `images`, `image` and `image_path` that a row fills.
    `[]` reads none, and takes `<image>` for text."""
    video_columns: OneOrMany[str] | None = None
    """The columns that hold videos, each a list of frames; by default `videos` or `video`."""
    min_pixels: PositiveInt | None = None
    """A smaller image or frame is scaled up to this area; by default the model's own."""
    max_pixels: PositiveInt | None = None
    """A larger image or frame is scaled down to this area; by default the model's own."""
    fit: bool = True
    """Scales images and frames down further, as far as `min_pixels`, rather than drop a prompt as too long."""
    max_images: PositiveInt = 256
    """The most images and frames in one row."""
    fps: PositiveFloat = 2.0
    """The frames per second at which a video's frames were taken."""
    skip_unreadable: bool = False
    """Skips and counts a row with a missing, corrupt or oversized image, or with too many, rather than stop."""
    fetch_urls: bool = False
    """Whether an image that is given by its URL is downloaded."""
    train: bool = False
    """Trains the vision tower too: in full or, with `lora.rank`, through adapters."""
    replicate: bool = False
    """Gives each device a whole vision tower and images of its own, rather than shard the tower like the decoder."""

    @pydantic.model_validator(mode="after")
    def _check_areas(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ConfigError("vision.min_pixels is above vision.max_pixels. Lower it.")
        return self
