"""Wraps the libraries' attention kernels in one call. Each runs on one device, and never stores the scores.

`splash` skips every block that is wholly masked. `tokamax` and `cudnn` skip only what lies above the diagonal: neither
can skip any other block of a pack in its backward pass. They are therefore given short packs, several at a time.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl.kernels.plain_attention import Keys, Queries, Sinks

Visible = Bool[Array, "packs tokens keys"]
# Every kernel takes lengths that are a multiple of this.
ALIGNMENT = 128
MAX_HEAD_SIZE = 256
SKIPS_ONLY_ABOVE_DIAGONAL = ("tokamax", "cudnn")


def fused_attention(
    kernel: str, query: Queries, key: Keys, value: Keys, visible: Visible, sinks: Sinks = None, *, is_causal: bool
) -> Queries:
    """Pads the inputs to `ALIGNMENT` and runs `kernel`. `is_causal` promises that no query sees a later key."""
    if sinks is not None:
        attended = fused_attention(kernel, *_with_sink_key(query, key, value, visible, sinks), is_causal=is_causal)
        return attended[:, 1:, :, : query.shape[-1]]
    tokens, keys = visible.shape[1:]
    extra_queries = (0, -tokens % ALIGNMENT)
    extra_keys = (0, -keys % ALIGNMENT)
    query = jnp.pad(query, ((0, 0), extra_queries, (0, 0), (0, 0)))
    key, value = (jnp.pad(part, ((0, 0), extra_keys, (0, 0), (0, 0))) for part in (key, value))
    # Added queries repeat the last one's mask, since one that saw nothing would give NaN.
    visible = jnp.pad(visible, ((0, 0), extra_queries, (0, 0)), mode="edge")
    visible = jnp.pad(visible, ((0, 0), (0, 0), extra_keys))
    return KERNELS[kernel](query, key, value, visible, is_causal)[:, :tokens]


def _with_sink_key(
    query: Queries, key: Keys, value: Keys, visible: Visible, sinks: Array
) -> tuple[Queries, Keys, Keys, Visible]:
    """Returns the inputs of an ordinary attention that equals one with sinks, which not every kernel can differentiate.

    A token with a value of 0 goes in front. Its key has one more channel, in which each query holds its head's sink.
    """
    dim = query.shape[-1]
    # One more channel would do, but kernels take only a few head sizes.
    wide = 2 * dim
    in_front_and_wider = (0, 0), (1, 0), (0, 0), (0, wide - dim)
    scaled = (query * jnp.float32((wide / dim) ** 0.5)).astype(query.dtype)
    query, key, value = (jnp.pad(part, in_front_and_wider) for part in (scaled, key, value))
    query = query.at[..., dim].set((sinks * jnp.float32(wide**0.5)).astype(query.dtype))
    key = key.at[:, 0, :, dim].set(1)
    visible = jnp.pad(visible, ((0, 0), (1, 0), (1, 0))).at[:, :, 0].set(True)
    return query, key, value, visible


@functools.cache
def import_tokamax() -> Any:
    import tokamax

    # It warns at length of every shape that is not in its table of tuned tiles, and then takes its default ones.
    logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith("Autotuning cache miss"))
    return tokamax


def _tokamax(query: Queries, key: Keys, value: Keys, visible: Visible, is_causal: bool) -> Queries:
    attend = import_tokamax().dot_product_attention
    return attend(query, key, value, mask=visible[:, None], is_causal=is_causal, implementation="mosaic")


def _cudnn(query: Queries, key: Keys, value: Keys, visible: Visible, is_causal: bool) -> Queries:
    mask = visible[:, None]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=is_causal, implementation="cudnn")


def _splash(query: Queries, key: Keys, value: Keys, visible: Visible, is_causal: bool) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention

    def block_size(length: int) -> int:
        return next(size for size in (512, 256, ALIGNMENT) if length % size == 0)

    rows = block_size(visible.shape[1])
    columns = block_size(visible.shape[2])
    sizes = splash_attention.BlockSizes(
        block_q=rows, block_kv=columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )

    def attend_pack(pack: tuple[Array, ...]) -> Array:
        *operands, mask = pack
        attend = splash_attention.make_splash_mha_single_device(
            mask[None], block_sizes=sizes, interpret=jax.default_backend() == "cpu"
        )
        # JAX turns this flag into an array and then branches on it, only to name the call.
        attend.fwd_mask_info = attend.fwd_mask_info._replace(is_dynamic_mask=None)
        return attend(*(operand.swapaxes(0, 1) for operand in operands)).swapaxes(0, 1)

    return jax.lax.map(attend_pack, (query * query.shape[-1] ** -0.5, key, value, visible))


KERNELS: dict[str, Callable[[Queries, Keys, Keys, Visible, bool], Queries]] = {
    "tokamax": _tokamax,
    "cudnn": _cudnn,
    "splash": _splash,
}
