"""Prints what a run says of itself at its start and at its end."""

import jax

from jaxrl.job.job import Job
from jaxrl.models.decoder import Decoder, parameter_count, weight_shapes
from jaxrl.reporting.change_log import last_change, read_changes
from jaxrl.reporting.console import print_message
from jaxrl.training.run_folder import RunFolder
from jaxrl.workers.progress import Progress
from jaxrl.workers.update import Metrics


def print_introduction(job: Job, model: Decoder, progress: Progress) -> None:
    size = f"{parameter_count(model.spec):,} parameters"
    if model.tuning.is_partial:
        trained = sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(model).trained))
        size += f", {trained:,} trained"
    print_message(
        f"Training {job.config.model.path} ({size}, {model.dtype}) by {job.config.algorithm.name} "
        f"on {len(job.stream.rows):,} prompts, with {job.mesh.size} x {job.mesh.devices.flat[0].device_kind}."
    )
    sample = job.stream.length_sample
    if sample.dropped:
        print_message(
            f"{sample.dropped:,} of {sample.dropped + len(sample.rows):,} prompts checked are longer than "
            f"{job.stream.limit}, and are dropped."
        )
    if progress.step:
        print_message(f"Resuming from step {progress.step} of {job.schedule.total_steps(progress)}.")


def print_accuracy(history: list[Metrics], folder: RunFolder) -> None:
    """Compares the last accuracy with the first, unless the evaluation has changed in between."""
    if not history or "eval/accuracy" not in history[-1]:
        return
    accuracy = history[-1]["eval/accuracy"]
    changed_at = last_change(read_changes(folder.storage.local), "evaluation")
    if changed_at:
        print_message(f"Accuracy is {accuracy:.3f}. Before step {changed_at}, it was measured another way.")
    elif history[0]["step"] == 0 and "eval/accuracy" in history[0]:
        print_message(f"Accuracy went from {history[0]['eval/accuracy']:.3f} to {accuracy:.3f}.")
