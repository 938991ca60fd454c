"""From a row with images and videos to text with placeholders, and to the pictures that those stand for."""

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
from jaxrl.models.spec import VisionSpec
from jaxrl.models.vision.inputs import Grid
from jaxrl.weights.saved_model import SavedModel


class MultimodalProcessor:
    def __init__(self, model: SavedModel, spec: VisionSpec, config: VisionConfig, spell: Callable[[list[int]], str]):
        self._spec = spec
        self._config = config
        self._processor = functools.cache(functools.partial(ImageProcessor.open, model))
        kinds: dict[Kind, Any] = {"image": spec.image, "video": spec.video}
        self._spellings = {kind: "".join(spell([id_]) for id_ in dataclasses.astuple(it)) for kind, it in kinds.items()}
        self.placeholders = {kind: spell([tokens.placeholder]) for kind, tokens in kinds.items()}

    def place(self, row: Row, *, as_parts: bool) -> tuple[Row, list[MediaSource]]:
        """Returns the row with a placeholder for each picture: a part for the template to spell out, or text."""
        messages = self._turns(row)
        if not (media := media_of(messages)):
            return row, []
        if (count := sum(len(item.frames) for item in media)) > (limit := self._config.max_images):
            raise UnreadableError(f"{row.place} has {count} images and frames, more than vision.max_images ({limit})")
        for message in (message for message in messages if message.get("content")):
            parts = [part for item in message["content"] for part in self._parts(item)]
            spelt = (part["text"] if "text" in part else self._spellings[part["type"]] for part in parts)
            message["content"] = parts if as_parts else "".join(spelt)
        is_text = isinstance(row.prompt, str) and not as_parts
        return dataclasses.replace(row, prompt=messages[0]["content"] if is_text else messages), media

    def pictures(
        self, row: Row, media: Sequence[MediaSource], ids: Sequence[int], limit: int | None
    ) -> list[MediaItems]:
        """Returns a picture for each placeholder in `ids`, so large that the prompt stays within `limit`."""
        # A video's frames take the size of its first. All are read, so that a bad one is found now.
        shapes = [[self._open(frame, row).size[::-1] for frame in item.frames][0] for item in media]  # noqa: RUF015

        def grids(most_tokens: float) -> list[Grid]:
            return [self._grid(item, shape, most_tokens) for item, shape in zip(media, shapes, strict=True)]

        def length(most_tokens: float) -> int:
            seen = sum(len(self._steps(item)) * it.tokens for item, it in zip(media, grids(most_tokens), strict=True))
            return len(ids) - int(is_placeholder(ids, self._spec).sum()) + seen

        most = math.inf
        if limit and self._config.fit and length(most) > limit:
            most = bisect.bisect_right(range(1, limit), limit, key=length)
        return [
            it for item, grid in zip(media, grids(most), strict=True) for it in self._media_items_of(row, item, grid)
        ]

    def expand(self, ids: list[int], pictures: Sequence[MediaItems], place: str) -> tuple[list[int], np.ndarray]:
        repeats = np.ones(len(ids), int)
        places = np.flatnonzero(is_placeholder(ids, self._spec))
        if len(places) != len(pictures):
            raise DataError(
                f"{place} has {len(pictures)} picture(s), but {len(places)} placeholder(s) once it is written out. "
                f"Mark an image's place with <image>, not with {self.placeholders['image']}."
            )
        repeats[places] = [sum(media_item.grid.tokens for media_item in picture) for picture in pictures]
        return MultimodalIds(np.repeat(ids, repeats).tolist(), pictures, self._spec) if pictures else ids, repeats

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
        markers |= {} if self._config.image_columns == () else {"<image>": "image"}
        markers |= {"<video>": "video"} if columns_of(row, "video", self._config) else {}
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
                yield from ({"type": "text", "text": f"<{seconds:.1f} seconds>"}, {"type": "video"})
        else:
            yield {"type": item.kind}

    def _grid(self, media: MediaSource, shape: tuple[int, int], most_tokens: float) -> Grid:
        processor = self._processor(media.kind)
        config = self._config
        least, most = processor.areas(len(media.frames))
        least = config.min_pixels or min(least, config.max_pixels or least)
        most = config.max_pixels or most
        most = max(min(most, most_tokens * self._spec.token_side**2), least)
        frames = max(len(self._steps(media)[0]) // self._spec.patch_frames, 1)
        return Grid(frames, *processor.tokens_a_side(*shape, least, most))

    def _frame(self, row: Row, media: MediaSource, number: int) -> Any:
        frame = self._open(media.frames[number], row)
        font = self._processor(media.kind).font
        return stamped(frame, number / self._config.fps, font) if font else frame

    def _media_items_of(self, row: Row, media: MediaSource, grid: Grid) -> list[MediaItems]:
        def read(frames: list[int]) -> np.ndarray:
            opened = [self._frame(row, media, number) for number in frames]
            return self._processor(media.kind).patches(opened, grid.rows, grid.columns)

        spec = self._spec
        is_apart = self._has_captions(media)
        pace = spec.positions_per_second * (spec.step_frames / self._config.fps) if spec.time == "seconds" else 1
        media_items = [
            MediaItem(grid, functools.partial(read, frames), time=0 if is_apart else int(step * pace))
            for step, frames in enumerate(self._steps(media))
        ]
        return [[media_item] for media_item in media_items] if is_apart else [media_items]
