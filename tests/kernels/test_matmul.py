import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.matmul import contract


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ti,oi->to", [(5, 16), (7, 16)]),
        ("oi,ti->ot", [(7, 16), (5, 16)]),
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
