"""Reads and writes a memory: what was trained, its shape, and the names of the models that hold the rest."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pydantic
import safetensors.numpy

from jaxrl.config.memory import MemoryConfig, MemoryShape, Mode
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, ModelError
from jaxrl.weights import buckets, folders, hub
from jaxrl.weights.saved_model import SavedModel

_TENSORS = "memory.safetensors"
_METADATA = "memory.json"


class MemoryMetadata(pydantic.BaseModel):
    reasoner: str
    shape: MemoryShape
    mode: Mode
    probability: float
    checksums: dict[str, str] = {}
    """Of the reasoner, as `model`, and of a `weaver` and a `trigger` with models of their own."""


@dataclasses.dataclass(frozen=True)
class SavedMemory:
    metadata: MemoryMetadata
    tensors: dict[str, np.ndarray]
    """By path, in float32. The trigger's are there only once it has been trained."""
    origin: str = ""

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "SavedMemory | None":
        """Opens a memory's folder, a checkpoint of one, or a run that has saved one. Anything else gives None."""
        folder = buckets.as_path(name)
        if folders.kind_of(folder) == "run":
            folder = folder / "memory"
        if folders.kind_of(folder) != "memory":
            return None
        origin = str(folder)
        if buckets.is_remote(folder):
            folder = buckets.local_model(folder)
        try:
            metadata = MemoryMetadata.model_validate(folders.read_json(folder / _METADATA))
        except pydantic.ValidationError as error:
            raise ModelError(f"{folder / _METADATA} is damaged: {' '.join(str(error).split())}") from None
        try:
            return cls(metadata, safetensors.numpy.load_file(folder / _TENSORS), origin)
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"Cannot read {folder / _TENSORS}: {error}") from None

    def write(self, folder: Path) -> None:
        safetensors.numpy.save_file(self.tensors, folder / _TENSORS)
        folders.write_json(folder / _METADATA, self.metadata.model_dump(mode="json"))
        folders.mark(folder, "memory")

    def has(self, part: str) -> bool:
        return any(path.startswith(f"{part}/") for path in self.tensors)

    def check_models(self, checksums: dict[str, str], models: dict[str, SavedModel]) -> None:
        """Raises if a model is not the one that this memory was trained with."""
        for name, now in checksums.items():
            # A trigger that is still to be trained may be given another model.
            if name == "trigger" and not self.has(name):
                continue
            before = self.metadata.checksums.get(name, now)
            if before != now:
                raise ModelError(
                    f"{models[name].origin} has changed since the memory {self.origin} was trained with it: it had "
                    f"{before}, and now has {now}. Put the original back, or name it in the memory's {_METADATA}."
                )

    def applied_to(self, config: Config) -> Config:
        """Returns a config whose `model.path` was this memory, with the reasoner and the shape that it is bound to."""
        saved = self.metadata
        requested = config.memory
        defaults = MemoryConfig()
        bound = dict(saved.shape)
        if requested.trigger and not self.has("trigger"):
            # A trigger that is still to be trained may be given another model.
            del bound["trigger"]
        for key, value in bound.items():
            wanted = getattr(requested, key)
            if wanted not in (getattr(defaults, key), value) and not _is_same_model(str(wanted), str(value)):
                raise ConfigError(f"memory.{key} is {wanted!r}, but {self.origin} was trained with {value!r}.")
        if not requested.mode:
            bound |= {"mode": saved.mode, "probability": saved.probability}
        model = config.model.model_copy(update={"path": saved.reasoner})
        return config.model_copy(update={"model": model, "memory": requested.model_copy(update=bound)})


def _is_same_model(requested: str, stored: str) -> bool:
    """Returns whether two names mean one model. Commits are ignored: a memory keeps its own of a Hub model."""
    return hub.split(requested)[0] == hub.split(stored)[0] or str(Path(requested).expanduser().resolve()) == stored
