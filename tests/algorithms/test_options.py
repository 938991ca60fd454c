"""What each option does to a real step. Advantages are read from the step's own trajectories."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.config.sections import with_values
from jaxrl.workers.model_state import copy_as
from jaxrl.workers.state import with_synced_reference
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")
# With these two among the stops, lengths vary, and about a third of the completions are cut off.
SAVE_ALL = "trajectories={save: 999, tokens: true}", "rollout.stop_ids=[30, 31]"
RAW = "algorithm={estimator: reinforce, whiten: false}"
SEVERAL = "algorithm={minibatches: 2, update_epochs: 2}"


class Step:
    """One step, with arrays `[episodes, actions]` that hold NaN past a completion's end."""

    def __init__(self, *overrides, trainer=None):
        self.trainer = trainer or tiny.make_trainer(*SAVE_ALL, *overrides)
        self.start, train_batch = tiny.flat(self.trainer.state.policy.params), self.trainer.step()
        self.metrics, self.records = train_batch.metrics, train_batch.trajectories
        self.move = tiny.flat(self.trainer.state.policy.params) - self.start
        self.reward, self.length, self.truncated = (self.column(name) for name in ("reward", "length", "truncated"))
        self.advantages, self.mask = self.tokens("advantage"), np.arange(8) < self.length[:, None]

    def next(self):
        return Step(trainer=self.trainer)

    def column(self, name):
        return np.array([record[name] for record in self.records])

    def tokens(self, name):
        rows = [[token[name] for token in record["tokens"]] for record in self.records]
        return np.array([row + [np.nan] * (8 - len(row)) for row in rows], float)

    def spread(self, per_episode):
        return np.where(self.mask, np.reshape(per_episode, (-1, 1)), np.nan)

    def log_probs(self, model, temperature=0.7):
        """Through the plain forward pass."""
        prompts = [tiny.prompt_ids(record["prompt"]) for record in self.records]
        tokens = np.nan_to_num(self.tokens("id")).astype(int)
        rows = [[*prompt, *ids] + [0] * (16 - len(prompt)) for prompt, ids in zip(prompts, tokens, strict=True)]
        logits = jax.nn.log_softmax(jaxrl.forward(*jaxrl.load(model), rows) / temperature)
        places = np.array([len(prompt) - 1 for prompt in prompts])[:, None] + np.arange(8)
        return np.where(self.mask, np.asarray(logits)[np.arange(len(rows))[:, None], places, tokens], np.nan)


def centred(values):
    groups = np.reshape(values, (-1, 4))
    return groups - groups.mean(1, keepdims=True)


def standardised(values, ddof=1, eps=1e-6):
    return centred(values) / (centred(values).std(1, ddof=ddof, keepdims=True) + eps)


def whitened(values, groups=1):
    tokens = values.reshape(groups, -1)
    deviation = np.maximum(np.nanstd(tokens, 1, keepdims=True), 1e-4)
    return ((tokens - np.nanmean(tokens, 1, keepdims=True)) / deviation).reshape(values.shape)


def discounted(step, factor):
    return step.spread(step.reward) * factor ** (step.length[:, None] - 1.0 - np.arange(8))


def to_go(rewards):
    return np.nancumsum(rewards[:, ::-1], 1)[:, ::-1] + 0 * rewards


ADVANTAGES = {
    "algorithm.name=grpo": lambda it: it.spread(standardised(it.reward)),
    "algorithm.group_eps=0.5": lambda it: it.spread(standardised(it.reward, eps=0.5)),
    "algorithm.scale_rewards=batch": lambda it: it.spread(centred(it.reward) / (it.reward.std(ddof=1) + 1e-6)),
    "algorithm.name=dr_grpo": lambda it: it.spread(centred(it.reward)),
    "algorithm.name=rloo": lambda it: it.spread(centred(it.reward) * 4 / 3),
    "algorithm.name=cpgd": lambda it: it.spread(standardised(it.reward, ddof=0)),
    "algorithm={name: cpgd, cpgd_weight: equal}": lambda it: it.spread(centred(it.reward)),
    "algorithm.estimator=reinforce_baseline": lambda it: whitened(it.spread(centred(it.reward))),
    "algorithm={name: reinforce_pp, gamma: 0.9}": lambda it: whitened(discounted(it, 0.9)),
    "algorithm={name: reinforce_pp, whiten_by_group: true}": lambda it: whitened(it.spread(it.reward), groups=4),
    "algorithm={name: ppo, whiten: false, gamma: 0.9, gae_lambda: 0.5}": lambda it: discounted(it, 0.45),
    "algorithm.advantage_clip=0.6": lambda it: it.spread(np.clip(standardised(it.reward), -0.6, 0.6)),
    "shaping.reward_clip=0.6": lambda it: it.spread(np.clip(standardised(it.reward), -0.6, 0.6)),
    "shaping.zero_truncated=true": lambda it: it.spread(standardised(it.reward * ~it.truncated)),
    "shaping.mask_truncated=true": lambda it: it.spread(standardised(it.reward).ravel() * ~it.truncated),
    "shaping={overlong_buffer: 4, overlong_penalty: 2}": lambda it: it.spread(
        standardised(it.reward - np.maximum(it.length - 4, 0) / 2)
    ),
    "algorithm={name: gspo, estimator: dr_grpo}": lambda it: it.spread(scipy.stats.zscore(centred(it.reward), None, 1)),
    "algorithm={name: gspo, estimator: dr_grpo, sequence_advantage_norm: false}": lambda it: it.spread(
        centred(it.reward)
    ),
    "algorithm={name: gspo, estimator: reinforce, gamma: 0.9}": lambda it: it.spread(
        np.nanmean(whitened(discounted(it, 0.9)), 1)
    ),
    "algorithm={name: gspo, estimator: reinforce, gamma: 0.9, sequence_advantages: false}": lambda it: whitened(
        discounted(it, 0.9)
    ),
}


@pytest.mark.parametrize("settings", ADVANTAGES)
def test_advantages(settings):
    step = Step(settings)
    assert 0 < step.truncated.mean() < 1
    assert step.move.any()
    np.testing.assert_allclose(step.advantages, ADVANTAGES[settings](step), atol=1e-5)


def test_cpgd_makes_up_for_the_groups_that_tie():
    step = Step("algorithm={name: cpgd, cpgd_weight: clip_filter}", "rewards=[tests.tiny:vowels_in_even_rows]")
    teaching = centred(step.reward).any(1).sum()
    assert 0 < teaching < 4
    np.testing.assert_allclose(step.advantages, step.spread(centred(step.reward) * min(3, 4 / teaching)), atol=1e-6)


@pytest.mark.parametrize("subtracts", [False, True])
def test_running_normalisation_remembers_earlier_steps(subtracts):
    first = Step(RAW, f"shaping={{running_norm: true, running_norm_subtracts_mean: {subtracts}}}")
    second = first.next()
    seen = np.r_[first.reward, second.reward]
    np.testing.assert_allclose(
        second.advantages, second.spread((second.reward - subtracts * seen.mean()) / seen.std(ddof=1))
    )


@pytest.mark.parametrize("delta", [True, False])
def test_dense_rewards_reach_their_tokens_and_a_plain_one_the_last(delta):
    rewards = "rewards=[{name: 'tests.tiny:running_count_of_even_ids', weight: 2}, tests.tiny:share_of_vowels]"
    step = Step(RAW, rewards, f"shaping={{dense_rewards: true, dense_delta: {delta}}}")
    even = 1 - step.tokens("id") % 2
    plain = step.spread([record["rewards"]["share_of_vowels"] for record in step.records])
    np.testing.assert_allclose(step.advantages, to_go(2 * (even if delta else even.cumsum(1))) + plain)
    np.testing.assert_allclose(step.reward, 2 * np.nansum(even, 1) + plain[:, 0])


@pytest.mark.parametrize(
    ("aggregation", "want"),
    [
        ("token-mean", np.nanmean),
        ("seq-mean-token-sum", lambda loss: np.nansum(loss, 1).mean()),
        ("seq-mean-token-mean", lambda loss: np.nanmean(loss, 1).mean()),
        ("seq-mean-token-sum-norm", lambda loss: np.nansum(loss, 1).mean() / 8),
    ],
)
def test_aggregations_count_the_episodes_that_need_no_backward_pass(aggregation, want):
    step = Step(RAW, f"algorithm.aggregation={aggregation}")
    assert 0 < (step.reward == 0).mean() < 1
    assert step.metrics["loss"] == pytest.approx(want(-step.advantages), rel=1e-5)


def test_masked_completions_leave_the_denominator_too():
    step = Step(RAW, "shaping.mask_truncated=true")
    assert step.metrics["loss"] == pytest.approx(-np.nanmean(step.advantages[~step.truncated]), rel=1e-5)


def test_the_entropy_filter_trains_on_the_least_certain_tokens():
    step = Step(RAW, "algorithm.high_entropy_share=0.4")
    kept, entropy = step.tokens("high_entropy") == 1, step.tokens("entropy")
    assert kept.sum(1).tolist() == np.maximum(step.length * 2 // 5, 1).tolist()
    assert np.all(entropy.min(1, where=kept, initial=9) >= entropy.max(1, where=step.mask & ~kept, initial=0))
    assert step.metrics["loss"] == pytest.approx(-step.advantages[kept].mean(), rel=1e-5)


def test_the_entropy_bonus_raises_entropy_where_there_is_no_advantage():
    history = tiny.metrics_of(8, "algorithm.entropy_coef=0.5", "rewards.0.weight=0", "optimizer.learning_rate=0.003")
    assert history[0]["loss"] == pytest.approx(-0.5 * history[0]["entropy"], rel=1e-4)
    assert history[-1]["entropy"] > history[0]["entropy"] + 0.1


def test_best_of_n_keeps_the_best_and_reports_all():
    every, best = Step("rollout.group_size=12"), Step("shaping.best_of=12")
    np.testing.assert_array_equal(best.reward.reshape(4, 4), -np.sort(-every.reward.reshape(4, 12))[:, :4])
    assert best.metrics["reward/mean"] == every.metrics["reward/mean"] < best.reward.mean()
    assert best.metrics["sampler_gap"] < 1e-5


def test_dynamic_sampling_refills_with_new_prompts_or_masks():
    rewards = "rewards=[tests.tiny:vowels_in_even_rows, tests.tiny:length]"
    dapo = "algorithm.name=dapo", "shaping.dynamic_reward=vowels_in_even_rows"
    refilled, masked = (Step(rewards, *dapo, f"shaping.dynamic_rounds={rounds}") for rounds in (10, 1))
    deciding = [[record["rewards"]["vowels_in_even_rows"] for record in step.records] for step in (refilled, masked)]
    assert centred(deciding[0]).any(1).all()
    assert refilled.metrics["dynamic/rounds"] * 4 == refilled.trainer.state.progress.data_position > 4
    assert refilled.metrics["sampler_gap"] < 1e-5
    teaches = centred(deciding[1]).any(1)
    assert 0 < masked.metrics["dynamic/filled"] == 1 - masked.metrics["dynamic/tied"] == teaches.mean() < 1
    assert np.nan_to_num(masked.advantages).reshape(4, -1).any(1).tolist() == teaches.tolist()


def test_dynamic_sampling_that_finds_nothing_skips_the_step():
    step = Step("algorithm.name=dapo", "rewards=[tests.tiny:nothing]")
    assert (step.metrics["dynamic/rounds"], step.metrics["update/skipped"], step.move.any()) == (10, 1, False)


def test_minibatches_and_epochs_each_take_an_optimiser_step_and_the_clip_acts():
    settings = SEVERAL, "optimizer={warmup_steps: 1}"
    step = Step(*settings)
    assert step.metrics["update/applied"] == step.trainer.state.progress.policy_updates == 4
    assert step.metrics["learning_rate"] == pytest.approx(0.01 * np.mean([0, 1 / 4, 2 / 4, 3 / 4]))
    assert step.metrics["sampler_gap"] < 1e-5 < abs(step.metrics["approx_kl"])
    assert step.metrics["clip_fraction"] > 0.05
    assert Step().metrics["clip_fraction"] == 0


def test_each_loss_and_clip_moves_the_weights_its_own_way():
    options = ["clip_low: 0.2", "clip_low: 0.6, clip_high: 0.2", "clip_high: 1", "dual_clip: 1.01"]
    options += ["loss: gspo", "loss: cispo", "loss: cpg"]
    steps = [Step(SEVERAL, f"algorithm={{aggregation: seq-mean-token-mean, {option}}}") for option in options]
    assert all(np.abs(one.move - other.move).max() > 1e-3 for one, other in itertools.combinations(steps, 2))
    assert steps[3].metrics["dual_clip_fraction"] > 0


@pytest.mark.parametrize("limit", ["early_stop_kl=1e-4", "early_stop_ratio=0.5"])
def test_an_early_stop_leaves_weights_and_moments_alone(limit):
    momentum = "optimizer={name: sgd, learning_rate: 0.3, options: {momentum: 0.9}}"
    stopped = Step(momentum, "algorithm.update_epochs=3", f"algorithm.{limit}")
    applied = int("kl" in limit)
    assert (stopped.metrics["update/applied"], stopped.metrics["update/stopped_early"]) == (applied, 3 - applied)
    np.testing.assert_allclose(stopped.move, applied * Step(momentum).move, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ("importance_level: token, importance_cap: 0.5", 0.5),
        ("importance_level: sequence, importance_floor: 1.5", 1.5),
        ("importance_level: token, importance_cap: 0.5, importance_mode: mask", 0),
        ("importance_level: sequence, importance_mode: mask", 1),
    ],
)
def test_importance_weights_scale_the_policy_term(settings, weight):
    plain, weighted = Step().metrics, Step(f"algorithm={{{settings}}}").metrics
    assert weighted["sampler_weight"] == pytest.approx(weight, abs=1e-4)
    assert weighted["grad_norm"] == pytest.approx(weight * plain["grad_norm"], rel=1e-3)


def test_kl_as_a_reward_is_charged_to_each_token_and_not_to_the_loss(job, tiny_model):
    first = Step(RAW, "algorithm={kl_coef: 0.3, kl_as: reward}")
    policy = tiny.export(first.trainer)
    step = first.next()
    log_ratio = step.log_probs(policy) - step.log_probs(tiny_model)
    np.testing.assert_allclose(step.advantages, step.spread(step.reward) - 0.3 * to_go(log_ratio), atol=1e-4)
    assert step.metrics["kl"] == pytest.approx(np.nanmean(log_ratio), rel=1e-3)
    assert step.metrics["loss"] == pytest.approx(-np.nanmean(step.advantages), rel=1e-4)


def test_weighting_the_kl_by_the_ratio_changes_its_gradient_but_not_its_value():
    plain, weighted = (
        tiny.metrics_of(2, f"algorithm={{kl_coef: 1, kl_ratio_weighted: {flag}}}")[1] for flag in (False, True)
    )
    assert weighted["loss"] == pytest.approx(plain["loss"], rel=1e-4)
    assert weighted["grad_norm"] != pytest.approx(plain["grad_norm"], rel=0.01)


@pytest.mark.parametrize("unit", ["token", "sequence"])
def test_the_kl_weight_follows_the_target_and_is_the_one_in_the_loss(unit):
    settings = f"algorithm={{kl_coef: 0.1, kl_target: 0.5, kl_horizon: 32, kl_target_unit: {unit}}}"
    history = tiny.metrics_of(4, settings, "rewards=[tests.tiny:share_of_vowels]")
    for step, later in itertools.pairwise(history):
        measured = step["kl"] * (step["completion/length"] if unit == "sequence" else 1)
        assert later["kl_coef"] == pytest.approx(step["kl_coef"] * (1 + np.clip(measured / 0.5 - 1, -0.2, 0.2) / 2))
    step = Step(settings).next()
    assert step.metrics["loss"] == pytest.approx(0.09 * step.metrics["kl"] - np.nanmean(step.advantages), abs=1e-5)


def test_the_reference_moves_towards_the_policy_when_it_is_due():
    first = Step("algorithm={kl_coef: 0.1, reference_sync_every: 2, reference_sync_mix: 0.25}")
    np.testing.assert_array_equal(tiny.flat(first.trainer.state.reference), first.start)
    total = first.move + first.next().move
    np.testing.assert_allclose(tiny.flat(first.trainer.state.reference), first.start + 0.25 * total, atol=1e-6)


def test_in_bfloat16_a_slow_reference_follows_moves_below_its_spacing():
    trainer = tiny.make_trainer("algorithm={kl_coef: 0.1, reference_sync_every: 1, reference_sync_mix: 0.05}")
    config = trainer.job.config
    move = 2**-10  # An eighth of the spacing above 1.
    policy = trainer.state.policy.replace(params={"weight": jnp.full((200, 200), 1 + move)})
    state = trainer.state.replace(policy=policy, reference={"weight": jnp.ones((200, 200), "bfloat16")})
    for _ in range(20):
        state = with_synced_reference(state.replace(progress=state.progress.advanced(0)), config)
    moved = np.float64(state.reference["weight"]).mean() - 1
    assert moved / move == pytest.approx(1 - 0.95**20, abs=0.05)
    copied = with_synced_reference(state, with_values(config, "algorithm", reference_sync_mix=1.0))
    assert tiny.bits(copied.reference) == tiny.bits(copy_as(policy.params, "bfloat16"))


def test_without_a_kl_term_no_reference_is_held():
    assert tiny.make_trainer("algorithm.name=ppo").state.reference is None


@pytest.mark.parametrize("hybrid", [False, True])
def test_distillation_rewards_what_the_teacher_likes_better(job, tiny_model, hybrid):
    teacher = tiny.write_model(job / "teacher", hidden_size=16, vocab_size=40)
    estimator = "on_policy_distillation" + "_hybrid" * hybrid
    step = Step(f"algorithm={{estimator: {estimator}, distill_coef: 0.5}}", f"teacher.path={teacher}")
    gap = step.log_probs(tiny_model) - step.log_probs(teacher, temperature=1)
    want = whitened(step.spread(standardised(step.reward)) - 0.5 * gap) if hybrid else -0.5 * gap
    np.testing.assert_allclose(step.advantages, want, atol=1e-4)
    assert step.metrics["teacher_kl"] == pytest.approx(np.nanmean(gap, 1).mean(), rel=1e-4)


def test_the_critic_warms_up_alone_and_its_values_enter_the_advantages(job):
    settings = "algorithm={name: ppo, whiten: false, gae_lambda: 0, bootstrap_truncated: true}", "critic.warmup_steps=2"
    first = Step(*settings, "optimizer.warmup_steps=1")
    second = first.next()
    assert not first.move.any() and not second.move.any() and "loss" not in second.metrics
    assert first.metrics["critic/loss"] == pytest.approx(np.nanmean(first.advantages**2) / 2, rel=1e-5)
    assert second.metrics["critic/learning_rate"] == 1e-3
    critic = tiny.export(first.trainer).parent / "critic"
    step = first.next()
    assert step.metrics["learning_rate"] == 0, "the policy's schedule has waited"
    for record, got in zip(step.records, step.advantages, strict=True):
        prompt, ids = tiny.prompt_ids(record["prompt"]), [token["id"] for token in record["tokens"]]
        values = tiny.critic_values(critic, prompt + ids)[len(prompt) - 1 :]
        values[-1] = record["reward"] + values[-1] * record["truncated"]
        np.testing.assert_allclose(got[: len(ids)], np.diff(values), atol=1e-5)


def test_the_value_clip_holds_the_critic_back():
    settings = "algorithm={name: ppo, update_epochs: 4}", "critic.learning_rate=0.002"
    free, held = (Step(*settings, f"critic.value_clip={clip}").metrics for clip in ("null", 0.01))
    assert "critic/clip_fraction" not in free
    assert held["critic/clip_fraction"] > 0.1
    assert held["critic/loss"] > free["critic/loss"]


@pytest.mark.parametrize("norm", ["ma", "exp, value_norm_decay: 0.5, value_norm_eps: 0.25"])
def test_a_normalised_critic_learns_standardised_returns(norm):
    step = Step("algorithm={name: ppo, whiten: false}", "rewards.0.weight=100", f"critic={{value_norm: {norm}}}")
    moments = step.trainer.state.progress.value_moments
    assert (moments.mean, moments.std) == pytest.approx((np.nanmean(step.advantages), np.nanstd(step.advantages)))
    assert step.metrics["critic/loss"] == pytest.approx(0.5, rel=1e-4)
    assert step.next().metrics["critic/value"] == pytest.approx(moments.mean, abs=0.5 * moments.std)


def test_sampling_options_reach_the_sampler_and_leave_its_log_probs_true():
    settings = "rollout={min_new_tokens: 3, stop_strings: [a, 'e '], min_p: 0.1}"
    step = Step(settings, "rollout={repetition_penalty: 1.5, first_token_temperature: 9}")
    assert step.length.min() >= 4
    assert step.metrics["sampler_gap"] < 1e-5
    ends = [tiny.WORDS[record["tokens"][-1]["id"]] for record in step.records if not record["truncated"]]
    assert "a" in ends
    assert not any(token["text"] == "a" for record in step.records for token in record["tokens"][3:-1])


def test_an_extra_stop_token_is_not_part_of_the_text():
    stopped = [record for record in Step().records if record["tokens"][-1]["text"] in ("y", "z")]
    assert stopped
    assert not any(record["completion"].endswith(("y", "z")) for record in stopped)


def test_fire_varies_only_the_first_token_and_never_an_evaluation():
    settings = "rollout.temperature=0.01", "data.eval=eval.jsonl"
    calm, fired = (
        Step(*settings, "optimizer.learning_rate=0"),
        Step(*settings, "optimizer.learning_rate=0", "rollout.first_token_temperature=10"),
    )
    assert len(set(calm.tokens("id")[:4, 0])) == 1 < len(set(fired.tokens("id")[:4, 0]))
    assert fired.trainer.evaluate().greedy.texts == calm.trainer.evaluate().greedy.texts


def test_the_pretraining_loss_is_added_at_temperature_one(job, tiny_model):
    tiny.write_rows(job / "texts.jsonl", [{"body": "a b c"}, {"body": "d e f g h i j k l"}])
    plain, step = Step(), Step("pretrain={data: texts.jsonl, column: body, coef: 0.5, max_tokens: 7}")
    texts = [[tiny.BOS, 6, 7, 8, tiny.EOS], [tiny.BOS, 9, 10, 11, 12, 13, 14]]
    want = -np.concatenate([tiny.next_token_log_probs(tiny_model, ids) for ids in texts]).mean()
    assert step.metrics["pretrain/cross_entropy"] == pytest.approx(want, rel=1e-5)
    assert step.metrics["loss"] == pytest.approx(plain.metrics["loss"] + 0.5 * want, rel=1e-5)
    assert step.trainer.state.progress.pretrain_position == 16
    assert step.next().metrics["pretrain/cross_entropy"] < want


def test_the_average_is_exported_and_never_sampled_from():
    plain, first = Step(), Step("optimizer.ema_decay=0.75")
    np.testing.assert_allclose(
        tiny.flat(jaxrl.load(tiny.export(first.trainer))[1]), first.start + first.move / 4, atol=1e-6
    )
    assert first.next().metrics["loss"] == plain.next().metrics["loss"]


def test_an_optimiser_is_chosen_by_its_optax_name():
    sgd = Step("optimizer={name: sgd, max_grad_norm: null, options: {momentum: 0.5, nesterov: true}}")
    assert np.linalg.norm(sgd.move) == pytest.approx(1.5 * 0.01 * sgd.metrics["grad_norm"], rel=1e-3)
    np.testing.assert_allclose(np.abs(Step("optimizer.name=lion").move), 0.01, rtol=1e-3)


def test_frozen_parameters_stay_and_have_no_optimiser_state(tiny_model):
    step = Step("model.freeze=[embed_tokens, layer_0, '*_norm', 'model.layers.1.mlp.up_proj']", "algorithm.kl_coef=0.1")
    before, after = tiny.read_tensors(tiny_model), tiny.read_tensors(tiny.export(step.trainer))
    moved = {name.split(".")[-2] for name in before if np.any(before[name] != after[name]) and ".0." not in name}
    assert moved == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "norm"}
    assert all(np.array_equal(before[name], after[name]) for name in before if ".0." in name)
    assert sorted(step.trainer.state.policy.optimizer) == sorted(step.trainer.state.reference) == ["layer_1", "norm"]
    assert step.metrics["kl"] < 1e-9 < step.next().metrics["kl"]


def test_offloading_changes_where_arrays_are_and_nothing_else(job):
    teacher = tiny.write_model(job / "teacher", hidden_size=16)
    settings = "algorithm={name: distill, kl_coef: 0.1, reference_sync_every: 1}", f"teacher.path={teacher}"
    kept, offloaded = (
        Step(*settings).next(),
        Step(*settings, "update={offload_optimizer: true, offload_frozen: true}").next(),
    )
    np.testing.assert_array_equal(offloaded.move, kept.move)
    for step, kind in ((kept, "device"), (offloaded, "pinned_host")):
        state = step.trainer.state
        parked = jax.tree.leaves((state.policy.optimizer, state.reference, state.teacher))
        assert {leaf.sharding.memory_kind for leaf in parked} == {kind}
    assert sum(offloaded.trainer.plan.always.values()) == offloaded.start.nbytes


def test_text_metrics_are_the_means_over_the_trajectories():
    step = Step("trajectories.text_metrics=true")
    assert step.metrics["completion/repeat_score"] == pytest.approx(step.column("repeat_score").mean()) != 0
    assert step.metrics["entropy"] == pytest.approx(np.nanmean(step.tokens("entropy")))
