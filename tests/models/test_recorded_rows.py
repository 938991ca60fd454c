"""The engine and the update, on uneven rows that pass the sliding window, against transformers on each row alone."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data.batch import RolloutBatch
from jaxrl.models.decoder import weight_shapes
from jaxrl.models.trainable import SplitParams, by_path, from_paths
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.weights.mapping import checkpoint_table
from jaxrl.weights.saved_model import SavedModel
from jaxrl.workers.runner import LossTerm
from tests import tiny
from tests.recorded.record import ROWS, TRAINED, sketch
from tests.workers.test_gradient import make_runner

each_case = pytest.mark.parametrize("case", TRAINED)


class LossInputs(NamedTuple):
    mask: np.ndarray
    metric_weight: np.ndarray


def summed_log_probs(outputs, inputs):
    return {"loss": (outputs.log_probs * inputs.mask).sum()}


def recorded_rollout(recorded):
    prompts = []
    token_ids = np.zeros(recorded["row_log_probs"].shape, np.int32)
    for row, (start, length) in enumerate(ROWS):
        prompts.append(recorded["row_ids"][row, :start].tolist())
        token_ids[row, :length] = recorded["row_ids"][row, start : start + length]
    return RolloutBatch(prompts, token_ids, np.array([length for _, length in ROWS]))


@each_case
def test_sampled_log_probs_match_transformers_with_fewer_slots_than_rows(tmp_path, case):
    recorded = tiny.write_recorded(tmp_path, case)
    rollout = recorded_rollout(recorded)
    model = jaxrl.RolloutModel(tmp_path, dtype="float32")
    model.load_weights()
    completions = model.generate(rollout.prompt_ids, max_new_tokens=14, temperature=0, slots=2)
    for completion, ids, log_probs in zip(completions, rollout.completion_ids, recorded["row_log_probs"], strict=True):
        assert completion.token_ids[: len(ids)] == ids
        np.testing.assert_allclose(completion.log_probs[: len(ids)], log_probs[: len(ids)], atol=1e-4, rtol=0)


@each_case
def test_packed_log_probs_and_their_gradient_match_transformers(tmp_path, case):
    recorded = tiny.write_recorded(tmp_path, case)
    rollout = recorded_rollout(recorded)
    model, params = jaxrl.load(tmp_path)
    leaves = by_path(params)
    weights = SplitParams(
        *(from_paths({path: leaves[path] for path in by_path(part)}) for part in weight_shapes(model))
    )
    runner = make_runner(model, tokens=[48], remat=True)
    runner = dataclasses.replace(runner, network=dataclasses.replace(runner.network, sampling=SamplingParams(1.0)))
    log_probs = runner.compute_outputs(weights, rollout)()
    np.testing.assert_allclose(log_probs, recorded["row_log_probs"], atol=1e-4, rtol=0)

    inputs = LossInputs(rollout.mask, np.ones(len(ROWS), np.float32))
    term = LossTerm(runner, summed_log_probs, rollout, inputs, np.ones(len(ROWS), bool))
    grads, _ = term.add_gradient(weights, runner.zeros(), jax.random.key(0))
    saved = SavedModel.open(tmp_path)
    in_memory = dataclasses.replace(saved.family.in_memory, stacks_experts=True)
    by_name = tiny.by_tensor_name(dataclasses.replace(saved, family=in_memory), from_paths(leaves | by_path(grads)))
    trained = {
        entry.name for entry in checkpoint_table(in_memory, saved.spec).written if entry.paths[0] in by_path(grads)
    }
    sketches = [sketch(by_name[name]) for name in sorted(trained)]
    np.testing.assert_allclose(sketches, recorded["gradient_sketches"], atol=1e-4, rtol=0)
