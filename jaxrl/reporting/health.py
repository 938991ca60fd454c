"""Warnings about a run that goes on but cannot learn."""

import logging
from collections.abc import Mapping, Sequence

logger = logging.getLogger(__name__)

_STEPS_IN_A_ROW = 5
# A metric, the level at which it is a symptom, and what to say.
_SYMPTOMS = (
    (
        "completion/truncated",
        0.9,
        "Nearly all completions are cut off before a stop token. Raise rollout.max_new_tokens.",
    ),
    (
        "reward/tied_groups",
        1.0,
        "In every group all rewards tie, so there is nothing to learn from. The task may be too hard or too easy: "
        "check the reward, or raise rollout.group_size.",
    ),
    ("update/skipped", 1.0, "Updates are being skipped: no completion has a score, or the gradient is not finite."),
)


class HealthCheck:
    """Gives each warning once, when its symptom has lasted several steps, or all the steps of a shorter run."""

    def __init__(self, total_steps: int):
        self._window = min(_STEPS_IN_A_ROW, total_steps)
        self._pending = list(_SYMPTOMS)

    def __call__(self, history: Sequence[Mapping[str, float]]) -> None:
        recent = history[-self._window :]
        for symptom in list(self._pending):
            metric, level, advice = symptom
            if len(recent) == self._window and all(step.get(metric, 0) >= level for step in recent):
                logger.warning(advice)
                self._pending.remove(symptom)
