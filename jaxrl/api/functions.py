"""Defines the public functions: `run_training`, `load` and `forward`."""

import os
import reprlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxrl.config.sections import Config
from jaxrl.data.vision.processor_inputs import processed_features
from jaxrl.errors import ConfigError, DataError
from jaxrl.job.storage import RunStorage
from jaxrl.memgen.run import run_stages
from jaxrl.models.decoder import Decoder, Params, causal_logits
from jaxrl.reporting.warning_log import WarningLog
from jaxrl.sharding.devices import Device
from jaxrl.sharding.distributed import joined
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.training.callbacks import Callback
from jaxrl.training.loop import train_model
from jaxrl.weights.loader import read_model
from jaxrl.weights.saved_model import SavedModel


def run_training(config: Config, callbacks: Callback | Sequence[Callback] = ()) -> Path:
    """Trains to `run.steps`, from the last checkpoint if there is one. Returns the folder of the result.

    Each callback gets each step's metrics. If one returns True, the run is saved and ends there.
    """
    if not isinstance(config, Config):
        raise ConfigError(f"config is {reprlib.repr(config)}; it should be what jaxrl.load_config returns.")
    callbacks = checked_callbacks(callbacks)
    WarningLog(RunStorage(config.run.dir).local)  # The checks of the config come before the run has a logger.
    with joined(config.hosts, deterministic=bool(config.run.deterministic)):
        return (run_stages if config.memory.is_on else train_model)(config, callbacks)


def checked_callbacks(callbacks: Callback | Sequence[Callback]) -> list[Callback]:
    """Checks a user's callbacks, and wraps each so that it gets a copy of the metrics and may return NumPy's True."""
    functions = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    if not all(map(callable, functions)):
        raise ConfigError(f"callbacks is {reprlib.repr(callbacks)}; it should be functions that take a step's metrics.")

    def wrap(callback: Callback) -> Callback:
        def call(metrics: dict[str, float]) -> bool:
            answer = callback(dict(metrics))
            return isinstance(answer, bool | np.bool_) and bool(answer)

        return call

    return list(map(wrap, functions))


def load(path: str | os.PathLike[str], dtype: DTypeLike = "float32") -> tuple[Decoder, Params]:
    """Returns a Flax model and its parameters, a nested dict that is split over all devices.

    Args:
        path: A Hub id, a Hugging Face or Orbax folder, a run folder or one of its checkpoints.
        dtype: The type of the parameters and of the computation: "float32", "bfloat16" or "auto".
    """
    dtype_name = Device.local().loading_type(dtype)
    saved = SavedModel.open(path)
    return Decoder(saved.spec, dtype_name), read_model(saved, make_mesh(MeshConfig()), dtype_name)


def forward(
    model: Decoder,
    params: Params,
    input_ids: ArrayLike,
    pixel_values: ArrayLike | None = None,
    image_grid_thw: ArrayLike | None = None,
) -> Float[Array, "batch length vocab"]:
    """Returns float32 logits for `[batch, length]` token ids. Pad rows on the right; it can be differentiated.

    `pixel_values` and `image_grid_thw` are as transformers' processors give them, for the images of all rows in order.
    For Gemma 4, pass its `image_position_ids` as `image_grid_thw`.
    """
    ids = _checked_ids(input_ids, model.spec.vocab_size)
    model.spec.rope.check_length(ids.shape[1], "A row of input_ids")
    if pixel_values is None and image_grid_thw is None:
        return causal_logits(model, params, ids)
    return causal_logits(model, params, ids, processed_features(model, params, ids, pixel_values, image_grid_thw))


def _checked_ids(input_ids: ArrayLike, vocab_size: int) -> np.ndarray | Array:
    try:
        ids = input_ids if isinstance(input_ids, jax.core.Tracer) else np.asarray(input_ids)
    except ValueError:
        raise DataError("The rows of input_ids differ in length. Pad them on the right.") from None
    if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise DataError(f"input_ids should be integers of shape [batch, length], not {ids.dtype} of {ids.shape}.")
    # JAX would clamp an id that is out of range, and say nothing.
    if isinstance(ids, np.ndarray) and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise DataError(f"input_ids should lie between 0 and {vocab_size - 1}.")
    return ids
