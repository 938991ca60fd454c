"""One step of training, for every algorithm: make a lesson, and learn it."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms.advantages import Advantages
from jaxrl.algorithms.group_logs import group_records
from jaxrl.algorithms.rl import Experience, RLAlgorithm
from jaxrl.algorithms.sft import Replay, replay, supervised_lesson, with_pretraining
from jaxrl.algorithms.trajectories import text_metrics, trajectory_records
from jaxrl.checkpoint.state import read_progress, read_result
from jaxrl.config.sections import Config
from jaxrl.data.sft import SFTExample
from jaxrl.evaluation.evaluator import evaluate_policy
from jaxrl.evaluation.results import EvalResult
from jaxrl.job.job import EvaluationJob, Job
from jaxrl.models.trainable import SplitParams
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rewards.manager import TrainerState
from jaxrl.sharding.devices import GIB, oom_hint
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.sharding.signals import SIGNALS
from jaxrl.training.precompile import compile_ahead
from jaxrl.training.run_folder import RunFolder
from jaxrl.workers.memory_plan import SHRINK_THE_JOB, check_plan, plan_memory, usual_workload
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.model_state import copied
from jaxrl.workers.progress import Progress, RngStream, StepSchedule
from jaxrl.workers.state import TrainState, initial_state, with_synced_reference
from jaxrl.workers.update import Descent, Metrics, TrainBatch, gradient

logger = logging.getLogger(__name__)


class Trainer:
    _own_batch: Callable[[Stopwatch], TrainBatch] | None = None

    def __init__(self, job: Job, folder: RunFolder, models: ModelSet | None = None, *, will_train: bool = False):
        """Loads the models, and then the folder's last checkpoint if it has one.

        If it `will_train`, a step's programs compile meanwhile.
        """
        self.job = job
        config = job.config
        self.schedule = StepSchedule(config, len(job.stream.rows))
        self.models = models or ModelSet.open(config, job.device)
        self.plan = plan_memory(
            config, self.models, usual_workload(config, job.stream.length_sample), job.mesh, job.device
        )
        check_plan(config, self.plan)
        folder.check_inputs(job, self.models)
        if self.plan.peak > job.device.memory:
            sizes = self.plan.peak / GIB, job.device.memory / GIB
            logger.warning("This needs about %.1f GiB a device, of %.1f; if it fails, %s.", *sizes, SHRINK_THE_JOB)
        if will_train and not folder.checkpoints.step:
            compile_ahead(job, self.models, self.plan)
        job.reward_manager.load(sum(self.plan.always.values()))
        self.state = folder.restored(initial_state(config, self.models, job.mesh), self.models)

    def step(self) -> TrainBatch:
        """Returns the lesson without its minibatches, and with all of the step's metrics."""
        stopwatch = Stopwatch()
        with stopwatch("time/step"), oom_hint("updating", self.plan.update_advice):
            train_batch = self._with_pretraining((self._own_batch or self._prepare)(stopwatch))
            SIGNALS.check()
            state, metrics = self._learn(train_batch)
            SIGNALS.hold()  # Until the step is logged.
            self.state = jax.block_until_ready(state)
        times = stopwatch.seconds
        metrics = train_batch.metrics | metrics | times
        metrics["time/update"] = times["time/step"] - times.get("time/rollout", 0) - times.get("time/reward", 0)
        metrics["speed/tokens_per_second"] = metrics["data/tokens"] / times["time/step"]
        metrics["data/epoch"] = self.schedule.epoch(state.progress)
        return dataclasses.replace(train_batch, policy=[], critic=[], metrics=metrics)

    @contextlib.contextmanager
    def taught_by(self, prepare: Callable[[Stopwatch], TrainBatch] | None) -> Iterator[None]:
        """A loop of the user's own has done a step's earlier parts already, and has its lesson."""
        self._own_batch = prepare
        try:
            yield
        finally:
            self._own_batch = None

    def measure(self, train_batch: TrainBatch) -> Metrics:
        """Returns the means over the policy's minibatches, all at the present weights."""
        key = train_batch.progress.key(RngStream.POLICY_DROPOUT)
        found = []
        with oom_hint("updating", self.plan.update_advice):
            for index, (terms, has_tokens) in enumerate(self._with_pretraining(train_batch).policy):
                if has_tokens:
                    found.append(gradient(self.state.policy, terms, jax.random.fold_in(key, index))[1])
        names = dict.fromkeys(name for metrics in found for name in metrics)
        means = {name: float(np.mean([it[name] for it in found if name in it])) for name in names}
        return {"loss": 0.0, "grad_norm": 0.0} | means

    def set_length(self, steps: int) -> None:
        config = self.job.config
        config = config.model_copy(update={"run": config.run.model_copy(update={"steps": steps})})
        self.job, self.schedule = (
            dataclasses.replace(self.job, config=config),
            dataclasses.replace(self.schedule, config=config),
        )

    def _with_pretraining(self, train_batch: TrainBatch) -> TrainBatch:
        stream = self.job.pretrain_stream
        return with_pretraining(train_batch, self.job, self.models, stream) if stream else train_batch

    def _prepare(self, stopwatch: Stopwatch) -> TrainBatch:
        if self.job.config.algorithm.is_supervised:
            return supervised_lesson(self.job, self.state.progress, self._replay)
        compile_ahead(self.job, self.models, self.plan)
        parts = self.explore(stopwatch)
        experience = parts.score(parts.sample())
        return self.train_batch(parts, experience, parts.advantages(experience))

    def explore(self, stopwatch: Stopwatch) -> RLAlgorithm:
        return RLAlgorithm(self.job, self.models, self.state, self.reward_state, stopwatch)

    def train_batch(self, parts: RLAlgorithm, experience: Experience, estimate: Advantages) -> TrainBatch:
        """Returns the lesson with what is logged of its samples."""
        job = self.job
        config = self.job.config
        selection = experience.selection
        train_batch = parts.train_batch(experience, estimate)
        if config.trajectories.text_metrics:
            train_batch.metrics.update(text_metrics(selection.drawn))
        if config.trajectories.save and self.schedule.is_due(config.trajectories.every, train_batch.progress):
            train_batch.trajectories.extend(trajectory_records(selection.kept, estimate, config, job.encoder))
        if config.monitoring.shows_groups_at(train_batch.progress.step) or self.schedule.is_finished(
            train_batch.progress
        ):
            train_batch.groups.extend(group_records(selection.kept, estimate, config, job.encoder))
        return train_batch

    def _replay(self, examples: Sequence[SFTExample]) -> Replay:
        return replay(self.job, self.models, examples, self.job.stream.length_sample.ids)

    def _learn(self, train_batch: TrainBatch) -> tuple[TrainState, Metrics]:
        config = self.job.config
        state = self.state
        progress = train_batch.progress
        metrics = Metrics()
        for name, prefix, updates in (("policy", "", train_batch.policy), ("critic", "critic/", train_batch.critic)):
            if updates:
                model_state, own = self._descent(name, progress)(getattr(state, name), updates)
                done: Any = {f"{name}_updates": getattr(progress, f"{name}_updates") + int(own["update/applied"])}
                state = state.replace(**{name: model_state})
                progress = dataclasses.replace(progress, **done)
                metrics |= {prefix + key: value for key, value in own.items()}
        every = config.algorithm.reference_sync_every
        if every and progress.step % every == 0:
            state = with_synced_reference(state, config)
        return state.replace(progress=progress), metrics

    def _descent(self, name: str, progress: Progress) -> Descent:
        config = self.job.config
        steps = self.schedule.total_steps(progress)
        is_policy = name == "policy"
        limits = {"approx_kl": config.algorithm.early_stop_kl, "importance_ratio": config.algorithm.early_stop_ratio}
        return Descent(
            config=config.optimizer if is_policy else config.critic_optimizer,
            mesh=self.job.mesh,
            offload=config.update.offload_optimizer,
            total_steps=steps - config.critic.warmup_steps * is_policy,
            updates_done=progress.policy_updates if is_policy else progress.critic_updates,
            key=progress.key(RngStream.POLICY_DROPOUT if is_policy else RngStream.CRITIC_DROPOUT),
            limits=limits if is_policy else {},
        )

    @property
    def result(self) -> SplitParams:
        """What the run would export now, as the model computes with it."""
        model_state = self.state.policy
        dtype = self.models.policy.model.dtype
        return (
            model_state.weights._replace(trained=copied(model_state.average, dtype))
            if model_state.average
            else model_state.weights
        )

    def evaluate(self, job: EvaluationJob | None = None, weights: SplitParams | None = None) -> EvalResult:
        """By default of the `result`, on the job's own sets."""
        policy = self.models.policy.for_evaluation()
        mesh = self.job.mesh
        params = policy.inference_model.params(weights or self.result, mesh)
        return evaluate_policy(job or self.job, policy, params, self.reward_state, self.bytes_while_serving)

    def evaluate_checkpoint(self, checkpoint: Path, job: EvaluationJob | None = None) -> EvalResult:
        """Of an earlier step of this run, whose weights are on the devices meanwhile beside the present ones."""
        policy = self.models.policy.for_evaluation()
        weights = read_result(checkpoint, self.result, self.models)
        reserved = self.bytes_while_serving + bytes_per_device(weights.trained)
        state = self._reward_state_at(read_progress(checkpoint))
        return evaluate_policy(
            job or self.job, policy, policy.inference_model.params(weights, self.job.mesh), state, reserved
        )

    @property
    def bytes_while_serving(self) -> int:
        """What each device holds while the `result` is sampled from."""
        copied_bytes = self.models.policy.for_evaluation().inference_model.copied_bytes(self.job.mesh)
        return sum(self.plan.always.values()) + self.plan.always["average"] + copied_bytes

    @property
    def resolved_config(self) -> Config:
        """The config with every automatic choice filled in."""
        config = self.job.config
        policy = self.models.policy
        sampler = self.plan.sampler
        update = self.plan.update
        chosen: dict[str, dict[str, Any]] = {
            "model": {
                "dtype": policy.model.dtype,
                "attention": policy.kernel,
                "expert_kernel": policy.model.expert_kernel,
            },
            "rollout": {"slots": sampler.slots, "cache_tokens": sampler.pages * sampler.page_size} if sampler else {},
            "update": {"pack_tokens": update.tokens, "remat": update.remat},
            "mesh": dict(self.job.mesh.shape),
        }
        sections = {name: getattr(config, name).model_copy(update=values) for name, values in chosen.items()}
        return config.model_copy(update=sections)

    @property
    def reward_state(self) -> TrainerState:
        return self._reward_state_at(self.state.progress)

    def _reward_state_at(self, progress: Progress) -> TrainerState:
        return TrainerState(progress.step, self.schedule.total_steps(progress), self.schedule.epoch(progress))
