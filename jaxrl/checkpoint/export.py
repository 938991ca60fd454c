"""Exports a run's model, adapter and critic, for other libraries to load."""

import dataclasses
from pathlib import Path

from jaxrl.job.job import Job
from jaxrl.models.decoder import Decoder, parameter_shapes
from jaxrl.models.trainable import SplitParams, by_path
from jaxrl.weights import buckets
from jaxrl.weights.atomic import staged
from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.loader import is_unchanged, lazy_params, merged_leaves
from jaxrl.weights.mapping import Leaves
from jaxrl.weights.peft import Base, can_be_named, write_adapter
from jaxrl.weights.trainable import merged
from jaxrl.weights.writing import ROUNDING, write_model, write_stop_ids
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.model_state import ModelState
from jaxrl.workers.state import TrainState


def export(
    run: Path, job: Job, models: ModelSet, state: TrainState, *, moves_to: Path | None = None
) -> dict[str, Path]:
    """Writes the exports into `run`, and returns their folders by what they hold.

    `moves_to` is where `run` will end up, if it is written elsewhere.
    """
    config = job.config
    saved = models.result_description
    model = models.policy.model
    stop_ids = job.encoder.stop_ids | set(config.rollout.stop_ids)
    written: dict[str, Path] = {}
    # Added into bfloat16 weights, most of what adapters have learnt would round away.
    dtype = "float32" if model.tuning.adapted else model.dtype
    weights = _result_in(state.policy, dtype)
    written["trained model"] = run / "hf"
    unrounded = _unrounded(models, state.policy)
    with staged(run / "hf", replace=True) as folder:
        write_model(folder, saved, merged(model, weights) | unrounded, "hf", dtype)
        write_stop_ids(folder, saved, stop_ids)
    # A reward model's adapter would be of no use without its head.
    if model.tuning.adapted and not model.spec.scalar_head:
        base = Base(saved.origin, models.checksums["model"])
        if model.tuning.four_bit or not can_be_named(saved, base.checksum):
            written["adapter's base"] = run / "base"
            with staged(run / "base", replace=True) as folder:
                write_model(folder, saved, _without_adapters(model, weights) | unrounded, "hf", model.dtype)
                write_stop_ids(folder, saved, stop_ids)
            base = base._replace(name=_absolute((moves_to or run) / "base"))
        written["adapter"] = run / "adapter"
        with staged(run / "adapter", replace=True) as folder:
            write_adapter(folder, saved, model.tuning, weights.trained, base)
    if models.critic and state.critic and config.critic.export:
        moments = state.progress.value_moments
        units = {"value_mean": moments.mean, "value_std": moments.std} if config.critic.value_norm else {}
        classifier = models.saved.get("critic", saved).as_classifier(config.critic.head_name, **units)
        written["critic"] = run / "critic"
        with staged(run / "critic", replace=True) as folder:
            write_model(folder, classifier, merged(models.critic.model, _result_in(state.critic, dtype)), "hf", dtype)
    return written


def _result_in(model_state: ModelState, dtype: str) -> SplitParams:
    """Returns the float32 weights or, in bfloat16, the very ones that the run computed with."""
    return model_state.result if dtype == "float32" else model_state.result_in(dtype)


def _unrounded(models: ModelSet, policy: ModelState) -> Leaves:
    """Returns the leaves that the source keeps in float32, which a run in bfloat16 computes with rounded.

    Trained ones come from the run's float32 weights, and frozen ones from the source, if that is still there.
    """
    saved = models.saved["model"]
    trained = by_path(policy.result.trained)
    paths = [path for path in saved.float32_paths if not models.policy.model.tuning.changes(path)]
    frozen = [path for path in paths if path not in trained]
    source = lazy_params(saved) if frozen and is_unchanged(saved, models.checksums["model"]) else {}
    leaves = {path: source[path] for path in frozen if path in source}
    return leaves | {path: LazyTensor.of(trained[path]) for path in paths if path in trained}


def serving_advice(written: dict[str, Path], dtype: str) -> str | None:
    """Says how to serve the exports of a run that computed in `dtype`, if they need any care.

    A float32 model loses its small updates in a loader that rounds it.
    """
    if "adapter" in written:
        return (
            f"In vLLM, serve {written['adapter']} on its base with --enable-lora, or {written['trained model']} "
            f"with --dtype float32. {ROUNDING}"
        )
    return f"In vLLM, serve it with --dtype float32. {ROUNDING}" if dtype == "float32" else None


def _without_adapters(model: Decoder, weights: SplitParams) -> Leaves:
    """Returns the weights that the adapters were trained on, with any in four bits expanded."""
    tuning = dataclasses.replace(model.tuning, adapted=())
    return merged_leaves(by_path(parameter_shapes(model.spec)), tuning, {}, by_path(weights.whole))


def _absolute(folder: Path) -> str:
    return str(folder if buckets.is_remote(folder) else folder.resolve())
