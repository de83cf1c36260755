"""`estimate`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relutail import tails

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
    x: Any, method: str = "auto", k: int | None = None, tail: str = "both"
) -> EstimateResult:
    """The tail index α of `x`, where P(|X| > x) ~ x^−α, and whether that tail is real.

    `x` holds n independent numbers or vectors, as a NumPy, JAX or pandas array or a list.
    Vectors are measured by their norms. Missing values are dropped and counted.

    `method` is auto, hill, reduced-bias, moment, gpd, discrete, stable or block-sum. The verdict
    is the same for all; where it is no-power-law, auto gives no α. `k` is how many of the largest
    magnitudes to use, and is chosen automatically if left out. `tail` is both, right or left.

    >>> import numpy as np
    >>> estimate(np.random.default_rng(0).standard_t(3, 10_000)).verdict
    'power-law'
    """
    return EstimateResult(**vars(tails.estimate(x, method, k, tail)))
