"""Turns a row with images and videos into text with placeholders, and the media items that those stand for."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl.data.rows import Messages, Row
from jaxrl.data.vision.config import VisionConfig
from jaxrl.data.vision.images import UnreadableError, open_image
from jaxrl.data.vision.lazy import LazyImage
from jaxrl.data.vision.media import DecodedRow, MediaSource, columns_of, has_audio, media_of, with_media
from jaxrl.data.vision.media_tokens import MediaItem, MediaItems, MultimodalIds, is_placeholder
from jaxrl.data.vision.processor import ImageProcessor, Kind
from jaxrl.data.vision.timestamps import stamped
from jaxrl.errors import ConfigError, DataError
from jaxrl.models.vision.inputs import Grid
from jaxrl.models.vision.spec import MediaTokenIds, VisionSpec
from jaxrl.weights.saved_model import SavedModel

# A template would trim a margin of white space, so this stands for it until the prompt is rendered.
_MARGIN = "<|margin@placeholder|>"


class MultimodalProcessor:
    def __init__(
        self, model: SavedModel, spec: VisionSpec, config: VisionConfig, decode_raw: Callable[[list[int]], str]
    ):
        _check_areas(spec, config)
        self._spec = spec
        self._has_audio_tower = bool(model.config.get("audio_config"))
        self._config = config
        self._processor = functools.cache(functools.partial(ImageProcessor.open, model))
        kinds: dict[Kind, MediaTokenIds | None] = {"image": spec.image, "video": spec.video}
        written = {kind: _written_ids(spec, tokens) for kind, tokens in kinds.items() if tokens}
        self._spellings = {kind: "".join(decode_raw([id_]) for id_ in ids) for kind, ids in written.items()}
        self.placeholders: dict[str, str] = {kind: decode_raw([ids[len(ids) // 2]]) for kind, ids in written.items()}
        """What each `<|name@placeholder|>` in a rendered prompt becomes."""
        if spec.margin:
            self.placeholders["margin"] = spec.margin

    def insert_placeholders(self, row: Row, *, as_parts: bool) -> tuple[Row, list[MediaSource]]:
        """Returns the row with placeholders for its images and videos, and those themselves.

        With `as_parts`, a placeholder is a part of a message, for the chat template to spell out. Otherwise it is text.
        """
        messages = self._turns(row)
        media = media_of(messages)
        self._check_kinds(row, media)
        if not media:
            return row, []
        count = sum(len(source.frames) for source in media)
        limit = self._config.max_images
        if count > limit:
            raise UnreadableError(f"{row.place} has {count} images and frames, more than vision.max_images ({limit})")
        for message in messages:
            if not message.get("content"):
                continue
            parts = [part for item in message["content"] for part in self._parts(item, as_parts)]
            spelt = (part["text"] if "text" in part else self._spellings[part["type"]] for part in parts)
            message["content"] = parts if as_parts else "".join(spelt)
        is_text = isinstance(row.prompt, str) and not as_parts
        return dataclasses.replace(row, prompt=messages[0]["content"] if is_text else messages), media

    def media_items(
        self, row: Row, media: Sequence[MediaSource], ids: Sequence[int], limit: int | None
    ) -> list[MediaItems]:
        """Returns the media for each placeholder in `ids`, at a size that keeps the prompt within `limit`."""
        shapes = []
        for source in media:
            # A video's frames take the size of its first. All are read, so that a bad one is found now.
            sizes = [self._open(frame, row).size for frame in source.frames]
            width, height = sizes[0]
            shapes.append((height, width))

        def grids(max_tokens: float) -> list[Grid]:
            return [self._grid(source, shape, max_tokens) for source, shape in zip(media, shapes, strict=True)]

        def prompt_length(max_tokens: float) -> int:
            pairs = zip(media, grids(max_tokens), strict=True)
            media_tokens = sum(len(self._steps(source)) * grid.tokens + self._added_markers for source, grid in pairs)
            return len(ids) - len(self._places(ids)) + media_tokens

        max_tokens = math.inf
        if limit and self._config.fit and prompt_length(max_tokens) > limit:
            max_tokens = bisect.bisect_right(range(1, limit), limit, key=prompt_length)
        by_placeholder = []
        for source, grid in zip(media, grids(max_tokens), strict=True):
            by_placeholder += self._media_items_of(row, source, grid)
        return by_placeholder

    def expand(self, ids: list[int], media: Sequence[MediaItems], place: str) -> tuple[list[int], np.ndarray]:
        """Repeats each placeholder for every token of its image or video. Also returns each id's number of repeats."""
        repeats = np.ones(len(ids), int)
        places = self._places(ids)
        if len(places) != len(media):
            raise DataError(
                f"{place} has {len(media)} image(s) or video(s), but {len(places)} placeholder(s) once it is written "
                f"out. Mark an image's place with <image>, not with {self.placeholders['image']}."
            )
        repeats[places] = [sum(item.grid.tokens for item in items) + self._added_markers for items in media]
        if not media:
            return ids, repeats
        expanded = np.repeat(ids, repeats)
        if self._added_markers:
            image = self._spec.image
            for end, count in zip(np.cumsum(repeats)[places], repeats[places], strict=True):
                expanded[end - count : end] = [image.start, *[image.placeholder] * (count - 2), image.end]
        return MultimodalIds(expanded.tolist(), media, self._spec), repeats

    def with_decoded_images(self, row: Row) -> DecodedRow:
        def opened(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [opened(item) for item in value if item]
            return value if isinstance(value, LazyImage) else LazyImage(functools.partial(self._open, value, row))

        names = [*columns_of(row, "image", self._config), *columns_of(row, "video", self._config)]
        columns = row.columns | {name: opened(row.columns[name]) for name in names}
        turns = self._turns(dataclasses.replace(row, columns=columns))
        for media in media_of(turns):
            media.frames = list(map(opened, media.frames))
        columns["images"] = [media.frames[0] for media in media_of(turns) if media.kind == "image"]
        return DecodedRow(**vars(dataclasses.replace(row, columns=columns)), turns=turns)

    @property
    def _added_markers(self) -> int:
        """How many tokens an image gains around its placeholders, if the template writes only one token for it."""
        return 0 if self._spec.template_writes == "all" else 2

    def _places(self, ids: Sequence[int]) -> np.ndarray:
        """Returns the index of each token that is yet to be expanded into an image or a video."""
        stands_for_media = is_placeholder(ids, self._spec)
        if self._spec.template_writes == "start":
            stands_for_media |= np.equal(ids, self._spec.image.start)
        return np.flatnonzero(stands_for_media)

    def _check_kinds(self, row: Row, media: Sequence[MediaSource]) -> None:
        if self._spec.video is None and any(source.kind == "video" for source in media):
            raise DataError(f"{row.place} has a video, which jaxrl cannot give this model. Give its frames as images.")
        if self._has_audio_tower and has_audio(row):
            raise DataError(f"{row.place} has audio, but jaxrl does not run the model's audio tower. Leave it out.")

    def _turns(self, row: Row) -> Messages:
        markers: dict[str, Kind] = {text: kind for kind, text in self._spellings.items() if text}
        if self._config.image_columns != ():
            markers["<image>"] = "image"
        if columns_of(row, "video", self._config):
            markers["<video>"] = "video"
        return with_media(row, self._config, markers)

    def _open(self, source: Any, row: Row) -> Any:
        return open_image(source, row, fetch_urls=self._config.fetch_urls)

    def _steps(self, media: MediaSource) -> list[list[int]]:
        """Returns the frames of each time step. The last frame is repeated to fill the last step."""
        size = 1 if media.kind == "image" else self._spec.step_frames
        last = len(media.frames) - 1
        return [[min(frame, last) for frame in range(start, start + size)] for start in range(0, last + 1, size)]

    def _has_captions(self, media: MediaSource) -> bool:
        return media.kind == "video" and self._spec.time == "captions"

    def _parts(self, item: str | MediaSource, is_rendered: bool) -> Iterator[dict[str, Any]]:
        if isinstance(item, str):
            yield {"type": "text", "text": item}
        elif self._has_captions(item):
            for frames in self._steps(item):
                seconds = (frames[0] / self._config.fps + frames[-1] / self._config.fps) / 2
                yield {"type": "text", "text": f"<{seconds:.1f} seconds>"}
                yield {"type": "video"}
        elif self._spec.margin:
            margin = {"type": "text", "text": _MARGIN if is_rendered else self._spec.margin}
            yield from (margin, {"type": item.kind}, margin)
        else:
            yield {"type": item.kind}

    def _grid(self, media: MediaSource, shape: tuple[int, int], max_tokens: float) -> Grid:
        processor = self._processor(media.kind)
        config = self._config
        min_area, max_area = processor.areas(len(media.frames))
        min_area = config.min_pixels or min(min_area, config.max_pixels or min_area)
        max_area = config.max_pixels or max_area
        max_area = max(min(max_area, max_tokens * self._spec.token_side**2), min_area)
        frames = max(len(self._steps(media)[0]) // self._spec.patch_frames, 1)
        return Grid(frames, *processor.grid_size(*shape, min_area, max_area))

    def _frame(self, row: Row, media: MediaSource, number: int) -> Any:
        frame = self._open(media.frames[number], row)
        font = self._processor(media.kind).font
        return stamped(frame, number / self._config.fps, font) if font else frame

    def _media_items_of(self, row: Row, media: MediaSource, grid: Grid) -> list[MediaItems]:
        def read(frames: list[int]) -> np.ndarray:
            opened = [self._frame(row, media, number) for number in frames]
            return self._processor(media.kind).patches(opened, grid.rows, grid.columns)

        spec = self._spec
        has_captions = self._has_captions(media)
        positions_per_step = (
            spec.positions_per_second * (spec.step_frames / self._config.fps) if spec.time == "seconds" else 1
        )
        media_items = [
            MediaItem(grid, functools.partial(read, frames), time=0 if has_captions else int(step * positions_per_step))
            for step, frames in enumerate(self._steps(media))
        ]
        return [[media_item] for media_item in media_items] if has_captions else [media_items]


def _written_ids(spec: VisionSpec, tokens: MediaTokenIds) -> tuple[int, ...]:
    """Returns what a chat template writes for an image or a video. The token in the middle is expanded."""
    return dataclasses.astuple(tokens) if spec.template_writes == "all" else (getattr(tokens, spec.template_writes),)


def _check_areas(spec: VisionSpec, config: VisionConfig) -> None:
    for key in ("min_pixels", "max_pixels"):
        if spec.sizing == "square" and getattr(config, key):
            side = spec.square_side * spec.token_side
            raise ConfigError(f"vision.{key} cannot apply: this model reads every image at {side} by {side} pixels.")
