"""Low-rank adapters (arXiv:2106.09685). A projection's adapter is `{a, b, scale}`, beside its weight."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.kernels.matmul import contract, project


class Dropout(struct.PyTreeNode):
    token_keys: Array
    salt: Array
    """Tells the projections apart."""
    rate: float = struct.field(pytree_node=False)

    def __call__(self, inputs: Float[Array, "packs tokens in"]) -> Array:
        def kept(key: PRNGKeyArray) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, self.salt), 1 - self.rate, inputs.shape[-1:])

        return jnp.where(jax.vmap(jax.vmap(kept))(self.token_keys), inputs / (1 - self.rate), 0)


def with_dropout(
    params: dict[str, Any], rate: float, key: PRNGKeyArray, ids: Int[Array, "packs tokens"], positions: Array
) -> dict[str, Any]:
    """Gives every adapter a dropout. It is keyed by a token's id and position, so packing does not change it."""
    token_keys = jax.vmap(jax.vmap(lambda token, at: jax.random.fold_in(jax.random.fold_in(key, token), at)))(
        ids, positions
    )
    leaves = flatten_dict(params, sep="/")
    adapters = [path.removesuffix("/a") for path in leaves if path.endswith("adapter/a")]
    dropouts = {
        f"{path}/dropout": Dropout(token_keys, jnp.uint32(zlib.crc32(path.encode())), rate) for path in adapters
    }
    return unflatten_dict(leaves | dropouts, sep="/")


def adapt(inputs: Float[Array, "packs tokens in"], adapter: dict[str, Any]) -> Float[Array, "packs tokens out"]:
    dtype = inputs.dtype
    kept = adapter["dropout"](inputs) if "dropout" in adapter else inputs
    narrow = project(kept, adapter["a"].astype(dtype), dtype) * adapter["scale"]
    return project(narrow.astype(dtype), adapter["b"].astype(dtype), dtype)


@jax.jit
def merge_lora(weight: Float[Array, "out in"], a: Array, b: Array, scale: float) -> Float[Array, "out in"]:
    """Returns the float32 weight that does the work of this one and its adapter."""
    return weight + scale * contract("or,ri->oi", b, a)
