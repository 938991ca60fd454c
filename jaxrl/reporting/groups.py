"""Defines the lines of `groups.jsonl`: groups of completions, as the report and the loggers' tables show them."""

import json
from typing import Any

import pydantic

from jaxrl.display import printable

MAX_STEPS = 24
TABLE_COLUMNS = ("step", "prompt", "completion", "count", "reward", "advantage")


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)


class CompletionRecord(_Record):
    pieces: list[tuple[str, float | None]]
    """Each token's text and entropy. What the model did not write, such as a tool's result, has no entropy."""
    count: int
    """How many of the group's completions are identical to this one."""
    reward: float | None
    rewards: dict[str, float]
    advantage: float | None
    length: int
    truncated: bool


class GroupRecord(_Record):
    step: int
    prompt: list[tuple[str, str]]
    """Each message's role and text."""
    answer: str | None = None
    size: int
    completions: list[CompletionRecord]

    def to_json(self) -> str:
        """Returns the group as JSON, with the control characters of its texts spelled out."""
        return json.dumps(_printable(self.model_dump()), separators=(",", ":"))

    def table(self) -> list[list[Any]]:
        """Returns a row of `TABLE_COLUMNS` for each completion."""
        prompt = printable("\n".join(f"{role}: {text}" if role else text for role, text in self.prompt))
        rows = []
        for completion in self.completions:
            text = printable("".join(piece for piece, _ in completion.pieces))
            rows.append([self.step, prompt, text, completion.count, completion.reward, completion.advantage])
        return rows


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value


def crowded_step(steps: list[int]) -> int:
    """Returns the step whose removal would leave the smallest gap. It is never the first or the last."""
    crowded = min(range(1, len(steps) - 1), key=lambda index: steps[index + 1] - steps[index - 1])
    return steps[crowded]
