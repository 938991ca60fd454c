"""Opens a saved model of any form as lazy tensors, and loads those onto the devices."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import pydantic
from jax.sharding import Mesh

from jaxrl.errors import FolderError, ModelError
from jaxrl.kernels.rounding import round_weights
from jaxrl.models.decoder import parameter_shapes
from jaxrl.models.spec import ModelSpec
from jaxrl.models.trainable import Params, TrainableSpec, by_path, from_paths, held_type, is_draft
from jaxrl.progress import SlowTask
from jaxrl.sharding.devices import oom_hint
from jaxrl.sharding.rules import placed
from jaxrl.weights import orbax
from jaxrl.weights.checksums import fingerprint_checkpoint, fingerprint_tensors
from jaxrl.weights.fastdeploy import FastDeployNames
from jaxrl.weights.folders import CONTENTS_FILE, MARKER, TUNING_FILE, is_checkpoint, is_trained, kind_of, read_json
from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.locate import local_folder
from jaxrl.weights.mapping import Leaves, checkpoint_table, draft_prefix
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.tensor_files import WEIGHT_FILES, list_tensors

logger = logging.getLogger(__name__)
Finish = Callable[[str, jax.Array], Any]


class BaseModelRef(pydantic.BaseModel):
    """The contents of `tuning.json`: where a folder that holds only trained weights finds the rest."""

    base: str
    draft: str | None = None
    tuning: TrainableSpec


def read_model(saved: SavedModel, mesh: Mesh, dtype: Any = None, *, for_sampling: bool = False) -> Params:
    """Reads the parameters straight into their shards, in `dtype` or else as stored."""
    leaves = lazy_params(saved)
    if dtype is None or not is_trained(saved.folder):
        return to_devices(in_type(leaves, dtype), saved.spec, mesh, for_sampling=for_sampling)

    def round_as_in_training(path: str, leaf: jax.Array) -> jax.Array:
        return round_weights(leaf, held_type(path, dtype))

    return to_devices(leaves, saved.spec, mesh, for_sampling=for_sampling, finish=round_as_in_training)


def to_devices(
    leaves: Leaves, spec: ModelSpec, mesh: Mesh, *, for_sampling: bool = False, finish: Finish = lambda _, leaf: leaf
) -> Params:
    """Reads leaves into their shards. Each goes through `finish`, with its path, before the next is read."""

    def read(leaf: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(wanted.shape, wanted.sharding, leaf.__getitem__)

    shapes = by_path(placed(parameter_shapes(spec), mesh, for_sampling=for_sampling))
    params = {}
    with (
        oom_hint("loading the model", "split it over more devices, or use a smaller one"),
        SlowTask("Loading weights", len(shapes), "tensors") as task,
    ):
        for path, wanted in task.track(shapes.items()):
            params[path] = finish(path, read(leaves[path], wanted))
    return from_paths(params)


def in_type(leaves: Leaves, dtype: Any) -> Leaves:
    if dtype is None:
        return leaves
    return {path: leaf.astype(held_type(path, dtype)) for path, leaf in leaves.items()}


def lazy_params(saved: SavedModel) -> Leaves:
    """Returns the parameters by path, checked against `config.json` but not read."""
    if saved.draft is None:
        return _folder_leaves(saved)
    body = dataclasses.replace(saved, spec=dataclasses.replace(saved.spec, draft=saved.draft.replaces))
    return _folder_leaves(body) | _draft_leaves(saved, local_folder(saved.draft.origin, WEIGHT_FILES))


def fingerprint_model(saved: SavedModel) -> str:
    """Returns a checksum that tells whether a model's weights have changed."""
    if is_checkpoint(saved.folder):
        return fingerprint_checkpoint(saved.folder)
    tensors = lazy_params(saved) if kind_of(saved.folder) == "model" else list_tensors(saved.folder)
    return fingerprint_tensors(tensors)


def is_unchanged(saved: SavedModel, checksum: str) -> bool:
    """Whether the model's folder still holds the weights that had this checksum."""
    try:
        return fingerprint_model(saved) == checksum
    except (ModelError, FolderError):  # It was removed during the run.
        return False


def _folder_leaves(saved: SavedModel) -> Leaves:
    folder = saved.folder
    kind = kind_of(saved.folder)
    shapes = by_path(parameter_shapes(saved.spec))
    if kind == "model" and (folder / TUNING_FILE).exists():
        return _leaves_merged_with_base(folder, shapes, is_classifier=saved.spec.scalar_head)
    if kind == "model":
        return _orbax_leaves(folder, shapes)
    tensors = list_tensors(folder)
    mismatch = f"The weights in {folder} do not match its config.json"
    if kind == "fastdeploy":
        leaves = FastDeployNames(saved.family, saved.spec).table.gather(tensors, shapes, mismatch)
        marker = read_json(folder / MARKER)
        if "router_types" not in marker:
            raise FolderError(f"{folder / MARKER} is damaged: it gives no router_types.")
        types = marker["router_types"]
        return {path: leaf.astype(types.get(path, leaf.dtype)) for path, leaf in leaves.items()}
    unused = [name for name in tensors if saved.family.unused and re.match(saved.family.unused, name)]
    if unused:
        logger.warning("Leaving out %d tensors that jaxrl has no use for, such as %s.", len(unused), unused[0])
    return checkpoint_table(saved.family, saved.spec).gather(tensors, shapes, mismatch)


def _draft_leaves(saved: SavedModel, folder: Path) -> Leaves:
    """Opens the draft head in `folder`. Under Hugging Face's names, it may be stored as any layer."""
    if kind_of(folder) is not None:
        leaves = {path: leaf for path, leaf in lazy_params(SavedModel.open(folder)).items() if is_draft(path)}
        wanted = by_path({"draft": parameter_shapes(saved.spec)["draft"]})
        stored_shapes = {path: leaf.shape for path, leaf in leaves.items()}
        if stored_shapes != {path: leaf.shape for path, leaf in wanted.items()}:
            raise ModelError(f"{folder} has no draft head that fits {saved.origin}.")
        return leaves
    tensors = list_tensors(folder)
    prefix = draft_prefix(saved.family, saved.spec)
    norm_names = [name for name in tensors if name.endswith("enorm.weight")]
    stored_prefix = norm_names[0].removesuffix("enorm.weight") if norm_names else prefix
    renamed = {
        prefix + name.removeprefix(stored_prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(stored_prefix)
    }
    shapes = by_path({"draft": parameter_shapes(saved.spec)["draft"]})
    table = checkpoint_table(saved.family, saved.spec)
    table = table._replace(written=[entry for entry in table.written if entry.paths[0] in shapes])
    return table.gather(renamed, shapes, f"The draft head in {folder} does not fit {saved.origin}")


def _orbax_leaves(folder: Path, shapes: Mapping[str, Any]) -> Leaves:
    leaves = {path: orbax.open_leaf(folder / "params", path) for path in shapes}
    for path, leaf in leaves.items():
        if leaf.shape != shapes[path].shape:
            raise ModelError(f"{folder}: {path} has shape {leaf.shape}, but config.json gives {shapes[path].shape}.")
    return leaves


def _leaves_merged_with_base(folder: Path, shapes: Mapping[str, Any], *, is_classifier: bool) -> Leaves:
    """Opens a folder that holds only trained weights, and merges them with those of its base model."""
    try:
        base_ref = BaseModelRef.model_validate(read_json(folder / TUNING_FILE))
        base = SavedModel.open_for_scoring(base_ref.base) if is_classifier else SavedModel.open(base_ref.base)
        if base_ref.draft:
            base = base.with_draft_from(base_ref.draft)
        frozen = lazy_params(base)
    except (ModelError, pydantic.ValidationError) as error:
        raise ModelError(
            f"{folder} holds only the weights that were trained, and its {TUNING_FILE} should name the model "
            f"that has the rest: {' '.join(str(error).split())}"
        ) from error
    _check_unchanged(folder, base, frozen)
    trained_shapes = base_ref.tuning.shapes(from_paths(shapes), "float32").trained
    trained = _orbax_leaves(folder, by_path(trained_shapes))
    return in_type(merged_leaves(shapes, base_ref.tuning, trained, frozen), "float32")


def _check_unchanged(checkpoint: Path, base: SavedModel, frozen: Leaves) -> None:
    """Raises if the base model has changed: trained weights fit only the frozen ones they were trained beside."""
    file = checkpoint / CONTENTS_FILE
    before = read_json(file).get("inputs", {}) if file.exists() else {}
    fingerprints = {"model.path": (base.origin, fingerprint_model(base))}
    if base.draft:
        draft_leaves = {path: leaf for path, leaf in frozen.items() if is_draft(path)}
        fingerprints["draft.path"] = (base.draft.origin, fingerprint_tensors(draft_leaves))
    for key, (origin, now) in fingerprints.items():
        if before.get(key, now) != now:
            raise ModelError(
                f"{checkpoint} holds only the weights that were trained, and its base {origin} has changed since: it "
                f"had {before[key]}, and now has {now}. Use the run's hf/, or name the original base in "
                f"{checkpoint / TUNING_FILE}, as a folder or as org/name@commit."
            )


def merged_leaves(
    shapes: Mapping[str, Any], tuning: TrainableSpec, trained: Mapping[str, Any], frozen: Mapping[str, Any]
) -> Leaves:
    """Returns the ordinary model that computes what a tuned one does. All three are by path."""

    def merge(path: str) -> jax.Array:
        base = frozen[path][:] if isinstance(frozen[path], LazyTensor) else frozen[path]
        return tuning.merged(path, base, trained)

    def leaf(path: str) -> LazyTensor:
        if tuning.changes(path):
            return LazyTensor.computed(shapes[path].shape, functools.partial(merge, path))
        return LazyTensor.of(trained[path] if path in trained else frozen[path])

    return {path: leaf(path) for path in shapes}
