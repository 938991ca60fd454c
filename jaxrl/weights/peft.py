"""LoRA adapters as PEFT's folders."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import safetensors.numpy

from jaxrl.errors import ModelError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.tuning import Params, Tuning, by_path, is_projection
from jaxrl.settings import first_problem
from jaxrl.weights.folders import read_json, write_json
from jaxrl.weights.huggingface import StoredTensor, check_match, tensors_in
from jaxrl.weights.locate import local_folder
from jaxrl.weights.names import tensor_name
from jaxrl.weights.saved_model import SavedModel

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# Each of these makes an adapter compute something other than plain LoRA over the unchanged base.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication", "use_qalora")


class _AdapterConfig(pydantic.BaseModel):
    peft_type: Literal["LORA"]
    r: pydantic.PositiveInt
    lora_alpha: pydantic.PositiveFloat
    use_rslora: bool = False
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True


@dataclasses.dataclass(frozen=True)
class Adapter:
    tuning: Tuning
    tensors: dict[str, StoredTensor]
    """By pytree path."""

    @classmethod
    def open(cls, name: str, base: SavedModel) -> "Adapter":
        """Takes a Hub id, an adapter's folder or a run that exported one, and checks that it fits `base`."""
        folder = local_folder(name, (CONFIG_FILE, WEIGHTS_FILE))
        folder = folder / "adapter" if (folder / "adapter" / CONFIG_FILE).exists() else folder
        config, stored = _read_config(folder / CONFIG_FILE), tensors_in(folder / WEIGHTS_FILE)
        shapes = parameter_shapes(base.spec)
        modules = [path.removesuffix("/weight") for path in by_path(shapes) if is_projection(path)]
        tuning = Tuning(
            adapted=tuple(module for module in modules if _name(base.family, f"{module}/adapter/a") in stored),
            rank=config.r,
            alpha=config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1),
        )
        if not tuning.adapted:
            raise ModelError(f"{folder / WEIGHTS_FILE} adapts none of the projections of {base.origin}.")
        wanted = by_path(tuning.shapes(shapes, "float32").trained)
        named = {_name(base.family, path): leaf for path, leaf in wanted.items()}
        check_match(f"{folder / WEIGHTS_FILE} is not an adapter of the projections of {base.origin}", stored, named)
        return cls(tuning, {path: stored[_name(base.family, path)] for path in wanted})


def _read_config(file: Path) -> _AdapterConfig:
    given = read_json(file)
    if variant := next((key for key in _VARIANTS if given.get(key)), None):
        raise ModelError(f"{file} sets {variant}, and jaxrl reads only plain LoRA. Merge it into its model with PEFT.")
    try:
        return _AdapterConfig.model_validate(given)
    except pydantic.ValidationError as error:
        raise ModelError(f"{file}: {' '.join(first_problem(error))}.") from None


def write_adapter(folder: Path, base: SavedModel, tuning: Tuning, trained: Params) -> None:
    tensors = {_name(base.family, path): np.asarray(leaf) for path, leaf in by_path(trained).items()}
    safetensors.numpy.save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.origin,
        "r": tuning.rank,
        "lora_alpha": int(tuning.alpha) if float(tuning.alpha).is_integer() else tuning.alpha,
        "lora_dropout": tuning.dropout,
        "target_modules": _target_modules(base, tuning),
    }
    write_json(folder / CONFIG_FILE, config)


def _target_modules(base: SavedModel, tuning: Tuning) -> list[str]:
    """Returns names such as `q_proj` if they say it all, which is what inference engines expect; else whole names."""
    paths = [path for path in by_path(parameter_shapes(base.spec)) if is_projection(path)]
    names = {path.removesuffix("/weight"): tensor_name(base.family, path).removesuffix(".weight") for path in paths}
    kinds = {names[module].rpartition(".")[2] for module in tuning.adapted}
    covered = sum(name.rpartition(".")[2] in kinds for name in names.values())
    return sorted(kinds) if covered == len(tuning.adapted) else [names[module] for module in tuning.adapted]


def _name(family: Family, path: str) -> str:
    module, _, factor = path.rpartition("/adapter/")
    projection = tensor_name(family, f"{module}/weight").removesuffix(".weight")
    return f"base_model.model.{projection}.lora_{factor.upper()}.weight"
