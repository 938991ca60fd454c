import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.config.sections import OptimizerConfig
from jaxrl.models.tuning import Weights
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.training.learner import Learner
from jaxrl.training.optimizer import learning_rate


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
    state = Learner.start(
        Weights({"matrix": jnp.ones((1, 1)), "vector": jnp.ones(1)}, {}), "float32", config, mesh, offload=False
    )
    want, first, second = np.ones(2), 0, 0
    for step, gradient in enumerate(np.array([[3, 4], [0.3, -0.1], [-20, 1]]), 1):
        norm = float(np.linalg.norm(gradient))
        grads = {"matrix": jnp.array([[gradient[0]]]), "vector": jnp.array([gradient[1]])}
        rate = learning_rate(config, step - 1, 4)
        state = state.stepped(grads, {"grad_norm": norm}, rate, config, mesh)
        clipped = gradient / max(norm, 1) if limit else gradient
        first, second = 0.9 * first + 0.1 * clipped, 0.95 * second + 0.05 * clipped**2
        assert rate == pytest.approx(0.1 * (1 - (step - 1) / 4))
        want -= rate * (first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.95**step)) + [0.5, 0] * want)
        assert [state.params["matrix"].item(), state.params["vector"].item()] == pytest.approx(want, abs=1e-5)
