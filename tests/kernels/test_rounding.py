import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.kernels.rounding import round_weights

SHAPE = 300, 400


def rounded(value, shape=SHAPE):
    return np.asarray(round_weights(jnp.full(shape, value, jnp.float32), "bfloat16"), np.float64)


@given(st.integers(128, 254), st.integers(-20, 5), st.sampled_from([-1, 1]), st.integers(0, 1023))
def test_a_value_becomes_one_of_its_two_neighbours_and_stays_the_same_on_average(digits, exponent, sign, part):
    spacing, share = sign * 2.0**exponent, part / 1024
    steps = rounded((digits + share) * spacing) / spacing - digits
    assert set(np.unique(steps)) <= ({0, 1} if share else {0})
    assert steps.mean() == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("shape", [SHAPE, (4, 100, 300)])
def test_no_row_or_column_is_favoured(shape):
    is_up = rounded(1 + 2**-9, shape) > 1
    for axis in (-1, -2):
        shares = is_up.mean(axis)
        assert shares.std() == pytest.approx(np.sqrt(0.25 * 0.75 / shape[axis]), rel=0.2)
