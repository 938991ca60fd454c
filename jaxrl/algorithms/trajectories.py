"""Samples written out for people to read, and figures about their text."""

from typing import Any

import numpy as np

from jaxrl.algorithms.advantages import Advantages
from jaxrl.algorithms.filtering import Samples
from jaxrl.config.sections import Config
from jaxrl.data.encoder import PromptEncoder
from jaxrl.losses.shaping import high_entropy_mask
from jaxrl.reporting.text_scores import reflection_counts, repeat_score


def text_metrics(samples: Samples) -> dict[str, float]:
    return {
        "completion/repeat_score": float(np.mean([repeat_score(text) for text in samples.texts])),
        "completion/reflection_score": float(
            np.mean([sum(reflection_counts(text).values()) for text in samples.texts])
        ),
    }


def trajectory_records(
    samples: Samples, estimate: Advantages, config: Config, encoder: PromptEncoder
) -> list[dict[str, Any]]:
    """Returns a record for each of the first `trajectory_records.save` episodes."""
    rollout = samples.rollout
    scores = samples.scores
    share = config.algorithm.high_entropy_share
    # Without the filter, the paper's fifth is marked.
    is_high = high_entropy_mask(rollout.entropy, rollout.mask, share if share < 1 else 0.2)

    def record(episode: int) -> dict[str, Any]:
        at = (episode, slice(rollout.length[episode]))
        text = samples.texts[episode]
        reflections = {phrase: count for phrase, count in reflection_counts(text).items() if count}
        fields = {
            "group": episode // rollout.group_size,
            "prompt": samples.rows[episode // rollout.group_size].logged_prompt,
            "completion": text,
            "reward": float(scores.total[episode]),
            "rewards": {label: float(part[episode]) for label, part in scores.parts.items()},
            "advantage": float(estimate.advantages[at].mean()),
            "length": int(rollout.length[episode]),
            "truncated": bool(rollout.truncated[episode]),
            "entropy": float(rollout.entropy[at].mean()),
            "repeat_score": repeat_score(text),
            "reflection_score": sum(reflections.values()),
            "reflections": reflections,
        }
        if rollout.episode_results is not None:
            fields["messages"] = rollout.episode_results[episode].messages
        if not config.trajectories.tokens:
            return fields
        columns = (array[at].tolist() for array in (rollout.tokens, rollout.entropy, is_high, estimate.advantages))
        tokens = [
            {"id": id_, "text": encoder.spell([id_]), "entropy": entropy, "high_entropy": high, "advantage": advantage}
            for id_, entropy, high, advantage in zip(*columns, strict=True)
        ]
        return fields | {"tokens": tokens}

    return [record(episode) for episode in range(min(config.trajectories.save, len(samples.texts)))]
