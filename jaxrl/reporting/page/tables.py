"""Formats the report's headline figures and settings as text."""

import bisect
import datetime
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.reporting.change_log import last_change
from jaxrl.reporting.record import RunRecord

_HEADLINES = {
    "eval/accuracy": "Accuracy",
    "reward/mean": "Reward",
    "cross_entropy": "Cross-entropy",
    "teacher_kl": "KL to teacher",
    "kl": "KL",
    "entropy": "Entropy",
    "completion/length": "Length",
}


class SummaryValue(NamedTuple):
    value: str
    note: str


class Setting(NamedTuple):
    key: str
    values: list[str]
    """One for each run if they differ, and otherwise just one."""


def summary(run: RunRecord) -> str:
    settings = dict(_flattened(run.config))
    stages = ", ".join(run.history.stages)
    method = settings.get("algorithm.name")
    seconds = run.history.columns.get("time/step", ((), ()))[1]
    # With run.log_every, most steps have no line.
    spent = round(min(abs(np.mean(seconds)) * run.history.last_step, 1e12)) if seconds else 0
    parts = [settings.get("model.path"), stages or method, f"step {run.history.last_step:,}"]
    if spent:
        parts.append(f"{datetime.timedelta(seconds=spent)} in steps")
    return " · ".join(filter(None, parts))


def headlines(runs: Sequence[RunRecord]) -> dict[str, list[SummaryValue | None]]:
    """Returns every run's figure under each title, leaving out the titles for which no run has one."""
    figures = {title: [_change(run, key) for run in runs] for key, title in _HEADLINES.items()}
    figures["Seconds a step"] = [_median(run, "time/step") for run in runs]
    return {title: values for title, values in figures.items() if any(values)}


def _change(run: RunRecord, key: str) -> SummaryValue | None:
    if key not in run.history.columns:
        return None
    steps, values = run.history.columns[key]
    first = min(bisect.bisect_left(steps, _comparable_from(run, key)), len(steps) - 1)
    start = f"from {_number(values[first])}" if len(values) > first + 1 else f"at step {steps[first]:.0f}"
    return SummaryValue(_number(values[-1]), start)


def _comparable_from(run: RunRecord, key: str) -> int:
    """Returns the first step at which `key` was measured as it is now."""
    if key.startswith("reward/"):
        return last_change(run.changes, "reward") + 1
    return last_change(run.changes, "evaluation") if key.startswith("eval/") else 0


def _median(run: RunRecord, key: str) -> SummaryValue | None:
    column = run.history.columns.get(key)
    return SummaryValue(_number(float(np.median(column[1]))), "median") if column else None


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def config_sections(runs: Sequence[RunRecord]) -> dict[str, list[Setting]]:
    """Returns the settings that all runs share by section, and those that differ under ""."""
    configs = [dict(_flattened(run.config)) for run in runs]
    sections = dict[str, list[Setting]]()
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key, "") for config in configs]
        section, _, rest = key.partition(".")
        if len(set(values)) > 1:
            sections.setdefault("", []).append(Setting(key, values))
        else:
            sections.setdefault(section, []).append(Setting(rest, values[:1]))
    return sections


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
