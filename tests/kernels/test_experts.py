import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxrl.kernels.experts import ExpertWeights, Tiling, plain_experts, tiled_experts
from jaxrl.kernels.grouped_experts import grouped_experts
from jaxrl.kernels.quantised import NF4, Int8

rng = np.random.default_rng(0)
ROWS, GATES, PROBE = (jnp.float32(rng.normal(size=shape)) for shape in [(21, 8), (21, 2), (21, 8)])
EXPERTS = ExpertWeights(*(jnp.float32(rng.normal(size=shape) / 2) for shape in [(4, 6, 8), (4, 6, 8), (4, 8, 6)]))


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradients(tiling, chosen, experts=EXPERTS):
    def mixed(rows, gates, experts):
        sums = (
            tiled_experts(rows, gates, chosen, experts, tiling)
            if tiling
            else plain_experts(rows, gates, chosen, experts)
        )
        return (sums * PROBE).sum(), sums

    return jax.grad(mixed, (0, 1, 2) if isinstance(experts.gate, jax.Array) else (0, 1), has_aux=True)(
        ROWS, GATES, experts
    )


# -1 and 4 are experts of other devices. Hypothesis also tries all tokens on one expert, and on none.
@given(arrays(np.int32, (21, 2), elements=st.integers(-1, 4)), st.sampled_from([Tiling(8, 1), Tiling(4, 3)]))
def test_tiles_match_the_plain_kernel_in_value_and_gradient_however_uneven_the_load(chosen, tiling):
    got, want = value_and_gradients(tiling, chosen), value_and_gradients(None, chosen)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), got, want)


@pytest.mark.parametrize("size", [384, 128], ids=["at once", "in rounds"])
def test_megablox_matches_the_plain_kernel_in_value_and_gradient(size):
    rows, gates, probe = (jnp.float32(rng.normal(size=shape)) for shape in [(150, 8), (150, 2), (150, 8)])
    chosen = jnp.asarray(rng.choice([-1, 0, 0, 0, 1, 3, 4], size=(150, 2)))

    def results(mix):
        sums, pull_back = jax.vjp(mix, rows, gates, EXPERTS)
        return sums, pull_back(probe)

    got = jax.jit(lambda: results(lambda rows, gates, its: grouped_experts("megablox", rows, gates, chosen, its, size)))
    want = results(lambda rows, gates, experts: plain_experts(rows, gates, chosen, experts))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), got(), want)


@pytest.mark.parametrize("form", [NF4, Int8])
def test_quantised_experts_compute_as_their_expansion(form):
    chosen, quantised = rng.integers(4, size=(21, 2)), ExpertWeights(*map(form.of, EXPERTS))
    grads, sums = value_and_gradients(Tiling(8, 2), chosen, quantised)
    want_grads, want = value_and_gradients(
        None, chosen, ExpertWeights(*(stack.expand("float32") for stack in quantised))
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), (grads, sums), (want_grads[:2], want))


def test_int8_rounds_ties_away_from_zero_and_survives_a_row_of_zeros():
    quantised = jax.jit(Int8.of)(jnp.array([[254, 1, -1, 5, -5, 2.9], [0, 0, 0, 0, 0, 0]]))
    assert quantised.codes.tolist() == [[127, 1, -1, 3, -3, 1], [0] * 6]
    assert quantised.scales.tolist() == [2, 0]
