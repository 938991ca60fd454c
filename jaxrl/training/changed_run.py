"""Brings a run's records up to date when it is resumed with changed code or another evaluation."""

import dataclasses
import logging
from collections.abc import Callable

from jaxrl.checkpoint.changes import changed_code, kind_of_change, scores_differ
from jaxrl.reporting.console import print_message
from jaxrl.training.run_folder import RunFolder, metrics_at, scores_in
from jaxrl.workers.update import Metrics

logger = logging.getLogger(__name__)


def record_changes(
    folder: RunFolder,
    history: list[Metrics],
    evaluate_now: Callable[[], Metrics] | None,
    evaluate_checkpoint: Callable[[int], Metrics],
) -> None:
    """Warns of what has changed since the newest checkpoint, and replaces the scores that no longer compare.

    The run has to be at that checkpoint's step. `evaluate_now` is None if there is nothing to evaluate on.
    """
    checkpoints = folder.checkpoints
    versions = folder.versions
    step = checkpoints.step
    stored = checkpoints.kept[step]
    for title in changed_code(stored.code, versions.code):
        logger.warning("The code or data of %s has changed since step %d. The run goes on with it.", title, step)
        folder.log("changes", step, [{"changed": kind_of_change(title)}])

    for earlier_step in checkpoints.outdated(versions.evaluation):
        print_message(f"Evaluating step {earlier_step} again, to choose the best.")
        scores = scores_in(evaluate_checkpoint(earlier_step))
        checkpoints.update_metadata(earlier_step, metrics=scores, evaluation=versions.evaluation)

    if evaluate_now and stored.evaluation != versions.evaluation and any(map(scores_in, history)):
        checkpoints.update_metadata(step, metrics={})
        has_other_scores = _evaluate_again(folder, history, step, evaluate_now)
        # Where a checkpoint does not say how it was evaluated, only other scores show that this has changed.
        if stored.evaluation or has_other_scores:
            logger.warning("The evaluation has changed since step %d. Earlier scores do not compare.", step)
            folder.log("changes", step, [{"changed": "evaluation"}])
    checkpoints.update_metadata(step, **dataclasses.asdict(versions))


def _evaluate_again(folder: RunFolder, history: list[Metrics], step: int, evaluate: Callable[[], Metrics]) -> bool:
    """Replaces this step's evaluation, if it had one. Returns whether the scores differ."""
    metrics = metrics_at(step, history)
    old_scores = scores_in(metrics)
    if not old_scores:
        return False
    folder.forget_answers(step)
    new_scores = evaluate()
    others = {name: value for name, value in metrics.items() if name not in old_scores}
    history[:] = folder.replace_metrics(step, others | new_scores)
    return scores_differ(old_scores, new_scores)
