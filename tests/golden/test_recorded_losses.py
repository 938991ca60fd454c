"""Losses and gradients from other libraries' own functions, against the objectives that training calls."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from jaxrl.algorithms.advantages import estimate_advantages
from jaxrl.algorithms.minibatches import policy_batches
from jaxrl.algorithms.objective import PolicyObjective
from jaxrl.algorithms.preference import PairBatch, PairObjective
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.loading import load_config
from jaxrl.data.scores import Scores
from jaxrl.kernels.log_probs import token_log_probs, top_log_probs
from jaxrl.losses.distillation import top_k_divergence
from jaxrl.workers.policy import Predictions
from jaxrl.workers.progress import Progress
from tests import tiny
from tests.golden.test_golden import batch_of, loss_and_gradient

TRL = json.loads((tiny.RECORDED / "losses" / "trl.json").read_text())
VERL = json.loads((tiny.RECORDED / "losses" / "verl.json").read_text())


def side_by_side(rows):
    """TRL has all chosen rows and then all rejected ones. Here a pair is one row."""
    return np.hstack(np.split(np.array(rows, np.float32), 2))


@pytest.mark.parametrize("case", TRL["pairs"], ids=lambda case: str(case["algorithm"]))
def test_a_loss_on_pairs_matches_trl(case):
    mask = side_by_side(case["mask"]) > 0
    pairs, width = mask.shape
    batch = PairBatch(
        mask=mask,
        is_chosen=np.tile(np.arange(width) < width // 2, (pairs, 1)),
        ref_log_probs=side_by_side(case["reference"]) if "reference" in case else None,
        margin=np.array(case.get("margin", [0.0] * pairs)),
        is_tie=np.zeros(pairs, bool),
        weight=np.full(pairs, 1 / pairs),
        metric_weight=None,
    )
    objective = PairObjective.of(AlgorithmConfig(**case["algorithm"]))
    outputs = np.where(mask, side_by_side(case["outputs"]), np.nan)
    metrics = objective(outputs, batch)
    assert (metrics["loss"], metrics["pairs/accuracy"]) == pytest.approx((case["loss"], case["accuracy"]), rel=1e-5)
    gradient = jax.grad(lambda outputs: objective(outputs, batch)["loss"])(outputs)
    np.testing.assert_allclose(gradient, mask * side_by_side(case["gradient"]), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("case", TRL["policy"] + VERL["policy"], ids=lambda case: str(case["algorithm"]))
def test_a_policy_loss_matches_its_peer(case):
    config = load_config(model="x", algorithm=case["algorithm"] | {"update_epochs": 2})
    mask = np.array(case["mask"]) > 0
    old = np.array(case["old_log_probs"], np.float32)
    advantages = mask * np.array(case["advantages"])[:, None]
    rollout = batch_of(mask, old_logp=old, sampler_log_probs=old, loss_mask=mask, advantages=advantages)
    ((batch, _),) = policy_batches(config, rollout, 0, [np.arange(len(mask))])
    objective = PolicyObjective.of(config)
    found = loss_and_gradient(lambda at: objective(Predictions(at, at * 0), batch), case["log_probs"], "gradient")
    for name, want in case["metrics"].items():
        assert found[name.replace("fraction", "frac")] == pytest.approx(want, rel=1e-5, abs=1e-6)
    np.testing.assert_allclose(found["gradient"], case["gradient"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("case", TRL["gdpo"], ids=lambda case: str(case["weights"]))
@pytest.mark.parametrize("in_recipe", [False, True])
def test_gdpo_matches_trl(case, in_recipe):
    weights = dict(zip(("exact_match", "format"), case["weights"], strict=True))
    rewards = [{"name": name, "weight": 1 if in_recipe else weight} for name, weight in weights.items()]
    config = load_config(model="x", algorithm="gdpo", rewards=rewards, rollout={"group_size": 4})
    parts = np.array(case["parts"], float)
    total = np.where(np.isnan(parts).all(0), np.nan, 0.0)
    scores = Scores(total, dict(zip(weights, parts, strict=True)))
    batch = dataclasses.replace(batch_of(np.ones((12, 1), bool)), scores=scores)
    batch, _ = estimate_advantages(config, batch, Progress.start(config), recipes=[weights if in_recipe else {}] * 3)
    np.testing.assert_allclose(batch.advantages[:, 0], case["advantages"], atol=1e-5)
    assert not batch.advantages[8:].any(), "a group that ties"


@pytest.mark.parametrize("case", TRL["top_k"], ids=lambda case: case["divergence"])
def test_top_k_distillation_matches_trl(case):
    teacher, student = np.float32([[case["teacher"]], [case["student"]]])
    head = np.eye(12, dtype=np.float32)

    def total(logits):
        ids, of_teacher = top_log_probs(teacher, head, case["k"], temperature=1, piece=3)
        *_, of_student = token_log_probs(logits, head, ids[..., 0], 4, temperature=1, piece=3, candidates=ids)
        losses = top_k_divergence(of_student, of_teacher, case["divergence"])
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(student)
    np.testing.assert_allclose(losses[0], case["losses"], rtol=1e-5)
    np.testing.assert_allclose(gradient[0], case["gradient"], rtol=1e-4, atol=1e-6)
