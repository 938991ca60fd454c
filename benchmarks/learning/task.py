"""The data and the settings that both trainers are given."""

import dataclasses
import json
import runpy
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[2] / "data" / "quickstart"
MAX_NEW_TOKENS = 3
ADAM_BETAS = 0.9, 0.95

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """After the warm-up, the rate falls linearly to 0. All else is a default that the two trainers share."""

    algorithm: str
    steps: int
    learning_rate: float
    prompts: int
    """The prompts in a step or, in DPO, the pairs."""
    group_size: int = 1
    warmup_steps: int = 0


RECIPES = {
    "grpo": Recipe("grpo", steps=24, learning_rate=3e-5, prompts=8, group_size=4, warmup_steps=12),
    "dpo": Recipe("dpo", steps=16, learning_rate=1e-5, prompts=8),
}


def read_rows(split: str, algorithm: str) -> list[Row]:
    """Returns the quick-start task's prompts with their answers or, for DPO, as pairs of messages."""
    rows = [json.loads(line) for line in (DATA / f"{split}.jsonl").read_text().splitlines()]
    if algorithm != "dpo":
        list_topics = runpy.run_path(str(DATA / "topics.py"))["list_topics"]
        return [row | list_topics(row) for row in rows]
    as_pair = runpy.run_path(str(DATA / "pairs.py"))["as_pair"]
    return [{"prompt": row["prompt"]} | {side: _reply(text) for side, text in as_pair(row).items()} for row in rows]


def _reply(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def names_the_topic(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    return [float(reply[-1]["content"].strip() == topic) for reply, topic in zip(completions, answer, strict=True)]
