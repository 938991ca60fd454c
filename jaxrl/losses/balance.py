"""Computes the load-balancing loss, which spreads tokens over a mixture's experts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def balance_loss(
    router_logits: Float[Array, "layers *tokens experts"], mask: Bool[Array, "*tokens"], top_k: int
) -> Float[Array, ""]:
    """Returns `experts * sum(share of tokens routed to e * mean probability of e)`, pooled over all layers.

    This is transformers' form of the Switch loss (arXiv:2101.03961); even routing gives `top_k`.
    """
    layers = len(router_logits)
    experts = router_logits.shape[-1]
    is_unmasked = mask[..., None, None]
    # XLA splits `top_k` along its first axis alone, and would otherwise gather all devices' tokens.
    by_token = jnp.moveaxis(router_logits, 0, -2)
    probabilities = jax.nn.softmax(jnp.where(is_unmasked, by_token, 0.0).astype(jnp.float32))
    _, chosen = jax.lax.top_k(probabilities, top_k)
    routed = jax.nn.one_hot(chosen, experts).sum(-2)

    def mean(values: Array) -> Float[Array, "experts"]:
        return jnp.where(is_unmasked, values, 0.0).reshape(-1, experts).sum(0) / jnp.maximum(layers * mask.sum(), 1)

    return experts * jnp.sum(mean(routed) * mean(probabilities))
