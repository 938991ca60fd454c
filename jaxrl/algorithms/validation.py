"""Measures a supervised algorithm's own loss on the evaluation sets, and how many pairs it ranks right."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.algorithms.sft import SFTAlgorithm
from jaxrl.data.prompts import PromptBatch
from jaxrl.models.trainable import SplitParams
from jaxrl.progress import SlowTask
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Metrics


@dataclasses.dataclass
class _Totals:
    sums: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    count: int = 0
    """How many tokens or pairs the sums are over."""
    rows: int = 0
    left_out: int = 0

    def add(self, sums: Metrics, count: int) -> None:
        for name, value in sums.items():
            self.sums[name] += value
        self.count += count

    def means(self) -> Metrics:
        means = {name: value / self.count for name, value in self.sums.items()} | {"loss_rows": self.rows}
        if "accuracy" in means:  # A pair that was left out counts as ranked wrong.
            means["accuracy"] = self.sums["accuracy"] / (self.rows + self.left_out)
        return means | {"loss_left_out": self.left_out}


def validate(
    algorithm: SFTAlgorithm, state: TrainState, weights: SplitParams, sets: Mapping[str, PromptBatch[Any]]
) -> Metrics:
    """Returns the `eval/` metrics of all sets together and, if there are several, of each."""
    size = algorithm.job.config.rollout.prompts
    overall = _Totals()
    by_prefix = {"eval/": overall}
    for name, examples in sets.items():
        own = _Totals(rows=len(examples.ids), left_out=len(examples.left_out))
        if len(sets) > 1 and examples.ids:
            by_prefix[f"eval/{name}/"] = own
        with SlowTask("Measuring the loss", own.rows, "rows") as task:
            for start in range(0, own.rows, size):
                part = examples.ids[start : start + size]
                own.add(*algorithm.totals(state, weights, part))
                task.advance(len(part))
        overall.add(own.sums, own.count)
        overall.rows += own.rows
        overall.left_out += own.left_out
    return {prefix + name: mean for prefix, totals in by_prefix.items() for name, mean in totals.means().items()}


def describe_validation(metrics: Metrics) -> str:
    """Returns the results of `validate` in a line."""
    has_pairs = "eval/accuracy" in metrics
    line = f"loss {metrics['eval/loss']:.3f} on {metrics['eval/loss_rows']:,} {'pairs' if has_pairs else 'rows'}"
    if has_pairs:
        line += f", {metrics['eval/accuracy']:.1%} ranked right"
    left_out = metrics["eval/loss_left_out"]
    why = (
        "too long or unreadable, and counted as wrong" if has_pairs else "too long, or have nothing that sft can learn"
    )
    return f"{line} ({left_out:,} more are {why})" if left_out else line
