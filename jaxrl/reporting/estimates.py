"""What a set of scores says about a model. NaN stands for "not scored", and is left out."""

import math

import numpy as np
from jaxtyping import Float


def mean_and_error(values: Float[np.ndarray, "prompts"]) -> tuple[float, float]:
    """Returns the mean and its standard error; NaN where there are too few values."""
    known = values[~np.isnan(values)]
    mean = float(known.mean()) if len(known) else math.nan
    return mean, float(known.std(ddof=1) / math.sqrt(len(known))) if len(known) > 1 else math.nan


def prompt_means(scores: Float[np.ndarray, "prompts samples"]) -> Float[np.ndarray, "prompts"]:
    """One prompt's samples are alike, so errors are taken over prompts and never over samples."""
    scored = (~np.isnan(scores)).sum(1)
    return np.nansum(scores, 1) / np.where(scored, scored, np.nan)


def pass_at(k: int, scores: Float[np.ndarray, "prompts samples"]) -> Float[np.ndarray, "prompts"]:
    """The chance that k of a prompt's samples hold one with a score of at least 1 (arXiv:2107.03374, equation 1)."""
    counts = zip((~np.isnan(scores)).sum(1).tolist(), (scores >= 1).sum(1).tolist(), strict=True)
    return np.array([1 - math.comb(n - passed, k) / math.comb(n, k) if n >= k else np.nan for n, passed in counts])
