import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.matmul import contract, project
from jaxrl.kernels.quantised import Int8, project_quantised
from jaxrl.sharding.devices import Device


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ti,oi->to", [(5, 16), (7, 16)]),
        ("oi,ti->ot", [(7, 16), (5, 16)]),
        ("stv,sth->svh", [(2, 5, 9), (2, 5, 8)]),
        ("abqt,abtd->abqd", [(2, 3, 4, 9), (2, 3, 9, 8)]),
    ],
)
def test_bfloat16_products_on_a_cpu_take_the_fast_form_both_ways_and_are_right(subscripts, shapes):
    rng = np.random.default_rng(0)
    operands = [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]

    def results(product, *operands):
        value, pull_back = jax.vjp(lambda *operands: product(subscripts, *operands).astype(jnp.float32), *operands)
        return value, *pull_back(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

    def narrow(*operands):
        return results(lambda *given: contract(*given, jnp.bfloat16), *operands)

    text = jax.jit(narrow).lower(*operands).as_text()
    types = [re.findall(r"(?:bf16|f32)(?=>)", line) for line in text.splitlines() if "dot_general" in line]
    assert types == [["bf16", "bf16", "f32"]] * 3
    for got, want in zip(narrow(*operands), results(jnp.einsum, *map(jnp.float32, operands)), strict=True):
        assert np.linalg.norm(np.float32(got) - want) < 0.01 * np.linalg.norm(want)


@pytest.mark.skipif(not Device.local().has_bfloat16, reason="this processor multiplies only in float32")
def test_the_compiled_gradient_of_a_bfloat16_weight_does_not_widen_the_inputs():
    def weight_gradient(inputs, weight, cotangent):
        _, pull_back = jax.vjp(lambda weight: project(inputs, weight, jnp.bfloat16), weight)
        return pull_back(cotangent)

    arguments = [jnp.zeros(shape, jnp.bfloat16) for shape in [(1, 256, 320), (384, 320), (1, 256, 384)]]
    text = jax.jit(weight_gradient).lower(*arguments).compile().as_text()
    assert "bf16[256,320]" in text
    assert "f32[256,320]" not in text


def test_a_gradient_through_frozen_bfloat16_weights_holds_no_float32_copy_of_them_with_few_rows():
    def loss(inputs, weights):
        for weight in weights:
            inputs = jnp.tanh(project(inputs, weight, jnp.bfloat16))
        return inputs.astype(jnp.float32).sum()

    weights = [jnp.zeros((512, 512), jnp.bfloat16)] * 8
    compiled = jax.jit(jax.grad(loss)).lower(jnp.zeros((1, 8, 512), jnp.bfloat16), weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < sum(weight.nbytes for weight in weights) / 2


@pytest.mark.parametrize("tokens", [3, 200], ids=["in int8", "widened"])
def test_int8_weights_lose_next_to_nothing_of_inputs_with_a_huge_channel(tokens):
    rng = np.random.default_rng(0)
    inputs = np.float32(rng.normal(size=(2, tokens, 64)) * np.where(np.arange(64) == 5, 100, 1))
    inputs[0, 0] = 0
    weight = Int8.of(jnp.asarray(rng.normal(size=(24, 64)), jnp.float32))
    want = np.float64(inputs) @ np.float64(weight.expand("float32")).T
    assert np.linalg.norm(jax.jit(project_quantised)(inputs, weight) - want) < 2e-4 * np.linalg.norm(want)
