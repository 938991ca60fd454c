"""Warns about a run that goes on but cannot learn, and stops one whose loss or gradient is not finite."""

import logging
from collections.abc import Callable, Mapping, Sequence

from jaxrl.errors import TrainingError
from jaxrl.sharding import multihost

logger = logging.getLogger(__name__)

_STEPS_IN_A_ROW = 5
# Whether a step shows the symptom, and what to say.
_SYMPTOMS: tuple[tuple[Callable[[Mapping[str, float]], bool], str], ...] = (
    (
        # An answer of one token has no room for a stop token, and needs none.
        lambda step: (
            (step.get("completion/truncated", 0) >= 0.9 and step.get("completion/length") != 1)
            and "episode/turns" not in step
        ),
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
    (
        lambda step: step.get("entropy", 1) < 0.01,
        "Entropy has collapsed, so the policy hardly explores. Unless the task is solved, lower "
        "optimizer.learning_rate, or raise rollout.temperature, algorithm.clip_high or algorithm.entropy_coef.",
    ),
    (
        # Carried tokens differ by the updates since, and the loss corrects for that.
        lambda step: step.get("sampler_gap", 0) > 0.1 and not step.get("rollout/staleness"),
        "The sampler's log-probs are far from the trainer's (sampler_gap). Set algorithm.importance_level, "
        "rollout.routing_replay for a mixture of experts, or model.dtype float32; or sample without quantisation.",
    ),
)


class HealthCheck:
    """A check that warns once of each symptom that has lasted several steps, or all the steps of a shorter run."""

    def __init__(self, total_steps: int):
        self._window = min(_STEPS_IN_A_ROW, total_steps)
        self._pending = list(_SYMPTOMS)

    def __call__(self, history: Sequence[Mapping[str, float]]) -> None:
        _check_finite(history[-_STEPS_IN_A_ROW:])
        recent = history[-self._window :]
        for symptom in list(self._pending):
            has_symptom, advice = symptom
            if len(recent) == self._window and all(map(has_symptom, recent)):
                if multihost.is_first():
                    logger.warning(advice)
                self._pending.remove(symptom)


def _check_finite(recent: Sequence[Mapping[str, float]]) -> None:
    for prefix, name in (("", "policy"), ("critic/", "critic")):
        is_skipped = [step.get(f"{prefix}update/non_finite") and not step[f"{prefix}update/applied"] for step in recent]
        if len(recent) == _STEPS_IN_A_ROW and all(is_skipped):
            raise TrainingError(
                f"The {name}'s loss or gradient has not been finite for {_STEPS_IN_A_ROW} steps in a row, up to step "
                f"{recent[-1]['step']}. Check any loss or reward of your own, lower the learning rate or set "
                "model.dtype float32, and start a new run from the last checkpoint with run.init_from."
            )
