"""Defines `TrainState`, all that a run holds from step to step, and builds its first value."""

import dataclasses
import functools

import jax
import optax
from flax import struct
from jax.sharding import Mesh

from jaxrl.config.sections import Config
from jaxrl.data.carried import Carried
from jaxrl.errors import ConfigError, error_prefix
from jaxrl.kernels.rounding import round_weights
from jaxrl.losses.statistics import ValueMoments
from jaxrl.models.decoder import placed_weights
from jaxrl.models.trainable import Params, SplitParams
from jaxrl.sharding.compilation import trace_zeros
from jaxrl.sharding.devices import on_device, on_host, oom_hint
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.trainable import read_tuned
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.model_state import ModelState, copy_as
from jaxrl.workers.progress import Progress, RngStream


class TrainState(struct.PyTreeNode):
    """All models' weights and optimiser state, and the progress. Random keys follow from that, so none is stored."""

    policy: ModelState
    critic: ModelState | None
    reference: Params | None
    """The policy's trained weights as they were at first. The frozen ones are shared."""
    teacher: SplitParams | None
    progress: Progress = struct.field(pytree_node=False)
    carried: Carried = struct.field(pytree_node=False, default=())

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_whole(self) -> bool:
        """False if an update was cut short: the optimiser donates the old arrays one by one."""
        return not any(leaf.is_deleted() for leaf in jax.tree.leaves(self))


def initial_state(config: Config, models: ModelSet, mesh: Mesh) -> TrainState:
    """Reads the models' weights, and sets up their optimisers."""
    progress = Progress.start(config)
    model = models.policy.model
    saved = models.saved
    rng = progress.rng(RngStream.ADAPTERS)
    offload = on_host if config.update.offload_frozen else lambda tree: tree
    start = functools.partial(ModelState.start, dtype=model.dtype, mesh=mesh, offload=config.update.offload_optimizer)
    teacher = None
    critic = None
    if models.teacher:
        with error_prefix("teacher.path"):
            teacher = offload(read_tuned(saved["teacher"], models.teacher.model, mesh, rng, dtype=None))
    weights = models.read_policy(mesh, rng)
    reference = offload(copy_as(weights.trained, model.dtype)) if models.has_reference(config) else None
    with oom_hint("setting up the optimiser", "raise mesh.fsdp, with more devices, or set lora.rank"):
        if models.critic and "critic" in saved:
            with error_prefix("critic.path"):
                critic = start(
                    read_tuned(saved["critic"], models.critic.model, mesh, rng), config=config.critic_optimizer
                )
            value_moments = _initial_value_moments(saved["critic"], config, progress)
            progress = dataclasses.replace(progress, value_moments=value_moments)
        elif models.critic:
            head = placed_weights(models.critic.model, mesh, "float32").trained["score"]
            trained = copy_as(_without_heads(weights.trained), "float32")
            zeros = trace_zeros(head).lower().compile()
            trained = trained | {"score": zeros()}
            critic = start(SplitParams(trained, _without_heads(weights.frozen)), config=config.critic_optimizer)
        policy = start(weights, config=config.optimizer)
        return TrainState(policy=policy, critic=critic, reference=reference, teacher=teacher, progress=progress)


def _without_heads(params: Params) -> Params:
    return {name: module for name, module in params.items() if name not in ("head", "draft")}


def _initial_value_moments(critic: SavedModel, config: Config, progress: Progress) -> ValueMoments:
    """Returns the statistics of returns that a saved critic starts with.

    A critic that was exported under `critic.value_norm` goes on in its units, until new returns outweigh them.
    """
    if "value_std" not in critic.config:
        return progress.value_moments
    if not config.critic.value_norm:
        raise ConfigError(f"critic.path: {critic.origin} predicts standardised returns. Set critic.value_norm.")
    mean = critic.config["value_mean"]
    std = critic.config["value_std"]
    weight = progress.value_moments.eps
    return ValueMoments(weight, weight * mean, weight * (std**2 + mean**2), eps=weight)


def with_synced_reference(state: TrainState, config: Config) -> TrainState:
    """Moves the reference towards the policy (TR-DPO, arXiv:2404.09656)."""
    share = config.algorithm.reference_sync_mix
    # Under one draw, a weight that was rounded back once would be so every time. A whole copy rounds as the policy.
    draw = state.step if share < 1 else 0
    reference = _mixed(state.policy.params, on_device(state.reference), share, draw)
    return state.replace(reference=on_host(reference) if config.update.offload_frozen else reference)


@jax.jit
def _mixed(policy: Params, reference: Params, share: float, draw: int) -> Params:
    mixed = optax.incremental_update(policy, optax.tree.cast_like(reference, policy), share)
    return jax.tree.map(lambda leaf, old: round_weights(leaf, old.dtype, draw), mixed, reference)
