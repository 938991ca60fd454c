"""Groups of completions as the report and the loggers' tables show them: the lines of `groups.jsonl`."""

import json
from typing import Any

import pydantic

from jaxrl.display import printable

MOST_STEPS = 24
TABLE_COLUMNS = ("step", "prompt", "completion", "count", "reward", "advantage")


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)


class CompletionRecord(_Record):
    pieces: list[tuple[str, float | None]]
    """Each token's text and entropy. What the model did not write, such as a tool's result, has no entropy."""
    count: int
    """How many of the group are the same as this one."""
    reward: float | None
    rewards: dict[str, float]
    advantage: float | None
    length: int
    truncated: bool


class GroupRecord(_Record):
    step: int
    prompt: list[tuple[str, str]]
    """Roles and texts."""
    answer: str | None = None
    size: int
    completions: list[CompletionRecord]

    def shown(self) -> str:
        """Returns it as JSON, with the control characters of its texts spelled out."""
        return json.dumps(_printable(self.model_dump()), separators=(",", ":"))

    def table(self) -> list[list[Any]]:
        """Returns a row of `TABLE_COLUMNS` for each completion."""
        prompt = printable("\n".join(f"{role}: {text}" if role else text for role, text in self.prompt))
        texts = (printable("".join(text for text, _ in it.pieces)) for it in self.completions)
        pairs = zip(texts, self.completions, strict=True)
        return [[self.step, prompt, text, it.count, it.reward, it.advantage] for text, it in pairs]


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value


def crowded_step(steps: list[int]) -> int:
    """Returns the step whose loss would leave the smallest gap. It is never the first or the last."""
    return steps[min(range(1, len(steps) - 1), key=lambda at: steps[at + 1] - steps[at - 1])]
