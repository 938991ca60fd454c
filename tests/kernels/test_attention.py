import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.packing import PackShape, PromptGroup, lay_out, plain_completion
from jaxrl.kernels import attention
from jaxrl.kernels.plain_attention import visible_blocks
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


def row_by_row(query, key, value, sinks, window):
    visible = np.zeros((SHAPE.packs, SHAPE.tokens, SHAPE.tokens), bool)
    for pack, row in whole_rows():
        distance = np.subtract.outer(np.arange(len(row)), np.arange(len(row)))
        visible[pack, row[:, None], row] = (distance >= 0) & (distance < (window or len(row)))
    if sinks is None:
        return jax.nn.dot_product_attention(query, key, value, mask=visible[:, None])
    # A sink is one more key, of zeros, whose score comes from a bias.
    key, value = (jnp.pad(part, ((0, 0), (0, 1), (0, 0), (0, 0))) for part in (key, value))
    visible = np.pad(visible, ((0, 0), (0, 0), (0, 1)), constant_values=True)
    bias = jnp.zeros((1, 4, SHAPE.tokens, SHAPE.tokens + 1)).at[..., -1].set(sinks[:, None])
    return jax.nn.dot_product_attention(query, key, value, bias, visible[:, None])


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (30, True)])
@pytest.mark.parametrize("form", ["in bands", "in rounds", "in blocks", "splash"])
def test_packed_attention_equals_attention_over_whole_rows(monkeypatch, form, window, has_sinks):
    if form == "in rounds":
        monkeypatch.setattr(attention, "SCORE_BUDGET", 30_000)
    if form == "in blocks":
        monkeypatch.setattr(attention, "sparse_block_size", lambda row, is_cpu: 16)
    groups = [
        [PromptGroup([0] * p, {i: plain_completion([i] * n) for i, n in enumerate(lengths)}) for p, lengths in pack]
        for pack in LAYOUT
    ]
    packs = jax.tree.map(jnp.asarray, lay_out(groups, SHAPE, [0] * SHARED))
    packed = packs.attention("splash" if form == "splash" else "plain")
    rng = np.random.default_rng(0)
    query, key, value, weights = (rng.normal(size=(2, 250, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    sinks = np.float32([3, -1, 0.5, 2]) if has_sinks else None
    real = np.zeros((2, 250, 1, 1), bool)
    for pack, row in whole_rows():
        real[pack, row] = True

    def value_and_gradients(attend):
        output, backward = jax.vjp(lambda *inputs: jnp.where(real, attend(*inputs), 0), query, key, value, sinks)
        return output, backward(jnp.asarray(weights))

    with jax.set_mesh(make_mesh(MeshConfig())):
        got = jax.jit(lambda: value_and_gradients(lambda *inputs: packed(*inputs[:3], None, window, inputs[3])[0]))()
    want = jax.jit(lambda: value_and_gradients(functools.partial(row_by_row, window=window)))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), got, want)


@given(
    st.lists(
        st.tuples(st.integers(1, 24), st.lists(st.integers(1, 20), min_size=1, max_size=3)), min_size=1, max_size=3
    )
)
def test_the_plain_kernel_visits_the_blocks_with_something_to_see_and_no_others(layout):
    groups = [
        PromptGroup([0] * p, {i: plain_completion([i] * n) for i, n in enumerate(lengths)}) for p, lengths in layout
    ]
    # The limit on a completion is far above their lengths, and must make no difference.
    shape = PackShape(tokens=256, packs=1, episodes=12, prompt_width=24, completion_width=4096)
    visible, at = np.eye(256, dtype=bool), 0
    for prompt_length, lengths in layout:
        prompt, at = np.arange(at, at + prompt_length), at + prompt_length
        for length in lengths:
            row, at = np.r_[prompt, at : at + length - 1], at + length - 1
            visible[row[:, None], row] |= np.tri(len(row), dtype=bool)
    ranges = lay_out([groups], shape).attention("plain").key_ranges(None)
    pairs = visible_blocks(jax.tree.map(lambda field: field.reshape(16, 16, -1), ranges), packs=1)
    visited = np.stack([pairs.query_block, pairs.key_block], axis=1)[: pairs.used]
    np.testing.assert_array_equal(visited, np.argwhere(visible.reshape(16, 16, 16, 16).any((1, 3))))
