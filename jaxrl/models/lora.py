"""Applies and merges LoRA adapters (arXiv:2106.09685). An adapter is `{a, b, scale}`, beside its weight."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.kernels.matmul import contract, project


class Dropout(struct.PyTreeNode):
    """Dropout on an adapter's input, with one random key for each token."""

    token_keys: Array
    salt: Array
    """A number that differs between projections, so that each draws its own mask."""
    rate: float = struct.field(pytree_node=False)

    def __call__(self, inputs: Float[Array, "packs tokens in"]) -> Array:
        def keep_mask(key: PRNGKeyArray) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, self.salt), 1 - self.rate, inputs.shape[-1:])

        is_kept = jax.vmap(jax.vmap(keep_mask))(self.token_keys)
        return jnp.where(is_kept, inputs / (1 - self.rate), 0)


def with_dropout(
    params: dict[str, Any], rate: float, key: PRNGKeyArray, ids: Int[Array, "packs tokens"], positions: Array
) -> dict[str, Any]:
    """Gives the adapters a dropout; but not those of routed experts, which have none in PEFT either.

    It is keyed by a token's id and position, so packing does not change it.
    """

    def token_key(token_id: Array, position: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(key, token_id), position)

    token_keys = jax.vmap(jax.vmap(token_key))(ids, positions)
    leaves = flatten_dict(params, sep="/")
    adapters = [path.removesuffix("/a") for path in leaves if path.endswith("adapter/a") and "/experts/" not in path]
    dropouts = {
        f"{path}/dropout": Dropout(token_keys, jnp.uint32(zlib.crc32(path.encode())), rate) for path in adapters
    }
    return unflatten_dict(leaves | dropouts, sep="/")


def adapt(inputs: Float[Array, "packs tokens in"], adapter: dict[str, Any]) -> Float[Array, "packs tokens out"]:
    """Returns what the adapter adds to its projection's output."""
    dtype = inputs.dtype
    after_dropout = adapter["dropout"](inputs) if "dropout" in adapter else inputs
    low_rank = project(after_dropout, adapter["a"].astype(dtype), dtype) * adapter["scale"]
    return project(low_rank.astype(dtype), adapter["b"].astype(dtype), dtype)


@jax.jit
def merge_lora(
    weight: Float[Array, "*stack out in"], a: Array, b: Array, scale: float
) -> Float[Array, "*stack out in"]:
    """Returns the float32 weight with the adapter merged into it."""
    return weight + scale * contract("...or,...ri->...oi", b, a)
