"""`estimate`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from relutail import tails
from relutail.readers import objects
from relutail.readers.data import Data
from relutail.tails.values import as_floats

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, repr=False)
class EstimateResult(tails.Estimate):
    """An Estimate that can be saved, tabled and drawn. Only those import xarray."""

    def to_dataset(self) -> "xr.Dataset":
        from relutail.results.estimate import result_of

        return result_of(self)

    def _repr_html_(self) -> str:
        from relutail.results.views import to_html

        return to_html(self)


def estimate(
    x: Any,
    method: str = "auto",
    k: int | None = None,
    tail: str = "both",
    *,
    series: bool | None = None,
    skip: int = 0,
    column: str | None = None,
    counts: Any = None,
) -> EstimateResult:
    """The tail index α of `x`, where P(|X| > x) ~ x^−α, and whether that tail is real.

    `x` holds n numbers or vectors: a list, a NumPy, JAX or torch array, or a pandas Series or
    DataFrame, whose `column` you may name. Vectors are measured by their norms. Missing values are
    dropped and counted. `counts` says how often each value occurs.

    A time series, such as a training log, is recognised by its order or by a step column. Its
    warm-up and trend are removed, and its clusters allowed for. `series` overrules that choice,
    and `skip` leaves out the first values.

    `method` is auto, hill, reduced-bias, moment, gpd, discrete, stable or block-sum. The verdict
    is the same for all; where it is no-power-law, auto gives no α. `k` is how many of the largest
    magnitudes to use, and is chosen automatically if left out. `tail` is both, right or left.

    >>> import numpy as np
    >>> noise = np.random.default_rng(0).standard_t(3, 10_000)
    >>> estimate(noise).verdict
    'power-law'
    >>> log = estimate(noise * np.linspace(1, 0.01, 10_000))
    >>> log.series, round(log.alpha)
    (True, 3)
    """
    return of_data(objects.read(x, column, counts), method, k, tail, series, skip)


def of_data(
    data: Data, method: str, k: int | None, tail: str, series: bool | None, skip: int
) -> EstimateResult:
    # Copied, so that later changes to the user's array change nothing here.
    log = tails.Log(as_floats(data.values).copy(), data.steps, data.lines, data.column)
    found = tails.estimate(log, method, k, tail, series, skip, data.counts)
    found = replace(found, dropped=found.dropped + data.blank, notes=data.remarks + found.notes)
    return EstimateResult(**vars(found))
