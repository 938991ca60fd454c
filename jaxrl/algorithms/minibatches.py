"""Splits a rollout into minibatches, and gives each the batches that its objectives read."""

import numpy as np
from jaxtyping import Int

from jaxrl.algorithms.advantages import Advantages, Signals
from jaxrl.algorithms.objective import PolicyBatch, ValueBatch
from jaxrl.config.sections import Config
from jaxrl.losses.advantages import Mask, PerToken
from jaxrl.losses.aggregation import episode_weights
from jaxrl.losses.shaping import high_entropy_mask
from jaxrl.workers.runner import EpisodeMask

EpisodeIndices = Int[np.ndarray, "episodes"]


def shuffled_minibatches(config: Config, rng: np.random.Generator) -> list[EpisodeIndices]:
    """Groups stay together as far as the sizes allow, so that their prompts are still computed once."""
    rollout = config.rollout
    algorithm = config.algorithm
    episodes = np.arange(rollout.prompts * rollout.group_size).reshape(rollout.prompts, -1)
    orders = (rng.permuted(rng.permutation(episodes), axis=1) for _ in range(algorithm.update_epochs))
    return [np.sort(part) for order in orders for part in order.reshape(algorithm.minibatches, -1)]


def loss_weights(config: Config, mask: Mask, minibatch: EpisodeIndices, shards: int) -> np.ndarray:
    """Returns a weight for every episode of the rollout; 0 outside the minibatch."""
    algorithm = config.algorithm
    weights = np.zeros(len(mask), np.float32)
    weights[minibatch] = episode_weights(
        mask[minibatch].sum(1),
        algorithm.aggregation,
        limit=config.rollout.max_new_tokens,
        shards=shards if algorithm.aggregation_scope == "dp" else 1,
    )
    return weights


def policy_batches(
    config: Config,
    signals: Signals,
    estimate: Advantages,
    sampled: tuple[PerToken, PerToken],
    minibatches: list[EpisodeIndices],
    shards: int = 1,
) -> list[tuple[PolicyBatch, EpisodeMask]]:
    """`sampled` holds the sampler's log-probs and entropies."""
    algorithm = config.algorithm
    mask = estimate.mask
    (log_probs, entropy) = sampled
    share = algorithm.high_entropy_share
    advantages = estimate.advantages.astype(np.float32)
    policy_mask = high_entropy_mask(entropy, mask, share) if share < 1 else mask
    # An episode with no advantage adds nothing to the policy's term but its part of the denominator.
    has_other_terms = algorithm.has_kl_loss or algorithm.entropy_coef or not algorithm.has_built_in_loss
    has_other_terms = has_other_terms or algorithm.balance_coef or config.draft.loss_coef
    needs_all = has_other_terms or algorithm.early_stop_kl or algorithm.early_stop_ratio
    matters = (mask if needs_all else policy_mask & (advantages != 0)).any(1)

    def batch(minibatch: EpisodeIndices) -> tuple[PolicyBatch, EpisodeMask]:
        weight = loss_weights(config, mask, minibatch, shards)
        wanted = matters & (weight > 0)
        return PolicyBatch(
            mask=mask,
            policy_mask=policy_mask,
            advantages=advantages,
            sampler_log_probs=log_probs,
            old_log_probs=signals.old_log_probs,
            reference_log_probs=signals.reference_log_probs if algorithm.has_kl_loss else None,
            policy_weight=loss_weights(config, policy_mask, minibatch, shards),
            kl_weight=weight * np.float32(estimate.progress.kl_coef),
            entropy_weight=weight * np.float32(algorithm.entropy_coef) if algorithm.entropy_coef else None,
            metric_weight=episode_weights(mask.sum(1) * wanted),
        ), wanted

    return [batch(minibatch) for minibatch in minibatches]


def value_batches(
    config: Config, old_values: np.ndarray, estimate: Advantages, minibatches: list[EpisodeIndices], shards: int = 1
) -> list[tuple[ValueBatch, EpisodeMask]]:
    padding = (0, 0), (0, old_values.shape[1] - estimate.mask.shape[1])
    mask = np.pad(estimate.mask, padding)
    returns = np.pad(estimate.returns.astype(np.float32), padding)
    weights = (loss_weights(config, mask, minibatch, shards) for minibatch in minibatches)
    return [
        (ValueBatch(mask, old_values, returns, weight, episode_weights(mask.sum(1) * (weight > 0))), weight > 0)
        for weight in weights
    ]
