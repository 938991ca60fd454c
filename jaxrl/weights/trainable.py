"""Loads a saved model as trained and frozen weights, and merges those back into an ordinary model."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.errors import ConfigError, suggest
from jaxrl.kernels.quantised import NF4
from jaxrl.kernels.rounding import round_weights
from jaxrl.models.decoder import Decoder, parameter_shapes, placed_weights
from jaxrl.models.families import Family
from jaxrl.models.trainable import (
    SplitParams,
    TrainableSpec,
    by_path,
    can_be_adapted,
    from_paths,
    is_buffer,
    is_carried,
    is_draft,
    is_expert,
    is_vision,
)
from jaxrl.weights.config import LoraConfig
from jaxrl.weights.folders import is_trained
from jaxrl.weights.loader import lazy_params, merged_leaves, to_devices
from jaxrl.weights.mapping import Leaves, tensor_name
from jaxrl.weights.peft import PeftAdapter
from jaxrl.weights.saved_model import SavedModel


def choose_tuning(
    saved: SavedModel, lora: LoraConfig, freeze: Sequence[str], *, trains_tower: bool = False
) -> TrainableSpec:
    """Resolves the patterns of `lora.targets` and `model.freeze` to this model's parameters."""
    shapes = by_path(parameter_shapes(saved.spec))
    paths = [path for path in shapes if not (is_buffer(path) or is_draft(path) or is_carried(path))]
    names = {path: _tensor_names(saved.family, path) for path in paths}
    frozen = _matching(names, freeze, "model.freeze", "parameter")
    frozen = [path for path in names if path in frozen or (is_vision(path) and not trains_tower)]
    if not lora.is_on:
        if len(frozen) == len(names):
            raise ConfigError("model.freeze matches every parameter, which leaves nothing to train.")
        return TrainableSpec(frozen=tuple(frozen))
    projections = {
        path: names[path] for path in paths if can_be_adapted(path) and (lora.experts or not is_expert(path))
    }
    targets = _matching(projections, lora.targets, "lora.targets", "projection")
    targets = [path for path in targets if path not in frozen]
    if not targets and all(map(is_vision, frozen)):
        raise ConfigError("lora.targets matches only projections of the vision tower. Set vision.train: true.")
    if not targets:
        raise ConfigError("model.freeze matches all of lora.targets, which leaves nothing to train.")
    adapted = tuple(path.removesuffix("/weight") for path in targets)
    return _with_options(TrainableSpec(adapted=adapted, rank=lora.rank, alpha=lora.alpha or 16.0), lora)


def tuning_of(adapter: PeftAdapter, lora: LoraConfig) -> TrainableSpec:
    """Returns the adapter's own spec, with the config's dropout and quantisation."""
    for key in ("rank", "alpha"):
        configured = getattr(lora, key)
        stored = getattr(adapter.tuning, key)
        if configured and configured != stored:
            raise ConfigError(f"lora.{key} is {configured:g}, but that of lora.adapter is {stored:g}. Leave it out.")
    return _with_options(adapter.tuning, lora)


def _with_options(tuning: TrainableSpec, lora: LoraConfig) -> TrainableSpec:
    if lora.dropout and all(map(is_expert, tuning.adapted)):
        raise ConfigError("lora.dropout cannot apply: only routed experts have adapters, and they have no dropout.")
    return dataclasses.replace(tuning, dropout=lora.dropout, four_bit=lora.four_bit)


def _tensor_names(family: Family, path: str) -> list[str]:
    """Returns the names that a leaf goes by. transformers holds the experts' gate and up as `gate_up_proj`."""
    name = tensor_name(family, path).replace("{e}.", "")
    return [name, re.sub(r"\.(gate|up)_proj", ".gate_up_proj", name)] if is_expert(path) else [name]


def _matching(names: Mapping[str, list[str]], patterns: Sequence[str], key: str, kind: str) -> list[str]:
    """Returns the paths that match any pattern.

    A pattern is a glob for any run of whole parts of a pytree path, or of a tensor's name.
    """
    spellings = {path: [f"/{name.lower().replace('.', '/')}/" for name in (path, *own)] for path, own in names.items()}
    matched = set()
    for pattern in patterns:
        normalised = pattern.strip().lower().replace("all-linear", "*").replace(".", "/").strip("/")
        glob = f"*/{normalised}/*"
        matches = {path for path, own in spellings.items() if fnmatch.filter(own, glob)}
        if not matches:
            known = dict.fromkeys(spelling.split("/")[-3] for own in spellings.values() for spelling in own)
            raise ConfigError(f"{key} has {pattern!r}, which matches no {kind}. {suggest(pattern, known)}")
        matched |= matches
    return [path for path in names if path in matched]


def read_tuned(
    saved: SavedModel,
    model: Decoder,
    mesh: Mesh,
    rng: np.random.Generator,
    adapter: PeftAdapter | None = None,
    dtype: str | None = "float32",
) -> SplitParams:
    """Loads the weights that `model` starts from, and initialises its new adapters.

    The trained weights are in `dtype`, or else in the model's compute type.
    """

    def initial_value(path: str, shape: tuple[int, ...]) -> np.ndarray:
        if adapter and path in adapter.tensors:
            return adapter.tensors[path][:]
        if path.endswith("adapter/scale"):
            return np.array(model.tuning.alpha / model.tuning.rank)
        # As in PEFT: with `b` at 0, the model starts out unchanged.
        if path.endswith("adapter/a"):
            return rng.uniform(-1, 1, shape) / np.sqrt(shape[-1])
        return np.zeros(shape)

    return load_params(saved, placed_weights(model, mesh, dtype), mesh, initial_value)


def load_params(
    saved: SavedModel, shapes: SplitParams, mesh: Mesh, missing_leaf: Callable[[str, tuple[int, ...]], Any]
) -> SplitParams:
    """Fills `shapes` from a saved model. `missing_leaf` gives each leaf that it lacks, from its path and shape."""
    wanted = by_path(shapes.whole)
    was_trained = is_trained(saved.folder)

    def convert_and_place(path: str, leaf: Any) -> Any:
        if path not in wanted:
            return None
        if isinstance(wanted[path], NF4):
            leaf = NF4.of(leaf)
        elif was_trained:
            leaf = round_weights(leaf, wanted[path].dtype)
        else:
            leaf = leaf.astype(wanted[path].dtype)
        return jax.device_put(leaf, jax.tree.map(lambda shape: shape.sharding, wanted[path]))

    stored = by_path(to_devices(lazy_params(saved), saved.spec, mesh, finish=convert_and_place))
    leaves = {}
    for path, target in wanted.items():
        if path in stored:
            leaves[path] = stored[path]
        else:
            leaves[path] = convert_and_place(path, missing_leaf(path, target.shape))
    trained = from_paths({path: leaves[path] for path in by_path(shapes.trained)})
    frozen = from_paths({path: leaves[path] for path in by_path(shapes.frozen)})
    return SplitParams(trained, frozen)


def merged(model: Decoder, weights: SplitParams) -> Leaves:
    """Returns the leaves of the ordinary model that computes what `model` does with these weights."""
    shapes = by_path(parameter_shapes(model.spec))
    return merged_leaves(shapes, model.tuning, by_path(weights.trained), by_path(weights.frozen))
