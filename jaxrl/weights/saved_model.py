"""Describes a model on disk, without loading its weights."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrl.errors import ModelError
from jaxrl.models.families import Family, describe
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.trainable import stays_float32
from jaxrl.weights import hub
from jaxrl.weights.folders import MARKER, kind_of, read_json
from jaxrl.weights.lazy import LazyTensor, are_equal
from jaxrl.weights.locate import locate
from jaxrl.weights.mapping import (
    checkpoint_table,
    draft_prefix,
    has_bare_tower,
    has_separate_draft_experts,
    has_transposed_experts,
    tensor_name,
)
from jaxrl.weights.quantised import dequantised
from jaxrl.weights.remote_code import code_files, code_patterns
from jaxrl.weights.tensor_files import WEIGHT_FILES, stored_tensors

# What transformers calls the head of a sequence classifier.
SCORE_HEAD = "score"
# The files that are copied along with the weights, where present.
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
    "*processor_config.json",
    "*.ttf",
    "LICENSE*",
    "NOTICE*",
)


class SeparateDraft(NamedTuple):
    """A draft head with a folder of its own."""

    origin: str
    replaces: LayerSpec | None
    """The head in the model's folder, if there is one."""


@dataclasses.dataclass(frozen=True)
class SavedModel:
    origin: str
    """A Hub id with its commit, or an absolute path, by which to find this model again."""
    folder: Path
    config: dict[str, Any]
    """The contents of `config.json`."""
    family: Family
    spec: ModelSpec
    generation_config: dict[str, Any]
    side_files: dict[Path, bytes] = dataclasses.field(repr=False)
    """The contents of the tokenizer's and other files beside the weights.

    They are held here, since a checkpoint that a run starts from may be gone by the time that run is saved.
    """
    draft: SeparateDraft | None = None
    float32_paths: tuple[str, ...] = ()
    """The leaves that the files keep in float32 while most weights are narrower. Exports keep them so too."""

    @classmethod
    def open(cls, name: str | os.PathLike[str], *, weights: bool = True, head_name: str | None = None) -> "SavedModel":
        """Opens a Hub id, a model folder, a run or a checkpoint.

        Without `weights`, none are downloaded or looked at, and `config.json` is taken at its word. With `head_name`,
        the model may be a classifier, whose scalar head has that name.
        """
        folder = locate(name, ("config.json", *SIDE_FILES))
        config = read_json(folder / "config.json")
        overrides: dict[str, Any] = {"architectures": []} if head_name else {}
        family, spec = describe(config | overrides, str(folder / "config.json"))
        if head_name:
            family = family.with_scalar_head(head_name)
        has_draft = True
        is_transposed = False
        is_draft_separate = False
        float32_paths: tuple[str, ...] = ()
        stored: dict[str, LazyTensor] = {}
        # A `model_type` other than transformers' is the publisher's, whose files also name the tower differently.
        is_bare = config["model_type"] != family.model_type
        if kind_of(folder) is not None:
            facts = read_json(folder / MARKER)
            has_draft = bool(facts.get("draft"))
            is_transposed = bool(facts.get("transposed_experts"))
            is_draft_separate = bool(facts.get("separate_draft_experts"))
            is_bare = bool(facts.get("bare_tower", is_bare))
            float32_paths = tuple(facts.get("float32", ()))
        elif weights:
            folder = locate(name, ("config.json", *SIDE_FILES, *code_patterns(folder), *WEIGHT_FILES))
            stored = stored_tensors(folder)
            tensors = dequantised(stored, folder)
            has_draft = any(tensor.startswith(draft_prefix(family, spec)) for tensor in tensors)
            is_transposed = has_transposed_experts(family, spec, tensors)
            is_draft_separate = has_separate_draft_experts(family, spec, tensors)
            is_bare = has_bare_tower(family, tensors)
            spec = dataclasses.replace(spec, scalar_head=f"{head_name}.weight" in tensors)
            if spec.tied_head and _has_own_head(family, tensors):
                config = _untied(config)
                spec = dataclasses.replace(spec, tied_head=False)
        if not has_draft:
            spec = dataclasses.replace(spec, draft=None)
        if is_transposed:
            family = family.with_transposed_experts()
        if is_draft_separate:
            family = family.with_separate_draft_experts()
        if is_bare:
            family = family.with_bare_tower()
        float32_paths = float32_paths or _kept_in_float32(family, spec, stored)
        generation_file = folder / "generation_config.json"
        files = (file for pattern in SIDE_FILES for file in folder.glob(pattern) if file.is_file())
        side_files = {file.relative_to(folder): file.read_bytes() for file in (*files, *code_files(folder))}
        origin = _origin(name, folder)
        generation_config = read_json(generation_file) if generation_file.exists() else {}
        return cls(origin, folder, config, family, spec, generation_config, side_files, float32_paths=float32_paths)

    @classmethod
    def open_for_scoring(cls, name: str | os.PathLike[str], *, weights: bool = True) -> "SavedModel":
        """Opens what a reward model starts from: a language model, or a classifier, which keeps its head."""
        model = cls.open(name, weights=weights, head_name=SCORE_HEAD)
        if model.family.classifier not in (model.config.get("architectures") or ()):
            return model
        return dataclasses.replace(model, spec=dataclasses.replace(model.spec, scalar_head=True))

    def with_draft_from(self, name: str) -> "SavedModel":
        config = with_draft_layers(self.config, self.family, 1)
        layer = self.family.spec(config).draft
        if layer is None:
            raise ModelError(f"jaxrl knows no draft head for {self.family.model_type} models.")
        draft = SeparateDraft(_origin(name, Path(name).expanduser()), self.spec.draft)
        return dataclasses.replace(self, config=config, spec=dataclasses.replace(self.spec, draft=layer), draft=draft)

    @property
    def facts(self) -> dict[str, Any]:
        """What was learnt from the tensors alone, which a folder in another form has to record in its marker."""
        facts: dict[str, Any] = {"draft": self.spec.draft is not None}
        if self.family == self.family.with_transposed_experts():
            facts["transposed_experts"] = True
        if self.family.has_separate_draft_experts:
            facts["separate_draft_experts"] = True
        if self.family.bare_tower:
            facts["bare_tower"] = self.family.has_bare_tower
        if self.float32_paths:
            facts["float32"] = list(self.float32_paths)
        return facts

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.generation_stop_ids | _stop_ids(self.family.text_keys(self.config), self.folder / "config.json")

    @property
    def generation_stop_ids(self) -> frozenset[int]:
        return _stop_ids(self.generation_config, self.folder / "generation_config.json")

    def as_classifier(self, head_name: str, **extras: float) -> "SavedModel":
        """Returns the description under which to write this model with a scalar head."""
        config = self.config | extras | {"architectures": [self.family.classifier], "id2label": {"0": "value"}}
        config.pop("label2id", None)
        spec = dataclasses.replace(self.spec, scalar_head=True, draft=None)
        return dataclasses.replace(self, config=config, family=self.family.with_scalar_head(head_name), spec=spec)


def with_draft_layers(config: dict[str, Any], family: Family, count: int) -> dict[str, Any]:
    """Returns a config that declares so many draft layers: by the keys that it has, or else by the family's."""
    if config.get("text_config"):
        return config | {"text_config": with_draft_layers(config["text_config"], family, count)}
    keys = [key for key in (family.draft_key, "num_mtp_layers") if key in config]
    return config | dict.fromkeys(keys or [family.draft_key], count)


def _has_own_head(family: Family, tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether the files hold a head that is not a copy of the embedding, whatever `config.json` says."""
    embed, head = (tensors.get(tensor_name(family, path)) for path in ("embed/weight", "head/weight"))
    if embed is None or head is None:
        return False
    return not are_equal(embed, head)


def _kept_in_float32(family: Family, spec: ModelSpec, stored: Mapping[str, LazyTensor]) -> tuple[str, ...]:
    """Returns the leaves that are stored in float32 while most weights are not. Routers are held so anyway."""
    names = {name for name, tensor in stored.items() if tensor.dtype == "float32"}
    total = sum(tensor.size for tensor in stored.values())
    if not 0 < sum(stored[name].size for name in names) < total / 2:
        return ()
    table = checkpoint_table(family, spec)
    paths = {path for entry in (*table.written, *table.also_read) if entry.name in names for path in entry.paths}
    return tuple(sorted(path for path in paths if not stays_float32(path)))


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    nested = {"text_config": _untied(config["text_config"])} if config.get("text_config") else {}
    return config | nested | {"tie_word_embeddings": False}


def _origin(name: str | os.PathLike[str], folder: Path) -> str:
    return str(folder.resolve()) if Path(name).expanduser().exists() else hub.pinned(os.fspath(name))


def _stop_ids(config: Mapping[str, Any], file: Path) -> frozenset[int]:
    try:
        return frozenset(map(int, jax.tree.leaves(config.get("eos_token_id"))))
    except ValueError:
        raise ModelError(f"{file}: eos_token_id is {config['eos_token_id']!r}; it should be token ids.") from None
