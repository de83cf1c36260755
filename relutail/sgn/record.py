"""What a probe found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

    from relutail.api.estimate import EstimateResult

BY_BATCH_SIZE = "shapiro_p", "anderson_accept", "flat_alpha", "flat_alpha_control"


@dataclass(frozen=True, repr=False)
class Probe:
    """What a probe found. NaN or None stands for undefined, and `notes` says why.

    `b` and the four fields after it are arrays if a list of batch sizes was asked for.
    `relutail.table` and `relutail.plot` take a Probe, a list of them, or a dict of them by step.
    """

    b: Any
    shapiro_p: Any  # the mean p-value over directions
    anderson_accept: Any  # the share of directions accepted at 5%
    flat_alpha: Any  # the block-sum index of the noise's coordinates, pooled
    flat_alpha_control: Any  # the same of Gaussian noise with these coordinates' variances
    kurtosis: float  # one example's excess kurtosis: the median over directions
    gaussian_b: float  # the batch size from which Gaussian noise is predicted
    control_shapiro_p: float
    control_anderson_accept: float
    method: str
    notes: tuple[str, ...]
    noise_scale: float = math.nan  # these examples' total variance ÷ their mean's squared length
    noise_share: float = math.nan  # a layer's share of the total variance
    norm_tail: "EstimateResult | None" = None  # of the lengths of the examples' noise
    noisiest: tuple[int, ...] = ()  # the fewest examples that carry half of the variance
    noisiest_shares: tuple[float, ...] = ()  # the share of each, largest first
    layers: Mapping[str, "Probe"] = field(default_factory=dict, hash=False)
    # The noise scale of the data that the examples were drawn from, with its 95% interval. Too few
    # examples give only the lower bound: None is then no estimate, and no upper bound.
    population_noise_scale: float | None = None
    population_noise_scale_low: float | None = None
    population_noise_scale_high: float | None = None

    def __repr__(self) -> str:
        from relutail.results.views import to_text

        return to_text(self)

    def _repr_html_(self) -> str:
        from relutail.results.views import to_html

        return to_html(self)

    @staticmethod
    def _joined(probes: Any) -> "xr.Dataset":
        from relutail.results.probe.record import result_of

        return result_of(probes)


def at_one_size(probe: Probe) -> Probe:
    """With plain numbers for the arrays of one batch size."""
    single = {name: np.asarray(getattr(probe, name)).item() for name in ("b", *BY_BATCH_SIZE)}
    return replace(probe, **single, layers={n: at_one_size(p) for n, p in probe.layers.items()})
