"""Defines the tower's input (`Patches`) and the decoder's (`VisionFeatures`). Both are filled on the host."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxrl.models.vision.spec import VisionSpec

# NumPy arrays while the host fills them, and JAX's within a program.
Values = Any


class Grid(NamedTuple):
    """The size of one time step of an image or a video. Rows and columns count tokens."""

    frames: int
    """How many frames the tower reads separately: more than one only before a resampler."""
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def room(self) -> int:
        """How many tokens' worth of space it takes in a pack of patches."""
        return self.frames * self.tokens


class Patches(struct.PyTreeNode):
    """The patches of frames, packed end to end.

    Within a frame, patches go window by window, and those of one token are neighbours.
    """

    pixels: Float[Values, "packs patches values"]
    place: Int[Values, "packs patches 2"]
    """Each patch's row and column in its frame."""
    extent: Int[Values, "packs patches 2"]
    """The rows and columns of patches in the whole frame."""
    frame: Int[Values, "packs patches"]
    window: Int[Values, "packs patches"]
    """Like `frame`, a number that only patches which see one another share."""
    last_frame_token: Int[Values, "packs tokens"]
    """The index of the same token in the last frame of its step."""
    longest: int = struct.field(pytree_node=False)
    """The most patches in a frame."""

    @classmethod
    def blank(cls, spec: VisionSpec, packs: int, tokens: int, longest: int | None = None) -> "Patches":
        """Returns packs of padding, in which each patch sees only itself. `longest` counts tokens."""
        area = spec.merge**2
        shape = packs, tokens * area
        indices = np.tile(np.arange(shape[1], dtype=np.int32), (packs, 1))
        return cls(
            pixels=np.zeros((*shape, spec.patch_values), np.float32),
            place=np.zeros((*shape, 2), np.int32),
            extent=np.ones((*shape, 2), np.int32),
            frame=indices,
            window=indices.copy(),
            last_frame_token=indices[:, :tokens].copy(),
            longest=(longest or tokens) * area,
        )

    def reserve(self, spec: VisionSpec, pack: int, start: int, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Lays out one time step from token `start` on. Returns the indices of its patches and of its output tokens.

        Both are in the order of transformers: tokens row by row, and within each, patches row by row.
        """
        area = spec.merge**2
        ranks, places, windows = _arrange(grid.rows, grid.columns, spec.merge, spec.window)
        frame_starts = start + grid.tokens * np.arange(grid.frames)[:, None]
        tokens = frame_starts + ranks
        patch_indices = (area * tokens[..., None] + np.arange(area)).reshape(grid.frames, -1)
        self.place[pack, patch_indices] = places
        self.extent[pack, patch_indices] = (grid.rows * spec.merge, grid.columns * spec.merge)
        self.frame[pack, patch_indices] = area * frame_starts
        self.window[pack, patch_indices] = area * frame_starts + np.repeat(windows, area)
        self.last_frame_token[pack, tokens[0]] = tokens[-1]
        return patch_indices.ravel(), tokens[0]


@functools.lru_cache(maxsize=256)
def _arrange(rows: int, columns: int, merge: int, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each token's rank when they go window by window, each patch's place, and each token's window."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    if window:
        windows_per_row = -(-columns // window)
        windows = row // window * windows_per_row + column // window
    else:
        windows = np.zeros_like(row)
    within = np.stack(np.divmod(np.arange(merge**2), merge), axis=-1)
    places = merge * np.stack([row, column], axis=-1)[:, None] + within
    return np.argsort(windows, kind="stable").argsort(), places.reshape(-1, 2), windows


class VisionFeatures(struct.PyTreeNode):
    """The decoder's inputs from images and videos, for each token of a pack."""

    features: Float[Values, "packs tokens levels hidden"]
    """The tower's output at placeholders, and zeros elsewhere.

    The first level replaces the embedding, and each other is added after a layer.
    """
    coordinates: Int[Values, "packs tokens 3"]
    """Time, row and column, in place of the position."""
    is_placeholder: Bool[Values, "packs tokens"]
    is_visual: Bool[Values, "packs tokens"]
    """Whether a token is a placeholder, or one of the markers around them."""

    def filled_in(self, embeddings: Array) -> Array:
        """Returns the embeddings with each placeholder's features in its place."""
        return jnp.where(self.is_placeholder[..., None], self.features[:, :, 0], embeddings)

    @classmethod
    def blank(cls, spec: VisionSpec, shape: tuple[int, ...], dtype: str) -> "VisionFeatures":
        return cls(
            features=np.zeros((*shape, spec.levels, spec.output_size), jnp.dtype(dtype)),
            coordinates=np.zeros((*shape, 3), np.int32),
            is_placeholder=np.zeros(shape, bool),
            is_visual=np.zeros(shape, bool),
        )
