import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxrl.kernels.expert_weights import ExpertAdapter, ExpertLinear, ExpertWeights
from jaxrl.kernels.experts import Tiling, plain_experts, tiled_experts
from jaxrl.kernels.grouped_experts import grouped_experts
from jaxrl.kernels.quantised import NF4, Int8
from jaxrl.models.layers.moe import ExpertGating

rng = np.random.default_rng(0)


def noise(*shapes, scale=1):
    return [jnp.float32(rng.normal(size=shape) * scale) for shape in shapes]


def projection(inputs, outputs):
    weight, bias, a, b = noise((4, outputs, inputs), (4, outputs), (4, 3, inputs), (4, outputs, 3), scale=0.4)
    return ExpertLinear(weight, bias, ExpertAdapter(a, b, jnp.full((4, 1), 0.75)))


def assert_close(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), got, want)


ROWS, GATES, PROBE = noise((21, 8), (21, 2), (21, 8))
EXPERTS = ExpertWeights(projection(8, 6), projection(8, 6), projection(6, 8), ExpertGating("silu", clamp=1.5))


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradients(tiling, chosen, experts=EXPERTS):
    def mixed(rows, gates, experts):
        sums = (
            tiled_experts(rows, gates, chosen, experts, tiling)
            if tiling
            else plain_experts(rows, gates, chosen, experts)
        )
        return (sums * PROBE).sum(), sums

    return jax.grad(mixed, (0, 1, 2), has_aux=True, allow_int=True)(ROWS, GATES, experts)


def test_the_plain_kernel_follows_the_formula_for_each_token():
    def linear(projection, expert, row):
        weight, bias, (a, b, scale) = jax.tree.map(lambda leaf: np.asarray(leaf)[expert], projection)
        return (weight + scale * b @ a) @ row + bias

    chosen = rng.integers(4, size=(21, 2))
    want = np.zeros(ROWS.shape)
    for (token, rank), expert in np.ndenumerate(chosen):
        row = np.asarray(ROWS)[token]
        gate = linear(EXPERTS.gate, expert, row).clip(max=1.5)
        up = linear(EXPERTS.up, expert, row).clip(-1.5, 1.5)
        output = linear(EXPERTS.down, expert, (up + 1) * gate / (1 + np.exp(-1.702 * gate)))
        want[token] += np.asarray(GATES)[token, rank] * output
    assert_close(value_and_gradients(None, chosen)[1], want)


# -1 and 4 are experts of other devices. Hypothesis also tries all tokens on one expert, and on none.
@given(arrays(np.int32, (21, 2), elements=st.integers(-1, 4)), st.sampled_from([Tiling(8, 1), Tiling(4, 3)]))
def test_tiles_match_the_plain_kernel_in_value_and_gradient_however_uneven_the_load(chosen, tiling):
    assert_close(value_and_gradients(tiling, chosen), value_and_gradients(None, chosen))


@pytest.mark.parametrize("size", [384, 128], ids=["at once", "in rounds"])
def test_megablox_matches_the_plain_kernel_in_value_and_gradient(size):
    rows, gates, probe = noise((150, 8), (150, 2), (150, 8))
    chosen = jnp.asarray(rng.choice([-1, 0, 0, 0, 1, 3, 4], size=(150, 2)))

    def results(mix):
        sums, pull_back = jax.vjp(mix, rows, gates, EXPERTS)
        return sums, pull_back(probe)

    got = jax.jit(lambda: results(lambda rows, gates, its: grouped_experts("megablox", rows, gates, chosen, its, size)))
    want = jax.jit(lambda: results(lambda rows, gates, experts: plain_experts(rows, gates, chosen, experts)))
    assert_close(got(), want())


@pytest.mark.parametrize("form", [NF4, Int8])
def test_quantised_experts_compute_as_their_expansion(form):
    def without_weights(results):
        (*grads, d_experts), sums = results
        return grads, d_experts.map(lambda linear: linear._replace(weight=None)), sums

    chosen = rng.integers(4, size=(21, 2))
    quantised = EXPERTS.map(lambda linear: linear._replace(weight=form.of(linear.weight)))
    widened = quantised.map(lambda linear: linear._replace(weight=linear.weight.expand("float32")))
    got = value_and_gradients(Tiling(8, 2), chosen, quantised)
    assert_close(without_weights(got), without_weights(value_and_gradients(None, chosen, widened)))


def test_the_gradient_of_an_adapter_takes_less_memory_than_one_frozen_stack():
    def loss(adapter, weight, rows):
        frozen = ExpertLinear(weight)
        experts = ExpertWeights(frozen._replace(adapter=adapter), frozen, frozen)
        return jnp.square(tiled_experts(rows, GATES, jnp.zeros((21, 2), int), experts, Tiling(8, 1))).sum()

    a, b, scale, weight, rows = noise((32, 2, 64), (32, 64, 2), (32, 1), (32, 64, 64), (21, 64))
    compiled = jax.jit(jax.grad(loss)).lower(ExpertAdapter(a, b, scale), weight, rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weight.nbytes


def test_int8_rounds_ties_away_from_zero_and_survives_a_row_of_zeros():
    quantised = jax.jit(Int8.of)(jnp.array([[254, 1, -1, 5, -5, 2.9], [0, 0, 0, 0, 0, 0]]))
    assert quantised.codes.tolist() == [[127, 1, -1, 3, -3, 1], [0] * 6]
    assert quantised.scales.tolist() == [2, 0]
