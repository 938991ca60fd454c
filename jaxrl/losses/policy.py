"""Computes policy losses, per token. Each returns the loss, and per-token metrics whose means are logged."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

PerToken = Float[Array, "episodes actions"]
Loss = tuple[PerToken, dict[str, Array]]


class PolicyLossInputs(NamedTuple):
    """The per-token inputs of a policy loss. Masked places hold 0."""

    log_probs: PerToken
    old_log_probs: PerToken
    advantages: PerToken
    mask: Bool[Array, "episodes actions"]
    entropy: PerToken
    # No built-in loss reads the rest, so only a user's own is given them.
    sampler_log_probs: PerToken | None = None
    ref_log_probs: PerToken | None = None
    token_ids: Int[Array, "episodes actions"] | None = None
    staleness: Int[Array, "episodes actions"] | None = None
    """How many steps of training ago each token was sampled."""

    @property
    def log_ratio(self) -> PerToken:
        return self.log_probs - self.old_log_probs

    @property
    def ratio(self) -> PerToken:
        return _bounded_exp(self.log_ratio)


class ClipRange(NamedTuple):
    """The bounds `[1 - low, 1 + high]` on the ratio, and the dual clip's bound for negative advantages."""

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None
    temperatures: tuple[float, float] = (1.0, 1.05)
    """How sharply SAPO's gate closes, for positive advantages and for the others."""


def ppo_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes PPO's clipped surrogate (arXiv:1707.06347), with the dual clip of arXiv:1912.09729 if given."""
    return _clipped_surrogate(tokens.ratio, tokens.advantages, clips)


def gspo_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes GSPO's loss (arXiv:2507.18071).

    It is PPO's, with the episode's geometric mean ratio, and each token's own gradient.
    """
    mean_log_ratio = tokens.log_ratio.sum(1, keepdims=True) / jnp.maximum(tokens.mask.sum(1, keepdims=True), 1)
    log_ratio = tokens.log_probs - jax.lax.stop_gradient(tokens.log_probs) + jax.lax.stop_gradient(mean_log_ratio)
    return _clipped_surrogate(jnp.exp(jnp.minimum(log_ratio, 10)), tokens.advantages, clips)


def cispo_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes CISPO's loss (arXiv:2506.13585).

    It is REINFORCE weighted by the clipped ratio, so that a clipped token keeps a gradient.
    """
    weight = jax.lax.stop_gradient(jnp.clip(tokens.ratio, 1 - clips.low, 1 + clips.high))
    outside = (tokens.ratio < 1 - clips.low) | (tokens.ratio > 1 + clips.high)
    return -weight * tokens.advantages * tokens.log_probs, {"clip_fraction": outside}


def cpg_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes CPG's loss, which clips the log-prob itself and has no ratio to blow up (arXiv:2505.12504)."""
    bounded = tokens.old_log_probs + jnp.clip(tokens.log_ratio, jnp.log1p(-clips.low), jnp.log1p(clips.high))
    is_too_high = tokens.log_ratio > jnp.log1p(clips.high)
    is_too_low = tokens.log_ratio < jnp.log1p(-clips.low)
    is_clipped = jnp.where(tokens.advantages > 0, is_too_high, is_too_low) & (tokens.advantages != 0)
    return -tokens.advantages * jnp.where(is_clipped, bounded, tokens.log_probs), {"clip_fraction": is_clipped}


def dppo_tv_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes DPPO's loss (arXiv:2602.04879), with the change in a token's probability as the divergence."""
    return _within_divergence(tokens, jnp.abs(jnp.exp(tokens.log_probs) - jnp.exp(tokens.old_log_probs)), clips)


def dppo_kl_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes DPPO's loss with the KL divergence of two outcomes: this token, or any other."""
    others = 1 - jnp.exp(tokens.log_probs)
    old_others = 1 - jnp.exp(tokens.old_log_probs)
    others_log_ratio = jnp.log(jnp.maximum(others, 1e-8) / jnp.maximum(old_others, 1e-8))
    divergence = -jnp.exp(tokens.old_log_probs) * tokens.log_ratio - old_others * others_log_ratio
    return _within_divergence(tokens, divergence, clips)


def sapo_loss(tokens: PolicyLossInputs, clips: ClipRange) -> Loss:
    """Computes SAPO's loss (arXiv:2511.20347), whose gradient fades smoothly as the ratio leaves 1."""
    temperature = jnp.where(tokens.advantages > 0, *clips.temperatures)
    gate = 4 / temperature * jax.nn.sigmoid(temperature * (tokens.ratio - 1))
    return -tokens.advantages * gate, {}


POLICY_LOSSES = {
    "ppo": ppo_loss,
    "gspo": gspo_loss,
    "cispo": cispo_loss,
    "cpg": cpg_loss,
    "dppo_tv": dppo_tv_loss,
    "dppo_kl": dppo_kl_loss,
    "sapo": sapo_loss,
}


def _within_divergence(tokens: PolicyLossInputs, divergence: PerToken, clips: ClipRange) -> Loss:
    """Weights REINFORCE by the ratio, and drops a token that has moved too far in its advantage's direction.

    `clips` bound the divergence, and `dual` caps the ratio.
    """
    has_moved_along = tokens.advantages * tokens.log_ratio > 0
    is_dropped = has_moved_along & (divergence > jnp.where(tokens.advantages > 0, clips.high, clips.low))
    weight = jnp.where(is_dropped, 0.0, jax.lax.stop_gradient(tokens.ratio))
    metrics = {"clip_fraction": is_dropped}
    if clips.dual is not None:
        metrics["dual_clip_fraction"] = weight > clips.dual
        weight = jnp.minimum(weight, clips.dual)
    return -weight * tokens.advantages * tokens.log_probs, metrics


def _clipped_surrogate(ratio: PerToken, advantages: PerToken, clips: ClipRange) -> Loss:
    unclipped = -advantages * ratio
    clipped = -advantages * jnp.clip(ratio, 1 - clips.low, 1 + clips.high)
    loss = jnp.where(clipped > unclipped, clipped, unclipped)
    metrics = {"clip_fraction": clipped > unclipped}
    if clips.dual is None:
        return loss, metrics
    capped = (advantages < 0) & (loss > -advantages * clips.dual)
    return jnp.where(capped, -advantages * clips.dual, loss), metrics | {"dual_clip_fraction": capped}


class ImportanceSampling(NamedTuple):
    """Corrects for a sampler whose log-probs differ from the trainer's."""

    level: Literal["token", "sequence"]
    cap: float = 2.0
    floor: float = 0.0
    masks: bool = False
    """Whether a weight out of range becomes 0, rather than the nearer bound."""

    def weights(self, gap: PerToken) -> PerToken:
        """Returns each token's weight. `gap` is the trainer's old log-prob less the sampler's, and 0 where masked."""
        if self.level != "token":
            gap = jnp.broadcast_to(gap.sum(1, keepdims=True), gap.shape)
        ratio = _bounded_exp(gap)
        bounded = jnp.clip(ratio, self.floor, self.cap)
        return jnp.where(bounded == ratio, ratio, 0.0) if self.masks else bounded


def _bounded_exp(log_ratio: Array) -> Array:
    return jnp.exp(jnp.clip(log_ratio, -20, 20))


def within_support(
    log_probs: Float[Array, "*tokens"],
    support_log_probs: Float[Array, "*tokens width"],
    is_in_support: Bool[Array, "*tokens width"],
) -> Float[Array, "*tokens"]:
    """Normalises each token's log-prob over the set that it was drawn from. Without a set, it stays as it is."""
    has_support = is_in_support.any(-1)
    log_mass = jax.nn.logsumexp(support_log_probs, -1, where=is_in_support | ~has_support[..., None])
    return log_probs - jnp.where(has_support, log_mass, 0)
