"""Losses and gradients from other libraries' own functions, against the objectives that training calls."""

import json

import jax
import numpy as np
import pytest

from jaxrl.algorithms.preference import PairBatch, PairObjective
from jaxrl.config.algorithm import AlgorithmConfig
from tests import tiny

TRL = json.loads((tiny.RECORDED / "losses" / "trl.json").read_text())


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
