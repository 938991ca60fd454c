"""Reads `changes.jsonl`: the steps at which a run was resumed with another reward, code or evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxrl.reporting import log_file


class Change(NamedTuple):
    step: int
    kind: str
    """`reward`, `code` or `evaluation`."""


def read_changes(folder: Path) -> list[Change]:
    return [Change(line["step"], str(line.get("changed"))) for line in log_file.read(folder / "changes.jsonl")]


def last_change(changes: Sequence[Change], kind: str) -> int:
    """Returns the step of the last change of this kind, or 0 if there was none."""
    return max((change.step for change in changes if change.kind == kind), default=0)


def labels_by_step(changes: Sequence[Change]) -> dict[int, str]:
    kinds_by_step: dict[int, list[str]] = {}
    for change in dict.fromkeys(changes):
        kinds_by_step.setdefault(change.step, []).append(change.kind)
    return {step: f"{' and '.join(kinds)} changed" for step, kinds in kinds_by_step.items()}
