"""A lesson from the policy's own samples: sample, score, estimate advantages."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxrl.data.completions import Completions
from jaxrl.data.prompts import Prompts
from jaxrl.losses.advantages import masked_mean
from jaxrl.losses.kl import adapted_kl_coef
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rewards.background import in_background
from jaxrl.rewards.remote import teacher_log_probs
from jaxrl.rewards.reward import TrainerState
from jaxrl.rollout.desk import Rollout
from jaxrl.rollout.sizes import SamplerSizes
from jaxrl.sharding.devices import on_device
from jaxrl.sharding.mesh import batch_shards
from jaxrl.training.advantages import Advantages, Signals, estimate_advantages, reference_kl
from jaxrl.training.job import Job
from jaxrl.training.minibatches import policy_batches, shuffled_minibatches, value_batches
from jaxrl.training.networks import Networks
from jaxrl.training.objective import PolicyObjective, ValueObjective
from jaxrl.training.passes import Passes, Term
from jaxrl.training.plan import Plan, make_plan, rollout_workload
from jaxrl.training.play import Player, last_replies
from jaxrl.training.progress import Purpose
from jaxrl.training.samples import Samples, Selection, sample_metrics, select
from jaxrl.training.state import TrainState
from jaxrl.training.update import Lesson, Metrics, Update

Pending = dict[str, Callable[[], np.ndarray]]


@dataclasses.dataclass
class Exploration:
    """One step's work, up to its updates."""

    job: Job
    networks: Networks
    state: TrainState
    reward_state: TrainerState
    stopwatch: Stopwatch

    def __post_init__(self) -> None:
        self._config, self._position, self._dropped = self.job.config, self.state.progress.data_position, 0
        self._skipped = 0

    def lesson(self) -> tuple[Lesson, Selection, Advantages]:
        selection, passes = self._collect()
        rollout, scores = self._actions(selection.kept.rollout), selection.kept.scores
        signals = Signals(
            scores=np.where(selection.counts, self._rewards(selection.kept), np.nan),
            mask=rollout.mask,
            truncated=rollout.truncated,
            dense_scores=scores.dense,
            longest_turns=selection.kept.rollout.longest_turns,
            **passes,
        )
        own, known = self.job.own_estimator, (rollout.log_probs, rollout.entropy, scores.parts)
        estimate = estimate_advantages(
            self._config, signals, self.state.progress, (lambda *given: own(*given, *known)) if own else None
        )
        kl_coef, kl_metrics = self._control_kl(signals, estimate)
        progress = dataclasses.replace(estimate.progress.advanced(self._position), kl_coef=kl_coef)
        metrics = sample_metrics(selection.drawn, self._config) | selection.metrics | estimate.metrics | kl_metrics
        metrics |= {"data/dropped": self._dropped, "data/tokens": int(selection.drawn.rollout.length.sum())}
        metrics |= {"data/skipped": self._skipped} if self._config.vision.skip_unreadable else {}
        lesson = Lesson(*self._updates(rollout, signals, estimate), progress, metrics, selection.drawn.scores.extras)
        return lesson, selection, estimate

    def _actions(self, rollout: Rollout) -> Rollout:
        """Returns what the policy chose. For a language model, that is the tokens."""
        return rollout

    def _rewards(self, samples: Samples) -> np.ndarray:
        return samples.scores.total

    def _collect(self) -> tuple[Selection, dict[str, np.ndarray]]:
        """Returns the scored samples, and what the other models make of those that are kept."""
        with contextlib.ExitStack() as background:
            if self._config.shaping.selects:
                selection = select(
                    lambda number: self._start_scoring(*self._sample(number), background)(), self._config
                )
                pending = self._start_passes(self._actions(selection.kept.rollout), background)
            else:
                # Everything is kept, so the devices can run the other passes while the rewards are at work.
                prompts, rollout = self._sample(0)
                finish_scoring = self._start_scoring(prompts, rollout, background)
                pending, samples = self._start_passes(self._actions(rollout), background), finish_scoring()
                selection = Selection(samples, np.ones(len(rollout.length), bool), samples, {})
            return selection, {name: finish() for name, finish in pending.items()}

    def _sample(self, round_number: int) -> tuple[Prompts[list[int]], Rollout]:
        job, progress = self.job, self.state.progress
        prompts, self._position = job.stream.take(self._position, self._config.rollout.prompts)
        self._dropped += prompts.dropped
        self._skipped += prompts.skipped
        key = (
            jax.random.fold_in(progress.key(Purpose.REFILL), round_number)
            if round_number
            else progress.key(Purpose.ROLLOUT)
        )
        with self.stopwatch("time/rollout"):
            step = self.networks.policy.decode_step
            params = step.served.params(self.state.policy.weights, job.mesh)
            play = Player(job, self._config.sampled, step, params, self._sampler_sizes, keep_features=True)
            return prompts, play(prompts.rows, prompts.ids, key)

    def _sampler_sizes(self, prompts: Sequence[Sequence[int]]) -> SamplerSizes:
        sizes = self._plan(prompts).sampler
        assert sizes is not None
        return sizes

    def _start_scoring(
        self, prompts: Prompts[list[int]], rollout: Rollout, background: contextlib.ExitStack
    ) -> Callable[[], Samples]:
        job = self.job
        with self.stopwatch("time/reward"):
            rows = [row for row in map(job.encoder.shown, prompts.rows) for _ in range(rollout.group_size)]
            texts = last_replies(job, rollout)
            scoring = job.scorer.started(rows, texts, rollout.last_turns, self.reward_state, rollout.dialogues)
            scores = background.enter_context(scoring)

        def finish() -> Samples:
            with self.stopwatch("time/reward"):
                return Samples(prompts.rows, rollout, texts, scores())

        return finish

    def _start_passes(self, rollout: Rollout, background: contextlib.ExitStack) -> Pending:
        """Starts those that are needed before the update, by the name that their result has in `Signals`."""
        state, networks, algorithm = self.state, self.networks, self._config.algorithm
        plan, weights, pending = self._plan(rollout.prompts, rollout), state.policy.weights, {}
        policy = Passes(networks.policy, plan.update, self.job.mesh)
        if self.job.remote_teacher:
            ask = functools.partial(teacher_log_probs, self.job.remote_teacher, rollout)
            pending["teacher_log_probs"] = background.enter_context(in_background(ask))
        # Otherwise the update's own forward pass gives the old log-probs.
        drifts = algorithm.updates_per_step > 1 or networks.policy.model.tuning.dropout
        if drifts or algorithm.has_kl_reward or algorithm.kl_target or algorithm.has_teacher:
            pending["old_log_probs"] = policy.start(weights, rollout)
        if state.reference:
            reference, own_routing = (
                weights._replace(trained=on_device(state.reference)),
                dataclasses.replace(rollout, routing=None),
            )
            pending["reference_log_probs"] = policy.start(reference, own_routing)
        if networks.teacher and plan.teacher:
            teacher = Passes(networks.teacher, plan.teacher, self.job.mesh)
            pending["teacher_log_probs"] = teacher.start(on_device(state.teacher), rollout)
        if state.critic:
            pending["values"] = self._critic_passes(plan).start(state.critic.weights, self._for_critic(rollout))
        return pending

    def _updates(self, rollout: Rollout, signals: Signals, estimate: Advantages) -> tuple[list[Update], list[Update]]:
        config, mesh, plan = self._config, self.job.mesh, self._plan(rollout.prompts, rollout)
        minibatches, shards = shuffled_minibatches(config, self.state.progress.rng(Purpose.SHUFFLE)), batch_shards(mesh)

        def updates(term: Callable[..., Term], batches: list) -> list[Update]:
            pairs = zip(batches, minibatches, strict=True)
            return [Update([term(*batch)], bool(estimate.mask[minibatch].any())) for batch, minibatch in pairs]

        policy, critic = [], []
        if self.state.step >= config.critic.warmup_steps:
            objective = PolicyObjective.of(config, self.job.own_loss)
            term = functools.partial(Term, Passes(self.networks.policy, plan.update, mesh), objective, rollout)
            sampled = rollout.log_probs, rollout.entropy
            policy = updates(term, policy_batches(config, signals, estimate, sampled, minibatches, shards))
        if signals.values is not None:
            value_objective = ValueObjective(config.critic.value_clip)
            term = functools.partial(Term, self._critic_passes(plan), value_objective, self._for_critic(rollout))
            critic = updates(term, value_batches(config, signals.values, estimate, minibatches, shards))
        return policy, critic

    def _control_kl(self, signals: Signals, estimate: Advantages) -> tuple[float, Metrics]:
        """Returns the KL weight for the next step."""
        algorithm, coef, mask = self._config.algorithm, self.state.progress.kl_coef, estimate.mask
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

    def _critic_passes(self, plan: Plan) -> Passes:
        assert self.networks.critic and plan.critic
        return Passes(self.networks.critic, plan.critic, self.job.mesh)

    def _plan(self, prompts: Sequence[Sequence[int]], sampled: Rollout | None = None) -> Plan:
        job = self.job
        workload = rollout_workload(job.config, max(map(len, prompts)), job.stream.survey.ids, sampled)
        return make_plan(job.config, self.networks, workload, job.mesh, job.device)
