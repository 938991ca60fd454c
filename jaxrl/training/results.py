"""An evaluation's answers, and what is made of them: metrics, lines for a file, and a table."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.data.prompts import Prompts
from jaxrl.data.rows import Row, text_of
from jaxrl.reporting import console
from jaxrl.reporting.estimates import mean_and_error, pass_at, prompt_means
from jaxrl.rewards.scores import Scores, mean_score
from jaxrl.rollout.desk import Rollout
from jaxrl.training.play import episode_metrics


@dataclasses.dataclass(frozen=True)
class Answers:
    """As many for each prompt, in the order of the prompts."""

    texts: list[str]
    rollout: Rollout
    scores: Scores
    accuracy: Float[np.ndarray, "episodes"]
    """By `evaluation.reward`."""

    def record(self, episode: int) -> dict[str, Any]:
        dialogues = self.rollout.dialogues
        return ({} if dialogues is None else {"messages": dialogues[episode].messages}) | {
            "completion": self.texts[episode],
            "score": number(self.accuracy[episode]),
            "reward": number(self.scores.total[episode]),
            "rewards": {name: number(part[episode]) for name, part in self.scores.parts.items()},
            "length": int(self.rollout.length[episode]),
            "truncated": bool(self.rollout.truncated[episode]),
        }


@dataclasses.dataclass(frozen=True)
class Evaluation:
    sets: dict[str, Prompts[Any]]
    rows: list[Row]
    """Those of all sets, one set after another."""
    answer_column: str
    greedy: Answers
    sampled: Answers | None

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        own = self.greedy.scores.metrics | episode_metrics(self.greedy.rollout)
        metrics = {f"eval/{name}": value for name, value in own.items()}
        metrics["eval/dropped"] = sum(prompts.dropped for prompts in self.sets.values())
        if skipped := sum(prompts.skipped for prompts in self.sets.values()):
            metrics["eval/skipped"] = skipped
        for group, members in self._groups.items():
            prefix = f"eval/{group}/" if group else "eval/"
            metrics |= {prefix + name: value for name, value in self._summary(members).items()}
        return metrics

    def records(self) -> Iterator[dict[str, Any]]:
        """Yields every answer: for each prompt the greedy one, and then its samples."""
        for index, (row, name) in enumerate(zip(self.rows, self._set_names, strict=True)):
            prompt, answer = row.logged_prompt, row.columns.get(self.answer_column)
            question = {"set": name, "source": row.source, "row": row.place, "prompt": prompt, "answer": answer}
            yield question | {"sample": None} | self.greedy.record(index)
            if self.sampled:
                for sample in range(self._samples):
                    yield question | {"sample": sample} | self.sampled.record(index * self._samples + sample)

    def show(self, title: str, examples: int = 4) -> None:
        metrics, count = self.metrics, len(self.rows)
        notes = {
            f"standard error {metrics['eval/accuracy_stderr']:.3f}": math.isfinite(metrics["eval/accuracy_stderr"]),
            f"{metrics['eval/unscored']} not scored": metrics["eval/unscored"],
            f"{metrics['eval/dropped']} more dropped as too long": metrics["eval/dropped"],
            f"{metrics.get('eval/skipped')} more skipped as unreadable": metrics.get("eval/skipped"),
        }
        remarks = "".join(f", {note}" for note, applies in notes.items() if applies)
        console.say(f"{title}: accuracy {metrics['eval/accuracy']:.3f} on {count} prompts{remarks}")
        if self.sampled or len(self._groups) > 1:
            self._show_groups()
        if examples:
            self._show_examples(self.rows[:examples])

    def _show_examples(self, rows: Sequence[Row]) -> None:
        prompts = _without_shared_end([text_of(row.messages[-1]) for row in rows])
        table = [
            [prompt, text, str(row.columns.get(self.answer_column, "")), f"{score:g}"]
            for row, prompt, text, score in zip(rows, prompts, self.greedy.texts, self.greedy.accuracy, strict=False)
        ]
        console.show_table(["prompt", "completion", "answer", "score"], [[*map(console.excerpt, it)] for it in table])

    def _show_groups(self) -> None:
        names = ["accuracy", f"mean@{self._samples}", f"pass@{self._samples}"] if self.sampled else ["accuracy"]
        table = []
        for group, members in self._groups.items():
            summary = self._summary(members)
            estimates = (_with_error(summary[name], summary[f"{name}_stderr"]) for name in names)
            table.append([group or "all", str(len(members)), *estimates, f"{summary['truncated']:.0%}"])
        console.show_table(["set", "prompts", *names, "cut off"], table)

    def _summary(self, members: Sequence[int]) -> dict[str, float]:
        greedy, samples = self.greedy, self._samples
        estimated = {"accuracy": greedy.accuracy[members]}
        if self.sampled:
            scores = self.sampled.accuracy.reshape(-1, samples)[members]
            estimated[f"mean@{samples}"] = prompt_means(scores)
            powers = [1 << power for power in range(samples.bit_length())]
            estimated |= {f"pass@{k}": pass_at(k, scores) for k in (*powers, samples)}
        summary: dict[str, float] = {}
        for name, values in estimated.items():
            summary[name], summary[f"{name}_stderr"] = mean_and_error(values)
        return summary | {
            "reward": mean_score(greedy.scores.total[members]),
            **{f"reward/{name}": mean_score(part[members]) for name, part in greedy.scores.parts.items()},
            "length": float(greedy.rollout.length[members].mean()),
            "truncated": float(greedy.rollout.truncated[members].mean()),
            "unscored": int(np.isnan(greedy.accuracy[members]).sum()),
            "prompts": len(members),
        }

    @functools.cached_property
    def _groups(self) -> dict[str, list[int]]:
        """Indices into `rows`: all under "", each set's if there are several, and each source's in a mixed set."""
        by_set: dict[str, dict[str, list[int]]] = {name: collections.defaultdict(list) for name in self.sets}
        for index, (row, name) in enumerate(zip(self.rows, self._set_names, strict=True)):
            by_set[name][row.source].append(index)
        groups = {"": list(range(len(self.rows)))}
        for name, sources in by_set.items():
            if len(by_set) > 1:
                groups[name] = [index for members in sources.values() for index in members]
            if len(sources) > 1:
                groups |= {f"{name}/{source}": sources[source] for source in sorted(sources)}
        return groups

    @property
    def _set_names(self) -> list[str]:
        return [name for name, prompts in self.sets.items() for _ in prompts.ids]

    @property
    def _samples(self) -> int:
        return len(self.sampled.texts) // len(self.rows) if self.sampled else 0


def _without_shared_end(texts: list[str]) -> list[str]:
    """An excerpt is a text's end, where an instruction from `data.input_template` would hide the question."""
    shared = len(os.path.commonprefix([text[::-1] for text in texts]))  # noqa: RUF071 (text, not paths)
    return [text[:-shared] for text in texts] if 20 < shared < min(map(len, texts)) else texts


def number(score: float) -> float | None:
    return None if math.isnan(score) else float(score)


def _with_error(mean: float, error: float) -> str:
    if math.isnan(error):
        return "-" if math.isnan(mean) else f"{mean:.3f}"
    return f"{mean:.3f} +/- {error:.3f}"
