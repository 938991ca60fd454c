"""Prepares a step of reinforcement learning: generate, score, estimate advantages, and split into minibatches.

GRPO, PPO, DAPO and the other presets all run this class. They differ only in their settings.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.algorithms.advantages import estimate_advantages, next_kl_coef
from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.algorithms.carry_over import CarryOver
from jaxrl.algorithms.filtering import filter_groups
from jaxrl.algorithms.group_logs import group_records
from jaxrl.algorithms.minibatches import policy_batches, shuffled_minibatches, value_batches
from jaxrl.algorithms.objective import PolicyObjective, ValueObjective
from jaxrl.algorithms.rollout_metrics import rollout_metrics, staleness_metrics
from jaxrl.algorithms.trajectories import trajectory_records
from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.prompts import PromptBatch
from jaxrl.models.trainable import SplitParams
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rewards.background import in_background
from jaxrl.rewards.remote import teacher_log_probs
from jaxrl.rewards.scores import with_forfeits
from jaxrl.rollout.engine import Engine
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import on_device
from jaxrl.sharding.mesh import batch_shards
from jaxrl.workers.memory_plan import MemoryPlan, plan_memory, rollout_workload
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.progress import Progress, RngStream
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Minibatch, TrainBatch


@dataclasses.dataclass(frozen=True)
class RLAlgorithm(Algorithm):
    carry_over: CarryOver = dataclasses.field(default_factory=CarryOver, kw_only=True)

    def prepare(self, state: TrainState, stopwatch: Stopwatch) -> TrainBatch:
        batch = self.generate(state, stopwatch)
        batch = self.score(state, batch, stopwatch)
        batch, progress = self.estimate_advantages(state, batch)
        return self.make_train_batch(batch, progress)

    def generate(
        self, state: TrainState, stopwatch: Stopwatch, prompts: PromptBatch[list[int]] | None = None
    ) -> RolloutBatch:
        """Samples a group for each of the data's next prompts, or for given `prompts` in their place.

        Best-of-n and dynamic sampling choose completions by their scores, so with them the batch is scored already.
        """
        config = self.job.config
        if not config.shaping.filters_completions:
            return self._generate_round(state, stopwatch, prompts, earlier=[])

        def scored_round(earlier: Sequence[RolloutBatch]) -> RolloutBatch:
            batch = self._generate_round(state, stopwatch, prompts, earlier)
            with self._scoring(state, batch, stopwatch) as wait_for_scores:
                return wait_for_scores()

        kept, generated = filter_groups(scored_round, config)
        return kept.with_metrics(rollout_metrics(generated, config))

    def score(self, state: TrainState, batch: RolloutBatch, stopwatch: Stopwatch) -> RolloutBatch:
        """Adds the rewards' scores, and the outputs of the reference, the teacher and the critic.

        The devices run those models while the rewards are at work.
        """
        with contextlib.ExitStack() as background:
            if batch.is_scored:
                forward_passes = self._start_forward_passes(state, self._actions(batch), background)
            else:
                wait_for_scores = background.enter_context(self._scoring(state, batch, stopwatch))
                forward_passes = self._start_forward_passes(state, self._actions(batch), background)
                batch = wait_for_scores()
                batch = batch.with_metrics(rollout_metrics(batch, self.job.config))
            outputs: dict[str, Any] = {field: wait() for field, wait in forward_passes.items()}
        return dataclasses.replace(batch, **outputs)

    def estimate_advantages(self, state: TrainState, batch: RolloutBatch) -> tuple[RolloutBatch, Progress]:
        """Adds `loss_mask`, `advantages` and `returns`. Also returns the progress with its statistics updated."""
        job = self.job
        recipes = list(map(job.reward_manager.recipe, batch.rows))
        actions, progress = estimate_advantages(
            job.config, self._actions(batch), state.progress, job.custom_estimator, recipes
        )
        batch = dataclasses.replace(
            batch,
            loss_mask=actions.loss_mask,
            advantages=actions.advantages,
            returns=actions.returns,
            metrics=actions.metrics,
        )
        return batch, progress

    def make_train_batch(self, batch: RolloutBatch, progress: Progress) -> TrainBatch:
        """Splits a batch that has its advantages into minibatches, and picks what is logged of it."""
        job = self.job
        config = job.config
        policy_minibatches, critic_minibatches = self._minibatches(self._actions(batch), progress)
        kl_coef, kl_metrics = next_kl_coef(config.algorithm, batch, progress.kl_coef)
        metrics = batch.metrics | kl_metrics
        if config.rollout.max_staleness or batch.is_replay:
            metrics |= staleness_metrics(batch, progress.step)
        progress = dataclasses.replace(progress.advanced(batch.data_position), kl_coef=kl_coef)

        logs_trajectories = config.trajectories.save and job.schedule.is_due(config.trajectories.every, progress)
        logs_groups = config.monitoring.shows_groups_at(progress.step) or job.schedule.is_finished(progress)
        return TrainBatch(
            policy=policy_minibatches,
            critic=critic_minibatches,
            progress=progress,
            metrics=metrics,
            carried=batch.carried,
            extras=batch.scores.extras,
            trajectories=trajectory_records(batch, config, job.encoder) if logs_trajectories else [],
            groups=group_records(batch, progress.step, config, job.encoder) if logs_groups else [],
        )

    def close(self) -> None:
        self.carry_over.close()

    def _actions(self, batch: RolloutBatch) -> RolloutBatch:
        """Returns the batch as the policy reads it. A language model's actions are its tokens; MemGen's may not be."""
        return batch

    def _generate_round(
        self,
        state: TrainState,
        stopwatch: Stopwatch,
        prompts: PromptBatch[list[int]] | None,
        earlier: Sequence[RolloutBatch],
    ) -> RolloutBatch:
        """Samples a group for each of `rollout.prompts` prompts, after any `earlier` rounds of dynamic sampling."""
        job = self.job
        progress = state.progress
        position = earlier[-1].data_position if earlier else progress.data_position
        make_engine = functools.partial(self._engine, state)
        if job.config.rollout.max_staleness:
            carried = earlier[-1].carried if earlier else state.carried
            # Nothing is admitted that no step would train on.
            later_steps = job.schedule.total_steps(progress) - progress.step - 1
            steps_ahead = max(min(job.config.rollout.max_staleness, later_steps), 0)
            key_for = functools.partial(_rollout_key, progress, len(earlier))
            with stopwatch("time/rollout"):
                return self.carry_over.generate(job, carried, position, steps_ahead, key_for, make_engine)

        if prompts is None:
            prompts, position = job.stream.take(position, job.config.rollout.prompts)
        else:
            position += job.config.rollout.prompts
        key = _rollout_key(progress, len(earlier))
        with stopwatch("time/rollout"):
            batch = job.generate(make_engine, job.config.sampled, prompts.rows, prompts.ids, key)
        return dataclasses.replace(batch, data_position=position, dropped=prompts.dropped, skipped=prompts.skipped)

    @contextlib.contextmanager
    def _scoring(
        self, state: TrainState, batch: RolloutBatch, stopwatch: Stopwatch
    ) -> Iterator[Callable[[], RolloutBatch]]:
        """Starts the rewards, and yields a function that waits for them and returns the scored batch."""
        job = self.job

        def scored_batch() -> RolloutBatch:
            with stopwatch("time/reward"):
                scores = with_forfeits(wait_for_scores(), batch.episode_results, job.config.scoring.zero_reward_total)
            return dataclasses.replace(batch, scores=scores, valid=np.ones(len(batch.lengths), bool))

        with contextlib.ExitStack() as background:
            with stopwatch("time/reward"):
                decoded_rows = map(job.encoder.with_decoded_images, batch.rows)
                rows = [row for row in decoded_rows for _ in range(batch.group_size)]
                scoring = job.reward_manager.started(
                    rows, batch.texts, batch.last_turn_ids, job.trainer_state(state.progress), batch.episode_results
                )
                wait_for_scores = background.enter_context(scoring)
            yield scored_batch

    def _start_forward_passes(
        self, state: TrainState, batch: RolloutBatch, background: contextlib.ExitStack
    ) -> dict[str, Callable[[], np.ndarray]]:
        """Starts the forward passes that the update needs. Returns a function to wait for each, by its field."""
        job = self.job
        plan = self._memory_plan(batch.prompt_ids, batch)
        policy = ModelRunner(self.models.policy, plan.update, job.mesh)
        pending: dict[str, Callable[[], np.ndarray]] = {}
        if job.remote_teacher:
            request = functools.partial(teacher_log_probs, job.remote_teacher, batch)
            wait_for_teacher = background.enter_context(in_background(request))
            pending["teacher_log_probs"] = lambda: _rows_of_all_hosts(wait_for_teacher)
        if needs_old_log_probs(job.config, self.models):
            pending["old_log_probs"] = policy.compute_outputs(state.policy.weights, batch)
        reference = state.policy.weights._replace(trained=on_device(state.reference))
        # The reference and the teacher choose their own experts.
        unrouted = batch if batch.routing is None else dataclasses.replace(batch, routing=None)
        if job.config.algorithm.kl_coef or self.models.loss_reads_reference:
            pending["ref_log_probs"] = policy.compute_outputs(reference, unrouted)
        if job.config.algorithm.teaches_itself:
            weights = reference if job.config.teacher.weights == "reference" else state.policy.weights
            hinted = dataclasses.replace(unrouted, prompt_ids=list(map(job.hinted_ids, batch.rows)))
            sizes = self._memory_plan(hinted.prompt_ids, hinted).update
            pending |= self._start_teacher(ModelRunner(self.models.policy, sizes, job.mesh), weights, hinted)
        if self.models.teacher and plan.teacher:
            teacher = ModelRunner(self.models.teacher, plan.teacher, job.mesh)
            pending |= self._start_teacher(teacher, on_device(state.teacher), batch)
        if state.critic:
            pending["values"] = self._critic_runner(plan).compute_outputs(state.critic.weights, self._for_critic(batch))
        return pending

    def _start_teacher(
        self, teacher: ModelRunner, weights: SplitParams, batch: RolloutBatch
    ) -> dict[str, Callable[[], np.ndarray]]:
        if k := self.models.policy.teacher_width:
            return {"teacher_top": teacher.compute_likeliest(weights, batch, k)}
        return {"teacher_log_probs": teacher.compute_outputs(weights, batch)}

    def _minibatches(self, batch: RolloutBatch, progress: Progress) -> tuple[list[Minibatch], list[Minibatch]]:
        """Returns the policy's minibatches and the critic's, which hold the same episodes."""
        job = self.job
        config = job.config
        plan = self._memory_plan(batch.prompt_ids, batch)
        splits = shuffled_minibatches(config, progress.rng(RngStream.SHUFFLE))
        has_tokens = [bool(batch.loss_mask[episodes].any()) for episodes in splits]
        shards = batch_shards(job.mesh)

        policy_terms = []
        if progress.step >= config.critic.warmup_steps:
            runner = ModelRunner(self.models.policy, plan.update, job.mesh)
            objective = PolicyObjective.of(config, job.custom_loss, is_replay=batch.is_replay)
            for loss_inputs, wanted in policy_batches(config, batch, progress.kl_coef, splits, shards, progress.step):
                policy_terms.append([LossTerm(runner, objective, batch, loss_inputs, wanted)])
        critic_terms = []
        if batch.values is not None:
            runner = self._critic_runner(plan)
            value_objective = ValueObjective(config.critic.value_clip)
            critic_batch = self._for_critic(batch)
            for value_inputs, wanted in value_batches(config, batch, splits, shards):
                critic_terms.append([LossTerm(runner, value_objective, critic_batch, value_inputs, wanted)])
        return list(map(Minibatch, policy_terms, has_tokens)), list(map(Minibatch, critic_terms, has_tokens))

    def _for_critic(self, batch: RolloutBatch) -> RolloutBatch:
        """Adds a token to completions that were cut off, to bootstrap from: a value comes before its token."""
        if not self.job.config.algorithm.bootstrap_truncated:
            return batch
        token_ids = np.pad(batch.token_ids, ((0, 0), (0, 1)))
        return RolloutBatch(batch.prompt_ids, token_ids, batch.lengths + batch.truncated)

    def _critic_runner(self, plan: MemoryPlan) -> ModelRunner:
        assert self.models.critic and plan.critic
        return ModelRunner(self.models.critic, plan.critic, self.job.mesh)

    def _engine(self, state: TrainState, prompt_ids: Sequence[Sequence[int]]) -> Engine:
        job = self.job
        sizes = self._memory_plan(prompt_ids).engine
        assert sizes is not None
        decode_step = self.models.policy.decode_step
        params = decode_step.inference_model.params(state.policy.weights, job.mesh)
        return Engine(
            decode_step,
            params,
            job.mesh,
            job.stops,
            sizes,
            policy_version=state.step,
            keep_features=True,
            in_lockstep=job.in_lockstep,
        )

    def _memory_plan(self, prompt_ids: Sequence[Sequence[int]], batch: RolloutBatch | None = None) -> MemoryPlan:
        """Chooses sizes for this step, which may have longer prompts than the run was planned for."""
        job = self.job
        workload = rollout_workload(job.config, max(map(len, prompt_ids)), job.stream.length_sample.ids, batch)
        return plan_memory(job.config, self.models, workload, job.mesh, job.device)


def _rollout_key(progress: Progress, earlier_rounds: int, steps_ahead: int = 0) -> PRNGKeyArray:
    """Returns the key for a step's rollout, which is the same if an earlier step begins it."""
    if earlier_rounds:
        key = jax.random.fold_in(progress.key(RngStream.REFILL), earlier_rounds)
        return jax.random.fold_in(key, steps_ahead) if steps_ahead else key
    return dataclasses.replace(progress, step=progress.step + steps_ahead).key(RngStream.ROLLOUT)


def needs_old_log_probs(config: Config, models: ModelSet) -> bool:
    """Returns whether old log-probs take a forward pass before the update. Otherwise the update's own gives them."""
    algorithm = config.algorithm
    policy_drifts = algorithm.updates_per_step > 1 or models.policy.model.tuning.dropout
    has_teacher_advantage = algorithm.has_teacher and not algorithm.distill_top_k
    return bool(policy_drifts or algorithm.has_kl_reward or algorithm.kl_target or has_teacher_advantage)


def _rows_of_all_hosts(wait_for_local_rows: Callable[[], Any]) -> np.ndarray:
    return np.array([row for rows in multihost.gather(wait_for_local_rows) for row in rows], np.float32)
