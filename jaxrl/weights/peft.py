"""Reads and writes LoRA adapters in PEFT's format.

PEFT adapts a stack of experts as one of its `target_parameters`, with each factor of all the experts in one matrix.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic

from jaxrl.errors import ModelError
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.families import Family
from jaxrl.models.trainable import Params, TrainableSpec, by_path, can_be_adapted, factor_paths, is_expert, is_vision
from jaxrl.settings import first_problem
from jaxrl.weights import buckets, hub
from jaxrl.weights.folders import kind_of, read_json, write_json
from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.loader import fingerprint_model, is_unchanged
from jaxrl.weights.locate import local_folder
from jaxrl.weights.mapping import Leaves, TensorMapping, WeightMap, stack_name, tensor_name
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.tensor_files import metadata_of, tensors_in, write_file

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Each of these makes an adapter compute something other than plain LoRA over the unchanged base.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication", "use_qalora")


class _AdapterConfig(pydantic.BaseModel):
    peft_type: Literal["LORA"]
    r: pydantic.PositiveInt
    lora_alpha: pydantic.PositiveFloat
    use_rslora: bool = False
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    target_parameters: list[str] | None = None

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters or ())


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

        def is_adapted(module: str) -> bool:
            name = _name_in_memory(base.family, module)
            return config.targets(name) if is_expert(module) else f"{_PREFIX}{name}.lora_A.weight" in stored

        tuning = TrainableSpec(
            adapted=tuple(filter(is_adapted, _adaptable(base))),
            rank=config.r,
            alpha=config.lora_alpha * math.sqrt(config.r) if config.use_rslora else config.lora_alpha,
        )
        if not tuning.adapted:
            raise ModelError(f"{folder / WEIGHTS_FILE} adapts none of the projections of {base.origin}.")
        wanted = by_path(tuning.shapes(shapes, "float32").trained)
        flat_shapes = {path: _flattened(path, _zeros(leaf.shape)) for path, leaf in wanted.items()}
        mismatch = f"{folder / WEIGHTS_FILE} is not an adapter of the projections of {base.origin}"
        flat = _table(base.family, tuning.adapted).gather(stored, flat_shapes, mismatch)
        tensors = {path: _by_expert(path, factor, tuning.rank) for path, factor in flat.items()}
        return cls(tuning, tensors, metadata_of(folder / WEIGHTS_FILE))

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
    family = saved.family
    # If only one of the experts' gate and up is adapted, the other's `b` is written as zeros.
    names = {_name_in_memory(family, module) for module in tuning.adapted}
    modules = tuple(module for module in _adaptable(saved) if _name_in_memory(family, module) in names)
    shapes = dataclasses.replace(tuning, adapted=modules).shapes(parameter_shapes(saved.spec), "float32").trained
    factors = {path: _zeros(leaf.shape) for path, leaf in by_path(shapes).items()} | by_path(trained)
    flat = {path: _flattened(path, LazyTensor.of(leaf)) for path, leaf in factors.items() if "/adapter/" in path}
    tensors = _table(family, modules).export(flat)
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
        "target_modules": _target_modules(saved, [module for module in tuning.adapted if not is_expert(module)]),
    }
    if stacks := sorted({_name_in_memory(family, module) for module in modules if is_expert(module)}):
        # PEFT refuses to load such an adapter with any dropout.
        config |= {"target_parameters": stacks, "lora_dropout": 0.0}
    write_json(folder / CONFIG_FILE, config)


def _target_modules(base: SavedModel, adapted: Sequence[str]) -> list[str]:
    """Returns short names such as `q_proj` if they are exact, as inference engines expect; else whole names."""
    names = {module: _name_in_memory(base.family, module) for module in _adaptable(base)}
    kinds = {names[module].rpartition(".")[2] for module in adapted}
    # PEFT also matches a module that wraps a projection, as those in Gemma 4's tower do.
    covered = sum(not kinds.isdisjoint(name.split(".")) for name in names.values())
    # In a mixture such a name would mean the experts too, and in a tower `0` or `proj` a block or the patches.
    # A tower that is only carried along has projections of the same names.
    is_ambiguous = base.spec.mixtures or base.spec.carried or any(map(is_vision, adapted))
    is_plain = covered == len(adapted) and not is_ambiguous
    return sorted(kinds) if is_plain else [names[module] for module in adapted]


def _adaptable(base: SavedModel) -> list[str]:
    return [path.removesuffix("/weight") for path in by_path(parameter_shapes(base.spec)) if can_be_adapted(path)]


def _name_in_memory(family: Family, module: str) -> str:
    """Returns what a loaded model calls a projection, or the stack of experts that it is part of."""
    name = tensor_name(family.in_memory, f"{module}/weight")
    if not is_expert(module):
        return name.removesuffix(".weight")
    return stack_name(name).replace(".gate_proj", ".gate_up_proj").replace(".up_proj", ".gate_up_proj")


def _table(family: Family, modules: Collection[str]) -> WeightMap:
    """Maps the flattened factors of these projections' adapters to PEFT's names."""
    entries = []
    for module in modules:
        name = _name_in_memory(family, module)
        a, *b = factor_paths(module)
        if is_expert(module):
            experts, _, projection = module.rpartition("/")
            if projection == "up":
                continue
            name = name.rpartition(".")[0]
            if projection == "gate":
                b += factor_paths(f"{experts}/up")[1:]
                # PEFT wraps the experts' module once for each stack, and the wrapper of `down_proj` is the outer one.
                name += ".base_layer" if f"{experts}/down" in modules else ""
        entries.append(TensorMapping(f"{_PREFIX}{name}.lora_A.weight", (a,)))
        entries.append(
            TensorMapping(f"{_PREFIX}{name}.lora_B.weight", tuple(b), interleaves=family.interleaves_experts)
        )
    return WeightMap(entries)


def _zeros(shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor.of(np.broadcast_to(np.float32(0), shape))


def _flattened(path: str, factor: LazyTensor) -> LazyTensor:
    """Lays the experts' `a` out as `[experts * rank, in]`, and their `b` as `[out, rank * experts]`."""
    if not is_expert(path):
        return factor
    if path.endswith("/a"):
        return factor.rearranged(lambda a: a.reshape(-1, a.shape[2]))
    return factor.rearranged(lambda b: b.transpose(1, 2, 0).reshape(b.shape[1], -1))


def _by_expert(path: str, factor: LazyTensor, rank: int) -> LazyTensor:
    """Undoes `_flattened`."""
    if not is_expert(path):
        return factor
    if path.endswith("/a"):
        return factor.rearranged(lambda a: a.reshape(-1, rank, a.shape[1]))
    return factor.rearranged(lambda b: b.reshape(len(b), rank, -1).transpose(2, 0, 1))
