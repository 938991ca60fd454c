"""Describes a memory's three models before they are read, and loads the weights that they start from."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxrl.config.memory import MemoryConfig
from jaxrl.config.sections import Config
from jaxrl.data.encoder import PromptEncoder
from jaxrl.errors import ConfigError, ModelError, error_prefix
from jaxrl.job.job import check_vocabulary
from jaxrl.memgen.decoding import MemoryInferenceModel
from jaxrl.memgen.model import MemoryModel, MemorySpec, Submodel, SubmodelName, body_of
from jaxrl.memgen.policies import TriggerPolicy, WeaverPolicy
from jaxrl.memgen.saved import MemoryMetadata, SavedMemory
from jaxrl.models.decoder import placed_weights
from jaxrl.models.trainable import SplitParams, TrainableSpec, by_path
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.devices import Device
from jaxrl.sharding.multihost import fetch
from jaxrl.weights.checksums import fingerprint_tensors
from jaxrl.weights.config import LoraConfig
from jaxrl.weights.loader import read_model
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.trainable import choose_tuning, load_params
from jaxrl.workers.model_set import ModelSet, choose_kernels, open_model


@dataclasses.dataclass(frozen=True)
class MemoryModelSet(ModelSet):
    """The models of a memory. `saved` has the weaver and the trigger too, if they have checkpoints of their own."""

    start: SavedMemory | None = dataclasses.field(default=None, compare=False)
    """The trained memory to start from, if there is one."""
    encoder: PromptEncoder = dataclasses.field(kw_only=True, compare=False)

    @classmethod
    def of(
        cls,
        config: Config,
        device: Device,
        encoder: PromptEncoder,
        start: SavedMemory | None,
        trains: SubmodelName | None = None,
        *,
        weights: bool = True,
    ) -> "MemoryModelSet":
        settings = config.memory
        is_supervised = bool(trains) and config.algorithm.is_supervised
        saved = {"model": open_model(config, weights=weights)}
        parts = {}
        mode = "learned" if trains == "trigger" else settings.mode or "always"
        if mode == "learned" and trains != "trigger" and not (start and start.has("trigger")):
            raise ConfigError("memory.mode is learned, but no trigger has been trained. Run the stage trigger_grpo.")
        names = ("weaver", "trigger") if mode == "learned" else ("weaver",)
        for name in names:
            if path := getattr(settings, name):
                with error_prefix(f"memory.{name}"):
                    saved[name] = SavedModel.open(path, weights=weights)
                    if name == "trigger":
                        check_vocabulary(saved[name], encoder)
            source = saved.get(name, saved["model"])
            spec = dataclasses.replace(source.spec, draft=None)
            parts[name] = Submodel(spec, _adapters(source, settings), is_shared=source.origin == saved["model"].origin)
        for source in saved.values():
            _check_layers(source)
        memory = MemorySpec(
            shape=settings.shape,
            weaver=parts["weaver"],
            trigger=parts.get("trigger"),
            mode=mode,
            probability=settings.probability,
            trains=trains,
        )
        tuning = dataclasses.replace(parts["weaver"].tuning, dropout=settings.dropout if is_supervised else 0.0)
        spec = dataclasses.replace(saved["model"].spec, draft=None)
        dtype = device.compute_type(config.model.dtype)
        kernels = choose_kernels(config, device, *saved.values(), checked=weights)
        model = MemoryModel(spec, dtype, tuning, config.vision.replicate, kernels.experts, memory=memory)
        policy_class = TriggerPolicy if trains == "trigger" else WeaverPolicy
        sampling = SamplingParams() if is_supervised else SamplingParams.of(config.rollout)
        # The trigger's tokens are greedy, and no filter acts on its decisions.
        support_width = config.rollout.support_width(spec.vocab_size) if trains == "weaver" and not is_supervised else 0
        policy = policy_class(MemoryInferenceModel(model, support_width=support_width), sampling, kernels.attention)
        models = cls(policy, saved=saved, start=start, encoder=encoder)
        if start and weights:
            start.check_models(models.checksums, saved)
        return models

    @functools.cached_property
    def is_delimiter(self) -> np.ndarray:
        """Whether each token ends in a delimiter. It decodes the whole vocabulary, so checks and plans go without."""
        texts = self.encoder.decode([[id_] for id_ in range(self.model.spec.vocab_size)])
        return np.array([text.endswith(self.model.memory.shape.delimiters) for text in texts])

    @property
    def model(self) -> MemoryModel:
        assert isinstance(self.policy.model, MemoryModel)
        return self.policy.model

    def read_policy(self, mesh: Mesh, rng: np.random.Generator) -> SplitParams:
        model = self.model
        shape = self.model.memory.shape
        leaves = dict[str, Any]()
        for name, part in model.memory.parts.items():
            leaves |= self._starting_tensors(name, rng)
            if not part.is_shared:
                with error_prefix(f"memory.{name}"):
                    body = body_of(name, read_model(self.saved[name], mesh, model.dtype, for_sampling=True))
                leaves |= by_path({name: {"body": body}})
        leaves |= dict.fromkeys(model.adapter_scales(), np.array(shape.alpha / shape.rank))
        leaves["is_delimiter"] = self.is_delimiter
        shapes = placed_weights(model, mesh, "float32")
        with error_prefix("model.path"):
            return load_params(self.saved["model"], shapes, mesh, lambda path, _: leaves[path])

    def _starting_tensors(self, name: SubmodelName, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns the trainable tensors of the weaver or the trigger: those of `start`, or else new ones."""
        shapes = self.model.trainable_shapes(name)
        if self.start is None or (name == self.model.memory.trains == "trigger" and not self.start.has(name)):
            return {path: _initial_tensor(path, shapes, rng) for path in shapes}
        stored = {path: tensor for path, tensor in self.start.tensors.items() if path.startswith(f"{name}/")}
        for path in sorted(shapes.keys() | stored.keys()):
            found = stored[path].shape if path in stored else None
            if found != shapes.get(path):
                raise ModelError(
                    f"{self.start.origin} does not fit its models: {path} should be {shapes.get(path, 'absent')}, "
                    f"but is {'missing' if found is None else found}."
                )
        return stored

    def as_saved(self, weights: SplitParams) -> SavedMemory:
        """Returns the memory to save. What is not being trained is taken from `start`, where it is still in float32."""
        memory = self.model.memory
        start = self.start
        origins: dict[str, str] = {
            name: self.saved[name].origin for name in ("weaver", "trigger") if name in self.saved
        }
        metadata = MemoryMetadata(
            reasoner=self.saved["model"].origin,
            shape=memory.shape.model_copy(update=origins),
            mode=memory.mode,
            probability=memory.probability,
            checksums=self.checksums,
        )
        trained = {path: fetch(leaf) for path, leaf in by_path(weights.trained).items()}
        return SavedMemory(metadata, (start.tensors if start else {}) | trained)

    def describe_policy(self, folder: Path, weights: SplitParams) -> None:
        self.as_saved(weights).write(folder)

    def fingerprints(self) -> dict[str, str]:
        fingerprints = super().fingerprints()
        if self.start:
            return fingerprints | {"the memory before": fingerprint_tensors(self.start.tensors)}
        return fingerprints


def _check_layers(model: SavedModel) -> None:
    """Refuses models whose layers cannot take latents."""
    if any(layer.gated_delta for layer in model.spec.layers):
        reason = "the state of its gated delta nets could not forget the weaver's queries"
    elif model.spec.per_layer_inputs:
        reason = "its per-layer embeddings need a token id, which a latent lacks"
    else:
        return
    raise ConfigError(f"A latent memory cannot work with {model.origin}: {reason}.")


def _adapters(saved: SavedModel, settings: MemoryConfig) -> TrainableSpec:
    lora = LoraConfig(rank=settings.rank, alpha=settings.alpha, targets=settings.targets, experts=False)
    try:
        return choose_tuning(saved, lora, ())
    except ConfigError as error:
        raise ConfigError(str(error).replace("lora.targets", "memory.targets")) from None


def _initial_tensor(path: str, shapes: dict[str, tuple[int, ...]], rng: np.random.Generator) -> np.ndarray:
    """Returns the value that a new tensor starts with.

    With its head at 0, a new trigger inserts half the time when it is sampled, and always when it is greedy.
    """
    module, _, leaf = path.rpartition("/")
    if leaf == "a" or "/project_" in module:
        fan_in = shapes.get(f"{module}/weight", shapes[path])[1]
        return rng.uniform(-1, 1, shapes[path]) / np.sqrt(fan_in)
    if leaf == "queries":
        return rng.normal(size=shapes[path])
    starts_at_one = leaf in ("scale", "gain")
    return np.full(shapes[path], starts_at_one)
