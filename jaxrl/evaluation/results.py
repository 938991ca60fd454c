"""Turns an evaluation's answers into metrics, lines for a file, and a table."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.prompts import PromptBatch
from jaxrl.data.rows import Row, text_of
from jaxrl.evaluation.grades import Grades, grade
from jaxrl.reporting import console
from jaxrl.reporting.estimates import mean_and_error, pass_at, with_failures
from jaxrl.rollout.episodes import episode_metrics


@dataclasses.dataclass(frozen=True)
class EvalResult:
    config: Config
    sets: dict[str, PromptBatch[Any]]
    left_out: Sequence[Collection[str]]
    """The recipe of each prompt that was too long or unreadable."""
    greedy: RolloutBatch
    """One scored answer for each of the other prompts, one set after another."""
    sampled: RolloutBatch | None
    """Likewise, with `evaluation.samples` answers for each."""

    @property
    def rows(self) -> Sequence[Row]:
        return self.greedy.rows

    @property
    def answer_column(self) -> str:
        return self.config.data.answer_column

    @functools.cached_property
    def greedy_grades(self) -> Grades:
        return grade(self.greedy, self.left_out, self.config)

    @functools.cached_property
    def _sampled_grades(self) -> Grades:
        assert self.sampled is not None
        return grade(self.sampled, self.left_out, self.config)

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        logged = self.greedy.scores.metrics | episode_metrics(self.greedy)
        metrics = {f"eval/{name}": value for name, value in logged.items()}
        metrics["eval/dropped"] = sum(prompts.dropped for prompts in self.sets.values())
        skipped = sum(prompts.skipped for prompts in self.sets.values())
        if skipped:
            metrics["eval/skipped"] = skipped
        for group, members in self._groups.items():
            prefix = f"eval/{group}/" if group else "eval/"
            metrics |= {prefix + name: value for name, value in self._summary(members).items()}
        return metrics

    def records(self) -> Iterator[dict[str, Any]]:
        """Yields every answer: for each prompt the greedy one, and then its samples."""
        for index, (row, (name, _)) in enumerate(zip(self.rows, self._origins, strict=False)):
            prompt = row.logged_prompt
            answer = row.columns.get(self.answer_column)
            question = {"set": name, "source": row.source, "row": row.place, "prompt": prompt, "answer": answer}
            yield question | {"sample": None} | _record(self.greedy, self.greedy_grades, index)
            if self.sampled:
                for sample in range(self._samples):
                    episode = index * self._samples + sample
                    yield question | {"sample": sample} | _record(self.sampled, self._sampled_grades, episode)

    def show(self, title: str, examples: int = 4) -> None:
        console.print_message(f"{title}: {self._headline()}")
        if self._has_accuracy and (self.sampled or len(self._groups) > 1):
            self._show_groups()
        if examples:
            self._show_examples(self.rows[:examples])

    def _headline(self) -> str:
        metrics = self.metrics
        failures = {
            "not scored": metrics["eval/unscored"],
            "too long": metrics["eval/dropped"],
            "unreadable": metrics.get("eval/skipped"),
        }
        counts = ", ".join(f"{count} {kind}" for kind, count in failures.items() if count)
        remark = f" (counted as failed: {counts})" if counts else ""
        if not self._has_accuracy:
            labels = [label for label in self.greedy.scores.parts if f"eval/reward/{label}" in metrics]
            means = ", ".join(f"{label} {metrics[f'eval/reward/{label}']:.3f}" for label in labels)
            advice = "For accuracy and pass@k, set evaluation.reward to the reward that judges correctness."
            return f"{means or 'no score'} on {len(self._origins)} prompts{remark}. {advice}"
        error = metrics["eval/accuracy_stderr"]
        spread = f", standard error {error:.3f}" if math.isfinite(error) else ""
        return f"accuracy {metrics['eval/accuracy']:.3f} on {self._is_judged.sum()} prompts{spread}{remark}"

    def _show_examples(self, rows: Sequence[Row]) -> None:
        prompts = _without_shared_end([text_of(row.messages[-1]) for row in rows])
        table = []
        for row, prompt, text, score in zip(rows, prompts, self.greedy.texts, self.greedy_grades.score, strict=False):
            cells = [prompt, text, str(row.columns.get(self.answer_column, "")), f"{score:g}"]
            table.append([console.excerpt(cell) for cell in cells])
        console.show_table(["prompt", "completion", "answer", "score"], table)

    def _show_groups(self) -> None:
        names = ["accuracy", f"mean@{self._samples}", f"pass@{self._samples}"] if self.sampled else ["accuracy"]
        table = []
        for group, members in self._groups.items():
            summary = collections.defaultdict(lambda: math.nan, self._summary(members))
            estimates = (_with_error(summary[name], summary[f"{name}_stderr"]) for name in names)
            cut_off = "-" if math.isnan(summary["truncated"]) else f"{summary['truncated']:.0%}"
            table.append([group or "all", str(len(members)), *estimates, cut_off])
        console.show_table(["set", "prompts", *names, "cut off"], table)

    def _summary(self, members: Sequence[int]) -> dict[str, float]:
        greedy = self.greedy
        answered = [index for index in members if index < len(self.rows)]
        summary = self._accuracies(members) | self._rewards(members)
        if answered:
            summary["length"] = float(greedy.lengths[answered].mean())
            summary["truncated"] = float(greedy.truncated[answered].mean())
        return summary | {"unscored": int(np.isnan(self.greedy_grades.score[answered]).sum()), "prompts": len(answered)}

    def _accuracies(self, members: Sequence[int]) -> dict[str, float]:
        judged = [index for index in members if self._is_judged[index]]
        if not judged:
            return {}
        by_prompt = {"accuracy": with_failures(self.greedy_grades.accuracy)[judged]}
        if self.sampled:
            samples = self._samples
            scores = with_failures(self._sampled_grades.accuracy).reshape(-1, samples)[judged]
            # One prompt's samples are alike, so errors are taken over prompts and never over samples.
            by_prompt[f"mean@{samples}"] = scores.mean(1)
            powers = [1 << power for power in range(samples.bit_length())]
            by_prompt |= {f"pass@{k}": pass_at(k, scores) for k in (*powers, samples)}
        summary: dict[str, float] = {}
        for name, values in by_prompt.items():
            summary[name], summary[f"{name}_stderr"] = mean_and_error(values)
        return summary

    def _rewards(self, members: Sequence[int]) -> dict[str, float]:
        scores = self.greedy_grades.scores
        totals = with_failures(scores.total, self.config.scoring.zero_reward_total)
        summary = {"reward": float(totals[members].mean())}
        for label, part in scores.parts.items():
            asked = [index for index in members if scores.in_recipe[label][index]]
            if not np.isnan(part[asked]).all():
                summary[f"reward/{label}"] = float(with_failures(part)[asked].mean())
        return summary

    @functools.cached_property
    def _is_judged(self) -> Bool[np.ndarray, "prompts"]:
        if not self.sampled:
            return self.greedy_grades.is_judged
        return self.greedy_grades.is_judged & self._sampled_grades.is_judged[:: self._samples]

    @property
    def _has_accuracy(self) -> bool:
        return bool(self._is_judged.any())

    @functools.cached_property
    def _groups(self) -> dict[str, list[int]]:
        """Indices of prompts: all under "", each set's if there are several, and each source's in a mixed set."""
        by_set: dict[str, dict[str, list[int]]] = {name: collections.defaultdict(list) for name in self.sets}
        for index, (name, source) in enumerate(self._origins):
            by_set[name][source].append(index)
        groups = {"": list(range(len(self._origins)))}
        for name, sources in by_set.items():
            if len(by_set) > 1:
                groups[name] = [index for members in sources.values() for index in members]
            if len(sources) > 1:
                groups |= {f"{name}/{source}": sources[source] for source in sorted(sources)}
        return groups

    @functools.cached_property
    def _origins(self) -> list[tuple[str, str]]:
        """The set and the source of each prompt: first those that were answered, and then those left out."""
        names = [name for name, prompts in self.sets.items() for _ in prompts.ids]
        answered = [(name, row.source) for name, row in zip(names, self.rows, strict=True)]
        return answered + [(name, row.source) for name, prompts in self.sets.items() for row in prompts.left_out]

    @property
    def _samples(self) -> int:
        return self.sampled.group_size if self.sampled else 0


def _record(batch: RolloutBatch, grades: Grades, episode: int) -> dict[str, Any]:
    record = {} if batch.episode_results is None else {"messages": batch.episode_results[episode].messages}
    return record | {
        "completion": batch.texts[episode],
        "score": number(grades.score[episode]),
        "reward": number(batch.scores.total[episode]),
        "rewards": {name: number(part[episode]) for name, part in batch.scores.parts.items()},
        "length": int(batch.lengths[episode]),
        "truncated": bool(batch.truncated[episode]),
    }


def _without_shared_end(texts: list[str]) -> list[str]:
    """Cuts off a long ending that all texts share.

    An excerpt is a text's end, where an instruction from `data.input_template` would hide the question.
    """
    shared = len(os.path.commonprefix([text[::-1] for text in texts]))  # noqa: RUF071 (text, not paths)
    return [text[:-shared] for text in texts] if 20 < shared < min(map(len, texts)) else texts


def number(score: float) -> float | None:
    """Returns a score as JSON holds it: None for NaN."""
    return None if math.isnan(score) else float(score)


def _with_error(mean: float, error: float) -> str:
    if math.isnan(error):
        return "-" if math.isnan(mean) else f"{mean:.3f}"
    return f"{mean:.3f} +/- {error:.3f}"
