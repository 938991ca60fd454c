"""Says what each kind of layer keeps in the cache, and in which pool of pages.

- A layer with full attention keeps every token, in the pool `full`.
- A sliding layer keeps its window in a ring of pages, in the pool `window`. If no episode is long enough to fill a
  ring, there is no such pool, and the layer counts as a full one.
- A recurrent layer keeps one state for each episode. That is its one page, in the pool `state`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.kernels.attention import split_kv_heads
from jaxrl.kernels.paged_cache import KVBlocks
from jaxrl.kernels.recurrent.delta_rule import RecurrentState
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.mesh import AnyMesh, batch_shards
from jaxrl.sharding.rules import CACHE, bytes_per_device, fit


class ByPool(NamedTuple):
    """A number for each pool of pages: 0 for one that the model does not need."""

    full: int
    window: int = 0
    state: int = 0

    @property
    def used(self) -> dict[str, int]:
        return {name: number for name, number in self._asdict().items() if number}


def pages_per_episode(layers: Sequence[LayerSpec], row_pages: int, page_size: int, step_tokens: int) -> ByPool:
    """Returns the most pages that an episode has in each pool, if it writes up to `step_tokens` at once."""
    window = max(layer.window or 0 for layer in layers)
    # Tokens that are written but not kept, such as rejected drafts, must not displace any that are still in the window.
    ring = math.ceil((window + step_tokens - 2) / page_size) + 1
    is_recurrent = any(layer.gated_delta for layer in layers)
    return ByPool(row_pages, window=ring if window and ring < row_pages else 0, state=int(is_recurrent))


def pool_sizes(per_episode: ByPool, pages: int, episodes: int) -> ByPool:
    """Returns the pages in each pool, if `full` has `pages`, and so many `episodes` can hold any at once."""
    return ByPool(pages, *(min(pages, episodes * most) for most in per_episode[1:]))


def pool_of(layer: LayerSpec, per_episode: ByPool) -> str:
    if layer.gated_delta:
        return "state"
    return "window" if layer.window and per_episode.window else "full"


def entry_width(layer: LayerSpec, prompt_width: int, *, has_stream: bool) -> int:
    """Returns how many of a prompt's tokens a layer keeps. An episode with a stream may go on from any of them."""
    return min(prompt_width, layer.window) if layer.window and not has_stream else prompt_width


def block_shapes(layer: LayerSpec, blocks: int, width: int, dtype: str, mesh: AnyMesh) -> Any:
    """Returns the arrays in which a layer keeps so many prompts or pages, of `width` tokens each."""

    def array(heads: int, *block: int, dtype: Any) -> Any:
        shape = batch_shards(mesh), heads, blocks, *block
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, fit(CACHE, shape, mesh)))

    if layer.reuses_keys:
        return ()
    if net := layer.gated_delta:
        return RecurrentState(
            matrix=array(net.value_heads, net.key_size, net.value_size, dtype=jnp.float32),
            history=array(1, net.conv_width - 1, net.conv_channels, dtype=dtype),
        )
    # Where `tensor` exceeds the KV heads, they are repeated, one to a device.
    heads = split_kv_heads(layer.heads, layer.kv_heads, mesh.shape["tensor"])
    key_or_value = array(heads, width, layer.head_size, dtype=dtype)
    return KVBlocks(key_or_value, key_or_value)


def block_bytes(layer: LayerSpec, width: int, dtype: str, mesh: AnyMesh) -> int:
    """Returns what one prompt or page of a layer takes on each device."""
    return bytes_per_device(block_shapes(layer, 1, width, dtype, mesh))
