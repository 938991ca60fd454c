"""Figures from LightRFT, AReaL, verl, TRL and OpenRLHF, against the functions that training calls."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms.advantages import estimate_advantages, token_rewards
from jaxrl.algorithms.minibatches import policy_batches, value_batches
from jaxrl.algorithms.objective import PolicyObjective, SFTBatch, SFTObjective, ValueObjective
from jaxrl.config.loading import load_config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.scores import Scores
from jaxrl.kernels.log_probs import token_log_probs
from jaxrl.losses import advantages, shaping
from jaxrl.losses.aggregation import episode_weights
from jaxrl.losses.balance import balance_loss
from jaxrl.losses.kl import adapted_kl_coef, kl_estimate
from jaxrl.losses.policy import ImportanceSampling
from jaxrl.losses.statistics import RewardMoments, ValueMoments
from jaxrl.reporting.text_scores import reflection_counts, repeat_score
from jaxrl.rewards.rules import has_think_and_box_format
from jaxrl.workers.policy import Predictions
from jaxrl.workers.progress import Progress

GOLDEN = json.loads(Path(__file__).with_name("algorithms.json").read_text())
KEYS = {
    "estimator": "algorithm.estimator",
    "group_size": "rollout.group_size",
    "max_new_tokens": "rollout.max_new_tokens",
    "gamma": "algorithm.gamma",
    "lambd": "algorithm.gae_lambda",
    "bootstrap_truncated": "algorithm.bootstrap_truncated",
    "cpgd_weight": "algorithm.cpgd_weight",
    "kl_coef": "algorithm.kl_coef",
    "kl_estimator": "algorithm.kl_estimator",
    "opd_kl_coef": "algorithm.distill_coef",
    "advantage_clip": "algorithm.advantage_clip",
    "reward_clip": "shaping.reward_clip",
    "overlong_buffer_len": "shaping.overlong_buffer",
    "overlong_penalty_factor": "shaping.overlong_penalty",
    "mask_no_eos_with_zero": "shaping.zero_truncated",
    "reward_delta": "shaping.dense_delta",
    "loss": "algorithm.loss",
    "agg": "algorithm.aggregation",
    "eps_low": "algorithm.clip_low",
    "eps_high": "algorithm.clip_high",
    "dual_clip": "algorithm.dual_clip",
    "high_entropy_token_ratio": "algorithm.high_entropy_share",
    "value_clip": "critic.value_clip",
}


def configured(parameters, *overrides):
    """A clip of 0 is off. `whiten` is given only to say what the default should be."""
    given = {key: None if key.endswith("_clip") and not value else value for key, value in parameters.items()}
    whiten = given.pop("whiten", None)
    settings = [f"{KEYS[key]}={json.dumps(value)}" for key, value in given.items()]
    config = load_config(
        None, ["model.path=x", "algorithm.kl_as=reward", "rollout.group_size=1", *overrides, *settings]
    )
    assert whiten in (None, config.algorithm.whiten)
    return config


def batch_of(
    mask, scores=None, dense_scores=None, truncated=None, old_logp=None, ref_logp=None, teacher_logp=None, **others
):
    # One case's mask has gaps, which no lengths can give.
    return type("Masked", (RolloutBatch,), {"mask": mask})(
        [[0]] * len(mask),
        np.zeros(mask.shape, int),
        mask.sum(1),
        scores=Scores(np.zeros(len(mask)) if scores is None else scores, dense=dense_scores),
        valid=np.ones(len(mask), bool),
        truncated=np.zeros(len(mask), bool) if truncated is None else truncated,
        old_log_probs=old_logp,
        ref_log_probs=ref_logp,
        teacher_log_probs=teacher_logp,
        **others,
    )


def pipeline(parameters, *overrides, **inputs):
    config = configured(parameters, *overrides)
    batch, _ = estimate_advantages(config, batch_of(**inputs), Progress.start(config))
    return {"mask": batch.loss_mask, "advantages": batch.advantages, "returns": batch.returns}


def gae(parameters, rewards, values, mask, final_values=None, truncated=None):
    overrides = "algorithm.estimator=gae", "algorithm.whiten=false", "shaping.dense_delta=false"
    values = values if final_values is None else np.c_[values, final_values]
    dense = np.pad(rewards, ((0, 0), (1, 0)))
    return pipeline(parameters, *overrides, mask=mask, dense_scores=dense, values=values, truncated=truncated)


def rewards_of_tokens(parameters, **inputs):
    config, batch = configured(parameters), batch_of(**inputs)
    # Without a baseline, discounting or whitening, the differences of the returns are the rewards.
    returns = pipeline(parameters, "algorithm.estimator=reinforce", **inputs)["returns"]
    rewards = -np.diff(returns, append=0)
    if not config.shaping.zero_truncated:
        direct = token_rewards(config, batch, batch.rewards, batch.mask, config.algorithm.kl_coef)
        np.testing.assert_allclose(rewards, direct, atol=1e-6)
    return {"rewards": rewards}


def distillation(parameters, **inputs):
    gap = advantages.teacher_gap(inputs["old_logp"], inputs["teacher_logp"], inputs["mask"])
    result = pipeline(parameters, "algorithm.name=distill", **inputs)
    return result | {"reverse_kl": advantages.masked_mean(gap, inputs["mask"], 1)}


def whiten(parameters, mask, **inputs):
    groups = len(mask) // parameters.get("group_size", len(mask))
    return {"advantages": advantages.whitened(inputs["advantages"], mask, groups)}


def loss_and_gradient(objective, outputs, name):
    gradient, metrics = jax.grad(lambda at: (objective(at)["loss"], objective(at)), has_aux=True)(jnp.array(outputs))
    return {key.replace("fraction", "frac"): value for key, value in metrics.items()} | {name: gradient}


def policy_loss(parameters, logp, old_logp, mask, entropy=None, is_weights=None, **inputs):
    weighted = [] if is_weights is None else ["algorithm.importance_level=token", "algorithm.importance_cap=100"]
    config = configured(parameters, "algorithm.update_epochs=2", *weighted)
    sampler_logp = old_logp if is_weights is None else old_logp - np.log(np.where(mask, is_weights, 1))
    sampled = {"sampler_log_probs": sampler_logp, "entropy": entropy}
    rollout = batch_of(mask, old_logp=old_logp, loss_mask=mask, advantages=inputs["advantages"], **sampled)
    ((batch, _),) = policy_batches(config, rollout, config.algorithm.kl_coef, [np.arange(len(mask))])
    objective = PolicyObjective.of(config)
    return loss_and_gradient(lambda at: objective(Predictions(at, at * 0), batch), logp, "grad_logp")


def value_loss(parameters, values, old_values, returns, mask):
    config = configured(parameters)
    rollout = batch_of(mask, values=old_values, loss_mask=mask, returns=returns)
    ((batch, _),) = value_batches(config, rollout, [np.arange(len(mask))])
    return loss_and_gradient(lambda at: ValueObjective(config.critic.value_clip)(at, batch), values, "grad_values")


def kl(parameters, logp, ref_logp, mask):
    def estimate(log_probs):
        return kl_estimate(log_probs, ref_logp, mask, parameters["kl_estimator"])

    return {"kl": estimate(logp), "grad_logp": jax.grad(lambda at: estimate(at).sum())(logp)}


def adaptive_kl(parameters, kl, n_sequences):
    coefs, target, horizon = [parameters["init_kl_coef"]], parameters["target"], parameters["horizon"]
    for measured, episodes in zip(kl, n_sequences, strict=True):
        coefs.append(adapted_kl_coef(coefs[-1], measured, target=target, episodes=episodes, horizon=horizon))
    return {"kl_coef": coefs[1:]}


def value_norm(parameters, returns, masks, probe):
    states = [ValueMoments(eps=parameters.get("eps", 1e-5))]
    for batch, mask in zip(returns, masks, strict=True):
        states.append(states[-1].including(batch[mask], parameters["type"], parameters.get("beta")))
    rows = [(state.mean, state.std, state.normalise(probe), state.denormalise(probe)) for state in states]
    return dict(zip(("mean", "std", "normalized", "denormalized"), zip(*rows, strict=True), strict=True))


def running_moments(_, batches):
    states = [RewardMoments()]
    for batch in batches:
        states.append(states[-1].including(np.array(batch)))
    return {"mean": [state.mean for state in states[1:]], "std": [state.std for state in states[1:]]}


def truncated_is(parameters, old_logp, rollout_logp, mask):
    return {"weights": ImportanceSampling(**parameters).weights(jnp.where(mask, old_logp - rollout_logp, 0)) * mask}


def predictions_of(logits, targets):
    """With the identity as the head, the hidden states are the logits."""
    head, count = jnp.eye(logits.shape[-1]), jnp.array(logits.shape[1])
    return Predictions(
        *token_log_probs(jnp.array(logits), head, targets.astype(int), count, temperature=1, piece=2)[:2]
    )


def ptx_loss(_, logits, tokens, mask):
    weights = episode_weights(mask[:, 1:].sum(1))
    return SFTObjective()(predictions_of(logits[:, :-1], tokens[:, 1:]), SFTBatch(mask[:, 1:], weights, weights))


def overlong(given, lengths):
    limit, buffer, factor = given["max_new_tokens"], given["overlong_buffer_len"], given["overlong_penalty_factor"]
    return {"penalty": shaping.overlong_penalty(lengths, limit, buffer, factor)}


def trajectory_text(_, texts):
    reflections = [sum(reflection_counts(text).values()) for text in texts]
    return {"repeat_score": list(map(repeat_score, texts)), "reflection_score": reflections}


KINDS = {
    "advantage_pipeline": pipeline,
    "group_advantage": pipeline,
    "gae": gae,
    "token_rewards": rewards_of_tokens,
    "dense_rewards": rewards_of_tokens,
    "whiten": whiten,
    "distillation": distillation,
    "policy_loss": policy_loss,
    "value_loss": value_loss,
    "kl": kl,
    "adaptive_kl": adaptive_kl,
    "value_norm": value_norm,
    "running_moments": running_moments,
    "overlong": overlong,
    "best_of_n": lambda given, scores, lengths: {
        "indices": shaping.best_of(scores[None], lengths[None], given["group_size"])[0]
    },
    "high_entropy_mask": lambda given, entropy, mask: {
        "mask": shaping.high_entropy_mask(entropy, mask, *given.values())
    },
    "truncated_is": truncated_is,
    "entropy": lambda _, logits: predictions_of(logits, np.zeros(logits.shape[:2]))._asdict(),
    "ptx_loss": ptx_loss,
    "moe_aux_loss": lambda given, router_logits, mask: {"loss": balance_loss(router_logits, mask, given["top_k"])},
    "trajectory_text": trajectory_text,
    "format_reward": lambda _, texts: {"reward": list(map(has_think_and_box_format, texts))},
}


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_golden(case):
    inputs = {
        name: values
        if name in ("texts", "batches")
        else np.array(values, bool if name in ("mask", "masks", "truncated") else float)
        for name, values in case["inputs"].items()
    }
    outputs = KINDS[case["kind"]](case["parameters"], **inputs)
    for name, want in case["expected"].items():
        np.testing.assert_allclose(np.array(outputs[name], float), want, **GOLDEN["tolerance"], err_msg=name)
