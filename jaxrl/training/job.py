"""Everything that a config names, opened and checked before any weights are read."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.encoder import Encoder
from jaxrl.data.rows import Row, read_rows
from jaxrl.errors import ConfigError, ModelError
from jaxrl.kernels.attention import Kernel
from jaxrl.models.decoder import Decoder
from jaxrl.rewards.scorer import Scorer
from jaxrl.rollout.sampling import Sampling
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import make_mesh
from jaxrl.training.policy import Policy
from jaxrl.weights.saved_model import SavedModel

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    mesh: Mesh
    device: Device
    scorer: Scorer
    encoder: Encoder
    train_rows: list[Row]
    eval_rows: list[Row]

    @classmethod
    def open(cls, config: Config, *, training: bool = True) -> "Job":
        """The quickest checks come first."""
        prepare_runtime()
        mesh, data = make_mesh(config.mesh), config.data
        if not (data.train if training else data.eval):
            raise ConfigError(f"data.{'train' if training else 'eval'} is missing. Name a JSON Lines file of prompts.")
        train_rows = read_rows(data.train, "data.train", data) if data.train and training else []
        eval_rows = read_rows(data.eval, "data.eval", data) if data.eval else []
        scorer = Scorer(config.rewards, data.answer_column)
        model = open_model(config, weights=False)
        with naming_model_key():
            encoder = Encoder(model, data.chat_template)
        for rows in filter(None, (train_rows, eval_rows)):
            scorer.check(rows)
            for row in rows:
                encoder.check(row)
        return cls(config, mesh, Device.at_hand(), scorer, encoder, train_rows, eval_rows)

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset() if self.config.rollout.ignore_eos else self.encoder.stop_ids

    def policy(self, model: SavedModel) -> Policy:
        decoder = Decoder(model.spec, self.device.compute_type(self.config.model.dtype))
        rollout = self.config.rollout
        return Policy(decoder, Sampling(rollout.temperature, rollout.top_k, rollout.top_p), self._kernel(decoder))

    def _kernel(self, model: Decoder) -> Kernel:
        needs = {
            "an NVIDIA GPU": jax.default_backend() == "gpu",
            "model.dtype bfloat16": model.dtype == "bfloat16",
            "a head size that is a multiple of 8": all(layer.head_size % 8 == 0 for layer in model.spec.layers),
        }
        lacking = [need for need, met in needs.items() if not met]
        if self.config.model.attention == "cudnn" and lacking:
            logger.warning("model.attention cudnn needs %s; falling back to plain attention.", " and ".join(lacking))
            return "plain"
        return self.config.model.attention


def open_model(config: Config, *, weights: bool = True) -> SavedModel:
    with naming_model_key():
        model = SavedModel.open(config.model.path, weights=weights)
    if config.mesh.expert != 1:
        raise ConfigError(f"mesh.expert is {config.mesh.expert}, but {config.model.path} has no experts. Set it to 1.")
    return model


@contextlib.contextmanager
def naming_model_key() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"model.path: {error}") from error
