import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.rollout.sampling import SamplingContext, SamplingParams

DRAWS = 40_000
SEEN, STOPS = np.array([4, 4, *range(100, 200)]), np.arange(300) < 50


def filtered(logits, place, settings):
    """Each setting in turn, as transformers applies them."""
    logits, penalty = logits.copy(), settings.repetition_penalty
    logits[SEEN] = np.where(logits[SEEN] > 0, logits[SEEN] / penalty, logits[SEEN] * penalty)
    logits[STOPS & (place < settings.min_new_tokens)] = -np.inf
    probabilities = scipy.special.softmax(
        logits / ((place == 0 and settings.first_token_temperature) or settings.temperature)
    )
    order = np.argsort(-probabilities)[: settings.top_k or None]
    kept = probabilities[order] / probabilities[order].sum()
    order = order[(np.cumsum(kept) - kept < settings.top_p) & (kept >= settings.min_p * kept[0])]
    result = np.zeros_like(probabilities)
    result[order] = probabilities[order]
    return result / result.sum()


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        *(
            (SamplingParams(*fields), 0)
            for fields in [(1.0, 0, 1.0), (0.7, 0, 1.0), (1.5, 20, 1.0), (0.7, 0, 0.8), (1.5, 40, 0.6), (1.0, 999, 0.9)]
        ),
        (SamplingParams(top_p=0.1), 0),
        (SamplingParams(top_k=3, top_p=0.7), 0),
        (SamplingParams(0.7, min_p=0.1), 0),
        (SamplingParams(top_p=0.9, min_p=0.02, repetition_penalty=2), 0),
        (SamplingParams(min_new_tokens=2, top_k=30), 1),
        (SamplingParams(min_new_tokens=2, first_token_temperature=10), 2),
        (SamplingParams(0.7, top_p=0.5, first_token_temperature=10), 0),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, place):
    logits = np.random.default_rng(0).normal(size=300)
    keys, context = jax.random.split(jax.random.key(0), DRAWS), SamplingContext(SEEN, place, STOPS)
    draws = jax.jit(jax.vmap(settings.draw, (None, 0, None)))(jnp.array(logits), keys, context)
    whole = scipy.special.softmax(logits / settings.temperature)
    want, counts = filtered(logits, place, settings), np.bincount(draws.token, minlength=300)
    assert not counts[want == 0].any()
    assert counts[want * DRAWS > 20].all()
    assert scipy.stats.chisquare(counts[want > 0], want[want > 0] * DRAWS).pvalue > 0.001
    np.testing.assert_allclose(draws.log_prob, np.log(whole)[draws.token], atol=1e-5)
    np.testing.assert_allclose(draws.entropy, scipy.stats.entropy(whole), atol=1e-5)


@pytest.mark.parametrize(
    "sampling", [SamplingParams(0.0), SamplingParams(1e-6), SamplingParams(top_k=1), SamplingParams(top_p=1e-9)]
)
def test_at_their_limits_all_settings_take_the_likeliest_token(sampling):
    draw = sampling.draw(jnp.array([0.0, 3.0, -200.0, 2.9]), jax.random.key(0), SamplingContext(None, 0, None))
    assert draw.token == 1
    assert np.isfinite([draw.log_prob, draw.entropy]).all()


@functools.partial(jax.jit, static_argnums=0)
def probabilities(sampling, logits):
    return sampling.probabilities(logits, SamplingContext(None, 0, None))


@given(st.integers(0, 2**16), st.sampled_from([1, 3, 50]), st.sampled_from(["noise", "together", "ties"]))
def test_top_k_keeps_exactly_the_likeliest_of_a_large_vocabulary(seed, count, kind):
    logits = np.random.default_rng(seed).normal(size=9001).astype(np.float32)
    logits = {"noise": logits, "together": np.roll(np.sort(logits), seed), "ties": logits.round(1)}[kind]
    np.testing.assert_array_equal(
        probabilities(SamplingParams(top_k=count), logits) > 0, logits >= np.sort(logits)[-count]
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("share", [1e-60, 0.3, 0.95])
def test_the_nucleus_that_speculation_needs_whole_is_exact(monkeypatch, platform, share):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    logits, sampling = np.random.default_rng(0).normal(size=300), SamplingParams(top_p=share)
    got = sampling.probabilities(jnp.float32(logits), SamplingContext(None, 0, None))
    np.testing.assert_allclose(got, filtered(logits, 0, sampling), atol=1e-6)


@pytest.mark.parametrize(
    "sampling", [SamplingParams(top_k=50), SamplingParams(top_k=20, top_p=0.95), SamplingParams(top_p=0.9)]
)
def test_a_draw_sorts_only_a_small_part_of_the_vocabulary(sampling):
    draw = jax.make_jaxpr(sampling.draw)(jnp.zeros(151_936), jax.random.key(0), SamplingContext(None, 0, None))
    sorted_lengths = [op.invars[0].aval.size for op in draw.eqns if op.primitive.name in ("top_k", "sort")]
    assert bool(sorted_lengths) == bool(sampling.top_k)
    assert max(sorted_lengths, default=0) < 2000
    assert len(re.findall(r"\b(?:top_k|sort)\[", str(draw))) == len(sorted_lengths)


def test_logits_that_are_not_numbers_do_not_hang_a_draw():
    assert np.isnan(
        SamplingParams(top_p=0.5)
        .draw(jnp.full(300, jnp.nan), jax.random.key(0), SamplingContext(None, 0, None))
        .log_prob
    )
