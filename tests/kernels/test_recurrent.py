"""The gated delta rule over packs, against the recurrence itself: token by token, on each whole row, in float64."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxrl.data.packing import PackShape, PromptGroup, lay_out, plain_completion
from jaxrl.kernels.recurrent import packed
from jaxrl.kernels.recurrent.delta_rule import DeltaInputs

TOKENS, HEADS, KEY, VALUE, CHANNELS = 125, 2, 4, 3, 5
SHAPE = PackShape(tokens=TOKENS, packs=1, episodes=9, prompt_width=32, completion_width=10)
GROUPS = st.lists(
    st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1, max_size=3)), min_size=1, max_size=3
)


@pytest.fixture(scope="module", autouse=True)
def short_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "chunk_size", lambda is_cpu: 8)
        yield


def noise(most_decay):
    rng = np.random.default_rng(0)
    query, key = rng.normal(size=(2, 1, TOKENS, HEADS, KEY))
    inputs = DeltaInputs(
        query,
        key / np.linalg.norm(key, axis=-1, keepdims=True),
        value=rng.normal(size=(1, TOKENS, HEADS, VALUE)),
        log_decay=-most_decay * rng.random((1, TOKENS, HEADS)),
        beta=rng.random((1, TOKENS, HEADS)),
    )
    return inputs, rng.normal(size=(1, TOKENS, CHANNELS)), rng.normal(size=(4, CHANNELS))


def pack(shared, layout):
    """Returns the attention, and the places of each row and of each prompt."""
    rows, prompts, at = [], [], shared
    for prompt_length, lengths in layout:
        prompts.append(np.r_[:shared, at : at + prompt_length])
        at += prompt_length
        for length in lengths:
            rows.append(np.r_[prompts[-1], at : at + length - 1])
            at += length - 1
    groups = [
        PromptGroup([0] * p, {i: plain_completion([i] * n) for i, n in enumerate(lengths)}) for p, lengths in layout
    ]
    ends = np.resize([prompt[-1] for prompt in prompts], (1, 3)).astype(np.int32)
    return lay_out([groups], SHAPE, [0] * shared).attention("plain").replace(prompt_ends=ends), rows, prompts


@jax.jit
def in_chunks(attention, inputs, channels, taps):
    recurrence = attention.recurrence()
    return recurrence.convolve(channels, taps, None), *recurrence.delta_rule(inputs, channels, 3, None)


def token_by_token(row, inputs, channels, taps):
    matrix, history = np.zeros((HEADS, KEY, VALUE)), np.zeros((4, CHANNELS))
    convolved, outputs = [], []
    for place in row:
        query, key, value, log_decay, beta = (part[0, place] for part in inputs)
        matrix = np.exp(log_decay)[:, None, None] * matrix
        correction = beta[:, None] * (value - np.einsum("hkv,hk->hv", matrix, key))
        matrix = matrix + np.einsum("hk,hv->hkv", key, correction)
        history = np.r_[history[1:], channels[:, place]]
        outputs.append(np.einsum("hkv,hk->hv", matrix, query))
        convolved.append((history * taps).sum(0))
    return np.array(convolved), np.array(outputs), matrix, history[1:]


@given(st.integers(0, 20), GROUPS, st.sampled_from([0.1, 20]))
@example(8, [(8, [9, 9]), (1, [1, 2, 9])], 0.1)
@example(0, [(1, [1, 1]), (1, [2]), (9, [9, 9, 9])], 0.1)
def test_each_row_of_a_pack_has_the_outputs_and_the_state_that_it_would_have_alone(shared, layout, most_decay):
    attention, rows, prompts = pack(shared, layout)
    inputs = noise(most_decay)
    convolved, outputs, state = jax.tree.map(np.asarray, in_chunks(attention, *inputs))
    close = functools.partial(np.testing.assert_allclose, atol=2e-5)
    for row in rows:
        want_convolved, want_outputs, _, _ = token_by_token(row, *inputs)
        close(convolved[0, row], want_convolved)
        close(outputs[0, row], want_outputs)
    for number, prompt in enumerate(prompts):
        _, _, matrix, history = token_by_token(prompt, *inputs)
        close(state.matrix[0, :, number], matrix)
        close(state.history[0, 0, number], history)


@pytest.mark.parametrize("most_decay", [0.1, 60], ids=["long memory", "exp would overflow"])
def test_gradients_flow_through_the_shared_state_as_finite_differences_say(most_decay):
    attention, rows, _ = pack(11, [(7, [9, 4, 9]), (2, [1, 9]), (9, [9, 3])])
    inputs = noise(most_decay)
    rng = np.random.default_rng(1)
    # Only each row's last token counts, so all else gets its gradient through the state.
    weights = [(rng.normal(size=CHANNELS), rng.normal(size=(HEADS, VALUE))) for _ in rows]

    def total(lasts):
        return sum(
            (got * weight).sum() for pair in zip(lasts, weights, strict=True) for got, weight in zip(*pair, strict=True)
        )

    def ours(inputs):
        convolved, outputs, _ = in_chunks(attention, *inputs)
        return total([(convolved[0, row[-1]], outputs[0, row[-1]]) for row in rows])

    def theirs(leaves):
        results = [token_by_token(row, *jax.tree.unflatten(structure, leaves)) for row in rows]
        return total([(convolved[-1], outputs[-1]) for convolved, outputs, _, _ in results])

    leaves, structure = jax.tree.flatten(inputs)
    for index, gradient in enumerate(jax.tree.leaves(jax.jit(jax.grad(ours))(inputs))):
        step = 1e-6 * rng.normal(size=gradient.shape)
        after, before = (
            theirs([*leaves[:index], leaves[index] + sign * step, *leaves[index + 1 :]]) for sign in (1, -1)
        )
        assert (np.asarray(gradient) * step).sum() / 1e-6 == pytest.approx((after - before) / 2e-6, abs=1e-4)
