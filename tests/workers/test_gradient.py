import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.advantages import estimate_advantages
from jaxrl.algorithms.minibatches import policy_batches
from jaxrl.algorithms.objective import PolicyObjective
from jaxrl.config.loading import load_config
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.packing import PackShape
from jaxrl.data.scores import Scores
from jaxrl.models.trainable import SplitParams
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.workers.policy import Policy
from jaxrl.workers.progress import Progress
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.update_sizes import UpdateSizes
from tests import tiny

TEMPERATURE = 0.7
# Uneven, or a mean of means would pass. The second group ties, and one completion of the third has no score.
LENGTHS = np.array([1, 9, 3, 14, 2, 7, 7, 12, 14, 14, 5, 1])
REWARDS = np.array([1, 0, 0.5, 2, 0.1, 0.1, 0.1, 0.1, 3, np.nan, 1, 0])
rng = np.random.default_rng(0)
PROMPTS = [[9, 8, *rng.integers(128, size=length).tolist()] for length in (1, 14, 6)]
# Few ids, so that 0, which pads, is also a real token.
TOKENS = rng.integers(4, size=(12, 14)) * (np.arange(14) < LENGTHS[:, None])
TOKENS[0], LENGTHS[0] = TOKENS[1], LENGTHS[1]  # Equal completions, with unequal rewards.
ROLLOUT = RolloutBatch(PROMPTS, TOKENS, LENGTHS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write_recorded(folder, "qwen2_window_off_yarn")
    model, params = jaxrl.load(folder)
    return model, params, jax.tree.map(lambda leaf: leaf * 0.9, params)


def row_log_probs(model, params):
    """Each episode as a row of its own, through the plain forward pass."""
    rows = [PROMPTS[episode // 4] + ids for episode, ids in enumerate(TOKENS.tolist())]
    logits = jaxrl.forward(model, params, [row + [0] * (30 - len(row)) for row in rows])
    places = np.repeat([len(prompt) - 1 for prompt in PROMPTS], 4)[:, None] + np.arange(14)
    return jax.nn.log_softmax(logits / TEMPERATURE)[np.arange(12)[:, None], places, TOKENS]


@pytest.fixture(scope="module")
def textbook(models):
    model, params, reference = models
    groups, mask = REWARDS.reshape(3, 4), ROLLOUT.mask & ~np.isnan(REWARDS)[:, None]
    advantages = (groups - np.nanmean(groups, 1)[:, None]) / (np.nanstd(groups, 1, ddof=1)[:, None] + 1e-6)

    @jax.jit
    def gradient(kl_coef):
        def loss(params):
            log_probs = row_log_probs(model, params)
            gap = row_log_probs(model, reference) - log_probs
            ratio, kl = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs)), jnp.exp(gap) - gap - 1
            return (kl_coef * kl - np.nan_to_num(advantages).reshape(12, 1) * ratio)[mask].mean()

        return jax.value_and_grad(loss)(params)

    return gradient


def make_runner(model, tokens, episodes=12, remat=False, packs=(1, 1)):
    shapes = tuple(PackShape(size, count, episodes, 16, 14) for size, count in zip(tokens, packs, strict=False))
    sizes = UpdateSizes(shapes=shapes, shards=1, remat=remat, logit_tokens=16, local_axes=(), work_bytes=0)
    policy = Policy(InferenceModel(model), SamplingParams(TEMPERATURE))
    return ModelRunner(policy, sizes, make_mesh(MeshConfig()))


@pytest.mark.parametrize(
    ("kl_coef", "layout"),
    [
        pytest.param(0.3, {"tokens": [160]}, id="one pack"),
        pytest.param(0.3, {"tokens": [29], "remat": True}, id="groups split, remat"),
        pytest.param(0.0, {"tokens": [64, 16], "episodes": 3}, id="tied group skipped"),
        pytest.param(0.3, {"tokens": [32, 16], "packs": [1, 3]}, id="short rows in more and shorter packs"),
    ],
)
def test_any_micro_batching_gives_the_textbook_loss_and_gradient(models, textbook, kl_coef, layout):
    model, params, reference = models
    runner = make_runner(model, **layout)
    config = load_config(model={"path": "x"}, rollout={"group_size": 4}, algorithm={"kl_coef": kl_coef})
    reference_log_probs = runner.compute_outputs(SplitParams(reference, {}), ROLLOUT)() if kl_coef else None
    zeros = np.zeros((12, 14), np.float32)
    scored = dataclasses.replace(
        ROLLOUT,
        scores=Scores(REWARDS),
        valid=np.ones(12, bool),
        sampler_log_probs=zeros,
        ref_log_probs=reference_log_probs,
    )
    estimated, _ = estimate_advantages(config, scored, Progress.start(config))
    ((batch, wanted),) = policy_batches(config, estimated, kl_coef, [np.arange(12)])
    term = LossTerm(runner, PolicyObjective.of(config), ROLLOUT, batch, wanted)
    grads, metrics = term.add_gradient(SplitParams(params, {}), runner.zeros(), jax.random.key(0))
    loss, want = textbook(kl_coef)
    assert wanted.sum() == (11 if kl_coef else 7)
    assert metrics["loss"] == pytest.approx(float(loss), abs=1e-5)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-4), grads, want)


@pytest.mark.parametrize("layout", [{"tokens": [160]}, {"tokens": [29], "remat": True}])
def test_a_rows_log_probs_do_not_depend_on_its_neighbours_or_padding(models, layout):
    model, params, _ = models
    packed = make_runner(model, **layout).compute_outputs(SplitParams(params, {}), ROLLOUT)()
    np.testing.assert_allclose(packed[ROLLOUT.mask], row_log_probs(model, params)[ROLLOUT.mask], atol=1e-4)
