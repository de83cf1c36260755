"""A table of values with counts stands for the sample that it abridges."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relutail import InputError, estimate


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(0, 100), st.sampled_from([0.3, 1, 30]), st.sampled_from(["both", "left"]))
def test_counts_give_what_the_whole_sample_gives(seed, scale, tail):
    rng = np.random.default_rng(seed)
    x = np.round(scale * rng.standard_t(1.5, 3000))
    values, counts = np.unique(x, return_counts=True)
    shuffled = rng.permutation(len(values))
    whole = estimate(x, tail=tail, series=False)
    counted = estimate(values[shuffled], tail=tail, counts=counts[shuffled])
    assert (counted.n, counted.verdict, counted.series) == (3000, whole.verdict, False)
    for name in ("auto", "hill", "reduced-bias", "moment", "gpd", "discrete"):
        assert vars(counted.estimates[name]) == pytest.approx(vars(whole.estimates[name]))


def test_a_billion_counted_values_need_no_more_memory():
    edges = np.arange(1, 200_001) - 0.5
    shares = -np.diff((edges / 0.5) ** -2.0)
    counts = np.random.default_rng(0).multinomial(10**9, shares / shares.sum())
    tracemalloc.start()
    found = estimate(np.arange(1, 200_000), counts=counts)
    found.to_dataset()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3e8
    assert (found.n, found.verdict) == (10**9, "power-law")
    assert found.alpha_low < 2 < found.alpha_high < 2.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": [1, 2]}, "3 values, but counts has shape"),
        ({"counts": [1, 0.5, 2]}, "index 1 is 0.5"),
        ({"counts": [1, -1, 2]}, "whole numbers from 0"),
        ({"counts": [1, np.nan, 2]}, "whole numbers from 0"),
        ({"counts": [1, np.inf, 2]}, "The limit is"),
        ({"counts": [0, 0, 0]}, "no numbers"),
        ({"counts": [1, 2, 3], "series": True}, "no order"),
    ],
)
def test_bad_counts_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        estimate([1, 2, 3], **options)
