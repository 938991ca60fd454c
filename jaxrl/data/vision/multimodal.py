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
from jaxrl.data.vision.media import DecodedRow, MediaSource, columns_of, media_of, with_media
from jaxrl.data.vision.media_tokens import MediaItem, MediaItems, MultimodalIds, is_placeholder
from jaxrl.data.vision.processor import ImageProcessor, Kind
from jaxrl.data.vision.timestamps import stamped
from jaxrl.errors import DataError
from jaxrl.models.vision.inputs import Grid
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.weights.saved_model import SavedModel


class MultimodalProcessor:
    def __init__(
        self, model: SavedModel, spec: VisionSpec, config: VisionConfig, decode_raw: Callable[[list[int]], str]
    ):
        self._spec = spec
        self._config = config
        self._processor = functools.cache(functools.partial(ImageProcessor.open, model))
        kinds: dict[Kind, Any] = {"image": spec.image, "video": spec.video}
        self._spellings = {
            kind: "".join(decode_raw([id_]) for id_ in dataclasses.astuple(tokens)) for kind, tokens in kinds.items()
        }
        self.placeholders = {kind: decode_raw([tokens.placeholder]) for kind, tokens in kinds.items()}

    def insert_placeholders(self, row: Row, *, as_parts: bool) -> tuple[Row, list[MediaSource]]:
        """Returns the row with placeholders for its images and videos, and those themselves.

        With `as_parts`, a placeholder is a part of a message, for the chat template to spell out. Otherwise it is text.
        """
        messages = self._turns(row)
        media = media_of(messages)
        if not media:
            return row, []
        count = sum(len(source.frames) for source in media)
        limit = self._config.max_images
        if count > limit:
            raise UnreadableError(f"{row.place} has {count} images and frames, more than vision.max_images ({limit})")
        for message in messages:
            if not message.get("content"):
                continue
            parts = [part for item in message["content"] for part in self._parts(item)]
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
            media_tokens = sum(len(self._steps(source)) * grid.tokens for source, grid in pairs)
            return len(ids) - int(is_placeholder(ids, self._spec).sum()) + media_tokens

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
        places = np.flatnonzero(is_placeholder(ids, self._spec))
        if len(places) != len(media):
            raise DataError(
                f"{place} has {len(media)} image(s) or video(s), but {len(places)} placeholder(s) once it is written "
                f"out. Mark an image's place with <image>, not with {self.placeholders['image']}."
            )
        repeats[places] = [sum(item.grid.tokens for item in items) for items in media]
        if not media:
            return ids, repeats
        return MultimodalIds(np.repeat(ids, repeats).tolist(), media, self._spec), repeats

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

    def _parts(self, item: str | MediaSource) -> Iterator[dict[str, Any]]:
        if isinstance(item, str):
            yield {"type": "text", "text": item}
        elif self._has_captions(item):
            for frames in self._steps(item):
                seconds = (frames[0] / self._config.fps + frames[-1] / self._config.fps) / 2
                yield {"type": "text", "text": f"<{seconds:.1f} seconds>"}
                yield {"type": "video"}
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
