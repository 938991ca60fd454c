"""Defines `Trainer`, which trains from Python: to the end, a step at a time, or part by part."""

import dataclasses
import datetime
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.algorithms.rl import RLAlgorithm
from jaxrl.algorithms.sft import with_pretraining
from jaxrl.api.functions import checked_callbacks
from jaxrl.api.prompts import completions_of, given_rows, log_probs_of, rewards_of, step_prompts
from jaxrl.api.rollout import Rollout
from jaxrl.api.saving import save_result
from jaxrl.api.seeds import with_seed
from jaxrl.api.session import Session
from jaxrl.config.loading import load_config
from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.display import ReprMixin
from jaxrl.errors import ConfigError
from jaxrl.job.custom import with_custom_loss
from jaxrl.reporting import log_file
from jaxrl.reporting.curves import plot_history
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rollout.generation import Completion
from jaxrl.sharding.devices import oom_hint
from jaxrl.training.callbacks import Callback
from jaxrl.training.step import measure_loss
from jaxrl.weights import buckets
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Metrics, TrainBatch

if TYPE_CHECKING:
    import plotly.graph_objects


class Trainer(ReprMixin):
    """Loads a model, and trains it when asked. A call can be stopped at any moment, and made again.

    Args:
        config: A YAML file, the name of a shipped config, or a `Config`.
        sections: Settings as `load_config` takes them, such as `model="Qwen/Qwen3-0.6B", data=rows, rewards=score`.
            Without `run.dir`, the run gets a new folder in `runs/`. With one that holds a run, it resumes.
    """

    def __init__(self, config: Config | str | os.PathLike[str] | None = None, **sections: Any):
        if isinstance(config, Config) and sections:
            raise ConfigError(f"A Config is final, so {next(iter(sections))} cannot apply. Give it to load_config.")
        config = config if isinstance(config, Config) else load_config(config, **sections)
        if config.memory.is_on:
            raise ConfigError("memory.stages are several runs, and a Trainer is one. Use jaxrl.run_training.")
        self._session = Session(_with_run_dir(config))
        self._token = object()
        self._sampled_to = 0, 0
        """The step of the last call of `sample` without a seed, and the position in the data that it read up to."""

    @property
    def config(self) -> Config:
        return self._session.loop.job.config

    @property
    def steps_done(self) -> int:
        return self._session.progress.step

    @property
    def steps_left(self) -> int:
        """The steps still to take. It is an estimate if `run.steps` is in epochs, but exactly 0 at the end."""
        return self._session.steps_left

    @property
    def history(self) -> list[Metrics]:
        """The lines of the run's `metrics.jsonl`."""
        last = self.steps_done
        return [line for line in log_file.read(self._session.metrics_file) if line["step"] <= last]

    def train(self, steps: int | None = None, *, callbacks: Callback | Sequence[Callback] = ()) -> None:
        """Trains to the end of the run, or for at most so many `steps`.

        Each callback gets each step's metrics. If one returns True, the run is saved and stops there.
        """
        self._session.run(checked_callbacks(callbacks), None if steps is None else _checked_steps(steps))

    def step(self) -> Metrics:
        """Takes one step, and returns its metrics."""
        return self._step(None)

    def extend(self, steps: int) -> None:
        """Adds to `run.steps`. A falling learning rate is stretched to the new end."""
        self._session.extend(_checked_steps(steps))

    def evaluate(self, prompts: Any = None) -> Metrics:
        """Returns the `eval/` metrics on `data.eval`, or on these rows. Nothing is logged."""
        with self._session.active() as loop:
            job = loop.job
            if prompts is not None:
                job = job.evaluating({"eval": given_rows(job, prompts)})
            if not (job.eval_sets or job.loss_sets):
                raise ConfigError("There is nothing to evaluate on. Pass some rows, or set data.eval.")
            return (loop.evaluate(job).metrics if job.eval_sets else {}) | loop.validate(job)

    def plot(self, *keys: str) -> "plotly.graph_objects.Figure":
        """Returns a Plotly figure of these metrics, or of the main ones."""
        return plot_history(self.history, keys)

    def generate(self, prompts: Any, *, seed: int = 0, **sampling: Any) -> list[Completion]:
        """Returns `group_size` completions for each prompt, in order.

        Args:
            prompts: A list of texts, conversations or rows. The settings of `data`, such as `system_prompt`, apply,
                and the chat template describes `environment.tools`.
            seed: The same seed gives the same samples.
            sampling: Keys of `rollout` in place of the run's, such as `temperature=0`. `group_size` is 1 by default.
        """
        with self._session.active() as loop:
            return completions_of(loop, prompts, seed, sampling)

    def score_texts(self, prompts: Any, completions: Sequence[str]) -> list[dict[str, Any]]:
        """Returns each completion's `reward`, and its parts in `rewards`. None means not scored."""
        with self._session.active() as loop:
            return rewards_of(loop, prompts, completions)

    def log_probs(self, prompts: Any, completions: Sequence[str]) -> list[Float[np.ndarray, "tokens"]]:
        """Returns the log-prob at temperature 1 of each completion's tokens, and of a stop token after them."""
        with self._session.active() as loop:
            return log_probs_of(loop, prompts, completions)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the model as it is now to a Hugging Face folder: a new one, or one that only `save` has written to."""
        with self._session.active() as loop:
            return save_result(loop, buckets.as_path(os.fspath(path)))

    def sample(self, prompts: Any = None, *, seed: int | None = None) -> Rollout:
        """Samples the next step's completions, for the data's next prompts or for `rollout.prompts` given ones.

        Args:
            seed: Within a step, the same seed gives the same completions, and 0 those of the built-in step. By default
                a step's calls on the same prompts take 0, 1, 2 and so on.
        """
        algorithm = self._rl_algorithm()
        if not isinstance(seed, int | np.integer | None):
            raise ConfigError(f"seed is {seed!r}; it should be a whole number.")
        stopwatch = Stopwatch()
        with self._session.active() as loop, stopwatch("time/step"):
            prompt_batch = None if prompts is None else step_prompts(loop.job, prompts)
            is_preview = seed is not None
            if seed is None:
                prompt_ids = prompt_batch and tuple(map(tuple, prompt_batch.ids))
                seed = self._session.seeds.take(loop.state.step, prompt_ids)
            if loop.job.config.rollout.max_staleness and (prompt_batch or seed):
                raise ConfigError(
                    "With rollout.max_staleness, a step's completions were begun in earlier steps, so sample takes no "
                    "prompts and no seed but 0. To look at others, call generate."
                )
            batch = algorithm.generate(with_seed(loop.state, int(seed)), stopwatch, prompt_batch)
            if not (is_preview or prompt_batch):
                self._sampled_to = loop.state.step, batch.data_position
        return Rollout(batch, self.steps_done, stopwatch.seconds, self._token)

    def score(self, rollout: Rollout) -> Rollout:
        """Returns the rollout with its `scores`. Any reference, teacher or critic reads it now too."""
        with self._session.active() as loop:
            stopwatch = Stopwatch(self._checked_rollout(rollout)._seconds)
            with stopwatch("time/step"):
                batch = self._rl_algorithm().score(loop.state, rollout._batch, stopwatch)
        return dataclasses.replace(rollout, _scored_batch=batch, _seconds=stopwatch.seconds)

    def advantages(self, rollout: Rollout) -> Float[np.ndarray, "prompts group tokens"]:
        """Returns the advantages that the config gives a scored rollout."""
        with self._session.active() as loop:
            scored = self._scored_batch(rollout)
            batch, _ = self._rl_algorithm().estimate_advantages(loop.state, scored)
        return rollout._by_group(batch.advantages).copy()

    def loss(self, rollout: Rollout, advantages: ArrayLike, *, loss: Callable[..., Any] | None = None) -> Metrics:
        """Returns `loss`, `grad_norm` and the like as `update` would find them, but leaves the weights as they are."""
        with self._session.active() as loop, oom_hint("updating", loop.plan.update_advice):
            train_batch = self._train_batch(rollout, advantages, loss)
            return measure_loss(loop.state, with_pretraining(train_batch, loop.job, loop.models))

    def update(self, rollout: Rollout, advantages: ArrayLike, *, loss: Callable[..., Any] | None = None) -> Metrics:
        """Learns from a scored rollout. That ends the step, which is logged, evaluated and saved like any other.

        Args:
            rollout: This step's or, to replay it, an earlier step's. Its old log-probs are then the sampler's.
            advantages: `[prompts, group]` or `[prompts, group, tokens]`. They are used as they are.
            loss: A function in the form of `algorithm.loss`, to take its place.
        """
        is_fresh = self._checked_rollout(rollout)._step == self.steps_done
        stopwatch = Stopwatch(rollout._seconds if is_fresh else {})
        with stopwatch("time/step"):
            train_batch = self._train_batch(rollout, advantages, loss)
        loop = self._session.loop
        return self._step(_PreparedStep(loop.job, loop.models, train_batch, stopwatch.seconds))

    def _rl_algorithm(self) -> RLAlgorithm:
        algorithm = self._session.loop.algorithm
        if not isinstance(algorithm, RLAlgorithm):
            raise ConfigError(
                f"algorithm.name is {self.config.algorithm.name}, which samples nothing. Use step or train."
            )
        return algorithm

    def _train_batch(self, rollout: Rollout, advantages: ArrayLike, loss: Callable[..., Any] | None) -> TrainBatch:
        with self._session.active() as loop:
            scored = self._scored_batch(rollout)
            algorithm = self._rl_algorithm()
            # The mask, the critic's targets and the running statistics are the config's either way.
            batch, progress = algorithm.estimate_advantages(loop.state, scored)
            per_token = np.where(batch.loss_mask, rollout._per_token(advantages), 0.0)
            if not np.isfinite(per_token).all():
                raise ConfigError("advantages holds NaN or an infinity. A NaN among the scores means not scored.")
            if loss is not None:
                config, custom_loss = with_custom_loss(loop.job.config, loss)
                if custom_loss and custom_loss.reads_reference and scored.ref_log_probs is None:
                    raise ConfigError(
                        "loss asks for ref_log_probs, but this trainer has no reference. Build it with that loss "
                        "as algorithm.loss, or with an algorithm.kl_coef."
                    )
                job = dataclasses.replace(loop.job, config=config, custom_loss=custom_loss)
                algorithm = dataclasses.replace(algorithm, job=job)
            return algorithm.make_train_batch(dataclasses.replace(batch, advantages=per_token), progress)

    def _step(self, algorithm: Algorithm | None) -> Metrics:
        lines: list[Metrics] = []
        self._session.run([lines.append], 1, algorithm)
        return lines[0]

    def _scored_batch(self, rollout: Rollout) -> RolloutBatch:
        """Returns the rollout as the present step reads it."""
        batch = self._checked_rollout(rollout)._scored
        progress = self._session.progress
        if rollout._step == progress.step:
            return batch
        # A loop that fills a buffer has to move on through the data, whichever rollout it learns from.
        step, position = self._sampled_to
        return batch.for_replay(position if step == progress.step else progress.data_position)

    def _checked_rollout(self, rollout: Rollout) -> Rollout:
        """Checks that this trainer sampled the rollout and, if that was in an earlier step, can replay it."""
        if not isinstance(rollout, Rollout) or rollout._owner is not self._token:
            raise ConfigError("rollout should be what this trainer's sample or score returned.")
        sampled_for = f"This rollout was sampled for step {rollout._step + 1}"
        if rollout._step > self.steps_done:
            raise ConfigError(f"{sampled_for}, and the run has gone back since. Sample again.")
        # Carried completions belong to one step, and the sampler's first log-prob under FIRE is not the policy's.
        for key in ("max_staleness", "first_token_temperature"):
            if rollout._step < self.steps_done and getattr(self.config.rollout, key):
                raise ConfigError(f"{sampled_for}, and with rollout.{key} none can be replayed. Sample again.")
        return rollout

    def _facts(self) -> Mapping[str, Any]:
        loop = self._session.loop
        config = self.config
        return {
            "model": config.model.path,
            **loop.models.policy.model.facts(),
            "algorithm": config.algorithm.name,
            "rewards": ", ".join(reward.label for reward in config.rewards),
            "rows": f"{len(loop.job.stream.rows):,}",
            "step": f"{self.steps_done} of {self.steps_done + self.steps_left}",
            "folder": config.run.dir,
        }


@dataclasses.dataclass(frozen=True)
class _PreparedStep(Algorithm):
    """Hands the loop a batch that the user's own calls have prepared, and the time that those took."""

    batch: TrainBatch
    seconds: dict[str, float]

    def prepare(self, state: TrainState, stopwatch: Stopwatch) -> TrainBatch:
        stopwatch.seconds.update(self.seconds)
        return self.batch


def _with_run_dir(config: Config) -> Config:
    """Gives the run a new folder, unless the config names one.

    The path is absolute, since the current folder may change between two cells.
    """
    new_dir = f"runs/{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    path = buckets.as_path(config.run.dir if "dir" in config.run.model_fields_set else new_dir)
    folder = str(path if buckets.is_remote(path) else path.absolute())
    return config.model_copy(update={"run": config.run.model_copy(update={"dir": folder})})


def _checked_steps(steps: Any) -> int:
    if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1:
        raise ConfigError(f"steps is {steps!r}; it should be a whole number from 1 up.")
    return int(steps)
