import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import train
from jaxrl.config.sections import OptimizerConfig
from jaxrl.models.trainable import SplitParams, by_path, from_paths
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.workers.model_state import ModelState
from jaxrl.workers.optimizer import learning_rate, make_optimizer
from tests import tiny


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0, 0.5, 1, 1, 1]),
        ({"warmup_ratio": 0.3}, [0, 0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25, 0]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447, 0]),
        ({"schedule": "cosine", "warmup_steps": 2, "final_learning_rate": 0.1}, [0, 0.5, 1, 0.55, 0.1]),
    ],
)
def test_schedules(settings, rates):
    config = OptimizerConfig(learning_rate=1, **settings)
    assert [learning_rate(config, step, total_steps=4) for step in range(5)] == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize("limit", [1.0, None])
def test_steps_follow_adamw_with_clipping_and_no_decay_of_vectors(limit):
    config = OptimizerConfig(learning_rate=0.1, weight_decay=0.5, max_grad_norm=limit, schedule="linear")
    mesh = make_mesh(MeshConfig())
    state = ModelState.start(
        SplitParams({"matrix": jnp.ones((1, 1)), "vector": jnp.ones(1)}, {}), "float32", config, mesh, offload=False
    )
    want, first, second = np.ones(2), 0, 0
    for step, gradient in enumerate(np.array([[3, 4], [0.3, -0.1], [-20, 1]]), 1):
        norm = float(np.linalg.norm(gradient))
        grads = {"matrix": jnp.array([[gradient[0]]]), "vector": jnp.array([gradient[1]])}
        rate = learning_rate(config, step - 1, 4)
        state = state.apply_gradients(grads, {"grad_norm": norm}, rate, config, mesh)
        clipped = gradient / max(norm, 1) if limit else gradient
        first, second = 0.9 * first + 0.1 * clipped, 0.95 * second + 0.05 * clipped**2
        assert rate == pytest.approx(0.1 * (1 - (step - 1) / 4))
        want -= rate * (first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.95**step)) + [0.5, 0] * want)
        assert [state.params["matrix"].item(), state.params["vector"].item()] == pytest.approx(want, abs=1e-5)


def orthogonalised(matrix):
    """Five Newton-Schulz steps act on each singular value alone. The scale is that of Muon's reference code."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    outputs, inputs = matrix.shape
    return (left * values) @ right * max(1, outputs / inputs) ** 0.5


def test_muon_has_the_hidden_matrices_and_each_expert_and_adam_has_the_rest():
    hidden = {
        "layer_0/mlp/up/weight": (16, 4),
        "layer_0/mlp/down/weight": (4, 16),
        "layer_0/mlp/experts/up/weight": (3, 16, 4),
        "layer_0/attention/query/adapter/b": (8, 2),
    }
    others = {
        **dict.fromkeys(("embed/weight", "head/weight", "vision_input/table", "weaver/prompt/queries"), (9, 4)),
        "score/weight": (1, 4),
        "layer_0/mlp_norm/scale": (4,),
        "layer_0/mlp/experts/up/bias": (3, 16),
        "layer_0/mlp/shared_gate": (1, 4),
        "layer_0/linear_attention/conv": (6, 1, 4),
        "per_layer/table": (9, 4),
    }
    rng, mesh = np.random.default_rng(0), make_mesh(MeshConfig())
    grads = {path: np.float32(rng.normal(size=shape)) for path, shape in (hidden | others).items()}
    config = OptimizerConfig(name="muon", weight_decay=0.5, max_grad_norm=None, options={"nesterov": False})
    start = SplitParams(from_paths({path: jnp.ones(grad.shape) for path, grad in grads.items()}), {})
    model_state = ModelState.start(start, "float32", config, mesh, offload=False)
    apply_gradients = by_path(
        model_state.apply_gradients(from_paths(grads), {"grad_norm": 1.0}, 0.1, config, mesh).params
    )
    for path, grad in grads.items():
        step = np.vectorize(orthogonalised, signature="(o,i)->(o,i)")(grad) if path in hidden else np.sign(grad)
        decay = 0 if path.endswith(("scale", "bias")) else 0.5
        np.testing.assert_allclose(apply_gradients[path], 1 - 0.1 * (step + decay), atol=1e-4, err_msg=path)


def test_adamw_decays_the_experts_matrices_but_not_their_stacked_biases():
    params = {"up": {"weight": jnp.ones((3, 2, 2)), "bias": jnp.ones((3, 2))}}
    optimizer = make_optimizer(OptimizerConfig(weight_decay=0.5), rate=0.1)
    steps, _ = optimizer.update(jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params)
    assert jax.tree.map(np.mean, steps["up"]) == pytest.approx({"weight": -0.05, "bias": 0})


@pytest.mark.parametrize("offload", ["false", "true"])
def test_a_muon_run_of_the_first_release_resumes_with_the_momentum_that_still_applies(tmp_path, monkeypatch, offload):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/stored/muon", tmp_path / "stored"))
    settings = ["run.steps=3", f"update.offload_optimizer={offload}"]
    state = tiny.make_trainer(*settings).state
    momentum = state.policy.optimizer["layer_0"].inner_states["muon"].inner_state[0].mu["layer"]
    assert state.step == 2
    assert np.abs(tiny.flat(momentum["attention"])).min() > 0 == np.abs(tiny.flat(momentum["mlp"]["experts"])).max()
    before = np.array(state.policy.params["embed"]["weight"])
    assert train.main(["--config", "job.yaml", *settings]) == 0
    # With Nesterov's momentum, Adam's first step is 1 + 0.9 * 0.1 / 0.19 times the rate.
    moved = np.abs(tiny.read_tensors("run/hf")["model.embed_tokens.weight"] - before)
    assert moved.max() == pytest.approx(0.01 * 1.4737, rel=1e-3)
    assert train.main(["--config", "job.yaml", *settings, "run.steps=4"]) == 0
