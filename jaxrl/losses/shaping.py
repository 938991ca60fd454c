"""Turns scores into per-token rewards, and picks the episodes and tokens that count. NumPy, on the host."""

import numpy as np
from jaxtyping import Float, Int

from jaxrl.losses.advantages import GroupScores, Mask, PerToken


def best_of(
    scores: GroupScores, lengths: Int[np.ndarray, "prompts group"], keep: int
) -> Int[np.ndarray, "prompts keep"]:
    """Returns the indices of each group's `keep` best, in order.

    Ties go to the longer, then to the earlier; NaN comes last.
    """
    return np.lexsort((-lengths, -scores))[:, :keep]


def overlong_penalty(lengths: np.ndarray, limit: int, buffer: int, factor: float) -> Float[np.ndarray, "episodes"]:
    """Returns DAPO's length penalty (arXiv:2503.14476).

    It falls from 0 to `-factor` over the last `buffer` tokens before the limit.
    """
    return -factor * np.maximum(lengths - (limit - buffer), 0) / buffer


def clipped(values: np.ndarray, bound: float | None) -> np.ndarray:
    return np.clip(values, -bound, bound) if bound else values


def on_last_token(scores: Float[np.ndarray, "episodes"], mask: Mask) -> PerToken:
    """Puts each episode's score on its last unmasked token, and 0 elsewhere."""
    counted = mask.cumsum(1)
    return np.where(mask & (counted == counted[:, -1:]), scores[:, None], 0.0)


def dense_rewards(scores: Float[np.ndarray, "episodes actions+1"], mask: Mask, *, delta: bool) -> PerToken:
    """Gives each token its score or, with `delta`, the change in it.

    `scores` are those of the bare prompt and after each token.
    """
    return np.where(mask, np.diff(scores) if delta else scores[:, 1:], 0.0)


def high_entropy_mask(entropy: PerToken, mask: Mask, share: float) -> Mask:
    """Keeps the `share` of each episode's tokens with the highest entropy (arXiv:2506.01939).

    At least one is kept, and earlier tokens win ties.
    """
    rank = np.argsort(np.where(mask, -entropy, np.inf), axis=1, kind="stable").argsort(1)
    # 0.29 * 100 is just below 29 in floating point.
    kept = np.maximum(np.floor(share * mask.sum(1, keepdims=True) + 1e-9), 1)
    return mask & (rank < kept)
