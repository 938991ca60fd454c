"""A small taskset for verifiers: name the opposite of a word. It knows nothing of jaxrl."""

import re
from typing import Literal

import verifiers.v1 as vf

__all__ = ["OppositesTaskset"]
PAIRS = {
    "train": "hot-cold up-down day-night fast-slow full-empty rich-poor wet-dry long-short open-closed good-bad "
    "left-right early-late inside-outside true-false north-south win-lose push-pull first-last",
    "test": "black-white high-low strong-weak east-west buy-sell before-after",
}


class OppositesData(vf.TaskData):
    answer: str


class OppositesTask(vf.Task[OppositesData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\w+", trace.last_reply.lower()) == [self.data.answer])


class OppositesConfig(vf.TasksetConfig):
    split: Literal["train", "test"] = "train"


class OppositesTaskset(vf.Taskset[OppositesTask, OppositesConfig]):
    def load(self):
        for pair in PAIRS[self.config.split].split():
            first, second = pair.split("-")
            for word, answer in ((first, second), (second, first)):
                prompt = f"What is the opposite of {word}? Reply with one word."
                yield OppositesTask(OppositesData(prompt=prompt, answer=answer), self.config.task)
