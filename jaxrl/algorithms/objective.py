"""The three objectives, each with the batch that it reads: the policy's, the critic's, and imitation.

A batch has a row for each episode. Its `weight` fields are those of `losses/aggregation.py`, for one minibatch.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxrl.config.sections import Config
from jaxrl.losses.aggregation import weighted_sum
from jaxrl.losses.kl import KLEstimator, kl_estimate
from jaxrl.losses.policy import POLICY_LOSSES, ClipRange, ImportanceSampling, Loss, PolicyLossInputs
from jaxrl.losses.value import value_loss
from jaxrl.workers.policy import Predictions


class PolicyBatch(NamedTuple):
    mask: ArrayLike
    policy_mask: ArrayLike
    """The tokens that count in the policy's own term."""
    advantages: ArrayLike
    sampler_log_probs: ArrayLike
    old_log_probs: ArrayLike | None
    """None if the weights that are differentiated are still those that sampled."""
    ref_log_probs: ArrayLike | None
    """None without a KL loss."""
    policy_weight: ArrayLike
    kl_weight: ArrayLike
    """With the coefficient, which may change from step to step."""
    entropy_weight: ArrayLike | None
    metric_weight: ArrayLike


@dataclasses.dataclass(frozen=True)
class PolicyObjective:
    loss: Callable[[PolicyLossInputs, ClipRange], Loss]
    clips: ClipRange
    importance: ImportanceSampling | None
    kl_estimator: KLEstimator
    kl_ratio_weighted: bool
    is_on_policy: bool
    """With one update a rollout the ratio is 1, also where dropout would make it seem otherwise."""
    first_token_differs: bool
    """FIRE draws the first token from another distribution on purpose, which is no gap to correct."""

    @classmethod
    def of(
        cls, config: Config, custom_loss: Callable[[PolicyLossInputs, ClipRange], Loss] | None = None
    ) -> "PolicyObjective":
        it = config.algorithm
        bounds = it.importance_cap, it.importance_floor, it.importance_mode == "mask"
        return cls(
            loss=custom_loss or POLICY_LOSSES[str(it.loss)],
            clips=ClipRange(it.clip_low, it.clip_high, it.dual_clip),
            importance=ImportanceSampling(it.importance_level, *bounds) if it.importance_level else None,
            kl_estimator=it.kl_estimator,
            kl_ratio_weighted=it.kl_ratio_weighted,
            is_on_policy=it.updates_per_step == 1,
            first_token_differs=config.rollout.first_token_temperature is not None,
        )

    def __call__(self, predictions: Predictions, batch: PolicyBatch) -> dict[str, Array]:
        mask = jnp.asarray(batch.mask)
        old = jax.lax.stop_gradient(predictions.log_probs) if batch.old_log_probs is None else batch.old_log_probs
        log_probs, old, advantages, sampler, entropy = _masked(
            mask, predictions.log_probs, old, batch.advantages, batch.sampler_log_probs, predictions.entropy
        )
        tokens = PolicyLossInputs(
            log_probs, jax.lax.stop_gradient(log_probs) if self.is_on_policy else old, advantages, mask, entropy
        )
        gap = (old - sampler).at[:, 0].set(0) if self.first_token_differs else old - sampler
        per_token, figures = self.loss(tokens, self.clips)
        figures |= {"approx_kl": -tokens.log_ratio, "importance_ratio": tokens.ratio, "sampler_gap": jnp.abs(gap)}
        if self.importance:
            figures["sampler_weight"] = self.importance.weights(gap)
            per_token *= figures["sampler_weight"]
        loss = weighted_sum(per_token, batch.policy_mask, batch.policy_weight)
        if batch.ref_log_probs is not None:
            kl = kl_estimate(log_probs, batch.ref_log_probs, mask, self.kl_estimator)
            # What is logged is the divergence of the policy that sampled, which the host has if it has `old`.
            figures |= {"kl": kl} if batch.old_log_probs is None else {}
            loss += weighted_sum(kl * tokens.ratio if self.kl_ratio_weighted else kl, mask, batch.kl_weight)
        if batch.entropy_weight is not None:
            loss -= weighted_sum(entropy, mask, batch.entropy_weight)
        return {"loss": loss} | _means(figures, mask, batch.metric_weight)


class ValueBatch(NamedTuple):
    mask: ArrayLike
    old_values: ArrayLike
    returns: ArrayLike
    weight: ArrayLike
    metric_weight: ArrayLike


@dataclasses.dataclass(frozen=True)
class ValueObjective:
    clip: float | None

    def __call__(self, values: Float[Array, "episodes actions"], batch: ValueBatch) -> dict[str, Array]:
        values, old_values, returns = _masked(batch.mask, values, batch.old_values, batch.returns)
        per_token, figures = value_loss(values, old_values, returns, self.clip)
        loss = weighted_sum(per_token, batch.mask, batch.weight)
        return {"loss": loss} | _means(figures, batch.mask, batch.metric_weight)


class SFTBatch(NamedTuple):
    mask: ArrayLike
    weight: ArrayLike
    metric_weight: ArrayLike


@dataclasses.dataclass(frozen=True)
class SFTObjective:
    """Cross-entropy on given tokens."""

    prefix: str = ""

    def __call__(self, predictions: Predictions, batch: SFTBatch) -> dict[str, Array]:
        figures = {f"{self.prefix}cross_entropy": -predictions.log_probs, f"{self.prefix}entropy": predictions.entropy}
        loss = weighted_sum(-predictions.log_probs, batch.mask, batch.weight)
        return {"loss": loss} | _means(figures, batch.mask, batch.metric_weight)


def _masked(mask: ArrayLike, *arrays: ArrayLike) -> list[Array]:
    """Masked places may hold NaN, which would reach the gradient through any product."""
    return [jnp.where(mask, array, 0.0) for array in arrays]


def _means(figures: dict[str, Any], mask: ArrayLike, weight: ArrayLike) -> dict[str, Array]:
    return {name: weighted_sum(values, mask, weight) for name, values in figures.items()}
