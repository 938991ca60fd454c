"""Estimates means, errors and pass@k from scores. A missing score counts as a failure, so no figure flatters."""

import math

import numpy as np
from jaxtyping import Float


def with_failures(scores: Float[np.ndarray, "*shape"], ceiling: float = 0.0) -> Float[np.ndarray, "*shape"]:
    """Gives each NaN the lowest of the scores, and at most `ceiling`."""
    return np.where(np.isnan(scores), np.nanmin(scores, initial=ceiling), scores)


def mean_and_error(values: Float[np.ndarray, "prompts"]) -> tuple[float, float]:
    """Returns the mean and its standard error, which is NaN for a single value."""
    error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return float(values.mean()), float(error)


def pass_at(k: int, scores: Float[np.ndarray, "prompts samples"]) -> Float[np.ndarray, "prompts"]:
    """Returns the chance that k of a prompt's samples hold a score of at least 1 (arXiv:2107.03374, equation 1)."""
    samples = scores.shape[1]
    failures = samples - (scores >= 1).sum(1)
    return np.array([1 - math.comb(failed, k) / math.comb(samples, k) for failed in failures.tolist()])
