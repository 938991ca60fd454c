"""Resizes and normalises frames and cuts them into patches, as the model's processor in transformers does."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
from jaxtyping import Float
from PIL import Image
from pydantic import PositiveFloat, PositiveInt

from jaxrl.errors import DataError, ModelError
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.settings import first_problem
from jaxrl.weights.saved_model import SavedModel

Kind = Literal["image", "video"]
# What the processors of each kind assume for absent keys, where that is not what Qwen's do.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "square": {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3, "resample": Image.Resampling.BILINEAR},
    "budget": {"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3, "do_normalize": False},
}
# The smallest budget of tokens that Gemma 4 was trained with.
_SMALLEST_BUDGET = 70


class _Size(pydantic.BaseModel):
    """The one size of all images, or the bounds on it. Both "edges" are areas."""

    height: PositiveInt = 224
    width: PositiveInt = 224
    shortest_edge: PositiveInt = 56**2
    longest_edge: PositiveInt = 1280 * 28**2


class _ProcessorConfig(pydantic.BaseModel):
    size: _Size = _Size()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    max_soft_tokens: PositiveInt = 280
    do_pan_and_scan: Literal[False] = False
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)
    rescale_factor: PositiveFloat = 1 / 255
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_resize: Literal[True] = True
    do_rescale: bool = True
    do_normalize: bool = True
    draw_on_frames: bool | None = None
    font: str = "Roboto-Regular.ttf"


@dataclasses.dataclass(frozen=True)
class ImageProcessor:
    spec: VisionSpec
    config: _ProcessorConfig
    font: bytes | None = dataclasses.field(default=None, repr=False)
    """The font of the timestamps on a video's frames, if the model has those."""

    @classmethod
    def open(cls, model: SavedModel, kind: Kind) -> "ImageProcessor":
        spec = model.spec.vision
        assert spec
        locations = [("processor_config.json", "image_processor"), ("preprocessor_config.json", None)]
        if kind == "video":
            locations = [
                ("processor_config.json", "video_processor"),
                ("video_preprocessor_config.json", None),
                *locations,
            ]
        for name, section in locations:
            try:
                stored = json.loads(model.side_files.get(Path(name), "{}"))
                if section:
                    stored = stored.get(section)
                if stored:
                    given = {key: value for key, value in stored.items() if value is not None}
                    config = _ProcessorConfig(**_DEFAULTS.get(spec.sizing, {}) | given)
                    _check_square(spec, config.size, model.folder / name)
                    font = _font(model, config) if kind == "video" else None
                    return cls(spec, config, font)
            except pydantic.ValidationError as error:
                raise ModelError(f"{model.folder / name}: {' '.join(first_problem(error))}.") from None
            except (ValueError, AttributeError):
                raise ModelError(f"{model.folder / name} is not a JSON object.") from None
        raise ModelError(f"{model.folder} has no preprocessor_config.json. Save the model's image processor there.")

    @property
    def outcome(self) -> tuple:
        """A key shared by models that make the same tokens, positions and patches of an image of the same size."""
        spec = self.spec
        patching = spec.patch_size, spec.merge, spec.step_frames, spec.patch_frames, spec.sizing
        return *patching, spec.image, spec.video, spec.time, spec.positions_per_second, self._levels().tobytes()

    def areas(self, frames: int) -> tuple[float, float]:
        """Returns the least and the most pixels in a frame. Qwen3-VL's are for all of a video's frames together."""
        config = self.config
        if self.spec.sizing == "square":
            return (config.size.height * config.size.width,) * 2
        if self.spec.sizing == "budget":
            token_area = self.spec.token_side**2
            return min(config.max_soft_tokens, _SMALLEST_BUDGET) * token_area, config.max_soft_tokens * token_area
        divisor = frames if self.spec.time == "captions" else 1
        min_area = config.min_pixels or config.size.shortest_edge
        max_area = config.max_pixels or config.size.longest_edge
        return min_area / divisor, max_area / divisor

    def grid_size(self, height: int, width: int, min_area: float, max_area: float) -> tuple[int, int]:
        """Returns the rows and columns of tokens nearest to the shape of a frame, with an area between the bounds."""
        if self.spec.sizing == "square":
            return self.spec.square_side, self.spec.square_side
        if self.spec.sizing == "budget":
            return self._grid_within(height, width, max_area)
        side = self.spec.token_side
        rows = round(height / side)
        columns = round(width / side)
        if rows * columns * side**2 > max_area:
            shrink = math.sqrt(height * width / max_area)
            return max(math.floor(height / shrink / side), 1), max(math.floor(width / shrink / side), 1)
        if rows * columns * side**2 < min_area:
            grow = math.sqrt(min_area / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def _grid_within(self, height: int, width: int, area: float) -> tuple[int, int]:
        """Returns the largest grid of about a frame's shape that `area` holds, however small the frame is."""
        spec = self.spec
        budget = max(int(area // spec.token_side**2), 1)
        scale = math.sqrt(budget * spec.token_side**2 / (height * width))
        rows = math.floor(scale * height / spec.token_side)
        columns = math.floor(scale * width / spec.token_side)
        if not (rows and columns):
            length = min(max(height, width) // min(height, width), budget)
            rows, columns = (1, length) if width > height else (length, 1)
        if max(rows, columns) * spec.merge > spec.axis_positions:
            raise DataError(
                f"An image of {width} by {height} pixels would be more than {spec.axis_positions} patches long, "
                "which is all that the model has positions for. Lower vision.max_pixels."
            )
        return rows, columns

    def patches(self, frames: Sequence[Image.Image], rows: int, columns: int) -> Float[np.ndarray, "patches values"]:
        """Returns the normalised patches of one time step. A single frame stands for all that a patch spans."""
        spec = self.spec
        size = (columns * self.spec.token_side, rows * self.spec.token_side)
        pixels = np.stack([np.asarray(frame.resize(size, self.config.resample)) for frame in frames])
        side = (spec.merge, spec.patch_size)
        depth = min(spec.patch_frames, len(frames))
        # [frame, token row, token column, patch row, patch column, channel, time, y, x]
        patches = pixels.reshape(-1, depth, rows, *side, columns, *side, 3).transpose(0, 2, 5, 3, 6, 8, 1, 4, 7)
        values = self._levels()[np.arange(3).reshape(3, 1, 1, 1), patches]
        return np.repeat(values, spec.patch_frames // depth, axis=6).reshape(-1, spec.patch_values)

    def _levels(self) -> Float[np.ndarray, "3 256"]:
        """Returns what each value of each channel is normalised to, rounded at the same steps as in transformers."""
        config = self.config
        scaled: Any = np.tile(np.arange(256) * (config.rescale_factor if config.do_rescale else 1), (3, 1))
        mean, std = np.array([config.image_mean, config.image_std], np.float32)[..., None]
        return (scaled.astype(np.float32) - mean) / std if config.do_normalize else scaled.astype(np.float32)


def _check_square(spec: VisionSpec, size: _Size, file: Path) -> None:
    side = spec.square_side * spec.token_side
    if spec.sizing == "square" and (size.height, size.width) != (side, side):
        raise ModelError(f"{file}: size should have a height and a width of {side}, the image_size of the model.")


def _font(model: SavedModel, config: _ProcessorConfig) -> bytes | None:
    """Returns the font for timestamps, if the model draws them on a video's frames.

    Baidu's files have no `draw_on_frames`, and only the font shows that they do.
    """
    font = model.side_files.get(Path(config.font))
    if config.draw_on_frames and font is None:
        raise ModelError(f"{model.folder} lacks {config.font}, the font of its timestamps on a video. Put it there.")
    is_ernie = model.spec.vision and model.spec.vision.resampler_eps
    return font if is_ernie and config.draw_on_frames is not False else None
