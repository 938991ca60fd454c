"""Which parts of a run's state a checkpoint keeps. The rest is made anew from the config."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import pydantic

from jaxrl.config.sections import Config
from jaxrl.errors import FolderError
from jaxrl.models.tuning import Params, by_path, from_paths
from jaxrl.training.learner import Learner, copied
from jaxrl.training.networks import Networks
from jaxrl.training.progress import Progress
from jaxrl.training.state import TrainState
from jaxrl.weights import folders, orbax


def write_state(folder: Path, state: TrainState, config: Config, networks: Networks) -> None:
    """Fills `folder` with the run's result as an Orbax model, and with the rest of the state beside it."""
    trees = _stored_trees(state, config, networks)
    del trees["params"]
    networks.write_policy(folder, state.policy.result)
    for name, tree in trees.items():
        orbax.write_tree(folder / name, tree)
    folders.write_json(folder / "progress.json", dataclasses.asdict(state.progress))


def read_progress(folder: Path) -> Progress:
    try:
        return pydantic.TypeAdapter(Progress).validate_python(folders.read_json(folder / "progress.json"))
    except pydantic.ValidationError as error:
        raise FolderError(f"{folder / 'progress.json'} is damaged: {' '.join(str(error).split())}") from None


def restore_state(folder: Path, state: TrainState, config: Config, networks: Networks) -> TrainState:
    """Replaces what a checkpoint keeps of an initial state, whose arrays are given up."""
    progress = read_progress(folder)
    dtype, frozen, trees = networks.policy.model.dtype, {id(leaf) for leaf in jax.tree.leaves(state.policy.frozen)}, {}
    for name, tree in _stored_trees(state, config, networks).items():
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), tree)
        jax.tree.map(lambda leaf: id(leaf) in frozen or leaf.delete(), tree)
        trees[name] = orbax.read_tree(folder / name, shapes)

    def restored(learner: Learner, params: Params, optimizer: str, average: Params | None = None) -> Learner:
        jax.tree.map(lambda leaf: leaf.delete(), learner.cast)
        cast = learner.cast and copied(params, dtype)
        return Learner(params, cast, average, trees.get(optimizer, learner.optimizer), learner.frozen)

    stored = by_path(trees["params"])
    result = from_paths({path: stored[path] for path in by_path(state.policy.params)})
    return state.replace(
        policy=restored(state.policy, trees.get("policy", result), "optimizer", result if "policy" in trees else None),
        critic=state.critic and restored(state.critic, trees["critic"], "critic_optimizer"),
        reference=trees.get("reference", state.reference),
        progress=progress,
    )


def _stored_trees(state: TrainState, config: Config, networks: Networks) -> dict[str, Any]:
    result = state.policy.result
    trees = {
        "params": result.trained if networks.policy.model.tuning.is_partial else result.whole,
        "policy": state.policy.average and state.policy.params,
        "optimizer": state.policy.optimizer,
        "critic": state.critic and state.critic.params,
        "critic_optimizer": state.critic and state.critic.optimizer,
        "reference": state.reference if config.algorithm.reference_sync_every else None,
    }
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}
