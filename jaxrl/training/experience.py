"""From a scored rollout to what the loss needs, and to the figures that describe it."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import struct
from jaxtyping import Bool, Float

from jaxrl.data.packing import Group, Packs, PackShape, micro_batches
from jaxrl.losses.advantages import group_advantages
from jaxrl.rewards.scorer import Scores, mean_score
from jaxrl.rollout.sampler import Rollout


class Experience(struct.PyTreeNode):
    mask: Bool[np.ndarray, "episodes actions"]
    """The tokens that count in the loss."""
    advantages: Float[np.ndarray, "episodes actions"]
    sampler_log_probs: Float[np.ndarray, "episodes actions"]
    reference_log_probs: Float[np.ndarray, "episodes actions"] | None

    def select(self, packs: Packs) -> "Experience":
        """Returns a row for each place in `packs.episode`, masked where the place is empty."""
        episodes = np.ravel(packs.episode)
        rows = jax.tree.map(lambda array: array[episodes], self)
        return rows.replace(mask=rows.mask & (episodes >= 0)[:, None])

    @property
    def has_gradient(self) -> Bool[np.ndarray, "episodes"]:
        """Without a KL term, an episode with no advantage adds nothing to the gradient but its share of the mean."""
        return (self.mask & ((self.advantages != 0) | (self.reference_log_probs is not None))).any(1)


def make_experience(rollout: Rollout, scores: Scores, reference_log_probs: np.ndarray | None) -> Experience:
    rewards = scores.total.reshape(-1, rollout.group_size).astype(np.float32)
    advantages = np.asarray(jax.jit(group_advantages)(rewards)).reshape(-1, 1)
    mask = rollout.mask & ~np.isnan(scores.total)[:, None]
    return Experience(mask, np.where(mask, advantages, np.float32(0)), rollout.log_probs, reference_log_probs)


def pack_rollout(rollout: Rollout, shapes: Sequence[PackShape], wanted: np.ndarray | None = None) -> list[Packs]:
    """Returns micro-batches that hold the `wanted` episodes, or all."""
    episodes = np.arange(len(rollout.length)).reshape(-1, rollout.group_size)
    groups = [
        Group(prompt, {episode: rollout.completions[episode] for episode in group if wanted is None or wanted[episode]})
        for prompt, group in zip(rollout.prompts, episodes.tolist(), strict=True)
    ]
    return list(micro_batches(groups, shapes))


def rollout_metrics(rollout: Rollout, scores: Scores, *, ignore_eos: bool) -> dict[str, float]:
    groups = scores.total.reshape(-1, rollout.group_size)
    mean = mean_score(scores.total)
    metrics = scores.metrics | {
        "reward/mean": mean,
        "reward/std": mean_score((scores.total - mean) ** 2) ** 0.5,
        **{f"reward/{label}": mean_score(part) for label, part in scores.parts.items()},
        "reward/unscored": int(np.isnan(scores.total).sum()),
        "reward/tied_groups": float(np.mean(~(np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)))),
        "entropy": float(rollout.entropy_sum.sum() / rollout.length.sum()),
        "completion/length": float(rollout.length.mean()),
    }
    return metrics if ignore_eos else metrics | {"completion/truncated": float(rollout.truncated.mean())}
