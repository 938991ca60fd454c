"""Takes an optimiser step on each of a step's minibatches."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.config.sections import OptimizerConfig
from jaxrl.data.carried import Carried
from jaxrl.models.trainable import Params
from jaxrl.workers.model_state import ModelState, gradient_norms
from jaxrl.workers.optimizer import learning_rate
from jaxrl.workers.progress import Progress
from jaxrl.workers.runner import LossTerm

Metrics = dict[str, float]


class Minibatch(NamedTuple):
    """The loss of one optimiser step, as a sum of terms."""

    terms: list[LossTerm]
    has_tokens: bool
    """False if the loss mask is empty, which skips it. If its groups all tie, it is applied as a gradient of zero."""


@dataclasses.dataclass(frozen=True)
class TrainBatch:
    """All that one step trains on, and what it logs."""

    policy: list[Minibatch]
    critic: list[Minibatch]
    progress: Progress
    """The run's progress after this step, but for the counts of updates."""
    metrics: Metrics
    carried: Carried = ()
    """What has been sampled for later steps."""
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What rewards gave `log_extra`."""
    trajectories: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Lines for `trajectories.jsonl`."""
    groups: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Lines for `groups.jsonl`, which the report shows."""


def update_model(
    model_state: ModelState,
    minibatches: Sequence[Minibatch],
    *,
    config: OptimizerConfig,
    mesh: Mesh,
    offload: bool,
    total_steps: int,
    updates_done: int,
    key: PRNGKeyArray,
    limits: Mapping[str, float | None],
) -> tuple[ModelState, Metrics]:
    """Takes an optimiser step on each minibatch. Returns the new state, and the minibatches' mean metrics.

    A minibatch is skipped if it has no token, is not finite, or has a metric above its entry in `limits`. That changes
    nothing: not the moments, the schedule or the moving average.
    """
    by_name = collections.defaultdict[str, list[float]](list)
    counts = {"update/applied": 0, "update/skipped": 0, "update/non_finite": 0}
    if any(limits.values()):
        counts["update/stopped_early"] = 0
    for index, minibatch in enumerate(minibatches):
        if not minibatch.has_tokens:
            counts["update/skipped"] += 1
            continue
        grads, metrics = compute_gradient(model_state, minibatch.terms, jax.random.fold_in(key, index))
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"] + metrics.get("draft/grad_norm", 0)):
            counts["update/skipped"] += 1
            counts["update/non_finite"] += 1
        elif any(limit and metrics[name] > limit for name, limit in limits.items()):
            counts["update/stopped_early"] += 1
        else:
            rate = learning_rate(config, updates_done + counts["update/applied"], total_steps, len(minibatches))
            metrics["learning_rate"] = rate
            model_state = model_state.apply_gradients(grads, metrics, rate, config, mesh, offload=offload)
            counts["update/applied"] += 1
        del grads  # The next gradient needs its room.
        for name, value in metrics.items():
            by_name[name].append(value)
    means = {name: float(np.mean(values)) for name, values in by_name.items()}
    return model_state, {"loss": 0.0, "grad_norm": 0.0} | means | counts


def compute_gradient(model_state: ModelState, terms: Sequence[LossTerm], key: PRNGKeyArray) -> tuple[Params, Metrics]:
    """Returns the gradient of the terms' sum. Where two terms have a metric of one name, the first's is kept."""
    grads = terms[0].runner.zeros()
    metrics = {"loss": 0.0}
    for term in terms:
        grads, term_metrics = term.add_gradient(model_state.weights, grads, key)
        metrics = term_metrics | metrics
        metrics["loss"] += term_metrics.get("loss", 0)
    return grads, metrics | gradient_norms(grads)
