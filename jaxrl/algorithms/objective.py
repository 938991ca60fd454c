"""Defines the policy, value and SFT objectives, each with the batch that it reads.

A batch has a row for each episode. Its `weight` fields are those of `losses/aggregation.py`, for one minibatch.
An objective returns a micro-batch's share of the loss and of each metric.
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
    """Includes the KL coefficient, which may change from step to step."""
    entropy_weight: ArrayLike | None
    metric_weight: ArrayLike
    extras: dict[str, ArrayLike] | None = None
    """For a user's own loss, the further fields of `PolicyLossInputs`."""
    divergence_weight: ArrayLike | None = None
    """For top-k distillation. Includes `distill_coef`."""


@dataclasses.dataclass(frozen=True)
class PolicyObjective:
    """The policy loss, with its importance weights and its KL and entropy terms."""

    loss: Callable[[PolicyLossInputs, ClipRange], Loss]
    clips: ClipRange
    importance: ImportanceSampling | None
    kl_estimator: KLEstimator
    kl_ratio_weighted: bool
    is_on_policy: bool
    """Whether a fresh rollout gets one update. The ratio is then 1, also where dropout would make it seem otherwise."""
    first_token_differs: bool
    """Whether FIRE draws the first token from another distribution. That is on purpose, and no gap to correct."""

    @classmethod
    def of(
        cls,
        config: Config,
        custom_loss: Callable[[PolicyLossInputs, ClipRange], Loss] | None = None,
        *,
        is_replay: bool = False,
    ) -> "PolicyObjective":
        algorithm = config.algorithm
        importance = None
        if algorithm.importance_level:
            is_masked = algorithm.importance_mode == "mask"
            importance = ImportanceSampling(
                algorithm.importance_level, algorithm.importance_cap, algorithm.importance_floor, is_masked
            )
        temperatures = algorithm.sapo_temperature_pos, algorithm.sapo_temperature_neg
        return cls(
            loss=custom_loss or POLICY_LOSSES[str(algorithm.loss)],
            clips=ClipRange(algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip, temperatures),
            importance=importance,
            kl_estimator=algorithm.kl_estimator,
            kl_ratio_weighted=algorithm.kl_ratio_weighted,
            is_on_policy=algorithm.updates_per_step == 1 and not is_replay,
            first_token_differs=config.rollout.first_token_temperature is not None,
        )

    def __call__(self, predictions: Predictions, batch: PolicyBatch) -> dict[str, Array]:
        mask = jnp.asarray(batch.mask)
        old_log_probs = batch.old_log_probs
        if old_log_probs is None:
            old_log_probs = jax.lax.stop_gradient(predictions.log_probs)
        log_probs, old_log_probs, advantages, sampler_log_probs, entropy = _masked(
            mask, predictions.log_probs, old_log_probs, batch.advantages, batch.sampler_log_probs, predictions.entropy
        )
        ratio_base = jax.lax.stop_gradient(log_probs) if self.is_on_policy else old_log_probs
        extras = jax.tree.map(lambda array: jnp.where(mask, array, 0), batch.extras or {})
        inputs = PolicyLossInputs(log_probs, ratio_base, advantages, mask, entropy, **extras)
        sampler_gap = old_log_probs - sampler_log_probs
        if self.first_token_differs:
            sampler_gap = sampler_gap.at[:, 0].set(0)
        per_token, metrics = self.loss(inputs, self.clips)
        metrics |= {
            "approx_kl": -inputs.log_ratio,
            "importance_ratio": inputs.ratio,
            "sampler_gap": jnp.abs(sampler_gap),
        }
        if self.importance:
            metrics["sampler_weight"] = self.importance.weights(sampler_gap)
            per_token *= metrics["sampler_weight"]
        loss = weighted_sum(per_token, batch.policy_mask, batch.policy_weight)
        if batch.ref_log_probs is not None:
            kl = kl_estimate(log_probs, batch.ref_log_probs, mask, self.kl_estimator)
            # What is logged is the divergence of the policy that sampled, which the host has if it has old log-probs.
            if batch.old_log_probs is None:
                metrics["kl"] = kl
            penalty = kl * inputs.ratio if self.kl_ratio_weighted else kl
            loss += weighted_sum(penalty, mask, batch.kl_weight)
        if batch.divergence_weight is not None and predictions.divergence is not None:
            metrics["teacher_divergence"] = predictions.divergence
            loss += weighted_sum(predictions.divergence, mask, batch.divergence_weight)
        if batch.entropy_weight is not None:
            loss -= weighted_sum(entropy, mask, batch.entropy_weight)
        return {"loss": loss} | _means(metrics, mask, batch.metric_weight)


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
        per_token, metrics = value_loss(values, old_values, returns, self.clip)
        loss = weighted_sum(per_token, batch.mask, batch.weight)
        return {"loss": loss} | _means(metrics, batch.mask, batch.metric_weight)


class SFTBatch(NamedTuple):
    mask: ArrayLike
    weight: ArrayLike
    metric_weight: ArrayLike


@dataclasses.dataclass(frozen=True)
class SFTObjective:
    """Cross-entropy on given tokens."""

    prefix: str = ""

    def __call__(self, predictions: Predictions, batch: SFTBatch) -> dict[str, Array]:
        metrics = {f"{self.prefix}cross_entropy": -predictions.log_probs, f"{self.prefix}entropy": predictions.entropy}
        loss = weighted_sum(-predictions.log_probs, batch.mask, batch.weight)
        return {"loss": loss} | _means(metrics, batch.mask, batch.metric_weight)


def _masked(mask: ArrayLike, *arrays: ArrayLike) -> list[Array]:
    """Zeroes the masked places. They may hold NaN, which would reach the gradient through any product."""
    return [jnp.where(mask, array, 0.0) for array in arrays]


def _means(metrics: dict[str, Any], mask: ArrayLike, weight: ArrayLike) -> dict[str, Array]:
    return {name: weighted_sum(values, mask, weight) for name, values in metrics.items()}
