import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.log_probs import token_log_probs


@pytest.mark.parametrize(("piece", "count"), [(4, 11), (4, 5), (64, 11)])
@pytest.mark.parametrize("has_candidates", [False, True])
def test_pieces_match_the_direct_formula_in_value_and_gradient(piece, count, has_candidates):
    rng = np.random.default_rng(0)
    hidden, head, *weights = (jnp.array(rng.normal(size=s)) for s in [(2, 11, 8), (50, 8), (2, count), (2, count)])
    targets = jnp.array(rng.integers(50, size=(2, 11)))
    candidates = jnp.array(rng.integers(50, size=(2, 11, 9))) if has_candidates else None
    weights.append(jnp.array(rng.normal(size=(2, count, 9))) if has_candidates else None)

    def direct(hidden, head):
        log_softmax = jax.nn.log_softmax(hidden @ head.T / 0.7)
        entropy = -(jnp.exp(log_softmax) * log_softmax).sum(-1)
        of_candidates = jnp.take_along_axis(log_softmax, candidates, -1) if has_candidates else None
        return jnp.take_along_axis(log_softmax, targets[..., None], -1)[..., 0], entropy, of_candidates

    def value_and_gradients(function):
        outputs, backward = jax.vjp(
            lambda *inputs: jax.tree.map(lambda out: out[:, :count], [*function(*inputs)]), hidden, head
        )
        return outputs, backward(weights)

    in_pieces = functools.partial(
        token_log_probs, targets=targets, count=jnp.int32(count), temperature=0.7, piece=piece, candidates=candidates
    )
    close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5)
    jax.tree.map(close, value_and_gradients(in_pieces), value_and_gradients(direct))


def test_memory_stays_far_below_the_whole_logits():
    tokens, vocab = 8192, 151_936

    def total(hidden, head, targets):
        return sum(out.sum() for out in token_log_probs(hidden, head, targets, tokens, temperature=1.0, piece=128)[:2])

    shapes = [((1, tokens, 16), np.float32), ((vocab, 16), np.float32), ((1, tokens), np.int32)]
    compiled = jax.jit(jax.grad(total, (0, 1))).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab / 10
