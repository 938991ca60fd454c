"""Finds the likeliest tokens without sorting the vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# The likeliest tokens are sought in the likeliest runs of this many.
_RUN = 32


def places_of_largest(values: Float[Array, "vocab"], count: int) -> Int[Array, "count"]:
    """Finds the `count` largest, in order. They lie in the `count` runs with the largest peaks, so few are sorted."""
    if len(values) <= 2 * count * _RUN:
        return jax.lax.top_k(values, count)[1]
    runs = jnp.pad(values, (0, -len(values) % _RUN), constant_values=-jnp.inf).reshape(-1, _RUN)
    best_runs = places_of_largest(runs.max(1), count)
    run, within = jnp.divmod(jax.lax.top_k(runs[best_runs].ravel(), count)[1], _RUN)
    return best_runs[run] * _RUN + within
