"""Fills a folder with a model's weights, and with the other files of the saved model that they came from."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from jaxrl.models.families.quantisation_config import QUANTISATION_KEY
from jaxrl.models.trainable import TrainableSpec, from_paths, stays_float32
from jaxrl.weights import orbax
from jaxrl.weights.fastdeploy import FastDeployNames
from jaxrl.weights.folders import TUNING_FILE, mark, write_json
from jaxrl.weights.lazy import common_type
from jaxrl.weights.loader import BaseModelRef, in_type
from jaxrl.weights.mapping import Leaves, checkpoint_table
from jaxrl.weights.saved_model import SavedModel, with_draft_layers
from jaxrl.weights.tensor_files import write_tensors

Form = Literal["hf", "orbax", "fastdeploy"]
ROUNDING = "By default it rounds float32 weights to 16 bits, which undoes small updates."
_TYPE_KEYS = ("dtype", "torch_dtype")


def write_model(folder: Path, source: SavedModel, leaves: Leaves, form: Form, dtype: Any = None) -> None:
    """Writes the leaves one at a time, in `dtype` or else as they are. The source's `float32_paths` stay so."""
    kept = {path: leaves[path].astype("float32") for path in source.float32_paths if path in leaves}
    leaves = in_type(leaves, dtype) | kept
    _write_other_files(folder, source, loading_type(leaves))
    if form == "orbax":
        orbax.write_tree(folder / "params", from_paths(leaves))
        mark(folder, "model", **source.facts)
    elif form == "fastdeploy":
        write_tensors(folder, FastDeployNames(source.family, source.spec).export(leaves))
        types = {path: str(leaf.dtype) for path, leaf in leaves.items() if stays_float32(path)}
        mark(folder, "fastdeploy", router_types=types, **source.facts)
    else:
        write_tensors(folder, checkpoint_table(source.family, source.spec).export(leaves))


def loading_type(leaves: Leaves) -> str:
    """Returns the type that holds every matrix exactly. Loaders round all weights to the one in `config.json`."""
    return str(common_type([leaf for path, leaf in leaves.items() if len(leaf.shape) > 1 and not stays_float32(path)]))


def write_stop_ids(folder: Path, source: SavedModel, stop_ids: Collection[int]) -> None:
    """Writes `generation_config.json`, so that other libraries stop where the model was trained to."""
    generation = dict(source.generation_config)
    if stop_ids and set(stop_ids) != source.generation_stop_ids:
        generation["eos_token_id"] = sorted(stop_ids)
    write_json(folder / "generation_config.json", generation)


def describe_trained(folder: Path, source: SavedModel, tuning: TrainableSpec) -> None:
    """Writes all of an Orbax model but its `params`. If `tuning` is partial, what is frozen is left to `source`."""
    _write_other_files(folder, source, "float32")
    mark(folder, "model", **source.facts)
    if tuning.is_partial:
        draft = source.draft.origin if source.draft else None
        base_ref = BaseModelRef(base=source.origin, draft=draft, tuning=tuning)
        write_json(folder / TUNING_FILE, base_ref.model_dump())


def _write_other_files(folder: Path, source: SavedModel, dtype: str) -> None:
    for name, content in source.side_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    config = _without_quantisation(_with_true_draft_count(source))
    write_json(folder / "config.json", _with_dtype_keys(config, dtype))


def _without_quantisation(config: dict[str, Any]) -> dict[str, Any]:
    """Drops `quantization_config`, by which a loader would look for scales that an export does not have."""
    nested = {"text_config": _without_quantisation(config["text_config"])} if config.get("text_config") else {}
    return {key: value for key, value in config.items() if key != QUANTISATION_KEY} | nested


def _with_true_draft_count(source: SavedModel) -> dict[str, Any]:
    """Returns the config, changed to declare no draft head if the model has none.

    An engine would speculate with a head that `config.json` declares, by a key or by default, and the files lack.
    """
    config = source.config
    if source.spec.draft:
        return config
    is_declared = config.get(source.family.draft_key) or source.family.spec(config).draft
    return with_draft_layers(config, source.family, 0) if is_declared else config


def _with_dtype_keys(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    nested = {key: _with_dtype_keys(config[key], dtype) for key in ("text_config", "vision_config") if config.get(key)}
    return config | nested | {key: dtype for key in _TYPE_KEYS if key in config}
