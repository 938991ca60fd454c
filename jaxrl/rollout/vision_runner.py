"""Runs the vision tower, in programs of its own, so that an image's size never changes those of the decoder.

Features wait on the host. They stay with their `MediaItem` for as long as the tower's weights are the very same arrays,
so a frozen tower encodes an image once, however many rollouts, reference passes and updates use it.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Traced
from jaxtyping import Array, Float

from jaxrl.data.vision.media_tokens import MediaItem, MediaLayout
from jaxrl.kernels.attention import SCORE_BUDGET, Kernel
from jaxrl.models.decoder import Decoder, placed_weights
from jaxrl.models.trainable import Params, SplitParams, tower_of
from jaxrl.models.vision.inputs import Patches, VisionFeatures
from jaxrl.models.vision.spec import VisionSpec
from jaxrl.models.vision.tower import VisionTower
from jaxrl.rollout.sizes import bucket_length
from jaxrl.sharding.compilation import Program, pipelined
from jaxrl.sharding.devices import oom_hint
from jaxrl.sharding.mesh import AnyMesh, batch_shards
from jaxrl.sharding.multihost import fetch, local_packs
from jaxrl.sharding.rules import BATCH, bytes_per_device, gathered_along, parameter_shardings, placed

Features = dict[MediaItem, Float[np.ndarray, "tokens levels hidden"]]
_SMALLEST_PACK = 64
_TOKENS_PER_CALL = 2048


class _CachedFeatures(NamedTuple):
    weights: list[weakref.ref]
    features: np.ndarray


@dataclasses.dataclass(frozen=True)
class VisionRunner:
    """The vision tower with its weights: it encodes images and videos, and passes gradients back through them."""

    model: Decoder
    weights: SplitParams
    """The model's; only the tower's are used."""
    mesh: Mesh
    kernel: Kernel = "plain"

    def vision_features(self, layout: MediaLayout, *, keep: bool = True) -> VisionFeatures | None:
        """Returns the features of the media in `layout`, where their tokens are; None for a text-only model."""
        if self.model.spec.vision is None:
            return None
        features = self.features([media_item for media_item, _ in layout.media_items()], keep=keep)
        return layout.vision_features(self._spec, self.model.dtype, features)

    def features(self, media_items: Sequence[MediaItem], *, keep: bool = True) -> Features:
        """Returns each item's features, computing those that are not cached. With `keep`, caches them."""
        if not media_items:
            return {}
        leaves = jax.tree.leaves(tower_of(self.weights.whole))
        found = Features()
        for media_item in media_items:
            # Features whose weights have been freed can never match again.
            media_item.seen[:] = [entry for entry in media_item.seen if all(ref() is not None for ref in entry.weights)]
            for entry in media_item.seen:
                if all(ref() is leaf for ref, leaf in zip(entry.weights, leaves, strict=False)):
                    found[media_item] = entry.features
        batches = self._batches([media_item for media_item in media_items if media_item not in found])
        refs = list(map(weakref.ref, leaves))
        with oom_hint("reading images", "lower vision.max_pixels"):
            for features, places in pipelined((self._run(patches), places) for patches, places in batches):
                features = fetch(features)
                for media_item, place in places.items():
                    found[media_item] = features[place]
                    if keep:
                        media_item.seen.append(_CachedFeatures(refs, found[media_item]))
        return found

    def add_gradient(self, grads: Params, cotangents: Features) -> Params:
        """Adds the tower's gradient to `grads`, which are donated, given the loss's gradient in the items' features."""
        tower_grads = self._placed(tower_of(grads))
        for patches, places in self._batches(list(cotangents)):
            shape = *patches.last_frame_token.shape, self._spec.levels, self._spec.output_size
            cotangent = np.zeros(shape, np.float32)
            for media_item, place in places.items():
                cotangent[place] = cotangents[media_item]
            tower_grads = self._run(patches, cotangent, jax.block_until_ready(tower_grads))
        return grads | jax.device_put(tower_grads, parameter_shardings(tower_grads, self.mesh))

    @property
    def _spec(self) -> VisionSpec:
        assert self.model.spec.vision
        return self.model.spec.vision

    @functools.cached_property
    def _mesh(self) -> Mesh:
        if not self.model.replicates_tower:
            return self.mesh
        return Mesh(self.mesh.devices.reshape(-1, 1, 1, 1), self.mesh.axis_names, self.mesh.axis_types)

    def _placed(self, params: Params) -> Params:
        return params if self._mesh is self.mesh else jax.device_put(params, parameter_shardings(params, self._mesh))

    @functools.cached_property
    def _tower_weights(self) -> SplitParams:
        return SplitParams(*(self._placed(tower_of(part)) for part in self.weights))

    def _run(self, *inputs: Any) -> Any:
        """Runs the forward pass on patches, or the backward pass on patches, a cotangent and gradients."""

        def shape(leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = leaf.sharding if isinstance(leaf, jax.Array) else jax.NamedSharding(self._mesh, BATCH)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        # Without a gradient, what is trained makes no difference, and one program serves every caller.
        weights = self._tower_weights if len(inputs) > 1 else SplitParams({}, self._tower_weights.whole)
        inputs = (weights, *inputs)
        tower = VisionTower(self._spec, self.model.dtype, self.kernel)
        shapes, structure = jax.tree.flatten(jax.tree.map(shape, inputs))
        return _compiled(tower, self._mesh, structure, tuple(shapes))(*inputs)

    def _batches(
        self, media_items: Sequence[MediaItem]
    ) -> Iterator[tuple[Patches, dict[MediaItem, tuple[int, np.ndarray]]]]:
        """Yields packs of patches, and where each item's tokens come out. The largest item sets the size."""
        waiting = sorted(dict.fromkeys(media_items), key=lambda media_item: -media_item.grid.room)
        packs, size = pack_shape(waiting[0].grid.room if waiting else 0, self._mesh, jax.default_backend() == "cpu")
        while waiting:
            patches = Patches.blank(self._spec, packs, size)
            filled = [0] * packs
            reserved = {}
            left_over = []
            for media_item in waiting:
                pack = filled.index(min(filled))
                if filled[pack] + media_item.grid.room > size:
                    left_over.append(media_item)
                    continue
                reserved[media_item] = pack, *patches.reserve(self._spec, pack, filled[pack], media_item.grid)
                filled[pack] += media_item.grid.room
            # Only the images in the packs on this host's devices are read.
            packs_on_host = local_packs(packs, self._mesh)
            local_items = [media_item for media_item, (pack, _, _) in reserved.items() if pack in packs_on_host]
            with ThreadPoolExecutor() as pool:
                all_pixels = pool.map(lambda media_item: media_item.read(), local_items)
                for media_item, pixels in zip(local_items, all_pixels, strict=True):
                    pack, patch_places, _ = reserved[media_item]
                    patches.pixels[pack, patch_places] = pixels
            yield patches, {media_item: (pack, tokens) for media_item, (pack, _, tokens) in reserved.items()}
            waiting = left_over


def pack_shape(largest: int, mesh: AnyMesh, is_cpu: bool) -> tuple[int, int]:
    """Returns how many packs the tower takes at once, and the tokens in each."""
    size = bucket_length(max(largest, _SMALLEST_PACK))
    return batch_shards(mesh) * (1 if is_cpu else max(_TOKENS_PER_CALL // size, 1)), size


def tower_work_bytes(model: Decoder, largest: int, mesh: AnyMesh, is_cpu: bool, *, backward: bool) -> int:
    """Estimates the memory that a call works in, on one device."""
    spec = model.spec.vision
    if spec is None:
        return 0
    packs, size = pack_shape(spec.square_side**2 if spec.sizing == "square" else largest, mesh, is_cpu)
    block = spec.blocks[0]
    packs = packs // batch_shards(mesh)
    area = spec.merge**2
    kept = len(spec.blocks) * block.hidden_size if backward else 0
    passes = 2 if backward else 1
    per_patch = 4 * (spec.patch_values + kept + passes * (12 * block.hidden_size + 3 * block.mlp_size))
    scores = 16 * min(block.heads * (size * area) ** 2, SCORE_BUDGET)
    return _tower_copy_bytes(model, mesh, backward) + packs * (size * area * per_patch + scores)


def _tower_copy_bytes(model: Decoder, mesh: AnyMesh, backward: bool) -> int:
    """Returns the memory of the tower's weights and gradient in a call, if they are stored in smaller shards."""
    trained, frozen = map(tower_of, placed_weights(model, mesh))
    if model.replicates_tower and mesh.size > 1:
        copy = gathered_along((trained, frozen), mesh.axis_names)
    else:
        copy = placed(trained, mesh, for_sampling=True)
        if bytes_per_device(copy) == bytes_per_device(trained):
            return 0
    values = bytes_per_device(copy) // jnp.dtype(model.dtype).itemsize
    return bytes_per_device(copy) + (4 * values + bytes_per_device(copy) if backward else 0)


def _forward(tower: VisionTower, weights: SplitParams, patches: Patches) -> Any:
    return tower.apply({"params": weights.whole}, patches)


def _backward(tower: VisionTower, weights: SplitParams, patches: Patches, cotangent: Array, grads: Params) -> Params:
    def forward(trained: Params) -> Any:
        return _forward(tower, weights._replace(trained=trained), patches)

    features, pull_back = jax.vjp(forward, weights.trained)
    added = jax.tree.map(lambda old, new: old + new, grads, *pull_back(cotangent.astype(features.dtype)))
    return jax.lax.with_sharding_constraint(added, parameter_shardings(added, jax.sharding.get_abstract_mesh()))


def trace_tower(tower: VisionTower, mesh: AnyMesh, *shapes: Any) -> Traced:
    """Traces the forward pass, given weights and patches; the backward one, given a cotangent and gradients too."""
    function, donated = (_forward, ()) if len(shapes) == 2 else (_backward, 3)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(functools.partial(function, tower), donate_argnums=donated).trace(*shapes)


@functools.lru_cache(maxsize=128)
def _compiled(tower: VisionTower, mesh: Mesh, structure: Any, shapes: tuple) -> Program:
    return Program("the vision tower", trace_tower(tower, mesh, *jax.tree.unflatten(structure, shapes)))
