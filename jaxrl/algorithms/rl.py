"""A lesson from the policy's own samples, in four parts: sample, score, estimate advantages, lay out the updates."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxrl.algorithms.advantages import Advantages, Signals, estimate_advantages, reference_kl
from jaxrl.algorithms.filtering import Samples, Selection, sample_metrics, select
from jaxrl.algorithms.minibatches import policy_batches, shuffled_minibatches, value_batches
from jaxrl.algorithms.objective import PolicyObjective, ValueObjective
from jaxrl.config.sections import Config
from jaxrl.data.batch import Completions
from jaxrl.data.prompts import PromptBatch
from jaxrl.data.rows import Row
from jaxrl.job.job import Job
from jaxrl.losses.advantages import masked_mean
from jaxrl.losses.kl import adapted_kl_coef
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rewards.background import in_background
from jaxrl.rewards.remote import teacher_log_probs
from jaxrl.rewards.reward import TrainerState
from jaxrl.rollout.episodes import Player, are_lost, last_replies
from jaxrl.rollout.requests import Rollout
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import on_device
from jaxrl.sharding.mesh import batch_shards
from jaxrl.workers.memory_plan import MemoryPlan, plan_memory, rollout_workload
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.progress import RngStream
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Metrics, Minibatch, TrainBatch

Pending = dict[str, Callable[[], np.ndarray]]


def needs_old_log_probs(config: Config, models: ModelSet) -> bool:
    """Whether they take a pass before the update. Otherwise the update's own forward pass gives them."""
    algorithm = config.algorithm
    drifts = algorithm.updates_per_step > 1 or models.policy.model.tuning.dropout
    return bool(drifts or algorithm.has_kl_reward or algorithm.kl_target or algorithm.has_teacher)


@dataclasses.dataclass(frozen=True)
class Draw:
    """A step's completions. It holds nothing on the devices."""

    rows: Sequence[Row]
    """One for each group."""
    rollout: Rollout
    texts: Sequence[str]
    position: int
    """In the data, after its prompts."""
    dropped: int
    skipped: int
    selection: Selection | None = None
    """Where completions are chosen by their scores, and so have them already."""


@dataclasses.dataclass(frozen=True)
class Experience:
    """A draw with its scores, and with what the other models make of it."""

    draw: Draw
    selection: Selection
    actions: Rollout
    signals: Signals


@dataclasses.dataclass(frozen=True)
class RLAlgorithm:
    """One step's work, up to its updates. No part changes the run's state, so each can be stopped or done again."""

    job: Job
    models: ModelSet
    state: TrainState
    reward_state: TrainerState
    stopwatch: Stopwatch

    def sample(self, given: PromptBatch[list[int]] | None = None) -> Draw:
        """Completes the next prompts of the data, or `given` ones, which take their place."""
        rounds: list[Draw] = []

        def scored_round(_: int) -> Samples:
            rounds.append(self._sample_round(rounds, given))
            with self._scoring(rounds[-1]) as finish:
                return finish()

        if not self._config.shaping.selects:
            return self._sample_round(rounds, given)
        selection = select(scored_round, self._config)
        dropped = sum(it.dropped for it in rounds)
        skipped = sum(it.skipped for it in rounds)
        kept = selection.kept
        return Draw(kept.rows, kept.rollout, kept.texts, rounds[-1].position, dropped, skipped, selection)

    def score(self, draw: Draw) -> Experience:
        """The devices run the reference, the teacher and the critic while the rewards are at work."""
        actions = self._actions(draw.rollout)
        selection = draw.selection
        with contextlib.ExitStack() as background:
            if selection is None:
                finish_scoring = background.enter_context(self._scoring(draw))
                pending = self._start_forward_passes(actions, background)
                samples = finish_scoring()
                selection = Selection(samples, np.ones(len(draw.texts), bool), samples, {})
            else:
                pending = self._start_forward_passes(actions, background)
            runner = {name: finish() for name, finish in pending.items()}
        signals = Signals(
            scores=np.where(selection.counts, self._rewards(selection.kept, actions), np.nan),
            mask=actions.mask,
            # Shaping would mask a lost episode, or lift it to 0, and so let it escape its score.
            truncated=actions.truncated & ~are_lost(draw.rollout),
            dense_scores=selection.kept.scores.dense,
            longest_turns=draw.rollout.longest_turns,
            **runner,
        )
        return Experience(draw, selection, actions, signals)

    def advantages(self, experience: Experience) -> Advantages:
        own = self.job.custom_estimator
        actions = experience.actions
        known = actions.log_probs, actions.entropy, experience.selection.kept.scores.parts
        estimate = (lambda *given: own(*given, *known)) if own else None
        return estimate_advantages(self._config, experience.signals, self.state.progress, estimate)

    def train_batch(self, experience: Experience, estimate: Advantages) -> TrainBatch:
        config = self._config
        draw = experience.draw
        selection = experience.selection
        drawn = experience.selection.drawn
        kl_coef, kl_metrics = self._control_kl(experience.signals, estimate)
        progress = dataclasses.replace(estimate.progress.advanced(draw.position), kl_coef=kl_coef)
        metrics = sample_metrics(drawn, config) | selection.metrics | estimate.metrics | kl_metrics
        metrics |= {"data/dropped": draw.dropped, "data/tokens": int(drawn.rollout.length.sum())}
        metrics |= {"data/skipped": draw.skipped} if config.vision.skip_unreadable else {}
        updates = self._updates(experience.actions, experience.signals, estimate)
        return TrainBatch(*updates, progress, metrics, drawn.scores.extras)

    @property
    def _config(self) -> Config:
        return self.job.config

    def _actions(self, rollout: Rollout) -> Rollout:
        """Returns what the policy chose. For a language model, that is the tokens."""
        return rollout

    def _rewards(self, samples: Samples, actions: Rollout) -> np.ndarray:
        return samples.scores.total

    def _sample_round(self, earlier: Sequence[Draw], given: PromptBatch[list[int]] | None) -> Draw:
        job = self.job
        progress = self.state.progress
        count = self._config.rollout.prompts
        start = earlier[-1].position if earlier else progress.data_position
        prompts, position = (given, start + count) if given else job.stream.take(start, count)
        key = (
            jax.random.fold_in(progress.key(RngStream.REFILL), len(earlier))
            if earlier
            else progress.key(RngStream.ROLLOUT)
        )
        with self.stopwatch("time/rollout"):
            step = self.models.policy.decode_step
            params = step.inference_model.params(self.state.policy.weights, job.mesh)
            play = Player(job, self._config.sampled, step, params, self._engine_sizes, keep_features=True)
            rollout = play(prompts.rows, prompts.ids, key)
            return Draw(prompts.rows, rollout, last_replies(job, rollout), position, prompts.dropped, prompts.skipped)

    def _engine_sizes(self, prompts: Sequence[Sequence[int]]) -> EngineSizes:
        sizes = self._plan(prompts).sampler
        assert sizes is not None
        return sizes

    @contextlib.contextmanager
    def _scoring(self, draw: Draw) -> Iterator[Callable[[], Samples]]:
        """Starts the rewards, and gives a function that waits for them."""
        job = self.job
        rollout = draw.rollout

        def finish() -> Samples:
            with self.stopwatch("time/reward"):
                final = scores().with_forfeits(rollout.episode_results, job.config.scoring.total_of_nothing)
                return Samples(draw.rows, rollout, draw.texts, final)

        with contextlib.ExitStack() as background:
            with self.stopwatch("time/reward"):
                rows = [
                    row for row in map(job.encoder.with_decoded_images, draw.rows) for _ in range(rollout.group_size)
                ]
                scoring = job.reward_manager.started(
                    rows, draw.texts, rollout.last_turns, self.reward_state, rollout.episode_results
                )
                scores = background.enter_context(scoring)
            yield finish

    def _start_forward_passes(self, rollout: Rollout, background: contextlib.ExitStack) -> Pending:
        """Starts those that are needed before the update, by the name that their result has in `Signals`."""
        state = self.state
        models = self.models
        plan = self._plan(rollout.prompts, rollout)
        weights = state.policy.weights
        pending = {}
        policy = ModelRunner(models.policy, plan.update, self.job.mesh)
        if self.job.remote_teacher:
            ask = functools.partial(teacher_log_probs, self.job.remote_teacher, rollout)
            wait = background.enter_context(in_background(ask))
            pending["teacher_log_probs"] = lambda: np.array(list(itertools.chain(*multihost.gather(wait))), np.float32)
        if needs_old_log_probs(self._config, models):
            pending["old_log_probs"] = policy.start(weights, rollout)
        if state.reference:
            reference = weights._replace(trained=on_device(state.reference))
            own_routing = dataclasses.replace(rollout, routing=None)
            pending["reference_log_probs"] = policy.start(reference, own_routing)
        if models.teacher and plan.teacher:
            teacher = ModelRunner(models.teacher, plan.teacher, self.job.mesh)
            pending["teacher_log_probs"] = teacher.start(on_device(state.teacher), rollout)
        if state.critic:
            pending["values"] = self._critic_runner(plan).start(state.critic.weights, self._for_critic(rollout))
        return pending

    def _updates(
        self, rollout: Rollout, signals: Signals, estimate: Advantages
    ) -> tuple[list[Minibatch], list[Minibatch]]:
        config = self._config
        mesh = self.job.mesh
        plan = self._plan(rollout.prompts, rollout)
        minibatches = shuffled_minibatches(config, self.state.progress.rng(RngStream.SHUFFLE))
        shards = batch_shards(mesh)

        def updates(term: Callable[..., LossTerm], batches: list) -> list[Minibatch]:
            pairs = zip(batches, minibatches, strict=True)
            return [Minibatch([term(*batch)], bool(estimate.mask[minibatch].any())) for batch, minibatch in pairs]

        policy = []
        critic = []
        if self.state.step >= config.critic.warmup_steps:
            objective = PolicyObjective.of(config, self.job.custom_loss)
            term = functools.partial(LossTerm, ModelRunner(self.models.policy, plan.update, mesh), objective, rollout)
            sampled = rollout.log_probs, rollout.entropy
            policy = updates(term, policy_batches(config, signals, estimate, sampled, minibatches, shards))
        if signals.values is not None:
            value_objective = ValueObjective(config.critic.value_clip)
            term = functools.partial(LossTerm, self._critic_runner(plan), value_objective, self._for_critic(rollout))
            critic = updates(term, value_batches(config, signals.values, estimate, minibatches, shards))
        return policy, critic

    def _control_kl(self, signals: Signals, estimate: Advantages) -> tuple[float, Metrics]:
        """Returns the KL weight for the next step."""
        algorithm = self._config.algorithm
        coef = self.state.progress.kl_coef
        mask = estimate.mask
        if signals.old_log_probs is None or signals.reference_log_probs is None or not mask.any():
            return coef, {}
        kl = reference_kl(algorithm, signals, mask)
        metrics = {"kl": float(masked_mean(kl, mask))}
        if not algorithm.kl_target:
            return coef, metrics
        measured = metrics["kl"] if algorithm.kl_target_unit == "token" else float(masked_mean(kl.sum(1), mask.any(1)))
        adapted = adapted_kl_coef(
            coef, measured, target=algorithm.kl_target, episodes=len(mask), horizon=algorithm.kl_horizon
        )
        return adapted if np.isfinite(measured) else coef, metrics | {"kl_coef": coef}

    def _for_critic(self, rollout: Rollout) -> Completions:
        """A value comes before its token, so the one after a completion that was cut off needs a token more."""
        if not self._config.algorithm.bootstrap_truncated:
            return rollout
        return Completions(
            rollout.prompts, np.pad(rollout.tokens, ((0, 0), (0, 1))), rollout.length + rollout.truncated
        )

    def _critic_runner(self, plan: MemoryPlan) -> ModelRunner:
        assert self.models.critic and plan.critic
        return ModelRunner(self.models.critic, plan.critic, self.job.mesh)

    def _plan(self, prompts: Sequence[Sequence[int]], sampled: Rollout | None = None) -> MemoryPlan:
        job = self.job
        workload = rollout_workload(job.config, max(map(len, prompts)), job.stream.length_sample.ids, sampled)
        return plan_memory(job.config, self.models, workload, job.mesh, job.device)
