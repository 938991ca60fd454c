import itertools
import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.reporting.estimates import mean_and_error, pass_at, prompt_means


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0, math.nan]), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_all_choices_of_k_that_hold_a_pass(scores, k):
    choices = list(itertools.combinations([score for score in scores if not math.isnan(score)], k))
    expected = sum(1 in choice for choice in choices) / len(choices) if choices else math.nan
    assert pass_at(k, np.array([scores])).tolist() == pytest.approx([expected], nan_ok=True)


def test_each_prompt_counts_once_and_what_is_unscored_not_at_all():
    scores = np.array([[1, 0, 0, 0], [1, np.nan, np.nan, np.nan], [np.nan] * 4, [0, 0, 1, 1]])
    assert mean_and_error(prompt_means(scores)) == pytest.approx((1.75 / 3, scipy.stats.sem([0.25, 1, 0.5])))
    assert mean_and_error(np.array([1.0, np.nan])) == pytest.approx((1, math.nan), nan_ok=True)
