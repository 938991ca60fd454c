"""Writes out episodes for people to read, and measures their text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.losses.shaping import high_entropy_mask
from jaxrl.reporting.text_scores import reflection_counts, repeat_score


def text_metrics(texts: Sequence[str]) -> dict[str, float]:
    reflections = [sum(reflection_counts(text).values()) for text in texts]
    return {
        "completion/repeat_score": float(np.mean([repeat_score(text) for text in texts])),
        "completion/reflection_score": float(np.mean(reflections)),
    }


def trajectory_records(batch: RolloutBatch, config: Config, encoder: PromptEncoder) -> list[dict[str, Any]]:
    """Returns a record for each of the first `trajectories.save` episodes."""
    scores = batch.scores
    share = config.algorithm.high_entropy_share
    # Without the filter, the paper's fifth is marked.
    is_high = high_entropy_mask(batch.entropy, batch.mask, share if share < 1 else 0.2)

    def record(episode: int) -> dict[str, Any]:
        span = (episode, slice(batch.lengths[episode]))
        text = batch.texts[episode]
        reflections = {phrase: count for phrase, count in reflection_counts(text).items() if count}
        fields = {
            "group": episode // batch.group_size,
            "prompt": batch.rows[episode // batch.group_size].logged_prompt,
            "completion": text,
            "reward": float(scores.total[episode]),
            "rewards": {label: float(part[episode]) for label, part in scores.parts.items()},
            "advantage": float(batch.advantages[span].mean()),
            "length": int(batch.lengths[episode]),
            "truncated": bool(batch.truncated[episode]),
            "entropy": float(batch.entropy[span].mean()),
            "repeat_score": repeat_score(text),
            "reflection_score": sum(reflections.values()),
            "reflections": reflections,
        }
        if batch.episode_results is not None:
            fields["messages"] = batch.episode_results[episode].messages
        if not config.trajectories.tokens:
            return fields
        columns = (array[span].tolist() for array in (batch.token_ids, batch.entropy, is_high, batch.advantages))
        tokens = [
            {
                "id": id_,
                "text": encoder.decode_raw([id_]),
                "entropy": entropy,
                "high_entropy": high,
                "advantage": advantage,
            }
            for id_, entropy, high, advantage in zip(*columns, strict=True)
        ]
        return fields | {"tokens": tokens}

    return [record(episode) for episode in range(min(config.trajectories.save, len(batch.texts)))]
