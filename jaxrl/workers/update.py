"""A step's lesson, and the optimiser steps that a learner takes on it."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.config.sections import OptimizerConfig
from jaxrl.sharding.signals import SIGNALS
from jaxrl.workers.model_state import ModelState, gradient_norms
from jaxrl.workers.optimizer import learning_rate
from jaxrl.workers.progress import Progress
from jaxrl.workers.runner import LossTerm

Metrics = dict[str, float]


class Minibatch(NamedTuple):
    """One minibatch."""

    terms: list[LossTerm]
    has_tokens: bool
    """A minibatch whose groups all tie has tokens, and is applied as a gradient of zero. One without is skipped."""


@dataclasses.dataclass(frozen=True)
class TrainBatch:
    policy: list[Minibatch]
    critic: list[Minibatch]
    progress: Progress
    """After this step, but for the counts of updates."""
    metrics: Metrics
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What rewards gave `log_extra`."""
    trajectories: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    groups: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """For the report."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Descent:
    """How one learner is updated in one step."""

    config: OptimizerConfig
    mesh: Mesh
    offload: bool
    total_steps: int
    updates_done: int
    key: PRNGKeyArray
    limits: dict[str, float | None] = dataclasses.field(default_factory=dict)
    """A minibatch with one of these metrics above its limit is skipped."""

    def __call__(self, model_state: ModelState, updates: Sequence[Minibatch]) -> tuple[ModelState, Metrics]:
        """A skipped minibatch changes nothing: not the moments, the schedule or the average."""
        figures = collections.defaultdict[str, list[float]](list)
        counts = {"update/applied": 0, "update/skipped": 0, "update/non_finite": 0} | (
            {"update/stopped_early": 0} if any(self.limits.values()) else {}
        )
        for index, (terms, has_tokens) in enumerate(updates):
            if not has_tokens:
                counts["update/skipped"] += 1
                continue
            grads, metrics = gradient(model_state, terms, jax.random.fold_in(self.key, index))
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"] + metrics.get("draft/grad_norm", 0)):
                counts["update/skipped"] += 1
                counts["update/non_finite"] += 1
            elif any(limit and metrics[name] > limit for name, limit in self.limits.items()):
                counts["update/stopped_early"] += 1
            else:
                done = self.updates_done + counts["update/applied"]
                metrics["learning_rate"] = rate = learning_rate(self.config, done, self.total_steps, len(updates))
                SIGNALS.hold()  # The arrays of the last whole step are given up here.
                model_state = model_state.apply_gradients(
                    grads, metrics, rate, self.config, self.mesh, offload=self.offload
                )
                counts["update/applied"] += 1
            del grads
            for name, value in metrics.items():
                figures[name].append(value)
        means = {name: float(np.mean(values)) for name, values in figures.items()}
        return model_state, {"loss": 0.0, "grad_norm": 0.0} | means | counts


def gradient(model_state: ModelState, terms: Sequence[LossTerm], key: PRNGKeyArray) -> tuple[Any, Metrics]:
    grads = terms[0].runner.zeros()
    metrics = {"loss": 0.0}
    for term in terms:
        grads, its_metrics = term.add_gradient(model_state.weights, grads, key)
        metrics = its_metrics | metrics | {"loss": metrics["loss"] + its_metrics.get("loss", 0)}
    return grads, metrics | gradient_norms(grads)
