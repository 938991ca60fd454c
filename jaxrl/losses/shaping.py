"""From scores to the reward of each token, and to the episodes and tokens that count. NumPy, on the host."""

import numpy as np
from jaxtyping import Float, Int

from jaxrl.losses.advantages import GroupScores, Mask, PerToken


def best_of(
    scores: GroupScores, lengths: Int[np.ndarray, "prompts group"], keep: int
) -> Int[np.ndarray, "prompts keep"]:
    """Returns the places of each group's best, in order. Ties go to the longer, then to the earlier; NaN comes last."""
    return np.lexsort((-lengths, -scores))[:, :keep]


def overlong_penalty(lengths: np.ndarray, limit: int, buffer: int, factor: float) -> Float[np.ndarray, "episodes"]:
    """Falls from 0 to `-factor` over the last `buffer` tokens before the limit (DAPO, arXiv:2503.14476)."""
    return -factor * np.maximum(lengths - (limit - buffer), 0) / buffer


def clipped(values: np.ndarray, bound: float | None) -> np.ndarray:
    return np.clip(values, -bound, bound) if bound else values


def on_last_token(scores: Float[np.ndarray, "episodes"], mask: Mask) -> PerToken:
    counted = mask.cumsum(1)
    return np.where(mask & (counted == counted[:, -1:]), scores[:, None], 0.0)


def dense_rewards(scores: Float[np.ndarray, "episodes actions+1"], mask: Mask, *, delta: bool) -> PerToken:
    """`scores` are those of the bare prompt and after each token. A token earns its score, or the change in it."""
    return np.where(mask, np.diff(scores) if delta else scores[:, 1:], 0.0)


def high_entropy_mask(entropy: PerToken, mask: Mask, share: float) -> Mask:
    """Keeps this share of each episode's tokens, and at least one; earlier tokens win ties (arXiv:2506.01939)."""
    rank = np.argsort(np.where(mask, -entropy, np.inf), axis=1, kind="stable").argsort(1)
    # 0.29 * 100 is just below 29 in floating point.
    return mask & (rank < np.maximum(np.floor(share * mask.sum(1, keepdims=True) + 1e-9), 1))
