"""Chooses the parts of a run's state that a checkpoint keeps, and restores them. The rest comes from the config."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import pydantic

from jaxrl.checkpoint.carried import read_carried, write_carried
from jaxrl.checkpoint.defaults import with_former_defaults
from jaxrl.checkpoint.muon_state import former_shapes, regrouped
from jaxrl.config.loading import read_yaml, validated
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, FolderError
from jaxrl.models.trainable import Params, SplitParams, by_path, from_paths
from jaxrl.sharding import multihost
from jaxrl.weights import buckets, folders, orbax
from jaxrl.workers.fingerprints import checksums, fingerprint_shapes
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.model_state import ModelState, copy_as
from jaxrl.workers.progress import Progress
from jaxrl.workers.state import TrainState

logger = logging.getLogger(__name__)
Record = TypeVar("Record")


class TreeMetadata(pydantic.BaseModel):
    shapes: str
    checksums: dict[str, int]


class CheckpointMetadata(pydantic.BaseModel):
    """A checkpoint's description of itself, stored in `contents.json`."""

    trees: dict[str, TreeMetadata]
    inputs: dict[str, str]
    """Fingerprints of the data and the models, by config key."""
    code: dict[str, str] = {}
    """Fingerprints of the user's rewards and other code."""
    evaluation: str = ""
    """A fingerprint of how `metrics` were measured."""
    metrics: dict[str, float] = {}
    """The results of this step's evaluation, if it had one."""
    is_last: bool = False
    """Whether that was an evaluation at the end of a run."""
    files: dict[str, int] = {}
    """The size of each file of tensors. The others are text, which a user may have reason to edit."""

    @classmethod
    def of(cls, trees: Mapping[str, Any], **others: Any) -> "CheckpointMetadata":
        stored = {
            name: TreeMetadata(shapes=fingerprint_shapes(tree), checksums=checksums(tree))
            for name, tree in trees.items()
        }
        return cls(trees=stored, **others)

    @property
    def size(self) -> int:
        return sum(self.files.values())


def stored_trees(state: TrainState, config: Config, models: ModelSet) -> dict[str, Any]:
    """Returns the pytrees to save, by name. `params` is the run's result, so that a checkpoint is also a model."""
    trees = {
        "params": _result_tree(state.policy.result, models),
        "policy": state.policy.average and state.policy.params,
        "optimizer": state.policy.optimizer,
        "critic": state.critic and state.critic.params,
        "critic_optimizer": state.critic and state.critic.optimizer,
        "reference": state.reference if config.algorithm.reference_sync_every else None,
    }
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}


def _result_tree(result: SplitParams, models: ModelSet) -> Params:
    return result.trained if models.policy.model.tuning.is_partial else result.whole


def write_files(folder: Path, state: TrainState, config: Config, models: ModelSet, config_text: str) -> None:
    """Writes all but the trees and `contents.json`."""
    models.describe_policy(folder, state.policy.result)
    folders.write_json(folder / "progress.json", dataclasses.asdict(state.progress))
    if config.rollout.max_staleness:
        write_carried(folder, state.carried)
    (folder / "config.yaml").write_text(config_text, encoding="utf-8")


def read_metadata(folder: Path) -> CheckpointMetadata:
    """Reads `contents.json`, and checks all of the checkpoint that can be checked without reading the trees."""
    if folders.kind_of(folder) is None:
        raise FolderError(f"{folder / folders.MARKER} is missing.")
    metadata = _read(CheckpointMetadata, folder / folders.CONTENTS_FILE)
    sizes = buckets.sizes_in(folder)
    for name, size in metadata.files.items():
        if sizes.get(name) != size:
            raise FolderError(f"{folder / name} should have {size:,} bytes, but has {sizes.get(name, 0):,}.")
    read_progress(folder)
    read_config(folder)
    return metadata


def read_progress(folder: Path) -> Progress:
    return _read(Progress, folder / "progress.json")


def read_config(folder: Path) -> Config:
    """Reads the config of a run or a checkpoint. Its secrets are left as they are stored."""
    with buckets.local_file(folder / "config.yaml") as file:
        tree = read_yaml(file)
    # Release 0.1.0 had no such key, and split rows by position.
    if isinstance(tree.get("data"), dict):
        tree["data"].setdefault("holdout_seed", None)
    return with_former_defaults(validated(tree))


def read_result(folder: Path, like: SplitParams, models: ModelSet) -> SplitParams:
    """Reads a checkpoint's `params`, with the dtypes and shardings of `like`."""
    leaves = by_path(orbax.read_tree(folder / "params", _result_tree(like, models)))
    return like._replace(trained=from_paths({path: leaves[path] for path in by_path(like.trained)}))


def _read(kind: type[Record], file: Path) -> Record:
    try:
        return pydantic.TypeAdapter(kind).validate_python(folders.read_json(file))
    except pydantic.ValidationError as error:
        raise FolderError(f"{file} is damaged: {' '.join(str(error).split())}") from None


class StateRestorer:
    """Restores a checkpoint into an initial `TrainState`, whose arrays it deletes first to make room."""

    def __init__(self, state: TrainState, config: Config, models: ModelSet):
        self._state = state
        self._config = config
        self._model = models.policy.model
        self._trees = stored_trees(state, config, models)
        self._shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), self._trees
        )

    def resumed(self, folder: Path, metadata: CheckpointMetadata) -> TrainState:
        """Restores the whole state. If this fails, it can be tried with another checkpoint of the run."""
        carried = multihost.together(lambda: read_carried(folder)) if self._config.rollout.max_staleness else ()
        return self._restore(folder, metadata, set(self._trees), read_progress(folder)).replace(carried=carried)

    def started_from(self, folder: Path, inputs: Mapping[str, str]) -> TrainState:
        """Restores all of another run's state that fits the new settings.

        Steps, schedules and the data start from their beginning. `inputs` are this run's fingerprints.
        """
        metadata = read_metadata(folder)
        stored_config = read_config(folder)
        self._check_same_weights(folder, metadata, inputs)
        names = {name for name in self._trees if self._fits(name, metadata.trees.get(name))}
        if "policy" in metadata.trees:
            # The moving average was that run's result, but its optimiser belongs to the weights behind it.
            names = names | {"policy"}
            self._shapes["policy"] = self._trained(self._shapes["params"])
        if stored_config.optimizer.name != self._config.optimizer.name:
            names -= {"optimizer", "critic_optimizer"}
        if "critic" not in names:
            names -= {"critic_optimizer"}
        fresh = [name for name in self._trees if name not in (*names, "policy")]
        if fresh:
            logger.warning("%s has nothing that fits this run's %s, which start afresh.", folder, " and ".join(fresh))
        stored_progress = read_progress(folder)
        progress = self._state.progress
        if stored_config.rewards == self._config.rewards:
            progress = dataclasses.replace(progress, reward_moments=stored_progress.reward_moments)
        if "critic" in names:
            if stored_config.critic.value_norm != self._config.critic.value_norm:
                raise ConfigError(
                    f"critic.value_norm has to be {stored_config.critic.value_norm}, as for {folder}'s critic."
                )
            progress = dataclasses.replace(progress, value_moments=stored_progress.value_moments)
        return self._restore(folder, metadata, names, progress)

    def _check_same_weights(self, folder: Path, metadata: CheckpointMetadata, inputs: Mapping[str, str]) -> None:
        file = folder / folders.TUNING_FILE
        tuning = self._model.tuning
        alpha = folders.read_json(file).get("tuning", {}).get("alpha") if file.exists() else tuning.alpha
        has_other_base = tuning.is_partial and metadata.inputs.get("model.path") != inputs["model.path"]
        if not self._fits("params", metadata.trees.get("params")) or alpha != tuning.alpha or has_other_base:
            raise ConfigError(
                f"{folder} was trained with a different model, lora or model.freeze. "
                "To start from its weights alone, give it as model.path instead."
            )

    def _fits(self, name: str, stored: TreeMetadata | None) -> bool:
        return stored is not None and stored.shapes == fingerprint_shapes(self._shapes[name])

    def _trained(self, tree: Params) -> Params:
        """Returns the part of `tree` that this run trains."""
        leaves = by_path(tree)
        return from_paths({path: leaves[path] for path in by_path(self._state.policy.params)})

    def _restore_tree(self, folder: Path, name: str, stored: TreeMetadata | None) -> Any:
        model_state = {"optimizer": self._state.policy, "critic_optimizer": self._state.critic}.get(name)
        if model_state and self._config.optimizer.name == "muon" and not self._fits(name, stored):
            former = former_shapes(model_state.params, self._config.optimizer, self._shapes[name])
            return regrouped(_read_tree(folder / name, former, stored), self._shapes[name])
        return _read_tree(folder / name, self._shapes[name], stored)

    def _restore(self, folder: Path, metadata: CheckpointMetadata, names: set[str], progress: Progress) -> TrainState:
        """Returns the initial state with the trees in `names` read from the checkpoint."""
        state = self._state
        frozen_ids = {id(leaf) for leaf in jax.tree.leaves(state.policy.frozen)}
        replaced_trees = [self._trees.get(name) for name in names]
        casts = [state.policy.cast, state.critic and state.critic.cast]
        for leaf in jax.tree.leaves([replaced_trees, casts]):
            if id(leaf) not in frozen_ids and not leaf.is_deleted():
                leaf.delete()
        trees = {name: self._restore_tree(folder, name, metadata.trees.get(name)) for name in sorted(names)}

        def restored(
            model_state: ModelState, params: Params, optimizer: str, average: Params | None = None
        ) -> ModelState:
            cast = model_state.cast and copy_as(params, self._model.dtype)
            return ModelState(params, cast, average, trees.get(optimizer, model_state.optimizer), model_state.frozen)

        result = self._trained(trees["params"])
        average = state.policy.average and (result if "policy" in trees else copy_as(result, "float32"))
        policy = restored(state.policy, trees.get("policy", result), "optimizer", average)
        critic = state.critic and restored(state.critic, trees.get("critic", state.critic.params), "critic_optimizer")
        reference = trees.get("reference", state.reference)
        return state.replace(policy=policy, critic=critic, reference=reference, progress=progress)


def _read_tree(path: Path, shapes: Any, stored: TreeMetadata | None) -> Any:
    """Reads a tree and verifies its checksums. A tree read in another dtype has other bits, so is not verified."""
    tree = orbax.read_tree(path, shapes)
    actual = checksums(tree)
    if stored is None or (actual.keys() == stored.checksums.keys() and actual != stored.checksums):
        error = FolderError(f"{path} does not hold what was saved: its checksum differs.")
        error.is_on_all_hosts = True
        raise error
    return tree
