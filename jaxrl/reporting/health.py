"""Warnings about a run that goes on but cannot learn."""

import logging
from collections.abc import Callable, Mapping, Sequence

logger = logging.getLogger(__name__)

_STEPS_IN_A_ROW = 5
# Whether a step shows the symptom, and what to say.
_SYMPTOMS: tuple[tuple[Callable[[Mapping[str, float]], bool], str], ...] = (
    (
        lambda step: step.get("completion/truncated", 0) >= 0.9 and "episode/turns" not in step,
        "Nearly all completions are cut off before a stop token. Raise rollout.max_new_tokens.",
    ),
    (
        lambda step: step.get("completion/truncated", 0) >= 0.9 and "episode/turns" in step,
        "Nearly all episodes end at a limit. See episode/turns, episode/cut_turns and episode/timeouts, and raise "
        "environment.max_turns, environment.max_context_tokens, rollout.max_new_tokens or environment.timeout.",
    ),
    (
        lambda step: step.get("reward/tied_groups") == 1,
        "In every group all rewards tie, so there is nothing to learn from. The task may be too hard or too easy: "
        "check the reward, or raise rollout.group_size.",
    ),
    (
        lambda step: step.get("update/applied") == 0,
        "Updates are being skipped: no completion has a score, all are masked, or the gradient is not finite.",
    ),
)


class HealthCheck:
    """Gives each warning once, when its symptom has lasted several steps, or all the steps of a shorter run."""

    def __init__(self, total_steps: int):
        self._window = min(_STEPS_IN_A_ROW, total_steps)
        self._pending = list(_SYMPTOMS)

    def __call__(self, history: Sequence[Mapping[str, float]]) -> None:
        recent = history[-self._window :]
        for symptom in list(self._pending):
            shows, advice = symptom
            if len(recent) == self._window and all(map(shows, recent)):
                logger.warning(advice)
                self._pending.remove(symptom)
