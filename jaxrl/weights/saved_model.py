"""A model on disk, whatever its form."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal

import jax
import pydantic
from jax.sharding import Mesh

from jaxrl.errors import ModelError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family, describe
from jaxrl.models.spec import ModelSpec
from jaxrl.models.tuning import Params, Tuning, by_path, from_paths
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.rules import placed
from jaxrl.weights import huggingface, orbax
from jaxrl.weights.folders import kind_of, mark, read_json, write_json
from jaxrl.weights.huggingface import Finish
from jaxrl.weights.locate import locate

Form = Literal["hf", "orbax"]
TUNING_FILE = "tuning.json"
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


class _Partial(pydantic.BaseModel):
    """What a folder that holds only trained weights says of the rest."""

    base: str
    tuning: Tuning


def _as_it_is(path: str, leaf: jax.Array) -> jax.Array:
    return leaf


@dataclasses.dataclass(frozen=True)
class SavedModel:
    origin: str
    """A Hub id or an absolute path, by which to find this model again."""
    folder: Path
    config: dict[str, Any]
    """The contents of `config.json`."""
    family: Family
    spec: ModelSpec
    generation_config: dict[str, Any]
    side_files: dict[Path, bytes] = dataclasses.field(repr=False)
    """Held here, since a checkpoint that a run starts from may be gone by the time that run is saved."""

    @classmethod
    def open(cls, name: str | os.PathLike[str], *, weights: bool = True, head_name: str | None = None) -> "SavedModel":
        """Without `weights`, none are downloaded or looked at, and `read` is not to be used.

        With `head_name`, the model may be a classifier, whose scalar head has that name.
        """
        folder = locate(name, ("config.json", *SIDE_FILES))
        config = read_json(folder / "config.json")
        family, spec = describe(config | ({"architectures": []} if head_name else {}), str(folder / "config.json"))
        family = family.with_scalar_head(head_name) if head_name else family
        if weights and kind_of(folder) is None:
            folder = locate(name, ("config.json", *SIDE_FILES, "model*.safetensors", huggingface.INDEX_FILE))
            tensors = huggingface.list_tensors(folder)
            spec = dataclasses.replace(spec, scalar_head=f"{head_name}.weight" in tensors)
            if spec.tied_head and huggingface.has_own_head(family, tensors):
                config, spec = config | {"tie_word_embeddings": False}, dataclasses.replace(spec, tied_head=False)
        generation = folder / "generation_config.json"
        files = (file for pattern in SIDE_FILES for file in folder.glob(pattern) if file.is_file())
        side_files = {file.relative_to(folder): file.read_bytes() for file in files}
        origin = str(folder.resolve()) if Path(name).expanduser().exists() else os.fspath(name)
        return cls(
            origin, folder, config, family, spec, read_json(generation) if generation.exists() else {}, side_files
        )

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.generation_stop_ids | _stop_ids(self.config, self.folder / "config.json")

    @property
    def generation_stop_ids(self) -> frozenset[int]:
        return _stop_ids(self.generation_config, self.folder / "generation_config.json")

    def read(self, mesh: Mesh, dtype: Any = None, *, for_sampling: bool = False, finish: Finish = _as_it_is) -> Params:
        """Reads the parameters straight into their shards, in `dtype` or else as stored.

        Each leaf goes through `finish`, with its path. From Hugging Face files, that is before the next is read.
        """
        wanted = placed(parameter_shapes(self.spec), mesh, for_sampling=for_sampling)
        with explaining_memory("loading the model", "split it over more devices, or use a smaller one"):
            if kind_of(self.folder) != "model":
                return huggingface.read_params(self.folder, self.family, wanted, dtype, finish)
            if (self.folder / TUNING_FILE).exists():
                return self._read_over_base(mesh, wanted, dtype or "float32", finish)
            leaves = by_path(orbax.read_tree(self.folder / "params", wanted, dtype))
            return from_paths({path: finish(path, leaves.pop(path)) for path in list(leaves)})

    def _read_over_base(self, mesh: Mesh, wanted: Params, dtype: Any, finish: Finish) -> Params:
        try:
            partial = _Partial.model_validate(read_json(self.folder / TUNING_FILE))
            base = SavedModel.open(partial.base)
        except (ModelError, pydantic.ValidationError) as error:
            raise ModelError(
                f"{self.folder} holds only the weights that were trained, and its {TUNING_FILE} should name the model "
                f"that has the rest: {' '.join(str(error).split())}"
            ) from error
        shapes, layouts = partial.tuning.shapes(wanted, "float32").trained, by_path(wanted)
        trained = by_path(orbax.read_tree(self.folder / "params", placed(shapes, mesh)))

        def merge(path: str, leaf: jax.Array) -> Any:
            merged = partial.tuning.merged(path, leaf, trained).astype(dtype)
            return finish(path, jax.device_put(merged, layouts[path].sharding))

        return base.read(mesh, finish=merge)

    def write(self, folder: Path, params: Params, form: Form, dtype: Any = None) -> None:
        """Fills `folder` with `params` and this model's other files. Only the Hugging Face form takes a `dtype`."""
        for name, content in self.side_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        stored = str(dtype or jax.tree.leaves(params)[0].dtype)
        spellings = [key for key in ("dtype", "torch_dtype") if key in self.config]
        write_json(folder / "config.json", self.config | dict.fromkeys(spellings, stored))
        if form == "hf":
            huggingface.write_params(folder, self.family, params, dtype)
        else:
            orbax.write_tree(folder / "params", params)
            mark(folder, "model")

    def write_trained(self, folder: Path, trained: Params, tuning: Tuning) -> None:
        """Writes an Orbax model that leaves to this one whatever is frozen."""
        self.write(folder, trained, "orbax")
        if tuning.is_partial:
            write_json(folder / TUNING_FILE, _Partial(base=self.origin, tuning=tuning).model_dump())

    def as_classifier(self, head_name: str, **extras: float) -> "SavedModel":
        """Returns the description under which to write this model with a scalar head."""
        config = self.config | extras | {"architectures": [self.family.classifier], "id2label": {"0": "value"}}
        config.pop("label2id", None)
        return dataclasses.replace(self, config=config, family=self.family.with_scalar_head(head_name))


def _stop_ids(config: dict[str, Any], file: Path) -> frozenset[int]:
    try:
        return frozenset(map(int, jax.tree.leaves(config.get("eos_token_id"))))
    except ValueError:
        raise ModelError(f"{file}: eos_token_id is {config['eos_token_id']!r}; it should be token ids.") from None
