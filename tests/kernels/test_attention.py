import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.data.packing import Group, PackShape, lay_out, plain_completion
from jaxrl.kernels import attention
from jaxrl.sharding.mesh import MeshConfig, make_mesh

# For each pack, its groups as (prompt length, completion lengths). Blocks of 32 straddle them in every way.
LAYOUT = [[(24, [20, 1, 7, 20, 20, 13]), (3, [2, 20]), (17, [20, 20, 20])], [(1, [20, 20]), (24, [9])]]
SHARED = 37
SHAPE = PackShape(tokens=250, packs=2, episodes=12, prompt_width=SHARED + 24, completion_width=20)


def whole_rows():
    """Yields each episode's pack, and the places of its prompt and completion there."""
    for pack, groups in enumerate(LAYOUT):
        at = SHARED
        for prompt_length, lengths in groups:
            prompt, at = np.arange(at, at + prompt_length), at + prompt_length
            for length in lengths:
                yield pack, np.r_[:SHARED, prompt, at : at + length - 1]
                at += length - 1


def row_by_row(query, key, value, window):
    visible = np.zeros((SHAPE.packs, SHAPE.tokens, SHAPE.tokens), bool)
    for pack, row in whole_rows():
        distance = np.subtract.outer(np.arange(len(row)), np.arange(len(row)))
        visible[pack, row[:, None], row] = (distance >= 0) & (distance < (window or len(row)))
    return jax.nn.dot_product_attention(query, key, value, mask=visible[:, None])


@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("form", ["at once", "in rounds", "fused"])
def test_packed_attention_equals_attention_over_whole_rows(monkeypatch, form, window):
    if form == "in rounds":
        monkeypatch.setattr(attention, "SCORE_BUDGET", 30_000)
    # Without a GPU, XLA stands in for cuDNN behind the same call.
    monkeypatch.setitem(attention.KERNELS, "cudnn", functools.partial(attention.fused_attention, implementation="xla"))
    groups = [
        [Group([0] * p, {i: plain_completion([i] * n) for i, n in enumerate(lengths)}) for p, lengths in pack]
        for pack in LAYOUT
    ]
    packs = jax.tree.map(jnp.asarray, lay_out(groups, SHAPE, [0] * SHARED))
    kernel = "cudnn" if form == "fused" else "plain"
    packed = packs.attention(kernel)
    rng = np.random.default_rng(0)
    query, key, value, weights = (rng.normal(size=(2, 250, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    real = np.zeros((2, 250, 1, 1), bool)
    for pack, row in whole_rows():
        real[pack, row] = True

    def value_and_gradients(attend):
        output, backward = jax.vjp(lambda *inputs: jnp.where(real, attend(*inputs), 0), query, key, value)
        return output, backward(jnp.asarray(weights))

    with jax.set_mesh(make_mesh(MeshConfig())):
        got = jax.jit(lambda: value_and_gradients(lambda *inputs: packed(*inputs, None, window)[0]))()
    want = jax.jit(lambda: value_and_gradients(functools.partial(row_by_row, window=window)))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, want)
