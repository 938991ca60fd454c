"""Computes vision features from the output of a transformers processor, in a pass that can be differentiated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl.data.vision.media_tokens import MediaItem, MediaLayout, MultimodalIds, is_placeholder
from jaxrl.errors import DataError
from jaxrl.models.decoder import Decoder
from jaxrl.models.trainable import Params, tower_of
from jaxrl.models.vision.inputs import Grid, Patches, VisionFeatures
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tower import VisionTower


def processed_features(
    model: Decoder, params: Params, ids: Any, pixel_values: Any, image_grid_thw: Any
) -> VisionFeatures | None:
    spec = model.spec.vision
    if spec is None:
        raise DataError("This model reads only text, so pixel_values and image_grid_thw must be None.")
    if isinstance(ids, jax.core.Tracer) or isinstance(image_grid_thw, jax.core.Tracer):
        raise DataError("With images, input_ids and image_grid_thw decide shapes, so they cannot be traced.")
    grids, pixels = _READERS[spec.sizing](pixel_values, image_grid_thw, spec)
    media_items = [MediaItem(grid, np.ndarray) for grid in grids]  # type: ignore[arg-type]
    owner, depth = np.indices(ids.shape)
    layout = MediaLayout(_rows(ids, media_items, spec), owner, depth)
    if not media_items:
        return None
    sizes = [media_item.grid.tokens for media_item in media_items]
    patches = Patches.blank(spec, 1, sum(sizes), max(sizes))
    starts = np.cumsum([0, *sizes])
    reserved = [
        patches.reserve(spec, 0, start, media_item.grid) for start, media_item in zip(starts, media_items, strict=False)
    ]
    order, tokens = map(np.concatenate, zip(*reserved, strict=True))
    patches = patches.replace(pixels=jnp.asarray(pixels)[None, np.argsort(order)])
    vision_features = layout.vision_features(spec, model.dtype, dict.fromkeys(media_items, np.zeros(())))
    features = _features(VisionTower(spec, model.dtype), tower_of(params), patches)[0, tokens]
    return vision_features.replace(
        features=jnp.asarray(vision_features.features).at[vision_features.is_placeholder].set(features)
    )


@functools.partial(jax.jit, static_argnums=0)
def _features(tower: VisionTower, params: Params, patches: Patches) -> Array:
    return jnp.asarray(tower.apply({"params": params}, patches))


def _from_patches(pixel_values: Any, image_grid_thw: Any, spec: VisionSpec) -> tuple[list[Grid], Any]:
    """Reads Qwen's and ERNIE's form, which is the tower's own."""
    sizes = np.asarray(image_grid_thw)
    is_table = sizes.ndim == 2 and sizes.shape[1] == 3 and np.issubdtype(sizes.dtype, np.integer)
    if not is_table or (sizes < 1).any() or (sizes[:, 0] != 1).any() or (sizes[:, 1:] % spec.merge).any():
        raise DataError(f"image_grid_thw should have a row for each image: 1, and two multiples of {spec.merge}.")
    shape = (int(sizes.prod(1).sum()), spec.patch_values)
    if np.shape(pixel_values) != shape:
        raise DataError(f"pixel_values has shape {np.shape(pixel_values)}, but image_grid_thw calls for {shape}.")
    return [Grid(1, rows // spec.merge, columns // spec.merge) for _, rows, columns in sizes.tolist()], pixel_values


def _from_squares(pixel_values: Any, image_grid_thw: Any, spec: VisionSpec) -> tuple[list[Grid], Any]:
    """Reads Gemma 3's form: whole images, all of one size."""
    side = spec.square_side
    shape = (3, side * spec.token_side, side * spec.token_side)
    if image_grid_thw is not None or np.shape(pixel_values)[1:] != shape:
        raise DataError(f"This model takes pixel_values of shape {shape} for each image, and no image_grid_thw.")
    axis = (side, spec.merge, spec.patch_size)
    # [image, token row, token column, patch row, patch column, channel, y, x]
    patches = jnp.asarray(pixel_values).reshape(-1, 3, *axis, *axis).transpose(0, 2, 5, 3, 6, 1, 4, 7)
    return [Grid(1, side, side)] * len(pixel_values), patches.reshape(-1, spec.patch_values)


def _from_padded(pixel_values: Any, position_ids: Any, spec: VisionSpec) -> tuple[list[Grid], Any]:
    """Reads Gemma 4's form: each image's patches row by row and then padding, with the column and row of each."""
    places = np.asarray(position_ids)
    if places.ndim != 3 or places.shape[2] != 2 or not places.size:
        raise DataError("This model takes its processor's image_position_ids in place of image_grid_thw.")
    shape = (*places.shape[:2], spec.patch_values)
    if np.shape(pixel_values) != shape:
        raise DataError(f"pixel_values has shape {np.shape(pixel_values)}, but image_position_ids calls for {shape}.")
    grids = [_grid_of(image_places, spec) for image_places in places]
    images = []
    for grid, padded in zip(grids, jnp.asarray(pixel_values), strict=True):
        patches = padded[: grid.tokens * spec.merge**2].reshape(grid.rows, spec.merge, grid.columns, spec.merge, -1, 3)
        images.append(patches.transpose(0, 2, 1, 3, 5, 4).reshape(-1, spec.patch_values))
    return grids, jnp.concatenate(images)


def _grid_of(places: np.ndarray, spec: VisionSpec) -> Grid:
    columns, rows = (np.maximum(places.max(0) + 1, 1) // spec.merge).tolist()
    expected = np.indices((rows * spec.merge, columns * spec.merge)).reshape(2, -1)[::-1].T
    is_grid = np.array_equal(places[: len(expected)], expected) and (places[len(expected) :] == -1).all()
    if not (is_grid and expected.size and places.max() < spec.axis_positions):
        raise DataError("image_position_ids should go row by row through whole tokens, and then be -1.")
    return Grid(1, rows, columns)


_READERS = {"area": _from_patches, "square": _from_squares, "budget": _from_padded}


def _rows(ids: np.ndarray, media_items: list[MediaItem], spec: VisionSpec) -> list[Any]:
    """Returns each row's ids, with the images that its placeholders stand for."""
    rows, places = np.nonzero(is_placeholder(ids, spec))
    tokens = sum(media_item.grid.tokens for media_item in media_items)
    if len(rows) != tokens:
        raise DataError(f"input_ids has {len(rows)} image placeholders, but the images call for {tokens}.")
    images_by_row: list[list[list[MediaItem]]] = [[] for _ in ids]
    for number, media_item in enumerate(media_items):
        last = media_item.grid.tokens - 1
        if rows[0] != rows[last] or places[last] - places[0] != last:
            raise DataError(f"The {last + 1} placeholders of image {number} do not lie together in input_ids.")
        images_by_row[rows[0]].append([media_item])
        rows = rows[last + 1 :]
        places = places[last + 1 :]
    return [
        MultimodalIds(row, images, spec) if images else row
        for row, images in zip(ids.tolist(), images_by_row, strict=True)
    ]
