"""All that a run holds from step to step: how it starts, and which parts a checkpoint keeps."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import optax
import pydantic
from flax import struct
from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.errors import FolderError
from jaxrl.models.decoder import placed_weights
from jaxrl.models.tuning import Params, Weights
from jaxrl.sharding.devices import explaining_memory, on_device, on_host
from jaxrl.sharding.programs import trace_zeros
from jaxrl.sharding.rules import parameter_shardings
from jaxrl.training.learner import Learner, copied
from jaxrl.training.networks import Networks, naming_key
from jaxrl.training.progress import Progress, Purpose
from jaxrl.weights import folders, orbax
from jaxrl.weights.tuned import read_tuned


class TrainState(struct.PyTreeNode):
    """Random keys follow from the seed and the step, so none is stored."""

    policy: Learner
    critic: Learner | None
    reference: Params | None
    """The policy's trained weights as they were at first. The frozen ones are shared."""
    teacher: Params | None
    progress: Progress = struct.field(pytree_node=False)

    @property
    def step(self) -> int:
        return self.progress.step


def initial_state(config: Config, networks: Networks, mesh: Mesh) -> TrainState:
    progress, model, saved = Progress.start(config), networks.policy.model, networks.saved
    rng, park = progress.rng(Purpose.ADAPTERS), on_host if config.update.offload_frozen else lambda tree: tree
    start = functools.partial(Learner.start, dtype=model.dtype, mesh=mesh, offload=config.update.offload_optimizer)
    teacher = critic = None
    if networks.teacher:
        with naming_key("teacher.path"):
            teacher = park(saved["teacher"].read(mesh, model.dtype))
    with naming_key("model.path"):
        weights = read_tuned(saved["model"], model, mesh, rng, networks.adapter)
    reference = park(copied(weights.trained, model.dtype)) if config.algorithm.kl_coef else None
    with explaining_memory("setting up the optimiser", "raise mesh.fsdp, with more devices, or set lora.rank"):
        if networks.critic and "critic" in saved:
            with naming_key("critic.path"):
                critic = start(
                    read_tuned(saved["critic"], networks.critic.model, mesh, rng), config=config.critic_optimizer
                )
        elif networks.critic:
            head = placed_weights(networks.critic.model, mesh, "float32").trained["score"]
            trained, frozen = ({name: tree for name, tree in part.items() if name != "head"} for part in weights)
            trained = copied(trained, "float32") | {"score": trace_zeros(head).lower().compile()()}
            critic = start(Weights(trained, frozen), config=config.critic_optimizer)
        return TrainState(start(weights, config=config.optimizer), critic, reference, teacher, progress)


def write_state(folder: Path, state: TrainState, config: Config, networks: Networks) -> None:
    """Fills `folder` with the run's result as an Orbax model, and with the rest of the state beside it."""
    trees = _stored_trees(state, config)
    networks.saved["model"].write_trained(folder, trees.pop("params"), networks.policy.model.tuning)
    for name, tree in trees.items():
        orbax.write_tree(folder / name, tree)
    folders.write_json(folder / "progress.json", dataclasses.asdict(state.progress))


def restore_state(folder: Path, state: TrainState, config: Config, dtype: str) -> TrainState:
    """Replaces what a checkpoint keeps of an initial state, whose arrays are given up."""
    trees = {}
    for name, tree in _stored_trees(state, config).items():
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), tree)
        jax.tree.map(lambda leaf: leaf.delete(), tree)
        trees[name] = orbax.read_tree(folder / name, shapes, dtype if name == "reference" else None)

    def restored(learner: Learner, params: Params, optimizer: str, average: Params | None = None) -> Learner:
        jax.tree.map(lambda leaf: leaf.delete(), learner.cast)
        cast = learner.cast and copied(params, dtype)
        return Learner(params, cast, average, trees.get(optimizer, learner.optimizer), learner.frozen)

    try:
        progress = pydantic.TypeAdapter(Progress).validate_python(folders.read_json(folder / "progress.json"))
    except pydantic.ValidationError as error:
        raise FolderError(f"{folder / 'progress.json'} is damaged: {' '.join(str(error).split())}") from None
    average = trees["params"] if "policy" in trees else None
    return state.replace(
        policy=restored(state.policy, trees.get("policy", trees["params"]), "optimizer", average),
        critic=state.critic and restored(state.critic, trees["critic"], "critic_optimizer"),
        reference=trees.get("reference", state.reference),
        progress=progress,
    )


def _stored_trees(state: TrainState, config: Config) -> dict[str, Any]:
    trees = {
        "params": state.policy.result.trained,
        "policy": state.policy.average and state.policy.params,
        "optimizer": state.policy.optimizer,
        "critic": state.critic and state.critic.params,
        "critic_optimizer": state.critic and state.critic.optimizer,
        "reference": state.reference if config.algorithm.reference_sync_every else None,
    }
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}


def with_synced_reference(state: TrainState, config: Config) -> TrainState:
    """Moves the reference towards the policy (TR-DPO, arXiv:2404.09656)."""
    reference = _mixed(state.policy.params, on_device(state.reference), config.algorithm.reference_sync_mix)
    return state.replace(reference=on_host(reference) if config.update.offload_frozen else reference)


@jax.jit
def _mixed(policy: Params, reference: Params, share: float) -> Params:
    mixed = optax.incremental_update(policy, optax.tree.cast_like(reference, policy), share)
    return optax.tree.cast_like(mixed, reference)


def sampler_copy(weights: Weights, mesh: Mesh) -> Params:
    """Returns the parameters in the sampler's layout. Frozen ones have it already, as do all without `fsdp`."""
    with explaining_memory("gathering the sampler's weights", "raise mesh.tensor"):
        return weights._replace(
            trained=weights.trained if mesh.shape["fsdp"] == 1 else _gather(weights.trained, mesh)
        ).whole


@functools.partial(jax.jit, static_argnums=1)
def _gather(params: Params, mesh: Mesh) -> Params:
    return jax.lax.with_sharding_constraint(params, parameter_shardings(params, mesh, for_sampling=True))
