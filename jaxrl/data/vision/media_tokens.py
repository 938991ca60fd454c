"""Holds token ids with images and videos among them, and works out each token's position."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxrl.models.vision.inputs import Grid, VisionFeatures
from jaxrl.models.vision.spec import VisionSpec


@dataclasses.dataclass(frozen=True, eq=False)
class MediaItem:
    """An image, or one time step of a video. It holds no pixels."""

    grid: Grid
    read: Callable[[], Float[np.ndarray, "patches values"]]
    time: int = 0
    """Its position in time, from the start of its video."""
    seen: list[Any] = dataclasses.field(default_factory=list, repr=False)
    """The features that vision towers have computed for it."""


MediaItems = Sequence[MediaItem]
"""The image or video that one run of placeholders stands for."""


class MultimodalIds(list[int]):
    """Token ids that come with media. The arrays may go on beyond the ids, into a text that is to follow them."""

    def __init__(self, ids: Sequence[int], media: Sequence[MediaItems], spec: VisionSpec):
        """Takes `ids` that have a placeholder for each token of each image or video."""
        super().__init__(ids)
        self.media_items = [item for items in media for item in items]
        self.is_placeholder = is_placeholder(ids, spec)
        markers = [marker for kind in spec.media_ids for marker in (kind.start, kind.end)]
        self.is_visual = self.is_placeholder | np.isin(ids, markers)
        self.coordinates = _coordinates(self.is_placeholder, media if spec.has_coordinates else ())

    def opening(self, length: int) -> "MultimodalIds":
        """Returns the first `length` ids, which still know of the media in the rest."""
        opening = copy.copy(self)
        del opening[length:]
        return opening

    @property
    def shift(self) -> int:
        """The offset from the index of a token after these ids to its position."""
        return int(self.coordinates.max()) + 1 - len(self.coordinates)


def is_placeholder(ids: Any, spec: VisionSpec) -> np.ndarray:
    return np.isin(ids, [kind.placeholder for kind in spec.media_ids])


def media_items_of(prompts: Sequence[Sequence[int]]) -> list[MediaItem]:
    return [media_item for prompt in prompts if isinstance(prompt, MultimodalIds) for media_item in prompt.media_items]


def opening_of(prompt: Sequence[int], length: int) -> Sequence[int]:
    """Returns the first `length` ids, with any media."""
    return prompt.opening(length) if isinstance(prompt, MultimodalIds) else prompt[:length]


def before_media(prompt: Sequence[int]) -> int:
    """Returns how many tokens at the start are plain text."""
    return int(prompt.is_visual.argmax()) if isinstance(prompt, MultimodalIds) else len(prompt)


def _coordinates(is_placeholder: np.ndarray, media: Sequence[MediaItems]) -> Int[np.ndarray, "tokens 3"]:
    """Returns each token's position in time, row and column.

    Text counts on in all three. An image or video starts at the count, which then goes on from its greatest coordinate.
    """
    coordinates = np.repeat(np.arange(len(is_placeholder))[:, None], 3, axis=1)
    places = np.flatnonzero(is_placeholder)
    for items in media:
        offsets = np.concatenate([_grid_offsets(item) for item in items])
        start = places[0]
        end = places[0] + len(offsets)
        places = places[len(offsets) :]
        coordinates[start:end] = coordinates[start] + offsets
        coordinates[end:] += offsets.max() + 1 - len(offsets)
    return coordinates.astype(np.int32)


def _grid_offsets(item: MediaItem) -> Int[np.ndarray, "tokens 3"]:
    """Returns the time, row and column of each of an item's tokens, from the start of its image or video."""
    offsets = np.indices((1, item.grid.rows, item.grid.columns)).reshape(3, -1).T
    return offsets + np.array([item.time, 0, 0])


@dataclasses.dataclass(frozen=True)
class MediaLayout:
    """Where the tokens of prompts, and of their completions, lie in packs."""

    prompts: Sequence[Sequence[int]]
    owner: Int[np.ndarray, "packs tokens"]
    """Each token's prompt; negative for padding."""
    depth: Int[np.ndarray, "packs tokens"]
    """Each token's index in its own row."""

    def media_items(self) -> Iterator[tuple[MediaItem, tuple[np.ndarray, ...]]]:
        """Yields each media item with the places of its tokens, once for every time that its prompt is laid out."""
        for prompt, indices, depth in self._with_media():
            is_media = prompt.is_placeholder.take(depth, mode="clip") & (depth < len(prompt.coordinates))
            packs, tokens = (axis[is_media].reshape(-1, prompt.is_placeholder.sum()) for axis in indices)
            ends = np.cumsum([media_item.grid.tokens for media_item in prompt.media_items])[:-1]
            for pack, token in zip(packs, tokens, strict=True):
                places = zip(np.split(pack, ends), np.split(token, ends), strict=True)
                yield from zip(prompt.media_items, places, strict=True)

    def vision_features(self, spec: VisionSpec, dtype: str, features: dict[MediaItem, np.ndarray]) -> VisionFeatures:
        vision_features = VisionFeatures.blank(spec, self.depth.shape, dtype)
        vision_features.coordinates[:] = self.depth[..., None]
        for prompt, indices, depth in self._with_media():
            is_known = depth < len(prompt.coordinates)
            known = prompt.coordinates.take(depth, axis=0, mode="clip")
            vision_features.coordinates[indices] = np.where(is_known[:, None], known, depth[:, None] + prompt.shift)
            vision_features.is_visual[indices] = is_known & prompt.is_visual.take(depth, mode="clip")
        for media_item, places in self.media_items():
            vision_features.features[places] = features[media_item]
            vision_features.is_placeholder[places] = True
        return vision_features

    def _with_media(self) -> Iterator[tuple[MultimodalIds, tuple[np.ndarray, ...], np.ndarray]]:
        """Yields each prompt that has media, with the indices of its tokens in the packs and their depths."""
        for number in np.unique(self.owner[self.owner >= 0]):
            prompt = self.prompts[number]
            if isinstance(prompt, MultimodalIds):
                indices = np.nonzero(self.owner == number)
                yield prompt, indices, self.depth[indices]
