import itertools
import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.reporting.estimates import mean_and_error, pass_at, with_failures


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0, math.nan]), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_all_choices_of_k_that_hold_a_pass(scores, data):
    k = data.draw(st.integers(1, len(scores)))
    choices = list(itertools.combinations(scores, k))
    expected = sum(1 in choice for choice in choices) / len(choices)
    assert pass_at(k, np.array([scores])).tolist() == pytest.approx([expected])


@given(st.lists(st.floats(-5, 5) | st.just(math.nan), min_size=1, max_size=7), st.integers(0, 6))
def test_losing_a_score_that_is_not_the_lowest_never_raises_the_mean(scores, at):
    whole = np.array([-5, *scores])
    partial = np.where(np.arange(len(whole)) == at + 1, np.nan, whole)
    assert with_failures(partial).mean() <= with_failures(whole).mean()


def test_the_error_is_the_standard_error_of_the_mean():
    assert mean_and_error(np.array([0.25, 1, 0.5])) == pytest.approx((1.75 / 3, scipy.stats.sem([0.25, 1, 0.5])))
    assert mean_and_error(np.array([1.0])) == pytest.approx((1, math.nan), nan_ok=True)
