"""Reads and writes LoRA adapters in PEFT's format."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from jaxrl.errors import ModelError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.trainable import Params, TrainableSpec, by_path, can_be_adapted, is_vision
from jaxrl.settings import first_problem
from jaxrl.weights import buckets, hub
from jaxrl.weights.folders import kind_of, read_json, write_json
from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.loader import fingerprint_model, is_unchanged
from jaxrl.weights.locate import local_folder
from jaxrl.weights.mapping import Leaves, TensorMapping, WeightMap, tensor_name
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.tensor_files import metadata_of, tensors_in, write_file

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# Each of these makes an adapter compute something other than plain LoRA over the unchanged base.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication", "use_qalora")


class _AdapterConfig(pydantic.BaseModel):
    peft_type: Literal["LORA"]
    r: pydantic.PositiveInt
    lora_alpha: pydantic.PositiveFloat
    use_rslora: bool = False
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True


@dataclasses.dataclass(frozen=True)
class PeftAdapter:
    tuning: TrainableSpec
    tensors: Leaves
    """The adapter's matrices, by pytree path."""
    trained_on: dict[str, str] = dataclasses.field(default_factory=dict)
    """The name and the checksum of its base, if jaxrl wrote it."""

    @classmethod
    def open(cls, name: str, base: SavedModel) -> "PeftAdapter":
        """Opens a Hub id, an adapter's folder or a run that exported one, and checks that it fits `base`."""
        folder = local_folder(name, (CONFIG_FILE, WEIGHTS_FILE))
        if (folder / "adapter" / CONFIG_FILE).exists():
            folder = folder / "adapter"
        config = _read_config(folder / CONFIG_FILE)
        stored = tensors_in(folder / WEIGHTS_FILE)
        shapes = parameter_shapes(base.spec)
        modules = [path.removesuffix("/weight") for path in by_path(shapes) if can_be_adapted(path)]
        tuning = TrainableSpec(
            adapted=tuple(module for module in modules if _peft_name(base.family, f"{module}/adapter/a") in stored),
            rank=config.r,
            alpha=config.lora_alpha * math.sqrt(config.r) if config.use_rslora else config.lora_alpha,
        )
        if not tuning.adapted:
            raise ModelError(f"{folder / WEIGHTS_FILE} adapts none of the projections of {base.origin}.")
        wanted = by_path(tuning.shapes(shapes, "float32").trained)
        table = WeightMap([TensorMapping(_peft_name(base.family, path), (path,)) for path in wanted])
        mismatch = f"{folder / WEIGHTS_FILE} is not an adapter of the projections of {base.origin}"
        return cls(tuning, table.gather(stored, wanted, mismatch), metadata_of(folder / WEIGHTS_FILE))

    def check_base(self, base: SavedModel) -> None:
        """Raises if `base` has the name of the model that this adapter was trained on, but other weights.

        A model of another name passes, since an adapter may be put on one on purpose.
        """
        if self.trained_on.get("base") != hub.split(base.origin)[0]:
            return
        before = self.trained_on.get("base_checksum")
        now = fingerprint_model(base)
        if before != now:
            raise ModelError(
                f"{base.origin} has changed since this adapter was trained on it: it had {before}, and now has {now}. "
                "Give the original as model.path, or its commit as model.revision."
            )


def _read_config(file: Path) -> _AdapterConfig:
    content = read_json(file)
    for key in _VARIANTS:
        if content.get(key):
            raise ModelError(f"{file} sets {key}, and jaxrl reads only plain LoRA. Merge it into its model with PEFT.")
    try:
        return _AdapterConfig.model_validate(content)
    except pydantic.ValidationError as error:
        raise ModelError(f"{file}: {' '.join(first_problem(error))}.") from None


class Base(NamedTuple):
    """The base model that an exported adapter refers to."""

    name: str
    """The name by which PEFT should load it."""
    checksum: str
    """The checksum of the model that the run began with."""


def can_be_named(saved: SavedModel, checksum: str) -> bool:
    """Whether transformers, given only this model's name, will go on loading the weights that had this checksum."""
    # A run's own export is replaced when that run is extended.
    if buckets.is_remote(saved.origin) or kind_of(saved.folder) or kind_of(saved.folder.resolve().parent) == "run":
        return False
    return is_unchanged(saved, checksum)


def write_adapter(folder: Path, saved: SavedModel, tuning: TrainableSpec, trained: Params, base: Base) -> None:
    factors = {path: leaf for path, leaf in by_path(trained).items() if "/adapter/" in path}
    tensors = {_peft_name(saved.family, path): LazyTensor.of(leaf) for path, leaf in factors.items()}
    write_file(folder / WEIGHTS_FILE, tensors, base=hub.split(saved.origin)[0], base_checksum=base.checksum)
    repository, commit = hub.split(base.name)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": commit,
        "r": tuning.rank,
        "lora_alpha": int(tuning.alpha) if float(tuning.alpha).is_integer() else tuning.alpha,
        "lora_dropout": tuning.dropout,
        "target_modules": _target_modules(saved, tuning),
    }
    write_json(folder / CONFIG_FILE, config)


def _target_modules(base: SavedModel, tuning: TrainableSpec) -> list[str]:
    """Returns short names such as `q_proj` if they are exact, as inference engines expect; else whole names."""
    paths = [path for path in by_path(parameter_shapes(base.spec)) if can_be_adapted(path)]
    family = base.family.in_memory
    names = {path.removesuffix("/weight"): tensor_name(family, path).removesuffix(".weight") for path in paths}
    kinds = {names[module].rpartition(".")[2] for module in tuning.adapted}
    covered = sum(name.rpartition(".")[2] in kinds for name in names.values())
    # In a mixture such a name would mean the experts too, and in a tower `0` or `proj` a block or the patches.
    # A tower that is only carried along has projections of the same names.
    is_ambiguous = base.spec.mixtures or base.spec.carried or any(map(is_vision, tuning.adapted))
    is_plain = covered == len(tuning.adapted) and not is_ambiguous
    return sorted(kinds) if is_plain else [names[module] for module in tuning.adapted]


def _peft_name(family: Family, path: str) -> str:
    module, _, factor = path.rpartition("/adapter/")
    projection = tensor_name(family.in_memory, f"{module}/weight").removesuffix(".weight")
    return f"base_model.model.{projection}.lora_{factor.upper()}.weight"
