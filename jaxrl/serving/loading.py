"""Loads a saved model into an engine for serving."""

import dataclasses
import os

import jax

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.positions import PositionLimit
from jaxrl.data.vision.config import VisionConfig
from jaxrl.errors import ConfigError
from jaxrl.models.decoder import Decoder
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.stops import StopCriteria
from jaxrl.serving.async_engine import AsyncEngine
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.weights.loader import in_type, lazy_params, to_devices
from jaxrl.weights.saved_model import SavedModel

# The engine keeps room for a sequence of the full length, and some models state millions of positions.
_DEFAULT_MAX_MODEL_LEN = 32768


def load_engine(
    path: str | os.PathLike[str],
    *,
    dtype: str = "auto",
    max_model_len: int | None = None,
    slots: int | None = None,
    max_queue: int = 1024,
) -> tuple[AsyncEngine, PromptEncoder]:
    """Returns the engine, not yet started, and the model's encoder. The weights are read after all checks."""
    prepare_runtime()
    saved = SavedModel.open(path)
    positions = PositionLimit.of(saved)
    max_model_len = max_model_len or int(min(positions.tokens, _DEFAULT_MAX_MODEL_LEN))
    if max_model_len > positions.tokens:
        raise ConfigError(f"--max-model-len is {max_model_len}, more than {positions}. Lower it.")
    # A client's `<image>` is text: its images are parts of a message.
    encoder = PromptEncoder(saved, None, vision=VisionConfig(image_columns=()))
    stops = StopCriteria(encoder.stop_ids, (), encoder.decode_raw)
    mesh = make_mesh(MeshConfig(tensor=jax.device_count()))
    decoder = Decoder(dataclasses.replace(saved.spec, draft=None), Device.local().loading_type(dtype))
    params = to_devices(in_type(lazy_params(saved), decoder.dtype), decoder.spec, mesh, for_sampling=True)
    model = InferenceModel(decoder)
    engine = AsyncEngine(model, params, mesh, stops, max_model_len=max_model_len, slots=slots, max_queue=max_queue)
    return engine, encoder
