"""Turns rewards into advantages. They carry no gradient, so this is NumPy on the host, in float64.

A NaN score is unscored: it is left out of its group's statistics and gets 0. Masked places may hold anything.
"""

from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

GroupScores = Float[np.ndarray, "prompts group"]
PerToken = Float[np.ndarray, "episodes actions"]
Mask = Bool[np.ndarray, "episodes actions"]
CPGDWeight = Literal["std", "equal", "clip_filter"]


def masked_mean(values: np.ndarray, mask: np.ndarray | np.bool, axis: int | None = None) -> np.ndarray:
    """Returns the mean where `mask` is set, or 0 if it is set nowhere."""
    return np.sum(values, axis, np.float64, where=mask) / np.maximum(mask.sum(axis), 1)


def has_spread(scores: GroupScores) -> Bool[np.ndarray, "prompts"]:
    """Whether each group has two different scores, and so gives a learning signal."""
    return np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)


def centred(scores: GroupScores) -> GroupScores:
    """Returns each score less its group's mean (Dr. GRPO, arXiv:2503.20783). A group that ties gets exactly 0."""
    scored = ~np.isnan(scores)
    deviations = scores - masked_mean(scores, scored, 1)[:, None]
    return np.where(scored & has_spread(scores)[:, None], deviations, 0.0)


def _group_std(scores: GroupScores, *, bessel: bool = True) -> Float[np.ndarray, "prompts 1"]:
    count = np.sum(~np.isnan(scores), 1, keepdims=True)
    freedom = np.maximum(count - 1 if bessel else count, 1)
    return np.sqrt(np.square(centred(scores)).sum(1, keepdims=True) / freedom)


def group_norm(scores: GroupScores, *, eps: float = 1e-6, by_batch: bool = False) -> GroupScores:
    """Returns `(score - group mean) / (std + eps)`, with the std of the group or of all (GRPO, arXiv:2402.03300)."""
    std = _group_std(scores.reshape(1, -1) if by_batch else scores)
    return centred(scores) / (std + eps)


def gdpo(
    parts: Float[np.ndarray, "rewards prompts group"],
    weights: Float[np.ndarray, "rewards prompts 1"],
    *,
    eps: float = 1e-4,
) -> GroupScores:
    """Standardises each reward within its group, and their weighted sum over all completions (arXiv:2601.05242)."""
    total = np.sum(weights * np.stack([group_norm(part, eps=eps) for part in parts]), 0)
    total = np.where(np.isnan(parts).all(0), np.nan, total)
    # Every group's mean is 0 already. To subtract what rounding leaves of it would give tied groups an advantage.
    return np.nan_to_num(total) / (_group_std(total.reshape(1, -1)) + eps)


def leave_one_out(scores: GroupScores) -> GroupScores:
    """Returns each score less the mean of the others in its group (RLOO, arXiv:2402.14740)."""
    count = np.sum(~np.isnan(scores), 1, keepdims=True)
    return centred(scores) * count / np.maximum(count - 1, 1)


def cpgd(scores: GroupScores, weight: CPGDWeight, *, eps: float = 1e-6) -> GroupScores:
    """Returns centred scores under one of CPGD's three weights (arXiv:2505.12504)."""
    if weight == "std":
        return centred(scores) / (_group_std(scores, bessel=False) + eps)
    if weight == "equal":
        return centred(scores)
    groups_with_spread = max(1, has_spread(scores).sum())
    return centred(scores) * min(3, len(scores) / groups_with_spread)


def generalised_advantages(
    rewards: PerToken, values: PerToken, mask: Mask, gamma: float, decay: float, final_values: np.ndarray | float = 0.0
) -> PerToken:
    """Computes GAE (arXiv:1506.02438), with `decay` as lambda. Gaps in the mask are skipped without discounting."""
    rewards = np.where(mask, rewards, 0.0)
    values = np.where(mask, values, 0.0)
    advantages = np.zeros(mask.shape)
    next_advantage = np.zeros(len(mask))
    next_value = next_advantage + final_values
    for place in np.flatnonzero(mask.any(0))[::-1]:
        is_unmasked = mask[:, place]
        value = values[:, place]
        advantage = rewards[:, place] + gamma * (next_value + decay * next_advantage) - value
        next_advantage = np.where(is_unmasked, advantage, next_advantage)
        next_value = np.where(is_unmasked, value, next_value)
        advantages[is_unmasked, place] = advantage[is_unmasked]
    return advantages


def discounted_returns(rewards: PerToken, mask: Mask, gamma: float) -> PerToken:
    if gamma == 1:
        sums_to_end = np.where(mask, rewards, 0.0)[:, ::-1].cumsum(1)[:, ::-1]
        return np.where(mask, sums_to_end, 0.0)
    return generalised_advantages(rewards, np.zeros(mask.shape), mask, gamma, decay=1.0)


def teacher_gap(log_probs: PerToken, teacher_log_probs: PerToken, mask: Mask) -> PerToken:
    """Returns each token's estimate of the reverse KL to a teacher. Distillation's advantage is its negative."""
    return np.clip(np.where(mask, log_probs, 0.0) - np.where(mask, teacher_log_probs, 0.0), -20, 20)


def whitened(advantages: PerToken, mask: Mask, groups: int = 1) -> PerToken:
    """Standardises over the tokens of each of `groups` equal runs of episodes."""
    tokens = np.where(mask, advantages, np.nan).reshape(groups, -1)
    return (centred(tokens) / np.maximum(_group_std(tokens, bessel=False), 1e-4)).reshape(mask.shape)


def sequence_advantages(advantages: PerToken, mask: Mask, *, standardise: bool) -> PerToken:
    """Gives every token its episode's mean, standardised over the episodes if asked (GSPO, arXiv:2507.18071)."""
    means = np.where(mask.any(1), masked_mean(advantages, mask, 1), np.nan)[None]
    if standardise:
        std = _group_std(means).item()
        means = centred(means) / (std if std > 1e-8 else 1)
    return np.where(mask, means.T, 0.0)
