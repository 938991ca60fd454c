"""What a run achieved, and how runs compare: in words, and as a plot."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.learning.trainers import Curve

_COLOURS = {"jaxrl": "#1f6fd1", "TRL": "#d9730d"}
_REWARD_NAMES = {"grpo": "Mean reward", "dpo": "Pairs ranked right"}
_SMOOTHING_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Result:
    algorithm: str
    trainer: str
    seed: int
    test_score: float
    curve: Curve


def summary(results: Sequence[Result]) -> str:
    """Compares the trainers on one algorithm."""
    lines = []
    seconds = {}
    for trainer in _COLOURS:
        runs = [result for result in results if result.trainer == trainer]
        scores = [run.test_score for run in runs]
        seconds[trainer] = statistics.mean(run.curve.seconds for run in runs)
        first_step = statistics.mean(run.curve.step_ends[0] for run in runs)
        step = np.median([np.diff(run.curve.step_ends) for run in runs])
        lines.append(
            f"{runs[0].algorithm}, {trainer}: test score {statistics.mean(scores):.3f} "
            f"({', '.join(f'{score:.3f}' for score in scores)}) in {seconds[trainer]:.0f} s; "
            f"first step done after {first_step:.0f} s, then {step:.2f} s a step"
        )
    return "\n".join([*lines, f"jaxrl takes {seconds['jaxrl'] / seconds['TRL']:.2f} of TRL's time"])


def plot(results: Sequence[Result], file: Path) -> None:
    """Draws a panel for each algorithm, with a line for each run."""
    from matplotlib.figure import Figure

    algorithms = list(dict.fromkeys(result.algorithm for result in results))
    figure = Figure(figsize=(5 * len(algorithms), 3.6), layout="constrained")
    panels = dict(zip(algorithms, figure.subplots(1, len(algorithms), squeeze=False)[0], strict=True))
    for result in results:
        minutes = np.array(result.curve.step_ends) / 60
        label = result.trainer if result.seed == results[0].seed else None
        rewards = _trailing_means(result.curve.rewards)
        panels[result.algorithm].plot(minutes, rewards, color=_COLOURS[result.trainer], alpha=0.8, label=label)
    for algorithm, panel in panels.items():
        panel.set(title=algorithm.upper(), xlabel="Minutes from the start", ylabel=_REWARD_NAMES[algorithm])
        panel.set(xlim=(0, None), ylim=(0, 1.02))
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=130)


def _trailing_means(values: Sequence[float]) -> list[float]:
    return [statistics.mean(values[max(end - _SMOOTHING_STEPS, 0) : end]) for end in range(1, len(values) + 1)]
