"""One step of training, for every algorithm: make a lesson, and learn it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.config.sections import Config
from jaxrl.models.tuning import Weights
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rewards.scorer import TrainerState
from jaxrl.sharding.devices import GIB, explaining_memory
from jaxrl.training.advantages import Advantages
from jaxrl.training.checkpoint import restore_state
from jaxrl.training.evaluation import evaluate_policy
from jaxrl.training.imitation import supervised_lesson, with_pretraining
from jaxrl.training.job import EvaluationJob, Job
from jaxrl.training.learner import copied
from jaxrl.training.networks import Networks
from jaxrl.training.plan import SHRINK_THE_JOB, check_plan, make_plan, usual_workload
from jaxrl.training.progress import Clock, Purpose
from jaxrl.training.reinforcement import Experience, Exploration
from jaxrl.training.results import Evaluation
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.state import TrainState, initial_state, with_synced_reference
from jaxrl.training.stopping import SIGNALS
from jaxrl.training.trajectories import text_metrics, trajectories
from jaxrl.training.update import Descent, Lesson, Metrics

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(self, job: Job, folder: RunFolder, networks: Networks | None = None):
        """Loads the models, and then the folder's last checkpoint if it has one."""
        self.job, config = job, job.config
        self.clock = Clock(config, len(job.stream.rows))
        self.networks = networks or Networks.open(config, job.device)
        self.plan = make_plan(config, self.networks, usual_workload(config, job.stream.survey), job.mesh, job.device)
        check_plan(config, self.plan)
        if self.plan.peak > job.device.memory:
            sizes = self.plan.peak / GIB, job.device.memory / GIB
            logger.warning("This needs about %.1f GiB a device, of %.1f; if it fails, %s.", *sizes, SHRINK_THE_JOB)
        job.scorer.load(sum(self.plan.always.values()))
        self.state = initial_state(config, self.networks, job.mesh)
        if folder.latest:
            self.state = restore_state(folder.latest, self.state, config, self.networks)

    def step(self, prepare: Callable[[Stopwatch], Lesson] | None = None) -> Lesson:
        """Returns the lesson without its minibatches, and with all of the step's metrics.

        A loop of the user's own has done the earlier parts by then, and passes what `prepare`s their lesson.
        """
        job, stopwatch = self.job, Stopwatch()
        with stopwatch("time/step"), explaining_memory("updating", self.plan.update_advice):
            lesson = (prepare or self._prepare)(stopwatch)
            if job.pretrain_stream:
                lesson = with_pretraining(lesson, job, self.networks, job.pretrain_stream)
            state, metrics = self._learn(lesson)
            SIGNALS.hold()  # Until the step is logged.
            self.state = jax.block_until_ready(state)
        times = stopwatch.seconds
        metrics = lesson.metrics | metrics | times
        metrics["time/update"] = times["time/step"] - times.get("time/rollout", 0) - times.get("time/reward", 0)
        metrics["speed/tokens_per_second"] = metrics["data/tokens"] / times["time/step"]
        metrics["data/epoch"] = self.clock.epoch(state.progress)
        return dataclasses.replace(lesson, policy=[], critic=[], metrics=metrics)

    def _prepare(self, stopwatch: Stopwatch) -> Lesson:
        if self.job.config.algorithm.is_supervised:
            return self._imitate()
        parts = self.explore(stopwatch)
        experience = parts.score(parts.sample())
        return self.lesson(parts, experience, parts.advantages(experience))

    def explore(self, stopwatch: Stopwatch) -> Exploration:
        return Exploration(self.job, self.networks, self.state, self.reward_state, stopwatch)

    def lesson(self, parts: Exploration, experience: Experience, estimate: Advantages) -> Lesson:
        """Returns the lesson with what is logged of its samples."""
        job, config, selection = self.job, self.job.config, experience.selection
        lesson = parts.lesson(experience, estimate)
        if config.trajectories.text_metrics:
            lesson.metrics.update(text_metrics(selection.drawn))
        if config.trajectories.save and self.clock.is_due(config.trajectories.every, lesson.progress):
            lesson.trajectories.extend(trajectories(selection.kept, estimate, config, job.encoder))
        return lesson

    def _imitate(self) -> Lesson:
        return supervised_lesson(self.job, self.networks, self.state.progress)

    def _learn(self, lesson: Lesson) -> tuple[TrainState, Metrics]:
        config, state, progress, metrics = self.job.config, self.state, lesson.progress, Metrics()
        algorithm, steps = config.algorithm, self.clock.total_steps(progress)
        descent = functools.partial(Descent, mesh=self.job.mesh, offload=config.update.offload_optimizer)
        if lesson.policy:
            policy, metrics = descent(
                config=config.optimizer,
                total_steps=steps - config.critic.warmup_steps,
                updates_done=progress.policy_updates,
                key=progress.key(Purpose.POLICY_DROPOUT),
                limits={"approx_kl": algorithm.early_stop_kl, "importance_ratio": algorithm.early_stop_ratio},
            )(state.policy, lesson.policy)
            done = progress.policy_updates + int(metrics["update/applied"])
            state, progress = state.replace(policy=policy), dataclasses.replace(progress, policy_updates=done)
        if state.critic:
            critic, its_metrics = descent(
                config=config.critic_optimizer,
                total_steps=steps,
                updates_done=progress.critic_updates,
                key=progress.key(Purpose.CRITIC_DROPOUT),
            )(state.critic, lesson.critic)
            metrics |= {f"critic/{name}": value for name, value in its_metrics.items()}
            done = progress.critic_updates + int(its_metrics["update/applied"])
            state, progress = state.replace(critic=critic), dataclasses.replace(progress, critic_updates=done)
        if algorithm.reference_sync_every and progress.step % algorithm.reference_sync_every == 0:
            state = with_synced_reference(state, config)
        return state.replace(progress=progress), metrics

    @property
    def result(self) -> Weights:
        """What the run would export now, as the model computes with it."""
        learner, dtype = self.state.policy, self.networks.policy.model.dtype
        return learner.weights._replace(trained=copied(learner.average, dtype)) if learner.average else learner.weights

    def evaluate(self, job: EvaluationJob | None = None, weights: Weights | None = None) -> Evaluation:
        """By default of the `result`, on the job's own sets."""
        policy, mesh = self.networks.policy.for_evaluation(), self.job.mesh
        reserved = sum(self.plan.always.values()) + self.plan.always["average"] + policy.served.copied_bytes(mesh)
        params = policy.served.params(weights or self.result, mesh)
        return evaluate_policy(job or self.job, policy, params, self.reward_state, reserved)

    @property
    def resolved_config(self) -> Config:
        """The config with every automatic choice filled in."""
        config, policy, sampler, update = self.job.config, self.networks.policy, self.plan.sampler, self.plan.update
        chosen: dict[str, dict[str, Any]] = {
            "model": {"dtype": policy.model.dtype, "attention": policy.kernel},
            "rollout": {"slots": sampler.slots, "cache_tokens": sampler.pages * sampler.page_size} if sampler else {},
            "update": {"pack_tokens": update.shapes[0].tokens, "remat": update.remat},
            "mesh": dict(self.job.mesh.shape),
        }
        sections = {name: getattr(config, name).model_copy(update=values) for name, values in chosen.items()}
        return config.model_copy(update=sections)

    @property
    def reward_state(self) -> TrainerState:
        progress = self.state.progress
        return TrainerState(progress.step, self.clock.total_steps(progress), self.clock.epoch(progress))
