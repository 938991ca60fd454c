"""Prepares steps on pairs of a chosen and a rejected completion: DPO, IPO and the training of reward models."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxrl.algorithms.sft import SFTAlgorithm
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.pairs import PairExample, stack_pairs
from jaxrl.losses.aggregation import episode_weights
from jaxrl.losses.preference import PAIR_LOSSES, PairScores, centering_loss
from jaxrl.models.trainable import SplitParams
from jaxrl.sharding.devices import on_device
from jaxrl.workers.memory_plan import example_workload, plan_memory
from jaxrl.workers.policy import Critic, Policy
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Metrics

# Before DPO's first update all scores are 0 but for rounding, which should rank no pair.
_ROUNDING = 1e-4


class PairBatch(NamedTuple):
    """The inputs of the loss, with a row for each pair: the chosen side's tokens, and then the rejected side's."""

    mask: ArrayLike
    is_chosen: ArrayLike
    ref_log_probs: ArrayLike | None
    """None for a reward model."""
    margin: ArrayLike
    is_tie: ArrayLike
    """Whether the sides are equal. They lie at different places of a pack, so in bfloat16 their scores may not be."""
    weight: ArrayLike
    metric_weight: ArrayLike


@dataclasses.dataclass(frozen=True)
class PairObjective:
    """The mean loss of pairs, from a policy's log-probs or a reward model's scores."""

    loss: str
    beta: float
    centering_coef: float

    @classmethod
    def of(cls, algorithm: AlgorithmConfig) -> "PairObjective":
        return cls(
            algorithm.loss, 1.0 if algorithm.trains_reward_model else algorithm.kl_coef, algorithm.centering_coef
        )

    def __call__(self, outputs: Any, batch: PairBatch) -> dict[str, Array]:
        per_pair = self.per_pair(jax.tree.leaves(outputs)[0], batch)
        means = {f"pairs/{name}": jnp.sum(values * batch.weight) for name, values in per_pair.items()}
        return {"loss": means["pairs/loss"]} | means

    def per_pair(self, per_token: Array, batch: PairBatch) -> dict[str, Array]:
        if batch.ref_log_probs is not None:
            per_token = per_token - batch.ref_log_probs
        chosen = jnp.logical_and(batch.mask, batch.is_chosen)
        rejected = jnp.logical_and(batch.mask, ~chosen)
        pairs = PairScores(
            chosen=jnp.where(chosen, per_token, 0.0).sum(1),
            rejected=jnp.where(rejected, per_token, 0.0).sum(1),
            chosen_tokens=chosen.sum(1),
            rejected_tokens=rejected.sum(1),
            margin=jnp.asarray(batch.margin),
        )
        return {
            "loss": PAIR_LOSSES[self.loss](pairs, self.beta) + self.centering_coef * centering_loss(pairs),
            "accuracy": jnp.where(batch.is_tie, False, pairs.chosen - pairs.rejected > _ROUNDING),
            "margin": self.beta * (pairs.chosen - pairs.rejected),
            "chosen_reward": self.beta * pairs.chosen,
            "rejected_reward": self.beta * pairs.rejected,
        }


_per_pair = jax.jit(PairObjective.per_pair, static_argnums=0)


class PreferenceAlgorithm(SFTAlgorithm):
    def loss_term(self, state: TrainState, examples: Sequence[Any]) -> LossTerm:
        batch, runner = self._read_pairs(examples)
        objective = PairObjective.of(self.job.config.algorithm)
        loss_inputs = _loss_inputs(state, examples, batch, runner)
        return LossTerm(runner, objective, batch, loss_inputs, wanted=batch.lengths > 0)

    def tokens_in(self, batch: RolloutBatch) -> int:
        return int(batch.lengths.sum())

    def totals(self, state: TrainState, weights: SplitParams, examples: Sequence[Any]) -> tuple[Metrics, int]:
        per_pair = self.measure(state, weights, examples)
        return {name: float(values.sum()) for name, values in per_pair.items()}, len(examples)

    def measure(self, state: TrainState, weights: SplitParams, pairs: Sequence[PairExample]) -> dict[str, np.ndarray]:
        """Returns each pair's loss, rewards and the like under `weights`. It takes up to a step's worth of pairs."""
        term = self.loss_term(state, pairs)
        outputs = term.runner.compute_outputs(weights, term.rollout)()
        return jax.device_get(_per_pair(term.objective, outputs, term.loss_inputs))

    def _read_pairs(self, pairs: Sequence[PairExample]) -> tuple[RolloutBatch, ModelRunner]:
        job = self.job
        workload = example_workload(pairs, job.stream.length_sample.ids, job.config.rollout.prompts)
        sizes = plan_memory(job.config, self.models, workload, job.mesh, job.device).update
        policy = self.models.policy
        network: Policy | Critic = policy
        if job.config.algorithm.trains_reward_model:
            network = Critic(policy.model, policy.kernel, policy.balance_coef)
        return stack_pairs(pairs, workload.completion_width), ModelRunner(network, sizes, job.mesh)


def _loss_inputs(
    state: TrainState, pairs: Sequence[PairExample], batch: RolloutBatch, runner: ModelRunner
) -> PairBatch:
    assert batch.splits is not None
    ref_log_probs = None
    if state.reference:
        reference = state.policy.weights._replace(trained=on_device(state.reference))
        ref_log_probs = runner.compute_outputs(reference, batch)()
    return PairBatch(
        mask=batch.loss_mask,
        is_chosen=np.arange(batch.loss_mask.shape[1]) < batch.splits[:, None],
        ref_log_probs=ref_log_probs,
        margin=np.array([pair.margin for pair in pairs], np.float32),
        is_tie=np.array([pair.is_tie for pair in pairs]),
        weight=np.full(len(pairs), 1 / len(pairs), np.float32),
        metric_weight=episode_weights(batch.loss_mask.sum(1)),
    )
