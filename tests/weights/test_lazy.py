import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.weights.lazy import LazyTensor, interleaved, joined, stacked

WHOLE = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


def slices(size):
    return st.integers(0, size - 1).flatmap(
        lambda start: st.integers(start + 1, size).map(lambda stop: slice(start, stop))
    )


@given(st.tuples(slices(4), slices(6), slices(5)))
def test_any_part_of_a_regrouped_tensor_is_that_of_the_array(index):
    def regrouped(matrix):
        first, second, third = matrix.split([1, 3, 1], axis=-2)
        return joined([third, first, second], axis=-2)

    lazy = stacked([regrouped(LazyTensor.of(WHOLE).item(place)) for place in (3, 0, 1, 2)]).transposed()
    np.testing.assert_array_equal(lazy[index], np.roll(WHOLE, (1, 1), axis=(0, 1)).swapaxes(1, 2)[index])


@given(st.tuples(slices(4), slices(5), slices(6)))
def test_any_part_of_a_tensor_whose_even_and_odd_columns_are_swapped_is_that_of_the_array(index):
    even, odd = LazyTensor.of(WHOLE).deinterleaved(2, axis=-1)
    np.testing.assert_array_equal(interleaved([odd, even], axis=-1)[index], WHOLE[..., [1, 0, 3, 2, 5, 4]][index])
