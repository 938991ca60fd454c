import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from jaxrl.rollout.sampling import Sampling

DRAWS = 40_000


def filtered(probabilities, top_k, top_p):
    order = np.argsort(-probabilities)[: top_k or None]
    kept = probabilities[order] / probabilities[order].sum()
    order = order[np.cumsum(kept) - kept < top_p]
    result = np.zeros_like(probabilities)
    result[order] = probabilities[order]
    return result / result.sum()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.7, 0, 1.0), (1.5, 20, 1.0), (0.7, 0, 0.8), (1.5, 40, 0.6), (1.0, 999, 0.9)],
)
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(size=300)
    keys = jax.random.split(jax.random.key(0), DRAWS)
    draws = jax.jit(jax.vmap(Sampling(temperature, top_k, top_p).draw, (None, 0)))(jnp.array(logits), keys)
    whole = scipy.special.softmax(logits / temperature)
    want, counts = filtered(whole, top_k, top_p), np.bincount(draws.token, minlength=300)
    assert not counts[want == 0].any()
    assert counts[want * DRAWS > 20].all()
    assert scipy.stats.chisquare(counts[want > 0], want[want > 0] * DRAWS).pvalue > 0.001
    np.testing.assert_allclose(draws.log_prob, np.log(whole)[draws.token], atol=1e-5)
    np.testing.assert_allclose(draws.entropy, scipy.stats.entropy(whole), atol=1e-5)


@pytest.mark.parametrize("sampling", [Sampling(0.0), Sampling(1e-6), Sampling(top_k=1), Sampling(top_p=1e-9)])
def test_at_their_limits_all_settings_take_the_likeliest_token(sampling):
    draw = sampling.draw(jnp.array([0.0, 3.0, -200.0, 2.9]), jax.random.key(0))
    assert draw.token == 1
    assert np.isfinite([draw.log_prob, draw.entropy]).all()
