"""One step of training, for every algorithm: make a lesson, and learn it."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.examples import Example
from jaxrl.models.tuning import Weights
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rewards.scorer import TrainerState
from jaxrl.sharding.devices import GIB, explaining_memory
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.sharding.stopping import SIGNALS
from jaxrl.training.advantages import Advantages
from jaxrl.training.checkpoint import read_progress, read_result
from jaxrl.training.compilation import compile_ahead
from jaxrl.training.evaluation import evaluate_policy
from jaxrl.training.imitation import Replay, replay, supervised_lesson, with_pretraining
from jaxrl.training.job import EvaluationJob, Job
from jaxrl.training.learner import copied
from jaxrl.training.networks import Networks
from jaxrl.training.plan import SHRINK_THE_JOB, check_plan, make_plan, usual_workload
from jaxrl.training.progress import Clock, Progress, Purpose
from jaxrl.training.reinforcement import Experience, Exploration
from jaxrl.training.results import Evaluation
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.showcase import showcase
from jaxrl.training.state import TrainState, initial_state, with_synced_reference
from jaxrl.training.trajectories import text_metrics, trajectories
from jaxrl.training.update import Descent, Lesson, Metrics, gradient

logger = logging.getLogger(__name__)


class Trainer:
    _own_lesson: Callable[[Stopwatch], Lesson] | None = None

    def __init__(self, job: Job, folder: RunFolder, networks: Networks | None = None, *, will_train: bool = False):
        """Loads the models, and then the folder's last checkpoint if it has one.

        If it `will_train`, a step's programs compile meanwhile.
        """
        self.job, config = job, job.config
        self.clock = Clock(config, len(job.stream.rows))
        self.networks = networks or Networks.open(config, job.device)
        self.plan = make_plan(config, self.networks, usual_workload(config, job.stream.survey), job.mesh, job.device)
        check_plan(config, self.plan)
        folder.check_inputs(job, self.networks)
        if self.plan.peak > job.device.memory:
            sizes = self.plan.peak / GIB, job.device.memory / GIB
            logger.warning("This needs about %.1f GiB a device, of %.1f; if it fails, %s.", *sizes, SHRINK_THE_JOB)
        if will_train and not folder.shelf.step:
            compile_ahead(job, self.networks, self.plan)
        job.scorer.load(sum(self.plan.always.values()))
        self.state = folder.restored(initial_state(config, self.networks, job.mesh), self.networks)

    def step(self) -> Lesson:
        """Returns the lesson without its minibatches, and with all of the step's metrics."""
        stopwatch = Stopwatch()
        with stopwatch("time/step"), explaining_memory("updating", self.plan.update_advice):
            lesson = self._with_pretraining((self._own_lesson or self._prepare)(stopwatch))
            SIGNALS.check()
            state, metrics = self._learn(lesson)
            SIGNALS.hold()  # Until the step is logged.
            self.state = jax.block_until_ready(state)
        times = stopwatch.seconds
        metrics = lesson.metrics | metrics | times
        metrics["time/update"] = times["time/step"] - times.get("time/rollout", 0) - times.get("time/reward", 0)
        metrics["speed/tokens_per_second"] = metrics["data/tokens"] / times["time/step"]
        metrics["data/epoch"] = self.clock.epoch(state.progress)
        return dataclasses.replace(lesson, policy=[], critic=[], metrics=metrics)

    @contextlib.contextmanager
    def taught_by(self, prepare: Callable[[Stopwatch], Lesson] | None) -> Iterator[None]:
        """A loop of the user's own has done a step's earlier parts already, and has its lesson."""
        self._own_lesson = prepare
        try:
            yield
        finally:
            self._own_lesson = None

    def measure(self, lesson: Lesson) -> Metrics:
        """Returns the means over the policy's minibatches, all at the present weights."""
        key, found = lesson.progress.key(Purpose.POLICY_DROPOUT), []
        with explaining_memory("updating", self.plan.update_advice):
            for index, (terms, has_tokens) in enumerate(self._with_pretraining(lesson).policy):
                if has_tokens:
                    found.append(gradient(self.state.policy, terms, jax.random.fold_in(key, index))[1])
        names = dict.fromkeys(name for metrics in found for name in metrics)
        means = {name: float(np.mean([it[name] for it in found if name in it])) for name in names}
        return {"loss": 0.0, "grad_norm": 0.0} | means

    def set_length(self, steps: int) -> None:
        config = self.job.config
        config = config.model_copy(update={"run": config.run.model_copy(update={"steps": steps})})
        self.job, self.clock = (
            dataclasses.replace(self.job, config=config),
            dataclasses.replace(self.clock, config=config),
        )

    def _with_pretraining(self, lesson: Lesson) -> Lesson:
        stream = self.job.pretrain_stream
        return with_pretraining(lesson, self.job, self.networks, stream) if stream else lesson

    def _prepare(self, stopwatch: Stopwatch) -> Lesson:
        if self.job.config.algorithm.is_supervised:
            return supervised_lesson(self.job, self.state.progress, self._replay)
        compile_ahead(self.job, self.networks, self.plan)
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
        if config.monitoring.shows_groups_at(lesson.progress.step) or self.clock.is_finished(lesson.progress):
            lesson.groups.extend(showcase(selection.kept, estimate, config, job.encoder))
        return lesson

    def _replay(self, examples: Sequence[Example]) -> Replay:
        return replay(self.job, self.networks, examples, self.job.stream.survey.ids)

    def _learn(self, lesson: Lesson) -> tuple[TrainState, Metrics]:
        config, state, progress, metrics = self.job.config, self.state, lesson.progress, Metrics()
        for name, prefix, updates in (("policy", "", lesson.policy), ("critic", "critic/", lesson.critic)):
            if updates:
                learner, own = self._descent(name, progress)(getattr(state, name), updates)
                done: Any = {f"{name}_updates": getattr(progress, f"{name}_updates") + int(own["update/applied"])}
                state, progress = state.replace(**{name: learner}), dataclasses.replace(progress, **done)
                metrics |= {prefix + key: value for key, value in own.items()}
        every = config.algorithm.reference_sync_every
        if every and progress.step % every == 0:
            state = with_synced_reference(state, config)
        return state.replace(progress=progress), metrics

    def _descent(self, name: str, progress: Progress) -> Descent:
        config, steps, is_policy = self.job.config, self.clock.total_steps(progress), name == "policy"
        limits = {"approx_kl": config.algorithm.early_stop_kl, "importance_ratio": config.algorithm.early_stop_ratio}
        return Descent(
            config=config.optimizer if is_policy else config.critic_optimizer,
            mesh=self.job.mesh,
            offload=config.update.offload_optimizer,
            total_steps=steps - config.critic.warmup_steps * is_policy,
            updates_done=progress.policy_updates if is_policy else progress.critic_updates,
            key=progress.key(Purpose.POLICY_DROPOUT if is_policy else Purpose.CRITIC_DROPOUT),
            limits=limits if is_policy else {},
        )

    @property
    def result(self) -> Weights:
        """What the run would export now, as the model computes with it."""
        learner, dtype = self.state.policy, self.networks.policy.model.dtype
        return learner.weights._replace(trained=copied(learner.average, dtype)) if learner.average else learner.weights

    def evaluate(self, job: EvaluationJob | None = None, weights: Weights | None = None) -> Evaluation:
        """By default of the `result`, on the job's own sets."""
        policy, mesh = self.networks.policy.for_evaluation(), self.job.mesh
        params = policy.served.params(weights or self.result, mesh)
        return evaluate_policy(job or self.job, policy, params, self.reward_state, self.bytes_while_serving)

    def evaluate_checkpoint(self, checkpoint: Path, job: EvaluationJob | None = None) -> Evaluation:
        """Of an earlier step of this run, whose weights are on the devices meanwhile beside the present ones."""
        policy, weights = self.networks.policy.for_evaluation(), read_result(checkpoint, self.result, self.networks)
        reserved = self.bytes_while_serving + bytes_per_device(weights.trained)
        state = self._reward_state_at(read_progress(checkpoint))
        return evaluate_policy(job or self.job, policy, policy.served.params(weights, self.job.mesh), state, reserved)

    @property
    def bytes_while_serving(self) -> int:
        """What each device holds while the `result` is sampled from."""
        copied_bytes = self.networks.policy.for_evaluation().served.copied_bytes(self.job.mesh)
        return sum(self.plan.always.values()) + self.plan.always["average"] + copied_bytes

    @property
    def resolved_config(self) -> Config:
        """The config with every automatic choice filled in."""
        config, policy, sampler, update = self.job.config, self.networks.policy, self.plan.sampler, self.plan.update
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
        return TrainerState(progress.step, self.clock.total_steps(progress), self.clock.epoch(progress))
