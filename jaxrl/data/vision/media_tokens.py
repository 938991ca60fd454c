"""Token ids with pictures among them, and the positions that those give each token."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxrl.models.spec import VisionSpec
from jaxrl.models.vision.inputs import Grid, VisionFeatures


@dataclasses.dataclass(frozen=True, eq=False)
class MediaItem:
    """An image, or one time step of a video. It holds no pixels."""

    grid: Grid
    read: Callable[[], Float[np.ndarray, "patches values"]]
    time: int = 0
    """Its position in time, from the start of its video."""
    seen: list[Any] = dataclasses.field(default_factory=list, repr=False)
    """What towers have made of it."""


MediaItems = Sequence[MediaItem]
"""What one run of placeholders stands for."""


class MultimodalIds(list[int]):
    """Ids that come with pictures. The arrays may go on beyond the ids, into a text that is to follow them."""

    def __init__(self, ids: Sequence[int], pictures: Sequence[MediaItems], spec: VisionSpec):
        """`ids` have a placeholder for each token of each picture."""
        super().__init__(ids)
        self.media_items = [media_item for picture in pictures for media_item in picture]
        self.is_placeholder = is_placeholder(ids, spec)
        markers = [marker for kind in (spec.image, spec.video) for marker in (kind.start, kind.end)]
        self.is_visual = self.is_placeholder | np.isin(ids, markers)
        self.coordinates = _coordinates(self.is_placeholder, pictures)

    def opening(self, length: int) -> "MultimodalIds":
        """Returns the first ids, which still know of the pictures in the rest."""
        opening = copy.copy(self)
        del opening[length:]
        return opening

    @property
    def shift(self) -> int:
        """How far the position of a token after these is from its place in the row."""
        return int(self.coordinates.max()) + 1 - len(self.coordinates)


def is_placeholder(ids: Any, spec: VisionSpec) -> np.ndarray:
    return np.isin(ids, [spec.image.placeholder, spec.video.placeholder])


def media_items_of(prompts: Sequence[Sequence[int]]) -> list[MediaItem]:
    return [media_item for prompt in prompts if isinstance(prompt, MultimodalIds) for media_item in prompt.media_items]


def before_media(prompt: Sequence[int]) -> int:
    """Returns how many tokens at the start are plain text."""
    return int(prompt.is_visual.argmax()) if isinstance(prompt, MultimodalIds) else len(prompt)


def _coordinates(is_placeholder: np.ndarray, pictures: Sequence[MediaItems]) -> Int[np.ndarray, "tokens 3"]:
    """Text counts on in all three. A picture starts at the count, which then goes on from its greatest coordinate."""
    coordinates = np.repeat(np.arange(len(is_placeholder))[:, None], 3, axis=1)
    places = np.flatnonzero(is_placeholder)
    for picture in pictures:
        grids = (
            np.indices((1, media_item.grid.rows, media_item.grid.columns)).reshape(3, -1).T for media_item in picture
        )
        within = np.concatenate(
            [grid + np.array([media_item.time, 0, 0]) for grid, media_item in zip(grids, picture, strict=True)]
        )
        start = places[0]
        end = places[0] + len(within)
        places = places[len(within) :]
        coordinates[start:end] = coordinates[start] + within
        coordinates[end:] += within.max() + 1 - len(within)
    return coordinates.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class MediaLayout:
    """Where the tokens of prompts, and of their completions, lie in packs."""

    prompts: Sequence[Sequence[int]]
    owner: Int[np.ndarray, "packs tokens"]
    """Each token's prompt; negative for padding."""
    depth: Int[np.ndarray, "packs tokens"]

    def media_items(self) -> Iterator[tuple[MediaItem, tuple[np.ndarray, ...]]]:
        """Yields each shot with the places of its tokens, once for every time that its prompt is laid out."""
        for prompt, at, depth in self._with_media():
            is_seen = prompt.is_placeholder.take(depth, mode="clip") & (depth < len(prompt.coordinates))
            packs, tokens = (axis[is_seen].reshape(-1, prompt.is_placeholder.sum()) for axis in at)
            ends = np.cumsum([media_item.grid.tokens for media_item in prompt.media_items])[:-1]
            for pack, token in zip(packs, tokens, strict=True):
                places = zip(np.split(pack, ends), np.split(token, ends), strict=True)
                yield from zip(prompt.media_items, places, strict=True)

    def vision_features(self, spec: VisionSpec, dtype: str, features: dict[MediaItem, np.ndarray]) -> VisionFeatures:
        vision_features = VisionFeatures.blank(spec, self.depth.shape, dtype)
        vision_features.coordinates[:] = self.depth[..., None]
        for prompt, at, depth in self._with_media():
            is_known = depth < len(prompt.coordinates)
            known = prompt.coordinates.take(depth, axis=0, mode="clip")
            vision_features.coordinates[at] = np.where(is_known[:, None], known, depth[:, None] + prompt.shift)
            vision_features.is_visual[at] = is_known & prompt.is_visual.take(depth, mode="clip")
        for media_item, places in self.media_items():
            vision_features.features[places] = features[media_item]
            vision_features.is_placeholder[places] = True
        return vision_features

    def _with_media(self) -> Iterator[tuple[MultimodalIds, tuple[np.ndarray, ...], np.ndarray]]:
        for number in np.unique(self.owner[self.owner >= 0]):
            if isinstance(prompt := self.prompts[number], MultimodalIds):
                at = np.nonzero(self.owner == number)
                yield prompt, at, self.depth[at]
