"""Stores metrics by key instead of by step, and downsamples them to what a chart can show."""

import array
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

MAX_POINTS = 500


@dataclasses.dataclass(frozen=True)
class Curve:
    steps: Float[np.ndarray, "points"]
    values: Float[np.ndarray, "points"]
    band: Float[np.ndarray, "2 points"] | None = None
    """The least and the greatest value behind each point, or one standard error to either side."""


def numbers_of(line: Mapping[str, Any]) -> dict[str, float]:
    """Returns a line's finite metrics, without its step."""
    # Asking for the common types first takes a third of the time.
    real = (
        (key, value) for key, value in line.items() if isinstance(value, (float, int, numbers.Real)) and key != "step"
    )
    return {key: float(value) for key, value in real if math.isfinite(value)}


class MetricHistory:
    """Each metric's steps and values. It grows a line at a time, so that a report need not read a long log again."""

    def __init__(self, lines: Iterable[Mapping[str, Any]] = ()):
        self.columns: dict[str, tuple[array.array[float], array.array[float]]] = {}
        self.stages: dict[str, int] = {}
        """The step after which each stage began."""
        self.last_step = 0
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        if "stage" in line:
            self.stages.setdefault(str(line["stage"]), self.last_step)
        self.last_step = line["step"]
        for key, value in numbers_of(line).items():
            if key not in self.columns:
                self.columns[key] = (array.array("d"), array.array("d"))
            steps, values = self.columns[key]
            steps.append(self.last_step)
            values.append(value)

    def curve(self, key: str) -> Curve:
        steps, values = map(np.array, self.columns[key])
        if len(steps) > MAX_POINTS:
            return _downsample(steps, values)
        error_steps, errors = self.columns.get(f"{key}_stderr", ((), ()))
        has_errors = np.array_equal(steps, error_steps)
        return Curve(steps, values, np.stack([values - errors, values + errors]) if has_errors else None)


def _downsample(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Averages neighbouring points. The band keeps a spike visible, and the first and last points stay as they are."""
    starts = np.concatenate([[0], np.linspace(1, len(steps) - 1, MAX_POINTS - 1).astype(int)])
    sizes = np.diff(starts, append=len(steps))
    band = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])
    return Curve(np.add.reduceat(steps, starts) // sizes, np.add.reduceat(values, starts) / sizes, band)
