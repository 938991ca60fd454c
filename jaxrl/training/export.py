"""What a finished run leaves for other libraries: the model, its adapter and its critic."""

from pathlib import Path

from jaxrl.training.job import Job
from jaxrl.training.networks import Networks
from jaxrl.training.state import TrainState
from jaxrl.weights import folders
from jaxrl.weights.peft import write_adapter
from jaxrl.weights.staging import staged
from jaxrl.weights.tuned import merged
from jaxrl.weights.writing import write_model


def export(run: Path, job: Job, networks: Networks, state: TrainState) -> dict[str, Path]:
    """Returns the folders, by what they hold."""
    config, saved, model = job.config, networks.saved["model"], networks.policy.model
    written: dict[str, Path] = {}
    # Added into bfloat16 weights, most of what adapters have learnt would round away.
    dtype = "float32" if model.tuning.adapted else model.dtype
    with staged(written.setdefault("trained model", run / "hf"), replace=True) as folder:
        write_model(folder, saved, merged(model, state.policy.result), "hf", dtype)
        # transformers should stop where the model was trained to.
        generation, stop_ids = dict(saved.generation_config), job.encoder.stop_ids | set(config.rollout.stop_ids)
        if stop_ids and stop_ids != saved.generation_stop_ids:
            generation["eos_token_id"] = sorted(stop_ids)
        folders.write_json(folder / "generation_config.json", generation)
    if model.tuning.adapted:
        with staged(written.setdefault("adapter", run / "adapter"), replace=True) as folder:
            write_adapter(folder, saved, model.tuning, state.policy.result.trained)
    if networks.critic and state.critic and config.critic.export:
        moments = state.progress.value_moments
        units = {"value_mean": moments.mean, "value_std": moments.std} if config.critic.value_norm else {}
        classifier = networks.saved.get("critic", saved).as_classifier(config.critic.head_name, **units)
        with staged(written.setdefault("critic", run / "critic"), replace=True) as folder:
            write_model(folder, classifier, merged(networks.critic.model, state.critic.result), "hf", dtype)
    return written
