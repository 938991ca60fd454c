"""The arrays that the tower takes, and those in which the decoder gets what it saw. Both are filled on the host."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxrl.models.spec import VisionSpec

# NumPy arrays while the host fills them, and JAX's within a program.
Values = Any


class Grid(NamedTuple):
    """The size of one time step of a picture. Rows and columns count tokens."""

    frames: int
    """That the tower reads apart: more than one only before a resampler."""
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def room(self) -> int:
        """The tokens that it takes in a pack of patches."""
        return self.frames * self.tokens


class Patches(struct.PyTreeNode):
    """Frames end to end. Within one, patches go window by window, and those of a token are neighbours."""

    pixels: Float[Values, "packs patches values"]
    place: Int[Values, "packs patches 2"]
    extent: Int[Values, "packs patches 2"]
    """The rows and columns of patches in the whole frame."""
    frame: Int[Values, "packs patches"]
    window: Int[Values, "packs patches"]
    """Like `frame`, a number that only patches which see one another share."""
    interaction: Int[Values, "packs tokens"]
    """The same token in the last frame of its step."""
    longest: int = struct.field(pytree_node=False)
    """The most patches in a frame."""

    @classmethod
    def blank(cls, spec: VisionSpec, packs: int, tokens: int, longest: int | None = None) -> "Patches":
        """Returns packs of padding, which sees only itself. `longest` counts tokens."""
        shape = packs, tokens * spec.merge**2
        alone = np.tile(np.arange(shape[1], dtype=np.int32), (packs, 1))
        pixels = np.zeros((*shape, spec.patch_values), np.float32)
        place = np.zeros((*shape, 2), np.int32)
        arrays = pixels, place, place + 1, alone, alone.copy(), alone[:, :tokens].copy()
        return cls(*arrays, longest=(longest or tokens) * spec.merge**2)

    def reserve(self, spec: VisionSpec, pack: int, start: int, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Describes a step from token `start` on. Returns where its patches go, and where its tokens come out.

        Both are in the order of transformers: tokens row by row, and within each, patches row by row.
        """
        area = spec.merge**2
        (ranks, places, windows) = _arrange(grid.rows, grid.columns, spec.merge, spec.window)
        firsts = start + grid.tokens * np.arange(grid.frames)[:, None]
        tokens = firsts + ranks
        at = pack, (area * tokens[..., None] + np.arange(area)).reshape(grid.frames, -1)
        self.place[at] = places
        self.extent[at] = (grid.rows * spec.merge, grid.columns * spec.merge)
        self.frame[at] = area * firsts
        self.window[at] = area * firsts + np.repeat(windows, area)
        self.interaction[pack, tokens[0]] = tokens[-1]
        return at[1].ravel(), tokens[0]


@functools.lru_cache(maxsize=256)
def _arrange(rows: int, columns: int, merge: int, window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each token's rank when they go window by window, each patch's place, and each token's window."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    windows = row // window * -(-columns // window) + column // window if window else np.zeros_like(row)
    within = np.stack(np.divmod(np.arange(merge**2), merge), axis=-1)
    places = merge * np.stack([row, column], axis=-1)[:, None] + within
    return np.argsort(windows, kind="stable").argsort(), places.reshape(-1, 2), windows


class VisionFeatures(struct.PyTreeNode):
    """What pictures change for each token of a pack."""

    features: Float[Values, "packs tokens levels hidden"]
    """Zeros, except at placeholders. The first level replaces the embedding, and each other is added after a layer."""
    coordinates: Int[Values, "packs tokens 3"]
    """Time, row and column, in place of the position."""
    is_placeholder: Bool[Values, "packs tokens"]
    is_visual: Bool[Values, "packs tokens"]
    """Placeholders, and the markers around them."""

    def filled_in(self, embeddings: Array) -> Array:
        """Returns the embeddings with each placeholder's features in its place."""
        return jnp.where(self.is_placeholder[..., None], self.features[:, :, 0], embeddings)

    @classmethod
    def blank(cls, spec: VisionSpec, shape: tuple[int, ...], dtype: str) -> "VisionFeatures":
        features = np.zeros((*shape, spec.levels, spec.output_size), jnp.dtype(dtype))
        arrays = features, np.zeros((*shape, 3), np.int32), np.zeros(shape, bool), np.zeros(shape, bool)
        return cls(*arrays)
