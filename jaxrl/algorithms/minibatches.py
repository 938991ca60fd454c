"""Splits a batch into minibatches, and gives each the arrays that its objective reads."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxrl.algorithms.objective import PolicyBatch, ValueBatch
from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.losses.advantages import Mask
from jaxrl.losses.aggregation import episode_weights
from jaxrl.losses.shaping import high_entropy_mask
from jaxrl.workers.runner import EpisodeMask

EpisodeIndices = Int[np.ndarray, "episodes"]


def shuffled_minibatches(config: Config, rng: np.random.Generator) -> list[EpisodeIndices]:
    """Returns the episodes of each minibatch, epoch after epoch.

    Groups stay together as far as the sizes allow, so that their prompts are still computed once.
    """
    rollout = config.rollout
    episodes = np.arange(rollout.prompts * rollout.group_size).reshape(rollout.prompts, -1)
    minibatches = []
    for _ in range(config.algorithm.update_epochs):
        order = rng.permuted(rng.permutation(episodes), axis=1)
        minibatches += [np.sort(part) for part in order.reshape(config.algorithm.minibatches, -1)]
    return minibatches


def loss_weights(config: Config, mask: Mask, minibatch: EpisodeIndices, shards: int) -> np.ndarray:
    """Returns each episode's weight in a minibatch's loss, by `algorithm.aggregation`; 0 outside the minibatch."""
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
    batch: RolloutBatch,
    kl_coef: float,
    minibatches: list[EpisodeIndices],
    shards: int = 1,
    step: int = 0,
) -> list[tuple[PolicyBatch, EpisodeMask]]:
    """Returns, for each minibatch, the policy loss's inputs and the episodes that have to go through the model.

    `step` is how many the policy has taken.
    """
    algorithm = config.algorithm
    mask = batch.loss_mask
    advantages = batch.advantages.astype(np.float32)
    policy_mask = mask
    if algorithm.high_entropy_share < 1:
        policy_mask = high_entropy_mask(batch.entropy, mask, algorithm.high_entropy_share)
    # An episode with no advantage adds nothing to the policy's term but its part of the denominator.
    needed_tokens = mask if _needs_every_episode(config) else policy_mask & (advantages != 0)
    extras = None if algorithm.has_built_in_loss else _extras(batch, step)

    batches = []
    for minibatch in minibatches:
        weight = loss_weights(config, mask, minibatch, shards)
        wanted = needed_tokens.any(1) & (weight > 0)
        loss_inputs = PolicyBatch(
            mask=mask,
            policy_mask=policy_mask,
            advantages=advantages,
            sampler_log_probs=batch.sampler_log_probs,
            old_log_probs=batch.old_log_probs,
            ref_log_probs=batch.ref_log_probs if algorithm.has_kl_loss else None,
            policy_weight=loss_weights(config, policy_mask, minibatch, shards),
            kl_weight=weight * np.float32(kl_coef),
            entropy_weight=weight * np.float32(algorithm.entropy_coef) if algorithm.entropy_coef else None,
            metric_weight=episode_weights(np.where(wanted, mask.sum(1), 0)),
            extras=extras,
            divergence_weight=weight * np.float32(algorithm.distill_coef) if algorithm.distill_top_k else None,
        )
        batches.append((loss_inputs, wanted))
    return batches


def _extras(batch: RolloutBatch, step: int) -> dict[str, Any]:
    return {
        "sampler_log_probs": batch.sampler_log_probs,
        "ref_log_probs": batch.ref_log_probs,
        "token_ids": batch.token_ids.astype(np.int32),
        "staleness": (step - batch.policy_versions).astype(np.int32),
    }


def _needs_every_episode(config: Config) -> bool:
    """Returns whether some term of the loss, or an early stop, reads episodes that have no advantage."""
    algorithm = config.algorithm
    has_regulariser = algorithm.has_kl_loss or algorithm.entropy_coef or algorithm.distill_top_k
    has_model_loss = algorithm.balance_coef or config.draft.loss_coef
    may_stop_early = algorithm.early_stop_kl or algorithm.early_stop_ratio
    return bool(has_regulariser or has_model_loss or may_stop_early or not algorithm.has_built_in_loss)


def value_batches(
    config: Config, batch: RolloutBatch, minibatches: list[EpisodeIndices], shards: int = 1
) -> list[tuple[ValueBatch, EpisodeMask]]:
    """Returns, for each minibatch, the value loss's inputs and the episodes that have to go through the critic."""
    assert batch.values is not None
    padding = (0, 0), (0, batch.values.shape[1] - batch.loss_mask.shape[1])
    mask = np.pad(batch.loss_mask, padding)
    returns = np.pad(batch.returns.astype(np.float32), padding)
    batches = []
    for minibatch in minibatches:
        weight = loss_weights(config, mask, minibatch, shards)
        wanted = weight > 0
        metric_weight = episode_weights(np.where(wanted, mask.sum(1), 0))
        batches.append((ValueBatch(mask, batch.values, returns, weight, metric_weight), wanted))
    return batches
