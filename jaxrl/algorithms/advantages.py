"""From a scored rollout to each token's advantage. Each stage is a function of `losses/`; this is their order."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl.config.algorithm import HYBRID_DISTILLATION, PURE_DISTILLATION, AlgorithmConfig
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError
from jaxrl.losses import advantages as estimators
from jaxrl.losses import shaping
from jaxrl.losses.advantages import GroupScores, Mask, PerToken, masked_mean
from jaxrl.losses.kl import kl_estimate
from jaxrl.workers.progress import Progress

# From scores by group and the mask, to one value for each episode or for each token.
Estimate = Callable[[GroupScores, Mask], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Signals:
    """What is known of a rollout before its update."""

    scores: Float[np.ndarray, "episodes"]
    """NaN where an episode does not count."""
    mask: Mask
    truncated: Bool[np.ndarray, "episodes"]
    dense_scores: Float[np.ndarray, "episodes actions+1"] | None = None
    old_log_probs: PerToken | None = None
    reference_log_probs: PerToken | None = None
    teacher_log_probs: PerToken | None = None
    values: Float[np.ndarray, "episodes _"] | None = None
    """As the critic gave them. To bootstrap, one more column holds the value after the last token."""
    longest_turns: Int[np.ndarray, "episodes"] | None = None
    """Where an episode has several."""


@dataclasses.dataclass(frozen=True)
class Advantages:
    mask: Mask
    """The tokens that count in the losses."""
    advantages: PerToken
    returns: PerToken
    """With a critic, in the units that it predicts."""
    progress: Progress
    """With the running statistics brought up to date."""
    metrics: dict[str, float]


def estimate_advantages(
    config: Config, signals: Signals, progress: Progress, own: Estimate | None = None
) -> Advantages:
    algorithm = config.algorithm
    metrics = dict[str, float]()
    mask = signals.mask & ~np.isnan(signals.scores)[:, None] if algorithm.uses_scores else signals.mask
    if signals.teacher_log_probs is not None and config.teacher.url:
        refused = np.isnan(signals.teacher_log_probs).any(1)
        signals = dataclasses.replace(signals, teacher_log_probs=np.nan_to_num(signals.teacher_log_probs))
        mask = mask & ~refused[:, None]
        metrics["teacher_refused"] = float(refused.mean())
    baselined = _baselined(config, signals, mask, own)
    per_episode, per_token = (baselined, 0.0) if baselined.ndim == 1 else (np.zeros(len(mask)), baselined)
    if baselined.ndim > 1 and (config.shaping.running_norm or config.shaping.reward_clip):
        raise ConfigError(
            "shaping.running_norm and shaping.reward_clip cannot apply: algorithm.estimator gives each token its own "
            "advantage. Use algorithm.whiten or algorithm.advantage_clip."
        )
    if config.shaping.running_norm:
        moments = progress.reward_moments.including(per_episode[mask.any(1)])
        per_episode = (per_episode - moments.mean * config.shaping.running_norm_subtracts_mean) / moments.std
        progress = dataclasses.replace(progress, reward_moments=moments)
    rewards = token_rewards(config, signals, per_episode, mask, progress.kl_coef)
    if config.shaping.mask_truncated:
        mask = mask & ~signals.truncated[:, None]

    if signals.values is None:
        advantages = returns = estimators.discounted_returns(rewards, mask, algorithm.gamma)
    else:
        advantages, returns, progress, more = _with_critic(config, signals, signals.values, rewards, mask, progress)
        metrics |= more
    if signals.teacher_log_probs is not None and signals.old_log_probs is not None:
        gap = estimators.teacher_gap(signals.old_log_probs, signals.teacher_log_probs, mask)
        per_token = -algorithm.distill_coef * gap
        metrics["teacher_kl"] = float(masked_mean(masked_mean(gap, mask, 1), mask.any(1)))
    advantages = _normalised(algorithm, np.where(mask, advantages + per_token, 0.0), mask, config.rollout.group_size)
    if algorithm.advantage_clip:
        metrics["advantage_clip_fraction"] = float(masked_mean(np.abs(advantages) > algorithm.advantage_clip, mask))
    return Advantages(mask, shaping.clipped(advantages, algorithm.advantage_clip), returns, progress, metrics)


def _baselined(config: Config, signals: Signals, mask: Mask, own: Estimate | None) -> np.ndarray:
    algorithm = config.algorithm
    options = config.shaping
    scores = np.where(options.zero_truncated & signals.truncated, 0 * signals.scores, signals.scores)
    if options.overlong_buffer:
        lengths = mask.sum(1) if signals.longest_turns is None else signals.longest_turns
        scores = scores + shaping.overlong_penalty(
            lengths, config.rollout.max_new_tokens, options.overlong_buffer, options.overlong_penalty
        )
    groups = scores.reshape(-1, config.rollout.group_size)
    if own:
        return own(groups, mask)
    if algorithm.estimator in ("group_norm", HYBRID_DISTILLATION):
        groups = estimators.group_norm(groups, eps=algorithm.group_eps, by_batch=algorithm.scale_rewards == "batch")
    elif algorithm.estimator in ("dr_grpo", "reinforce_baseline"):
        groups = estimators.centred(groups)
    elif algorithm.estimator == "rloo":
        groups = estimators.leave_one_out(groups)
    elif algorithm.estimator == "cpgd":
        groups = estimators.cpgd(groups, algorithm.cpgd_weight, eps=algorithm.group_eps)
    elif algorithm.estimator == PURE_DISTILLATION:
        groups = np.zeros_like(groups)
    return np.nan_to_num(groups.ravel())


def token_rewards(config: Config, signals: Signals, per_episode: np.ndarray, mask: Mask, kl_coef: float) -> PerToken:
    options = config.shaping
    if signals.dense_scores is None:
        rewards = shaping.on_last_token(shaping.clipped(per_episode, options.reward_clip), mask)
    else:
        scores = np.where((options.zero_truncated & signals.truncated)[:, None], 0.0, signals.dense_scores)
        rewards = shaping.dense_rewards(shaping.clipped(scores, options.reward_clip), mask, delta=options.dense_delta)
    if config.algorithm.has_kl_reward:
        rewards = rewards - kl_coef * reference_kl(config.algorithm, signals, mask)
    return rewards


def reference_kl(algorithm: AlgorithmConfig, signals: Signals, mask: Mask) -> PerToken:
    return np.asarray(_kl_estimate(signals.old_log_probs, signals.reference_log_probs, mask, algorithm.kl_estimator))


_kl_estimate = jax.jit(kl_estimate, static_argnums=3)


def _with_critic(
    config: Config, signals: Signals, given: np.ndarray, rewards: PerToken, mask: Mask, progress: Progress
) -> tuple[PerToken, PerToken, Progress, dict[str, float]]:
    algorithm = config.algorithm
    critic = config.critic
    moments = progress.value_moments
    given = moments.denormalise(given) if critic.value_norm else given
    values = np.where(mask, given[:, : mask.shape[1]], 0.0)
    final = np.where(signals.truncated, given[:, -1], 0.0) if algorithm.bootstrap_truncated else 0.0
    advantages = estimators.generalised_advantages(rewards, values, mask, algorithm.gamma, algorithm.gae_lambda, final)
    returns = advantages + values
    metrics = {"critic/value": float(masked_mean(values, mask)), "critic/return": float(masked_mean(returns, mask))}
    if mask.any() and (variance := returns[mask].var()) > 1e-12:
        metrics["critic/explained_variance"] = float(1 - advantages[mask].var() / variance)
    if critic.value_norm:
        moments = moments.including(returns[mask], critic.value_norm, critic.value_norm_decay)
        returns = np.where(mask, moments.normalise(returns), 0.0)
    return advantages, returns, dataclasses.replace(progress, value_moments=moments), metrics


def _normalised(algorithm: AlgorithmConfig, advantages: PerToken, mask: Mask, group_size: int) -> PerToken:
    if algorithm.whiten:
        advantages = estimators.whitened(advantages, mask, len(mask) // group_size if algorithm.whiten_by_group else 1)
    if algorithm.loss == "gspo" and algorithm.sequence_advantages:
        standardise = algorithm.sequence_advantage_norm and not (algorithm.whiten or algorithm.divides_by_std)
        advantages = estimators.sequence_advantages(advantages, mask, standardise=standardise)
    return advantages
