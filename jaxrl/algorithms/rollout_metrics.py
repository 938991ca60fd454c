"""Measures all that a step has generated, before any of it is filtered out."""

import numpy as np

from jaxrl.algorithms.trajectories import text_metrics
from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.scores import mean_score
from jaxrl.losses.advantages import has_spread
from jaxrl.rollout.episodes import episode_metrics


def rollout_metrics(batch: RolloutBatch, config: Config) -> dict[str, float]:
    metrics = batch.scores.metrics | episode_metrics(batch) | _reward_metrics(batch, config)
    metrics["entropy"] = float(batch.entropy.sum() / batch.lengths.sum())
    metrics["completion/length"] = float(batch.lengths.mean())
    if not config.rollout.ignore_eos:
        metrics["completion/truncated"] = float(batch.truncated.mean())
    if config.trajectories.text_metrics:
        metrics |= text_metrics(batch.texts)
    drafted, accepted = batch.draft_counts.sum(0)
    if drafted:
        metrics["draft/acceptance"] = float(accepted / drafted)
    if batch.support_ids is not None:
        overflowed = sum((ids[:, 0] < 0).sum() for ids in batch.support_ids)
        metrics["rollout/mask_overflow"] = float(overflowed / batch.lengths.sum())
    metrics["data/dropped"] = batch.dropped
    metrics["data/tokens"] = int(batch.lengths.sum())
    if config.vision.skip_unreadable:
        metrics["data/skipped"] = batch.skipped
    return metrics


def staleness_metrics(batch: RolloutBatch, step: int) -> dict[str, float]:
    """Returns the mean age, in steps, of the tokens that a step trains on."""
    ages = step - batch.policy_versions[batch.loss_mask]
    return {"rollout/staleness": float(ages.mean()) if ages.size else 0.0}


def _reward_metrics(batch: RolloutBatch, config: Config) -> dict[str, float]:
    scores = batch.scores
    mean = mean_score(scores.total)
    metrics = {"reward/mean": mean, "reward/std": mean_score((scores.total - mean) ** 2) ** 0.5}
    for label, part in scores.parts.items():
        if scores.in_recipe[label].any():
            metrics[f"reward/{label}"] = mean_score(part)
    metrics["reward/unscored"] = int(np.isnan(scores.total).sum())
    if batch.group_size > 1 and config.algorithm.uses_scores:
        metrics["reward/tied_groups"] = float(1 - has_spread(scores.total[batch.episodes_by_group]).mean())
    return metrics
