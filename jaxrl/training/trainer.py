"""One step of training: sample, score, estimate advantages, update."""

import contextlib
import enum
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxrl.config.sections import Config
from jaxrl.data.prompts import Prompts, PromptStream, encode_all
from jaxrl.models.decoder import Params
from jaxrl.rewards.scorer import Scores, TrainerState
from jaxrl.rollout.sampler import Rollout, sample
from jaxrl.rollout.sizes import width_class
from jaxrl.sharding.devices import GIB, explaining_memory
from jaxrl.training.evaluation import Evaluation, evaluate_greedily
from jaxrl.training.experience import Experience, make_experience, rollout_metrics
from jaxrl.training.gradient import Passes
from jaxrl.training.job import Job, naming_model_key, open_model
from jaxrl.training.plan import SHRINK_THE_JOB, Plan, check_plan, make_plan
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.state import apply_gradient, cast, gradient_norm, initial_state, sampler_copy

logger = logging.getLogger(__name__)


class Purpose(enum.IntEnum):
    """Keeps apart the random draws of one step. A stored run depends on these numbers."""

    ROLLOUT = 0


class Trainer:
    def __init__(self, job: Job, folder: RunFolder):
        """Loads the model, or the folder's last checkpoint if it has one."""
        self.job, config = job, job.config
        limit = config.data.max_prompt_tokens
        self.stream = PromptStream(job.train_rows, job.encoder, max_tokens=limit, seed=config.run.seed)
        self.eval_prompts = encode_all(job.eval_rows, job.encoder, limit) if job.eval_rows else None
        self._usual_longest = self.stream.survey.usual_longest(config.rollout.prompts)
        self.model = open_model(config)
        self.policy = job.policy(self.model)
        self.plan = self._plan_for(self.stream.survey)
        check_plan(config, self.plan)
        if self.plan.peak > job.device.memory:
            sizes = self.plan.peak / GIB, job.device.memory / GIB
            logger.warning("This needs about %.1f GiB a device, of %.1f; if it fails, %s.", *sizes, SHRINK_THE_JOB)
        with naming_model_key(), explaining_memory("setting up the optimiser", "raise mesh.fsdp, with more devices"):
            self.state = folder.restore(job.mesh) or initial_state(self.model.read(job.mesh, "float32"), job.mesh)
            self.reference = self.model.read(job.mesh, self.policy.model.dtype) if config.algorithm.kl_coef else None

    def step(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Trains on one rollout. Returns the metrics, and what the rewards gave `log_extra`."""
        job, config, times = self.job, self.job.config, dict[str, float]()
        with _timed(times, "time/step"):
            prompts, position = self.stream.take(self.state.data_position, config.rollout.prompts)
            plan = self._plan_for(prompts)
            passes = Passes(self.policy, config.algorithm, plan.update, job.mesh)
            with _timed(times, "time/rollout"):
                weights = self._cast_weights()
                rollout = self._sample(weights, prompts, plan)
            with _timed(times, "time/update"), explaining_memory("updating", plan.update_advice):
                # The devices run the reference while the host scores.
                reference = passes.start_log_probs(self.reference, rollout) if self.reference else lambda: None
                with _timed(times, "time/reward"):
                    scores = self._score(prompts, rollout)
                metrics = self._update(passes, weights, rollout, make_experience(rollout, scores, reference()))
            self.state = self.state.replace(step=self.state.step + 1, data_position=position)
        times["time/update"] -= times["time/reward"]
        metrics["data/dropped"], metrics["data/epoch"] = prompts.dropped, self._trainer_state.epoch
        metrics["speed/tokens_per_second"] = float(rollout.length.sum() / times["time/step"])
        return rollout_metrics(rollout, scores, ignore_eos=config.rollout.ignore_eos) | metrics | times, scores.extras

    def evaluate(self) -> Evaluation:
        assert self.eval_prompts is not None
        reserved = sum(self.plan.always.values()) + self.plan.while_sampling["gathered weights"]
        params = sampler_copy(self._cast_weights(), self.job.mesh)
        return evaluate_greedily(self.job, self.policy, params, self.eval_prompts, self._trainer_state, reserved)

    @property
    def resolved_config(self) -> Config:
        """The config with every automatic choice filled in."""
        config, sampler, update = self.job.config, self.plan.sampler, self.plan.update
        chosen = {
            "model": {"dtype": self.policy.model.dtype, "attention": self.policy.kernel},
            "rollout": {"slots": sampler.slots, "cache_tokens": sampler.pages * sampler.page_size},
            "update": {"pack_tokens": update.shapes[0].tokens, "remat": update.remat},
            "mesh": dict(self.job.mesh.shape),
        }
        sections = {name: getattr(config, name).model_copy(update=values) for name, values in chosen.items()}
        return config.model_copy(update=sections)

    def _plan_for(self, prompts: Prompts) -> Plan:
        width = width_class(prompts.longest, usual=self._usual_longest)
        return make_plan(self.job.config, self.policy.model, width, self.job.mesh, self.job.device)

    def _cast_weights(self) -> Params:
        return cast(self.state.params, self.policy.model.dtype)

    def _sample(self, weights: Params, prompts: Prompts, plan: Plan) -> Rollout:
        job, params = self.job, sampler_copy(weights, self.job.mesh)
        step_key = jax.random.fold_in(jax.random.key(job.config.run.seed), self.state.step)
        key, step = jax.random.fold_in(step_key, Purpose.ROLLOUT), self.policy.decode_step
        return sample(step, plan.sampler, job.mesh, params, prompts.ids, key=key, stop_ids=job.stop_ids)

    def _score(self, prompts: Prompts, rollout: Rollout) -> Scores:
        rows = [row for row in prompts.rows for _ in range(rollout.group_size)]
        texts = self.job.encoder.decode(rollout.completions)
        return self.job.scorer(rows, texts, rollout.completions, self._trainer_state)

    def _update(self, passes: Passes, weights: Params, rollout: Rollout, experience: Experience) -> dict[str, float]:
        config = self.job.config
        grads, metrics = passes.gradient(weights, rollout, experience)
        metrics["grad_norm"] = norm = float(gradient_norm(grads))
        # A step whose groups all tie is applied, as a gradient of zero. One without a single score is not.
        if not (experience.mask.any() and math.isfinite(norm + metrics["loss"])):
            return metrics | {"update/skipped": 1}
        self.state, rate = apply_gradient(self.state, grads, norm, config.optimizer, config.run.steps, self.job.mesh)
        return metrics | {"update/skipped": 0, "learning_rate": rate}

    @property
    def _trainer_state(self) -> TrainerState:
        epoch = self.state.data_position / len(self.stream.rows)
        return TrainerState(self.state.step, self.job.config.run.steps, epoch)


@contextlib.contextmanager
def _timed(times: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times[name] = time.perf_counter() - start
