"""Turns a scored batch into each token's advantage. The formulas are in `losses/`; this file applies them in order."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxrl.config.algorithm import HYBRID_DISTILLATION, PURE_DISTILLATION, AlgorithmConfig
from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.errors import ConfigError
from jaxrl.job.custom import CustomEstimator
from jaxrl.losses import advantages as estimators
from jaxrl.losses import shaping
from jaxrl.losses.advantages import Mask, PerToken, masked_mean
from jaxrl.losses.kl import adapted_kl_coef, kl_estimate
from jaxrl.rollout.episodes import are_lost
from jaxrl.workers.progress import Progress

_kl_estimate = jax.jit(kl_estimate, static_argnums=3)


def estimate_advantages(
    config: Config,
    batch: RolloutBatch,
    progress: Progress,
    custom_estimator: CustomEstimator | None = None,
    recipes: Sequence[Mapping[str, float]] = ({},),
) -> tuple[RolloutBatch, Progress]:
    """Adds `loss_mask`, `advantages` and `returns`. Also returns the progress with its running statistics updated.

    `recipes` are the weights that each prompt's recipe gives the rewards, or one for all prompts.
    """
    algorithm = config.algorithm
    metrics: dict[str, float] = {}
    mask = batch.mask
    if algorithm.uses_scores:
        mask = mask & ~np.isnan(batch.rewards)[:, None]
    if batch.teacher_log_probs is not None and config.teacher.url:
        is_refused = np.isnan(batch.teacher_log_probs).any(1)
        mask = mask & ~is_refused[:, None]
        metrics["teacher_refused"] = float(is_refused.mean())

    # A baseline gives each episode one value. Only a custom estimator may give each token its own.
    baselined = _subtract_baseline(config, batch, mask, custom_estimator, recipes)
    per_episode = baselined if baselined.ndim == 1 else np.zeros(len(mask))
    per_token = baselined if baselined.ndim == 2 else 0.0
    if baselined.ndim == 2 and (config.shaping.running_norm or config.shaping.reward_clip):
        raise ConfigError(
            "shaping.running_norm and shaping.reward_clip cannot apply: algorithm.estimator gives each token its own "
            "advantage. Use algorithm.whiten or algorithm.advantage_clip."
        )
    if config.shaping.running_norm:
        moments = progress.reward_moments.including(per_episode[mask.any(1)])
        mean = moments.mean if config.shaping.running_norm_subtracts_mean else 0.0
        per_episode = (per_episode - mean) / moments.std
        progress = dataclasses.replace(progress, reward_moments=moments)

    rewards = token_rewards(config, batch, per_episode, mask, progress.kl_coef)
    if config.shaping.mask_truncated:
        mask = mask & ~_is_cut_off(batch)[:, None]
    if batch.values is None:
        returns = estimators.discounted_returns(rewards, mask, algorithm.gamma)
        advantages = returns
    else:
        advantages, returns, progress, critic_metrics = _gae(config, batch, rewards, mask, progress)
        metrics |= critic_metrics

    if batch.teacher_log_probs is not None and batch.old_log_probs is not None:
        teacher_log_probs = np.nan_to_num(batch.teacher_log_probs) if config.teacher.url else batch.teacher_log_probs
        gap = estimators.teacher_gap(batch.old_log_probs, teacher_log_probs, mask)
        per_token = -algorithm.distill_coef * gap
        metrics["teacher_kl"] = float(masked_mean(masked_mean(gap, mask, 1), mask.any(1)))

    advantages = np.where(mask, advantages + per_token, 0.0)
    advantages = _normalise(algorithm, advantages, mask, config.rollout.group_size)
    if algorithm.advantage_clip:
        metrics["advantage_clip_fraction"] = float(masked_mean(np.abs(advantages) > algorithm.advantage_clip, mask))
    advantages = shaping.clipped(advantages, algorithm.advantage_clip)
    batch = dataclasses.replace(batch, loss_mask=mask, advantages=advantages, returns=returns)
    return batch.with_metrics(metrics), progress


def _subtract_baseline(
    config: Config,
    batch: RolloutBatch,
    mask: Mask,
    custom_estimator: CustomEstimator | None,
    recipes: Sequence[Mapping[str, float]],
) -> np.ndarray:
    """Applies the penalties on length, and then the estimator's baseline."""
    algorithm = config.algorithm
    options = config.shaping
    scores = batch.rewards
    if options.zero_truncated:
        scores = np.where(_is_cut_off(batch) & ~np.isnan(scores), 0.0, scores)
    if options.overlong_buffer:
        scores = scores + shaping.overlong_penalty(
            _longest_turns(batch), config.rollout.max_new_tokens, options.overlong_buffer, options.overlong_penalty
        )
    groups = scores.reshape(-1, config.rollout.group_size)
    if custom_estimator:
        return custom_estimator(groups, mask, batch.sampler_log_probs, batch.entropy, batch.scores.parts)
    if algorithm.estimator in ("group_norm", HYBRID_DISTILLATION):
        groups = estimators.group_norm(groups, eps=algorithm.group_eps, by_batch=algorithm.scale_rewards == "batch")
    elif algorithm.estimator in ("dr_grpo", "reinforce_baseline"):
        groups = estimators.centred(groups)
    elif algorithm.estimator == "gdpo":
        groups = _gdpo(config, batch, recipes)
    elif algorithm.estimator == "rloo":
        groups = estimators.leave_one_out(groups)
    elif algorithm.estimator == "cpgd":
        groups = estimators.cpgd(groups, algorithm.cpgd_weight, eps=algorithm.group_eps)
    elif algorithm.estimator == PURE_DISTILLATION:
        groups = np.zeros_like(groups)
    return np.nan_to_num(groups.ravel())


def _gdpo(config: Config, batch: RolloutBatch, recipes: Sequence[Mapping[str, float]]) -> np.ndarray:
    own_weights = {reward.label: reward.weight for reward in config.rewards}
    labels = list(batch.scores.parts)
    by_prompt = [[own_weights.get(label, 1.0) * recipe.get(label, 1.0) for recipe in recipes] for label in labels]
    weights = np.sign(config.scoring.scale) * np.array(by_prompt)[..., None]
    shape = -1, config.rollout.group_size
    parts = np.where(np.isnan(batch.rewards), np.nan, list(batch.scores.parts.values())).reshape(len(labels), *shape)
    # A lost episode has each reward's lowest score, which a negative weight must not turn into the best.
    signed = np.sign(weights) * parts
    signed = np.where(are_lost(batch).reshape(shape), np.fmin.reduce(signed, axis=2, keepdims=True), signed)
    return estimators.gdpo(signed, np.abs(weights), eps=config.algorithm.group_eps)


def token_rewards(config: Config, batch: RolloutBatch, per_episode: np.ndarray, mask: Mask, kl_coef: float) -> PerToken:
    """Puts each episode's value on its last token, or dense rewards on theirs, and takes off any KL reward."""
    options = config.shaping
    dense = batch.scores.dense
    if dense is None:
        rewards = shaping.on_last_token(shaping.clipped(per_episode, options.reward_clip), mask)
    else:
        if options.zero_truncated:
            dense = np.where(_is_cut_off(batch)[:, None], 0.0, dense)
        rewards = shaping.dense_rewards(shaping.clipped(dense, options.reward_clip), mask, delta=options.dense_delta)
    if config.algorithm.has_kl_reward:
        rewards = rewards - kl_coef * _reference_kl(config.algorithm, batch, mask)
    return rewards


def _gae(
    config: Config, batch: RolloutBatch, rewards: PerToken, mask: Mask, progress: Progress
) -> tuple[PerToken, PerToken, Progress, dict[str, float]]:
    """Returns the advantages, the critic's targets, the progress with their statistics, and the critic's metrics."""
    assert batch.values is not None
    algorithm = config.algorithm
    critic = config.critic
    moments = progress.value_moments
    predicted = moments.denormalise(batch.values) if critic.value_norm else batch.values
    values = np.where(mask, predicted[:, : mask.shape[1]], 0.0)
    final_values = np.where(_is_cut_off(batch), predicted[:, -1], 0.0) if algorithm.bootstrap_truncated else 0.0
    advantages = estimators.generalised_advantages(
        rewards, values, mask, algorithm.gamma, algorithm.gae_lambda, final_values
    )
    returns = advantages + values

    metrics = {"critic/value": float(masked_mean(values, mask)), "critic/return": float(masked_mean(returns, mask))}
    variance = returns[mask].var() if mask.any() else 0.0
    if variance > 1e-12:
        metrics["critic/explained_variance"] = float(1 - advantages[mask].var() / variance)
    if critic.value_norm:
        moments = moments.including(returns[mask], critic.value_norm, critic.value_norm_decay)
        returns = np.where(mask, moments.normalise(returns), 0.0)
    return advantages, returns, dataclasses.replace(progress, value_moments=moments), metrics


def _normalise(algorithm: AlgorithmConfig, advantages: PerToken, mask: Mask, group_size: int) -> PerToken:
    if algorithm.whiten:
        groups = len(mask) // group_size if algorithm.whiten_by_group else 1
        advantages = estimators.whitened(advantages, mask, groups)
    if algorithm.loss == "gspo" and algorithm.sequence_advantages:
        standardise = algorithm.sequence_advantage_norm and not (algorithm.whiten or algorithm.divides_by_std)
        advantages = estimators.sequence_advantages(advantages, mask, standardise=standardise)
    return advantages


def next_kl_coef(algorithm: AlgorithmConfig, batch: RolloutBatch, kl_coef: float) -> tuple[float, dict[str, float]]:
    """Measures the KL to the reference. Returns its weight for the next step, which `kl_target` adapts, and metrics."""
    mask = batch.loss_mask
    if batch.old_log_probs is None or batch.ref_log_probs is None or not mask.any():
        return kl_coef, {}
    kl = _reference_kl(algorithm, batch, mask)
    metrics = {"kl": float(masked_mean(kl, mask))}
    if not algorithm.kl_target:
        return kl_coef, metrics
    metrics["kl_coef"] = kl_coef
    measured = metrics["kl"] if algorithm.kl_target_unit == "token" else float(masked_mean(kl.sum(1), mask.any(1)))
    if not np.isfinite(measured):
        return kl_coef, metrics
    target = algorithm.kl_target
    return adapted_kl_coef(kl_coef, measured, target=target, episodes=len(mask), horizon=algorithm.kl_horizon), metrics


def _reference_kl(algorithm: AlgorithmConfig, batch: RolloutBatch, mask: Mask) -> PerToken:
    return np.asarray(_kl_estimate(batch.old_log_probs, batch.ref_log_probs, mask, algorithm.kl_estimator))


def _is_cut_off(batch: RolloutBatch) -> np.ndarray:
    """Returns which episodes were truncated, without those that broke their environment.

    Shaping would mask those, or lift them to 0, and so let them escape their score.
    """
    return batch.truncated & ~are_lost(batch)


def _longest_turns(batch: RolloutBatch) -> np.ndarray:
    if batch.turns is None:
        return batch.lengths
    return np.array([max(len(turn.ids) for turn in turns) for turns in batch.turns])
