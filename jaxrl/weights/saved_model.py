"""A model on disk, whatever its form."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from jaxrl.errors import ModelError
from jaxrl.models.decoder import Params, parameter_shapes
from jaxrl.models.families import Family, describe
from jaxrl.models.spec import ModelSpec
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.rules import placed
from jaxrl.weights import huggingface, orbax
from jaxrl.weights.folders import kind_of, mark, read_json, write_json
from jaxrl.weights.locate import locate

Form = Literal["hf", "orbax"]
# What travels with the weights, where present.
SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
)


@dataclasses.dataclass(frozen=True)
class SavedModel:
    folder: Path
    config: dict[str, Any]
    """The contents of `config.json`."""
    family: Family
    spec: ModelSpec
    generation_config: dict[str, Any]
    side_files: dict[Path, bytes] = dataclasses.field(repr=False)
    """Held here, since a checkpoint that a run starts from may be gone by the time that run is saved."""

    @classmethod
    def open(cls, name: str | os.PathLike[str], *, weights: bool = True) -> "SavedModel":
        """Without `weights`, none are downloaded or looked at, and `read` is not to be used."""
        folder = locate(name, ("config.json", *SIDE_FILES))
        config = read_json(folder / "config.json")
        family, spec = describe(config, str(folder / "config.json"))
        if weights and kind_of(folder) is None:
            folder = locate(name, ("config.json", *SIDE_FILES, "model*.safetensors", huggingface.INDEX_FILE))
            if spec.tied_head and huggingface.has_own_head(family, huggingface.list_tensors(folder)):
                config, spec = config | {"tie_word_embeddings": False}, dataclasses.replace(spec, tied_head=False)
        generation = folder / "generation_config.json"
        files = (file for pattern in SIDE_FILES for file in folder.glob(pattern) if file.is_file())
        side_files = {file.relative_to(folder): file.read_bytes() for file in files}
        return cls(folder, config, family, spec, read_json(generation) if generation.exists() else {}, side_files)

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.generation_stop_ids | _stop_ids(self.config, self.folder / "config.json")

    @property
    def generation_stop_ids(self) -> frozenset[int]:
        return _stop_ids(self.generation_config, self.folder / "generation_config.json")

    def read(self, mesh: Mesh, dtype: Any = None, *, for_sampling: bool = False) -> Params:
        """Reads the parameters straight into their shards, in `dtype` or else as stored."""
        wanted = placed(parameter_shapes(self.spec), mesh, for_sampling=for_sampling)
        with explaining_memory("loading the model", "split it over more devices, or use a smaller one"):
            if kind_of(self.folder) == "model":
                return orbax.read_tree(self.folder / "params", wanted, dtype)
            return huggingface.read_params(self.folder, self.family, wanted, dtype)

    def write(self, folder: Path, params: Params, form: Form, dtype: Any = None) -> None:
        """Fills `folder` with `params` and this model's other files. Only the Hugging Face form takes a `dtype`."""
        for name, content in self.side_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        stored = str(dtype or params["embed"]["weight"].dtype)
        spellings = [key for key in ("dtype", "torch_dtype") if key in self.config]
        write_json(folder / "config.json", self.config | dict.fromkeys(spellings, stored))
        if form == "hf":
            huggingface.write_params(folder, self.family, params, dtype)
        else:
            orbax.write_tree(folder / "params", params)
            mark(folder, "model")


def _stop_ids(config: dict[str, Any], file: Path) -> frozenset[int]:
    try:
        return frozenset(map(int, jax.tree.leaves(config.get("eos_token_id"))))
    except ValueError:
        raise ModelError(f"{file}: eos_token_id is {config['eos_token_id']!r}; it should be token ids.") from None
